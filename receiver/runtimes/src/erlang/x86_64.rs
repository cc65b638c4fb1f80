//! What the instructions that the BEAM generates say on x86-64.

use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::long_mode::{InstDecoder, Instruction, Opcode, Operand, RegSpec};

use super::fresh_frames::Effect;

/// What each instruction does to the frame on the Erlang stack, by its offset.
pub(super) fn effects(code: &[u8]) -> Vec<(u32, Effect)> {
    let (decoder, mut steps, mut start) = (InstDecoder::default(), Vec::new(), 0);
    while let Ok(instruction) = decoder.decode_slice(&code[start..]) {
        let next = start + instruction.len().to_const() as usize;
        steps.push((start as u32, effect(&instruction, next as u32)));
        start = next;
    }
    steps
}

fn effect(instruction: &Instruction, next: u32) -> Effect {
    let number = |index| match (index < instruction.operand_count()).then(|| instruction.operand(index))? {
        Operand::ImmediateI8 { imm } => Some(i32::from(imm)),
        Operand::ImmediateI32 { imm } => Some(imm),
        Operand::ImmediateI64 { imm } => imm.try_into().ok(),
        _ => None,
    };
    let target = || number(0).map(|distance| next.wrapping_add_signed(distance));
    let is_on_stack = || instruction.operand(0) == Operand::Register { reg: RegSpec::rsp() };
    match instruction.opcode() {
        Opcode::SUB if is_on_stack() => number(1).map_or(Effect::Leaves, Effect::Grows),
        Opcode::ADD if is_on_stack() => {
            number(1).map_or(Effect::Leaves, |less| Effect::Grows(less.saturating_neg()))
        }
        Opcode::PUSH => Effect::Grows(8),
        Opcode::POP => Effect::Grows(-8),
        Opcode::LEAVE => Effect::Grows(i32::MIN),
        Opcode::CALL => Effect::Calls,
        Opcode::JMP => target().map_or(Effect::Leaves, Effect::Jumps),
        Opcode::RETURN | Opcode::UD2 => Effect::Leaves,
        opcode if opcode.is_jcc() => target().map_or(Effect::Leaves, Effect::Branches),
        _ => Effect::None,
    }
}

#[cfg(test)]
mod tests {
    use super::super::fresh_frames::sizes_along;
    use super::*;

    #[test]
    fn a_frame_lasts_along_each_path_from_its_allocation() {
        let code = [
            &[0x75, 0x10][..],         // 0: jne 18
            &[0x48, 0x83, 0xec, 0x18], // 2: sub rsp, 24
            &[0x74, 0x05],             // 6: je 13
            &[0x48, 0x83, 0xc4, 0x18], // 8: add rsp, 24
            &[0xc3],                   // 12: ret
            &[0xe8, 0, 1, 0, 0],       // 13: call, to raise an exception
            &[0x90, 0xc3],             // 18: the other clause
        ];
        assert_eq!(sizes_along(&effects(&code.concat())), [(0, 0), (6, 3), (12, 0), (13, 3), (18, 0)]);
    }
}
