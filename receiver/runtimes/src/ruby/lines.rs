//! Ruby's table of lines: a list of entries, and an index that counts those up to each instruction.

use stacktap_ebpf::abi::RubyLayout;
use zerocopy::FromBytes;

use crate::Lines;
use crate::common::memory::Memory;

/// The first positions have their counts written out, nine of seven bits to a word.
const DIRECT_POSITIONS: usize = 54;
const DIRECT_WORDS: usize = DIRECT_POSITIONS / 9;
/// The rest come in blocks: two words of running counts, then a bit for each position.
const BLOCK_POSITIONS: usize = 512;
const BLOCK_WORDS: usize = 2 + BLOCK_POSITIONS / 64;
const MAX_POSITIONS: usize = 1 << 20;

/// Positions count bytes from the first instruction to the *next* one, as a frame's do.
pub(super) fn read(memory: &impl Memory, layout: &RubyLayout, body: u64) -> Option<Lines> {
    let positions =
        memory.half(body, layout.body_words).filter(|&count| count as usize <= MAX_POSITIONS)? as usize;
    let entry_count = memory.half(body, layout.body_line_count)?;
    let entries = memory.bytes(
        memory.word(body, layout.body_lines)?,
        u64::from(entry_count) * u64::from(layout.line_bytes),
    )?;
    let index = match entry_count {
        0 | 1 => None,
        _ => Some(
            memory.bytes(memory.word(body, layout.body_line_index)?, 8 * index_words(positions) as u64)?,
        ),
    };
    let index =
        index.map(|bytes| bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect::<Vec<_>>());

    let mut count = 1;
    let spans = (0..positions).map(|position| {
        count = index.as_ref().map_or(1, |index| count_at(index, position, count));
        let entry = count.checked_sub(1).and_then(|entry| entries.get(entry * layout.line_bytes as usize..));
        let line = entry.and_then(|entry| i32::read_from_prefix(entry).ok()).map_or(0, |(line, _)| line);
        let next = (position as u32 + 1) * 8;
        (if position == 0 { 0 } else { next }..next + 8, line.into())
    });
    Some(Lines::new(spans, 0))
}

fn index_words(positions: usize) -> usize {
    match positions.checked_sub(DIRECT_POSITIONS) {
        Some(rest) => DIRECT_WORDS + rest.div_ceil(BLOCK_POSITIONS) * BLOCK_WORDS,
        None => positions.div_ceil(9),
    }
}

/// `before` is the count at the position before.
fn count_at(index: &[u64], position: usize, before: usize) -> usize {
    match position.checked_sub(DIRECT_POSITIONS) {
        None => (index[position / 9] >> (7 * (position % 9)) & 127) as usize,
        Some(rest) => {
            let word = DIRECT_WORDS + rest / BLOCK_POSITIONS * BLOCK_WORDS + 2 + rest % BLOCK_POSITIONS / 64;
            before + (index[word] >> (rest % 64) & 1) as usize
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use zerocopy::IntoBytes;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_position_has_the_line_of_the_last_entry_up_to_it(mut starts in prop::collection::vec(any::<bool>(), 1..1400)) {
            starts[0] = true;
            let counts: Vec<_> = starts.iter().scan(0, |count, &start| { *count += u64::from(start); Some(*count) }).collect();
            let mut index = vec![0u64; index_words(starts.len())];
            for (position, (&start, &count)) in starts.iter().zip(&counts).enumerate() {
                match position.checked_sub(54) {
                    None => index[position / 9] |= count << (position % 9 * 7),
                    Some(rest) => index[8 + rest / 512 * 2 + rest / 64] |= u64::from(start) << (rest % 64),
                }
            }
            let total = counts[counts.len() - 1];
            let layout = RubyLayout { body_line_count: 8, body_lines: 16, body_line_index: 24, line_bytes: 8, ..RubyLayout::default() };
            let body = [starts.len() as u64, total, 32, 32 + 8 * total].into_iter();
            let words: Vec<_> = body.chain((1..=total).map(|entry| entry * 10)).chain(index).collect();

            let lines = read(&words.as_bytes().to_vec(), &layout, 0).unwrap();
            for (next, count) in (8..).step_by(8).zip(counts) {
                prop_assert_eq!(lines.at(next), count as u32 * 10);
            }
            prop_assert_eq!(lines.at(starts.len() as u32 * 8 + 8), 0);
        }
    }
}
