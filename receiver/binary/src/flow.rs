//! Follows the instructions of single functions: where they return, and which variables they use.

use std::mem::offset_of;
use std::ops::Range;

use hashbrown::{HashMap, HashSet};
use object::LittleEndian as LE;
use object::elf::Sym64;

use crate::arm64;
use crate::executable::Executable;
use crate::io::Reader;
use crate::machine::{INDIRECT, IS_ARM64};
use crate::x86::decode::{self, Flow};

const MAX_INSTRUCTIONS: usize = 1 << 16;
const MAX_SLOTS: usize = 1 << 16;
const MAX_FUNCTION_BYTES: u64 = 64 << 10;
/// Of a function whose end is not known.
const MAX_RUN_BYTES: u64 = 2048;
const MAX_INSTRUCTION_BYTES: usize = 15;
const STUB_BYTES: u64 = 16;

/// The address of an instruction that ends a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Return(u64),
    TailCall(u64),
}

#[derive(Clone, Copy, PartialEq)]
enum Target {
    Code(u64),
    End,
}

struct Step {
    address: u64,
    end: u64,
    kind: Kind,
}

#[derive(PartialEq)]
enum Kind {
    Next,
    Branch(u64),
    Jump(u64),
    JumpThroughSlot,
    Return,
    /// It goes on somewhere that is not known, or nowhere.
    End,
}

fn steps(code: &[u8], start: u64) -> impl Iterator<Item = Step> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let (address, rest) = (start + at as u64, code.get(at..).filter(|rest| !rest.is_empty())?);
        let (length, kind) = if IS_ARM64 {
            let kind = match arm64::Instruction::decode(arm64::words(rest).next()?) {
                arm64::Instruction::Branch(distance) => Kind::Branch(address.wrapping_add_signed(distance)),
                arm64::Instruction::Jump(distance) => Kind::Jump(address.wrapping_add_signed(distance)),
                arm64::Instruction::Return => Kind::Return,
                arm64::Instruction::JumpThrough(_) | arm64::Instruction::Trap => Kind::End,
                _ => Kind::Next,
            };
            (4, kind)
        } else {
            let instruction = decode::Instruction::decode(code, at);
            let target =
                |distance: i32| (start + u64::from(instruction.end())).wrapping_add_signed(distance.into());
            let kind = match instruction.flow {
                Flow::Branch(distance) => Kind::Branch(target(distance)),
                Flow::Jump(distance) => Kind::Jump(target(distance)),
                Flow::Return => Kind::Return,
                Flow::JumpThroughSlot => Kind::JumpThroughSlot,
                Flow::IndirectJump => Kind::End,
                // After bytes that are no instruction, it is not known where the next one starts.
                Flow::Filler => return None,
                Flow::Stop if instruction.length == 1 => return None,
                Flow::Stop => Kind::End,
                _ => Kind::Next,
            };
            (instruction.length as usize, kind)
        };
        at += length;
        Some(Step { address, end: start + at as u64, kind })
    })
}

fn data_used_by_x86(code: &[u8], start: u64) -> Vec<u64> {
    let address = |step: Step| {
        let distance = decode::distance_of_data(&code[(step.address - start) as usize..])?;
        Some(step.end.wrapping_add_signed(distance.into()))
    };
    steps(code, start).filter_map(address).collect()
}

impl Executable {
    fn code_in(&self, range: &Range<u64>) -> Vec<u8> {
        self.bytes_at(range.start, (range.end - range.start).min(MAX_FUNCTION_BYTES) as usize)
            .unwrap_or_default()
    }

