//! What an instruction does to the flow of control, to the stack and to the general registers.

use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::long_mode::{self, InstDecoder, Opcode, Operand, RegSpec, register_class};

use crate::x86::BREAKPOINT;
pub use crate::x86::{RBP, RBX, RSP};

#[derive(Clone, Copy)]
pub struct Instruction {
    /// Its offset in the gap.
    pub at: u32,
    pub length: u32,
    pub flow: Flow,
    pub effect: Effect,
}

/// A target is a distance from the end of the instruction.
#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    Next,
    Nop,
    SystemCall,
    Call(Option<i32>),
    Branch(i32),
    Jump(i32),
    /// A `switch`, or a tail call by a pointer.
    IndirectJump,
    /// A tail call through the global offset table or, rarely, a `switch` whose case is known.
    JumpThroughSlot,
    Return,
    Stop,
    /// Bytes between functions, which never run.
    Filler,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    None,
    Push(Option<u8>),
    Pop(Option<u8>),
    Leave,
    /// `to = from + offset`
    Move {
        to: u8,
        from: u8,
        offset: i32,
    },
    /// The word at `rsp + offset` is written, or read.
    Store {
        from: u8,
        offset: i32,
    },
    Load {
        to: u8,
        offset: i32,
    },
    Clear(u8),
    /// A bit for each register that gets some other value. Of those that the instruction does not name, only
    /// `rbx` is noted.
    Write(u16),
}

impl Instruction {
    pub fn decode(code: &[u8], at: usize) -> Self {
        let bytes = &code[at..];
        let plain =
            |flow, length: usize| Self { at: at as u32, length: length as u32, flow, effect: Effect::None };
        // Linkers fill the space between sections with zeros.
        if matches!(bytes, [0] | [0, 0, ..] | [BREAKPOINT, ..]) {
            return plain(Flow::Filler, bytes.iter().take_while(|&&byte| byte == bytes[0]).count());
        }
        match InstDecoder::default().decode_slice(bytes) {
            Ok(decoded) => {
                let operands = [0, 1].map(|index| match index < decoded.operand_count() {
                    true => decoded.operand(index),
                    false => Operand::Nothing,
                });
                let flow = flow(decoded.opcode(), &operands[0]);
                let effect = if flow == Flow::Next { effect(&decoded, &operands) } else { Effect::None };
                Self { effect, ..plain(flow, decoded.len().to_const() as usize) }
            }
            Err(_) => vector_length(bytes).map_or(plain(Flow::Stop, 1), |length| plain(Flow::Next, length)),
        }
    }

    pub fn end(&self) -> u32 {
        self.at + self.length
    }

    pub fn grows_stack(&self) -> bool {
        matches!(self.effect, Effect::Push(_) | Effect::Move { to: RSP, from: RSP, offset: ..0 })
    }

    pub fn is_padding(&self) -> bool {
        matches!(self.flow, Flow::Nop | Flow::Filler)
    }

    /// Whether the next instruction may be reached in no other way than by a jump.
    pub fn may_end_run(&self) -> bool {
        !matches!(self.flow, Flow::Next | Flow::Nop | Flow::SystemCall | Flow::Branch(_))
    }
}

/// How far from its end the memory lies that the first instruction names, if it names any in that way.
pub fn distance_of_data(code: &[u8]) -> Option<i32> {
    let decoded = InstDecoder::default().decode_slice(code).ok()?;
    (0..decoded.operand_count()).find_map(|index| match decoded.operand(index) {
        Operand::Disp { base: RegSpec::RIP, disp } => Some(disp),
        _ => None,
    })
}

/// The length of a vector instruction. The decoder lacks some, such as those for AVX-512's masks, but all have
/// one form, and none moves the stack or jumps.
fn vector_length(bytes: &[u8]) -> Option<usize> {
    const SHORT_VEX: u8 = 0xc5;
    const LONG_VEX: u8 = 0xc4;
    const EVEX: u8 = 0x62;
    const XOP: u8 = 0x8f;
    let (prefix_bytes, map) = match *bytes {
        [SHORT_VEX, ..] => (2, 1),
        [LONG_VEX | XOP, second, ..] => (3, second & 0x1f),
        [EVEX, second, ..] => (4, second & 7),
        _ => return None,
    };
    let &[opcode, mod_rm] = bytes.get(prefix_bytes..)?.first_chunk()?;
    let immediate_bytes = match (map, opcode) {
        // Shuffles, shifts and comparisons, and the maps in which every instruction has one.
        (1, 0x70..=0x73 | 0xc2 | 0xc4..=0xc6) | (3 | 8, _) => 1,
        (1 | 2 | 5 | 6 | 9, _) => 0,
        _ => return None,
    };
    let (mode, has_index) = (mod_rm >> 6, mod_rm >> 6 != 3 && mod_rm & 7 == 4);
    let base = if has_index { *bytes.get(prefix_bytes + 2)? } else { mod_rm } & 7;
    let displacement_bytes = match (mode, base) {
        (1, _) => 1,
        (2, _) | (0, 5) => 4,
        _ => 0,
    };
    Some(prefix_bytes + 2 + usize::from(has_index) + displacement_bytes + immediate_bytes)
        .filter(|&length| length <= bytes.len())
}

