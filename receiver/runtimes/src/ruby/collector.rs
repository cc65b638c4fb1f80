//! Where the garbage collector keeps its state. That is in no header, so it is read from the code of two accessors.

use stacktap_binary::arm64::{self, Instruction, Transfer};
use stacktap_binary::{Executable, IS_ARM64};
use stacktap_ebpf::abi::RubyLayout;
use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::long_mode::{InstDecoder, Opcode, Operand, RegSpec};

const MAX_INSTRUCTIONS: usize = 48;
/// Among the flags that the walker knows. A collector with other flags gets no count.
const IS_COLLECTING: u32 = 1 << 5;

/// What a function does up to its return.
#[derive(Debug, Default, PartialEq)]
struct Accessor {
    /// Of the fields that it loads.
    offsets: Vec<u32>,
    /// The one that it takes out of the last.
    bit: Option<u32>,
}

impl Accessor {
    /// The two offsets and the mask of `vm->heap->flags >> bit & 1`. On arm64 the address of the VM comes from
    /// loads too, so only the last two count.
    fn flag(&self, is_arm64: bool) -> Option<[u32; 3]> {
        let &[heap, flags] = self.offsets.last_chunk().filter(|_| is_arm64 || self.offsets.len() == 2)?;
        Some([heap, flags, 1u32.checked_shl(self.bit?)?])
    }
}

/// `rb_during_gc` is `vm->heap->flags >> bit & 1`, and `rb_gc_count` is `vm->heap->count`.
pub(super) fn add_offsets(layout: &mut RubyLayout, release: [u32; 3], file: &Executable, during_gc: u64) {
    let follow = if IS_ARM64 { follow_arm64 } else { follow_x86_64 };
    let code_at = |address| file.bytes_at(address, 15);
    if let Some(flag) = follow(&code_at, during_gc).and_then(|found| found.flag(IS_ARM64)) {
        [layout.vm_heap, layout.heap_flags, layout.heap_is_collecting] = flag;
    }
    // The words from the count of minor collections to that of all.
    let (distance, old_flags) = match release {
        [2, ..=6, _] => (5, 0x60),
        [2, ..] => (6, 0x60),
        [3, ..=2, _] => (7, 0x60),
        _ => (7, 0x20),
    };
    if layout.heap_is_collecting == IS_COLLECTING
        && let [Some(function)] = file.symbols(["rb_gc_count"])
        && let Some(count) = follow(&code_at, function.address).and_then(|mut found| found.offsets.pop())
        && let Some(minor) = count.checked_sub(distance * 8)
    {
        [layout.heap_count, layout.heap_minor_count, layout.old_flags] = [count, minor, old_flags];
    }
}

fn follow_x86_64(code_at: &dyn Fn(u64) -> Option<Vec<u8>>, mut address: u64) -> Option<Accessor> {
    let mut found = Accessor::default();
    for _ in 0..MAX_INSTRUCTIONS {
        let instruction = InstDecoder::default().decode_slice(&code_at(address)?).ok()?;
        address += instruction.len().to_const();
        let operand = |index| (index < instruction.operand_count()).then(|| instruction.operand(index));
        match (instruction.opcode(), operand(0), operand(1)) {
            (Opcode::MOV | Opcode::MOVZX, _, Some(Operand::Disp { base, disp })) if base != RegSpec::RIP => {
                found.offsets.push(u32::try_from(disp).ok()?);
            }
            (Opcode::SHR, _, Some(Operand::ImmediateI8 { imm })) => found.bit = u32::try_from(imm).ok(),
            (Opcode::SHR, _, Some(Operand::ImmediateU8 { imm })) => found.bit = Some(imm.into()),
            (Opcode::JMP | Opcode::CALL, Some(Operand::ImmediateI32 { imm }), _) => {
                address = address.wrapping_add_signed(imm.into())
            }
            (Opcode::RETURN, ..) => return Some(found),
            _ => {}
        }
    }
    None
}

fn follow_arm64(code_at: &dyn Fn(u64) -> Option<Vec<u8>>, mut address: u64) -> Option<Accessor> {
    let mut offsets = Vec::new();
    for _ in 0..MAX_INSTRUCTIONS {
        let mut distance = 4;
        match Instruction::decode(arm64::words(&code_at(address)?).next()?) {
            Instruction::Transfer(Transfer { is_load: true, base, offset, .. })
                if base != arm64::STACK_POINTER =>
            {
                offsets.push(u32::try_from(offset).ok()?);
            }
            Instruction::ExtractBit { bit, .. } => return Some(Accessor { offsets, bit: Some(bit) }),
            Instruction::Jump(ahead) | Instruction::Call(Some(ahead)) => distance = ahead,
            Instruction::Return => return Some(Accessor { offsets, bit: None }),
            _ => {}
        }
        address = address.wrapping_add_signed(distance);
    }
    None
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    /// mov rax, [rip+1]; mov rdi, [rax+0x450]; jmp +0; movzx eax, byte [rdi+0x14]; shr al, 5; ret
    const X86_64_CODE: &[u8] =
        b"\x48\x8b\x05\x01\0\0\0\x48\x8b\xb8\x50\x04\0\0\xe9\0\0\0\0\x0f\xb6\x47\x14\xc0\xe8\x05\xc3";
    /// adrp x0, .; ldr x0, [x0, #3072]; ldr x0, [x0]; ldr x0, [x0, #1128]; ldr x0, [x0, #16]; ubfx w0, w0, #5, #1
    const ARM64_CODE: [u32; 6] =
        [0xd000_15a0, 0xf946_0000, 0xf940_0000, 0xf942_3400, 0xf940_0800, 0x5305_1400];

    fn reader(code: &[u8]) -> impl Fn(u64) -> Option<Vec<u8>> {
        |address| code.get(address as usize..).map(Vec::from)
    }

    #[test]
    fn the_collectors_fields_are_read_from_code() {
        let found = |offsets: &[u32], bit| Some(Accessor { offsets: offsets.into(), bit });
        assert_eq!(follow_x86_64(&reader(X86_64_CODE), 0), found(&[0x450, 0x14], Some(5)));
        assert_eq!(follow_x86_64(&reader(&X86_64_CODE[..26]), 0), None);
        assert_eq!(follow_arm64(&reader(ARM64_CODE.as_bytes()), 0), found(&[3072, 0, 1128, 16], Some(5)));
        let returning = [ARM64_CODE[3], 0xd65f_03c0];
        assert_eq!(follow_arm64(&reader(returning.as_bytes()), 0), found(&[1128], None));
    }

    #[test]
    fn the_collectors_flag_takes_two_loads() {
        let on_x86_64 = |address| follow_x86_64(&reader(X86_64_CODE), address)?.flag(false);
        let on_arm64 = |address| follow_arm64(&reader(ARM64_CODE.as_bytes()), address)?.flag(true);
        assert_eq!([0, 19].map(on_x86_64), [Some([0x450, 0x14, 32]), None]);
        assert_eq!([0, 16].map(on_arm64), [Some([1128, 16, 32]), None]);
        assert_eq!(Accessor { offsets: vec![8, 0x450, 0x14], bit: Some(5) }.flag(false), None);
    }

    #[test]
    fn fuzz_ruby_code() {
        stacktap_fuzz::run("ruby_code", &[X86_64_CODE, ARM64_CODE.as_bytes()], |code| {
            follow_x86_64(&reader(code), 0).is_some() | follow_arm64(&reader(code), 0).is_some()
        });
    }
}
