//! The three forms that CPython's table of lines has had.

use std::ops::Range;

use crate::Lines;

const INSTRUCTION_BYTES: u32 = 2;
const NO_LINE: i64 = 0;

#[derive(Clone, Copy, Debug)]
pub(super) enum LineFormat {
    /// Pairs: so many bytes on, the line changes by so much.
    Steps,
    /// Pairs: the line changes by so much, and holds for so many bytes.
    Spans,
    /// Entries of varying length, with columns.
    Locations,
}

type Span = (Range<u32>, i64);

impl LineFormat {
    pub fn of(minor: u8) -> Self {
        match minor {
            ..=9 => Self::Steps,
            10 => Self::Spans,
            _ => Self::Locations,
        }
    }

    /// A frame that has not begun has a negative position, and is on the first line.
    pub fn decode(self, table: &[u8], first_line: i32) -> Lines {
        let (mut position, mut line) = (0u32, i64::from(first_line));
        let mut advance = |bytes: u32| {
            position += bytes;
            position - bytes..position
        };
        let pairs = table.as_chunks().0.iter().map(|&[bytes, change]| (u32::from(bytes), change as i8));
        let mut spans = Vec::<Span>::new();
        match self {
            Self::Steps => {
                for (bytes, change) in pairs {
                    spans.push((advance(bytes), line));
                    line += i64::from(change);
                }
                spans.push((position..i32::MAX as u32, line));
            }
            Self::Spans => {
                for (bytes, change) in pairs {
                    line += if change == i8::MIN { 0 } else { change.into() };
                    spans.push((advance(bytes), if change == i8::MIN { NO_LINE } else { line }));
                }
            }
            // Only the first byte of an entry has its high bit set.
            Self::Locations => {
                for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
                    let (form, instructions) = (entry[0] >> 3 & 15, u32::from(entry[0] & 7) + 1);
                    line += match form {
                        10..=12 => i64::from(form) - 10,
                        13 | 14 => signed_number(&entry[1..]),
                        _ => 0,
                    };
                    spans.push((
                        advance(instructions * INSTRUCTION_BYTES),
                        if form == 15 { NO_LINE } else { line },
                    ));
                }
            }
        }
        Lines::new(spans, first_line.into())
    }
}

/// Six bits a byte, the lowest first; the seventh says that more follow. The lowest bit is the sign.
fn signed_number(bytes: &[u8]) -> i64 {
    let length = bytes.iter().position(|byte| byte & 0x40 == 0).map_or(bytes.len(), |last| last + 1);
    let number =
        bytes[..length.min(6)].iter().rev().fold(0, |number, &byte| number << 6 | i64::from(byte & 0x3f));
    if number & 1 == 0 { number >> 1 } else { -(number >> 1) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn lines_of(format: LineFormat, table: &[u8], instructions: u32) -> Vec<u32> {
        let lines = format.decode(table, 10);
        (0..instructions).map(|index| lines.at(index * INSTRUCTION_BYTES)).collect()
    }

    #[test]
    fn the_forms_with_pairs_differ() {
        assert_eq!(lines_of(LineFormat::Steps, &[0, 1, 4, 127, 0, 3, 2, 0xff], 5), [11, 11, 141, 140, 140]);
        assert_eq!(lines_of(LineFormat::Spans, &[4, 1, 2, 0x80, 0, 127, 2, 3], 4), [11, 11, 0, 141]);
        assert_eq!(LineFormat::Steps.decode(&[0, 1], 10).at(-1i32 as u32), 10);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn locations_give_back_their_lines(entries in prop::collection::vec((1..=8u8, 1..100_000i64), 1..30)) {
            let (mut table, mut expected, mut line) = (Vec::new(), Vec::new(), 10);
            for (instructions, next) in entries {
                table.push(0x80 | 14 << 3 | (instructions - 1));
                let mut number = (next - line).abs() << 1 | i64::from(next < line);
                while number >= 64 {
                    table.push(0x40 | (number & 63) as u8);
                    number >>= 6;
                }
                table.extend([number as u8, 0, 5, 9]);
                expected.extend(std::iter::repeat_n(next as u32, instructions.into()));
                line = next;
            }
            prop_assert_eq!(lines_of(LineFormat::Locations, &table, expected.len() as u32), expected);
        }

        #[test]
        fn any_table_leaves_a_frame_that_has_not_begun_on_its_first_line(table: Vec<u8>, first in 0..i32::MAX) {
            for format in [LineFormat::Steps, LineFormat::Spans, LineFormat::Locations] {
                prop_assert_eq!(format.decode(&table, first).at(u32::MAX), first as u32);
            }
        }
    }
}