fn flow(opcode: Opcode, operand: &Operand) -> Flow {
    match opcode {
        Opcode::NOP => Flow::Nop,
        Opcode::SYSCALL => Flow::SystemCall,
        Opcode::CALL => Flow::Call(number(operand)),
        Opcode::JMP if matches!(operand, Operand::Disp { base: RegSpec::RIP, .. }) => Flow::JumpThroughSlot,
        Opcode::JMP => number(operand).map_or(Flow::IndirectJump, Flow::Jump),
        Opcode::RETURN => Flow::Return,
        Opcode::HLT | Opcode::UD0 | Opcode::UD1 | Opcode::UD2 => Flow::Stop,
        Opcode::LOOP | Opcode::LOOPZ | Opcode::LOOPNZ | Opcode::JRCXZ | Opcode::XBEGIN => {
            number(operand).map_or(Flow::Next, Flow::Branch)
        }
        _ if opcode.is_jcc() => number(operand).map_or(Flow::Stop, Flow::Branch),
        _ => Flow::Next,
    }
}

fn effect(decoded: &long_mode::Instruction, [first, second]: &[Operand; 2]) -> Effect {
    let written = |operand: &Operand| part_of(operand).map_or(0, |register| 1 << register);
    let exact = || {
        Some(match (decoded.opcode(), whole(first)) {
            (Opcode::PUSH | Opcode::PUSHF, register) => Effect::Push(register),
            (Opcode::POP | Opcode::POPF, register) => Effect::Pop(register),
            (Opcode::LEAVE, _) => Effect::Leave,
            (Opcode::ADD, Some(to)) => Effect::Move { to, from: to, offset: number(second)? },
            (Opcode::SUB, Some(to)) => Effect::Move { to, from: to, offset: number(second)?.checked_neg()? },
            (Opcode::LEA, Some(to)) => {
                address(second).map(|(from, offset)| Effect::Move { to, from, offset })?
            }
            (Opcode::MOV, Some(to)) => match whole(second) {
                Some(from) => Effect::Move { to, from, offset: 0 },
                None => Effect::Load { to, offset: stack_slot(second)? },
            },
            (Opcode::MOV, None) => Effect::Store { offset: stack_slot(first)?, from: whole(second)? },
            (Opcode::XOR, _) if first == second => Effect::Clear(part_of(first)?),
            (Opcode::CMP | Opcode::TEST | Opcode::BT | Opcode::MUL | Opcode::DIV | Opcode::IDIV, _) => {
                Effect::None
            }
            (Opcode::IMUL, _) if decoded.operand_count() == 1 => Effect::None,
            (Opcode::XCHG | Opcode::XADD | Opcode::MULX, _) => {
                Effect::Write(written(first) | written(second))
            }
            (Opcode::CPUID, _) => Effect::Write(1 << RBX),
            _ => return None,
        })
    };
    exact().unwrap_or_else(|| Effect::Write(written(first)))
}

fn number(operand: &Operand) -> Option<i32> {
    match *operand {
        Operand::ImmediateI8 { imm } => Some(imm.into()),
        Operand::ImmediateI32 { imm } => Some(imm),
        Operand::ImmediateI64 { imm } => imm.try_into().ok(),
        _ => None,
    }
}

fn dwarf_number(encoded: u8) -> u8 {
    [0, 2, 1, RBX, RSP, RBP, 4, 5].get(usize::from(encoded)).copied().unwrap_or(encoded)
}

fn general(register: RegSpec) -> Option<u8> {
    (register.class() == register_class::Q).then(|| dwarf_number(register.num()))
}

fn whole(operand: &Operand) -> Option<u8> {
    let Operand::Register { reg } = *operand else { return None };
    general(reg)
}

fn part_of(operand: &Operand) -> Option<u8> {
    let Operand::Register { reg } = *operand else { return None };
    match reg.class() {
        register_class::Q | register_class::D | register_class::W | register_class::RB => {
            Some(dwarf_number(reg.num()))
        }
        // The numbers from 4 are the second bytes of the first four registers.
        register_class::B => Some(dwarf_number(reg.num() % 4)),
        _ => None,
    }
}

fn address(operand: &Operand) -> Option<(u8, i32)> {
    match *operand {
        Operand::MemDeref { base } => Some((general(base)?, 0)),
        Operand::Disp { base, disp } => Some((general(base)?, disp)),
        _ => None,
    }
}

fn stack_slot(operand: &Operand) -> Option<i32> {
    address(operand).filter(|&(base, _)| base == RSP).map(|(_, offset)| offset)
}
