//! The calls in Maglev's code, from what V8 13 and 14 keep for deoptimising it.

use stacktap_binary::IS_ARM64;
use stacktap_binary::arm64;

use super::positions::number;
use crate::common::instructions::x86_64_branches;

/// How many operands each instruction of a translation has. Those beyond repeat an earlier translation.
const OPERANDS: [u8; 45] = [
    6, 4, 3, 3, 2, 1, 3, 4, 3, 3, 3, 1, 0, 0, 3, 3, 1, 1, 1, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
    1, 1, 0, 1, 1, 1, 1, 1, 2, 1,
];
const FRAMES: [u8; 2] = [0, 1];
const BEGINNINGS: [u8; 2] = [14, 15];
const REPEAT: u8 = OPERANDS.len() as u8 - 1;
const MAX_INSTRUCTIONS: usize = 4096;
const HEADER_BYTES: usize = 16;

/// The kind, and the first two operands.
type Instruction = (u8, [u64; 2]);

fn instructions(table: &[u8], start: usize, may_repeat: bool) -> Option<Vec<Instruction>> {
    let (mut bytes, mut found, mut earlier) = (table.get(start..)?, Vec::new(), Vec::new());
    let mut steps = 0;
    while let Some(&kind) =
        bytes.split_off_first().filter(|kind| found.is_empty() || !BEGINNINGS.contains(kind))
    {
        let mut operands = [0; 6];
        for operand in &mut operands[..OPERANDS.get(usize::from(kind)).map_or(0, |&count| count.into())] {
            *operand = number(&mut bytes)?;
        }
        if found.is_empty() && operands[0] != 0 {
            earlier =
                instructions(table, start.checked_sub(may_repeat.then_some(operands[0] as usize)?)?, false)?;
        }
        match kind.checked_sub(REPEAT) {
            None => found.push((kind, [operands[0], operands[1]])),
            Some(beyond) => {
                let count = if beyond == 0 { operands[0] as usize } else { usize::from(beyond) - 1 };
                found.extend_from_slice(earlier.get(found.len()..)?.get(..count)?);
            }
        }
        steps += 1;
        if found.len().max(steps) > MAX_INSTRUCTIONS {
            return None;
        }
    }
    Some(found)
}

/// The frames of the translation at `start`, outermost first: the number of the function among the
/// literals, and the offset into its bytecode.
pub fn frames(table: &[u8], start: u32) -> Option<Vec<(u32, u32)>> {
    // The low bit is the sign, and only a function's entry is negative.
    let natural = |operand: u64| if operand & 1 == 0 { (operand >> 1) as u32 } else { 0 };
    let frames =
        instructions(table, start as usize, true)?.into_iter().filter(|(kind, _)| FRAMES.contains(kind));
    Some(frames.map(|(_, [offset, function])| (natural(function), natural(offset))).collect())
}

/// From the header of a table of safepoints: its size, and the widths of an address, of the number
/// of an exit, and of an entry.
fn shape(header: &[u8]) -> Option<[usize; 4]> {
    let word = |at: usize| Some(u32::from_le_bytes(*header.get(at..)?.first_chunk()?) as usize);
    let (count, bits) = (word(4)?, word(8)?);
    let [registers, address, exit] = [1, 4, 7].map(|shift| bits >> shift & 7);
    let entry = address + 1 + registers + (bits & 1) * (exit + address);
    Some([HEADER_BYTES + count * entry, address, (bits & 1) * exit, entry])
}

/// For each call that has an exit: the offset that it returns to, and the number of the exit.
/// `read` gives so many bytes of what follows the instructions.
pub fn calls(read: impl Fn(u64) -> Option<Vec<u8>>) -> Option<Vec<(u32, u32)>> {
    let [bytes, address, exit, entry] = shape(&read(HEADER_BYTES as u64)?)?;
    let value = |bytes: &[u8]| bytes.iter().rev().fold(0u32, |value, &byte| value << 8 | u32::from(byte));
    let call =
        |entry: &[u8]| Some((value(&entry[..address]), value(&entry[address..][..exit]).checked_sub(1)?));
    Some(read(bytes as u64)?.get(HEADER_BYTES..)?.chunks_exact(entry).filter_map(call).collect())
}

/// The ends of the conditional jumps, each with its target. A check that fails jumps to its exit.
pub fn jumps(code: &[u8]) -> Vec<(u32, u32)> {
    let on_arm64 = |(word, at): (u32, u32)| match arm64::Instruction::decode(word) {
        arm64::Instruction::Branch(distance) => Some((at + 4, at.checked_add_signed(distance as i32)?)),
        _ => None,
    };
    let on_x86 = |(end, target): (u64, u64)| Some((end as u32, u32::try_from(target).ok()?));
    match IS_ARM64 {
        true => arm64::words(code).zip((0..).step_by(4)).filter_map(on_arm64).collect(),
        false => x86_64_branches(code, 0).filter_map(on_x86).collect(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_translation_repeats_parts_of_an_earlier_one() {
        let first = [14, 0, 4, 4, 1, 6, 2, 0, 0, 38, 2, 1, 8, 4, 0, 0];
        let second = [14, first.len() as u8, 4, 4, REPEAT + 3, 1, 3, 6, 0, 0];
        let table = [&first[..], &second].concat();
        assert_eq!(frames(&table, 0), Some(vec![(1, 3), (2, 4)]));
        assert_eq!(frames(&table, first.len() as u32), Some(vec![(1, 3), (3, 0)]));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_bytes_give_bounded_tables(table in prop::collection::vec(prop_oneof![0..50u8, any::<u8>()], 0..200), start in 0..200u32) {
            prop_assert!(frames(&table, start).is_none_or(|frames| frames.len() <= table.len()));
            let calls = calls(|bytes| table.get(..bytes as usize).map(Vec::from));
            prop_assert!(calls.is_none_or(|calls| calls.len() <= table.len()));
        }
    }
}
