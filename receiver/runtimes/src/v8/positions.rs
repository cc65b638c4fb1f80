//! V8's tables from code to places in the source, and from baseline code to bytecode.

use crate::Lines;

/// The bytecodes that widen the operands of the next: each of two, and again for the debugger.
const PREFIXES: u8 = 4;

/// A place in a script, and the inlined call that it is in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position(pub u64);

impl Position {
    pub fn at(offset: u32) -> Self {
        Self((u64::from(offset) + 1) << 1)
    }

    /// In characters. `None` for code that has no place.
    pub fn offset(self) -> Option<u32> {
        (self.0 & 1 == 0).then(|| ((self.0 >> 1) as u32 & ((1 << 30) - 1)).checked_sub(1))?
    }

    pub fn inlining(self) -> Option<u16> {
        ((self.0 >> 31) as u16).checked_sub(1)
    }
}

pub fn number(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// Each position holds from its offset to the next. A function's entry counts as its offset 0.
pub fn positions(mut table: &[u8], flag_bits: u32) -> impl Iterator<Item = (u32, Position)> {
    let (mut offset, mut position) = (-1i64, 0u64);
    std::iter::from_fn(move || {
        offset = offset.checked_add((number(&mut table)? >> flag_bits) as i64)?;
        let folded = number(&mut table)?;
        position = position.wrapping_add(folded >> 1 ^ (folded & 1).wrapping_neg());
        Some((offset.max(0).try_into().ok()?, Position(position)))
    })
}

/// From offsets into baseline code to those into its bytecode, plus one. `table` has the length of
/// the prologue, then of each bytecode's machine code. `sizes` has a row for each width of operands.
pub fn bytecode_offsets(mut table: &[u8], bytecode: &[u8], sizes: &[u8]) -> Lines {
    let (mut start, mut offset) = (number(&mut table).unwrap_or(0) as u32, 0);
    let spans = std::iter::from_fn(|| {
        let first = *bytecode.get(offset)?;
        let (row, prefix) = if first < PREFIXES { (1 + usize::from(first % 2), 1) } else { (0, 0) };
        let size = *sizes.get(row * (sizes.len() / 3) + usize::from(*bytecode.get(offset + prefix)?))?;
        let span = (start..start.checked_add(number(&mut table)?.try_into().ok()?)?, offset as i64 + 1);
        (start, offset) = (span.0.end, offset + prefix + usize::from(size));
        Some(span)
    });
    Lines::new(spans, 0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn write(mut value: u64, out: &mut Vec<u8>) {
        while value >= 0x80 {
            out.push(value as u8 | 0x80);
            value >>= 7;
        }
        out.push(value as u8);
    }

    #[test]
    fn a_prefix_widens_the_next_bytecode() {
        let sizes = [[1, 1, 1, 1, 2], [1, 1, 1, 1, 3], [1, 1, 1, 1, 5]];
        let offsets = bytecode_offsets(&[10, 4, 6, 2], &[4, 9, 0, 4, 9, 9, 4, 9], sizes.as_flattened());
        assert_eq!([9, 10, 14, 20, 22].map(|offset| offsets.at(offset)), [0, 1, 3, 7, 0]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn positions_survive(steps in prop::collection::vec((1..9000u32, 0..1u64 << 47, 0..2u64), 0..20), flag_bits in 1..3u32) {
            let (mut table, mut expected, mut last) = (Vec::new(), Vec::new(), (0, 0));
            for (distance, position, flag) in steps {
                let difference = position as i64 - last.1 as i64;
                write(u64::from(distance) << flag_bits | flag, &mut table);
                write((difference << 1 ^ difference >> 63) as u64, &mut table);
                last = (last.0 + distance, position);
                expected.push((last.0 - 1, Position(position)));
            }
            prop_assert_eq!(positions(&table, flag_bits).collect::<Vec<_>>(), expected);
        }
    }
}
