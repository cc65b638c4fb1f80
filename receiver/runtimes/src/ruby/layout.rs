//! Which CRuby a file holds, and where that keeps things.

use std::collections::BTreeMap;

use stacktap_binary::arm64::{self, Instruction, Transfer};
use stacktap_binary::{Executable, IS_ARM64};
use stacktap_ebpf::abi::RubyLayout;
use stacktap_model::clean_text;
use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::long_mode::{InstDecoder, Opcode, Operand, RegSpec};

use super::LANGUAGE;
use crate::Unsupported;

/// By the first release that has each.
const LAYOUTS: &str = include_str!("../../layouts/ruby.json");
const MAX_INSTRUCTIONS: usize = 48;

pub(super) fn of(
    executable: &Executable,
    gc_function: u64,
) -> Result<(String, [u32; 3], RubyLayout), Unsupported> {
    let [symbol] = executable.symbols(["ruby_version"]);
    let text = symbol.and_then(|symbol| executable.bytes_at(symbol.address, 16)).unwrap_or_default();
    let version = clean_text(text.split(|&byte| byte == 0).next().unwrap_or_default());
    let Some((release, mut layout)) =
        parse(&version).and_then(|release| Some((release, generated(release)?)))
    else {
        return Err(Unsupported { runtime: LANGUAGE.name, version, problem: Unsupported::UNKNOWN });
    };
    let find = if IS_ARM64 { arm64_gc_flag } else { gc_flag };
    if let Some(flag) = find(|address| executable.bytes_at(address, 15), gc_function) {
        [layout.vm_heap, layout.heap_flags, layout.heap_is_collecting] = flag;
    }
    Ok((version, release, layout))
}

fn parse(version: &str) -> Option<[u32; 3]> {
    version.split('.').map(str::parse).collect::<Result<Vec<_>, _>>().ok()?.try_into().ok()
}

/// A patch release that is newer than the data is tried with the last layout of its series.
pub(super) fn generated(release: [u32; 3]) -> Option<RubyLayout> {
    let layouts: BTreeMap<&str, RubyLayout> =
        serde_json::from_str(LAYOUTS).expect("the generated layouts are valid");
    let layouts = layouts.into_iter().filter_map(|(first, layout)| Some((parse(first)?, layout)));
    let earlier = layouts.filter(|(first, _)| first[..2] == release[..2] && *first <= release);
    earlier.max_by_key(|(first, _)| *first).map(|(_, layout)| layout)
}

/// The collector's state is in no header, but `rb_during_gc` is `vm->heap->flags >> bit & 1`.
/// Gives the two offsets and the mask.
fn gc_flag(code_at: impl Fn(u64) -> Option<Vec<u8>>, mut address: u64) -> Option<[u32; 3]> {
    let (mut offsets, mut bit) = (Vec::new(), None);
    for _ in 0..MAX_INSTRUCTIONS {
        let instruction = InstDecoder::default().decode_slice(&code_at(address)?).ok()?;
        address += instruction.len().to_const();
        let operand = |index| (index < instruction.operand_count()).then(|| instruction.operand(index));
        match (instruction.opcode(), operand(0), operand(1)) {
            (Opcode::MOV | Opcode::MOVZX, _, Some(Operand::Disp { base, disp })) if base != RegSpec::RIP => {
                offsets.push(u32::try_from(disp).ok()?);
            }
            (Opcode::SHR, _, Some(Operand::ImmediateI8 { imm })) => bit = u32::try_from(imm).ok(),
            (Opcode::SHR, _, Some(Operand::ImmediateU8 { imm })) => bit = Some(imm.into()),
            (Opcode::JMP | Opcode::CALL, Some(Operand::ImmediateI32 { imm }), _) => {
                address = address.wrapping_add_signed(imm.into())
            }
            (Opcode::RETURN, ..) => break,
            _ => {}
        }
    }
    let [heap, flags] = offsets.try_into().ok()?;
    Some([heap, flags, 1u32.checked_shl(bit?)?])
}

/// Here the address of the VM comes from loads too, so only the last two count.
fn arm64_gc_flag(code_at: impl Fn(u64) -> Option<Vec<u8>>, mut address: u64) -> Option<[u32; 3]> {
    let mut offsets = Vec::new();
    for _ in 0..MAX_INSTRUCTIONS {
        let mut distance = 4;
        match Instruction::decode(arm64::words(&code_at(address)?).next()?) {
            Instruction::Transfer(Transfer { is_load: true, base, offset, .. })
                if base != arm64::STACK_POINTER =>
            {
                offsets.push(u32::try_from(offset).ok()?);
            }
            Instruction::ExtractBit { bit, .. } => {
                let &[heap, flags] = offsets.last_chunk()?;
                return Some([heap, flags, 1u32.checked_shl(bit)?]);
            }
            Instruction::Jump(ahead) | Instruction::Call(Some(ahead)) => distance = ahead,
            Instruction::Return => break,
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

    #[test]
    fn a_release_gets_the_layout_of_its_own_series_or_none() {
        let status = |release| generated(release).map(|layout| layout.thread_status);
        assert_ne!(status([4, 0, 5]), status([4, 0, 6]));
        assert_eq!(status([4, 0, 99]), status([4, 0, 6]));
        assert_eq!([status([2, 5, 9]), status([9, 0, 0])], [None, None]);
        assert!(status([3, 0, 7]).is_some());
    }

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
    fn the_collectors_flag_is_read_from_code() {
        assert_eq!(gc_flag(reader(X86_64_CODE), 0), Some([0x450, 0x14, 32]));
        assert_eq!(gc_flag(reader(X86_64_CODE), 19), None);
        assert_eq!(arm64_gc_flag(reader(ARM64_CODE.as_bytes()), 0), Some([1128, 16, 32]));
        assert_eq!(arm64_gc_flag(reader(ARM64_CODE.as_bytes()), 16), None);
    }

    #[test]
    fn fuzz_ruby_code() {
        stacktap_fuzz::run("ruby_code", &[X86_64_CODE, ARM64_CODE.as_bytes()], |code| {
            gc_flag(reader(code), 0).is_some() | arm64_gc_flag(reader(code), 0).is_some()
        });
    }
}