    /// Where these functions end, and those that they jump on to. A jump to one of the functions `ends` is not followed.
    pub fn exits_of(&self, functions: impl IntoIterator<Item = u64>, ends: &[&str]) -> Vec<Exit> {
        let (mut pending, mut seen, mut exits) = (Vec::from_iter(functions), HashSet::new(), Vec::new());
        let (own, slots) = (self.symbols_among(ends), self.slots(ends));
        let slot_of = |jump: u64| slots.get(self.data_used_by(&(jump..jump + STUB_BYTES)).first()?).copied();
        let direct = |target: u64| match self.is_in_plt(target) {
            true => slot_of(target),
            false if own.iter().flatten().any(|symbol| symbol.address == target) => Some(Target::End),
            false => Some(Target::Code(target)),
        };
        while let Some(target) = pending.pop().filter(|_| seen.len() < MAX_INSTRUCTIONS) {
            if seen.contains(&target) || !self.code().contains(&target) {
                continue;
            }
            // All of a function is decoded, since a `switch` does not say where it leads.
            let whole = self.functions_at([target]).pop().flatten();
            let range = whole.clone().unwrap_or(target..target + MAX_RUN_BYTES);
            let code = self.code_in(&range);
            let is_cut = whole.is_none() && code.len() as u64 == MAX_RUN_BYTES;
            for Step { address, kind, .. } in steps(&code, range.start) {
                if is_cut && address + MAX_INSTRUCTION_BYTES as u64 > range.end {
                    pending.push(address);
                    break;
                }
                if !seen.insert(address) {
                    break;
                }
                let target = match kind {
                    Kind::Jump(target) => direct(target),
                    Kind::JumpThroughSlot => slot_of(address),
                    Kind::Branch(target) => direct(target).filter(|target| *target != Target::End),
                    Kind::Return | Kind::Next | Kind::End => None,
                };
                match target {
                    Some(Target::Code(target)) => pending.push(target),
                    Some(Target::End) => exits.push(Exit::TailCall(address)),
                    None => exits.extend((kind == Kind::Return).then_some(Exit::Return(address))),
                }
                if whole.is_none() && !matches!(kind, Kind::Next | Kind::Branch(_)) {
                    break;
                }
            }
        }
        exits
    }

    fn is_in_plt(&self, address: u64) -> bool {
        [".plt", ".plt.sec", ".plt.got"]
            .into_iter()
            .filter_map(|name| self.elf.section(name))
            .any(|section| section.addresses.contains(&address))
    }

    /// The words that the dynamic linker fills with one of the functions `ends`, or with one that this file defines.
    /// The C library's own indirect functions have no names there, so all of those count as ends.
    fn slots(&self, ends: &[&str]) -> HashMap<u64, Target> {
        let ends: Vec<_> = ends.iter().filter_map(|name| Some(self.dynamic_symbol(name).ok()??.0)).collect();
        let symbols = self.elf.section(".dynsym").and_then(|section| self.elf.raw_data(section).ok());
        let (mut symbols, mut slots) = (symbols.as_ref().map(Reader::new), HashMap::new());
        let _ = self.tolerate(self.for_each_relocation(|entry| {
            let index = entry.r_sym(LE, false);
            let target = if entry.r_type(LE, false) == INDIRECT || ends.contains(&index) {
                Some(Target::End)
            } else {
                let at =
                    u64::from(index) * size_of::<Sym64<LE>>() as u64 + offset_of!(Sym64<LE>, st_value) as u64;
                let bytes = symbols
                    .as_mut()
                    .filter(|_| index != 0)
                    .and_then(|symbols| symbols.bytes(at, 8).ok()?.try_into().ok());
                let address = bytes.map(u64::from_le_bytes);
                address
                    .filter(|address| self.code().contains(address) && !self.is_in_plt(*address))
                    .map(Target::Code)
            };
            slots.extend(
                target.filter(|_| slots.len() < MAX_SLOTS).map(|target| (entry.r_offset.get(LE), target)),
            );
        }));
        slots
    }

    /// The function that does the work of this one, which may only jump to it.
    pub fn behind_wrapper(&self, function: u64) -> u64 {
        let code = self.code_in(&(function..function + STUB_BYTES));
        match steps(&code, function).map(|step| step.kind).find(|kind| *kind != Kind::Next) {
            Some(Kind::Jump(target)) => target,
            _ => function,
        }
    }

    /// The addresses that a function's instructions spell out, in their order.
    pub fn data_used_by(&self, function: &Range<u64>) -> Vec<u64> {
        let code = self.code_in(function);
        if IS_ARM64 {
            let decoded: Vec<_> = arm64::words(&code).map(arm64::Instruction::decode).collect();
            let address = |(pair, at): (&[arm64::Instruction], u64)| {
                let arm64::Instruction::Page { to, distance } = pair[0] else { return None };
                let offset = match pair[1] {
                    arm64::Instruction::Add { from, amount, .. } if from == to => amount,
                    arm64::Instruction::Transfer(transfer) if transfer.base == to => transfer.offset,
                    _ => return None,
                };
                Some((at & !0xfff).wrapping_add_signed(distance + i64::from(offset)))
            };
            return decoded.windows(2).zip((function.start..).step_by(4)).filter_map(address).collect();
        }
        data_used_by_x86(&code, function.start)
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;
    use crate::x86::{BREAKPOINT, JUMP_THROUGH_SLOT};

    #[test]
    fn a_jump_before_padding_names_its_own_slot() {
        let code = [&JUMP_THROUGH_SLOT[..], &[0x10, 0, 0, 0], &[BREAKPOINT; 10]].concat();
        assert_eq!(data_used_by_x86(&code, 0x1000), [0x1016]);
    }
}
