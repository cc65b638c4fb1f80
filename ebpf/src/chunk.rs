//! The packed form of unwind rows. `c/base/tables.h` reads the same layout.

use hashbrown::HashMap;
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::{
    CHUNK_SHIFT, CHUNK_SPANS, ChunkHeader, OUTCOME_UNSUPPORTED_RULE, RULE_END, Rule, SPAN_SHIFT,
};

/// How much code one chunk describes.
pub const CHUNK_BYTES: u64 = 1 << CHUNK_SHIFT;

/// Keeps every position within 16 bits, even with a row for each byte.
const MAX_RULES: usize = 2048;
const USUAL_RULES: usize = 100;
const HEADER_WORDS: usize = size_of::<ChunkHeader>() / 4;
const RULE_WORDS: usize = size_of::<Rule>() / 4;

/// Packs rows that start at offset 0 and ascend strictly.
pub fn pack_chunk(rows: impl IntoIterator<Item = (u16, Rule)>) -> Vec<u32> {
    let rows = rows.into_iter();
    let mut words = vec![0; HEADER_WORDS];
    let mut positions = HashMap::with_capacity(USUAL_RULES);
    let mut packed_rows = Vec::with_capacity(rows.size_hint().0);
    for (offset, rule) in rows {
        // One number is hashed much faster than ten fields.
        let mut rule: u128 = zerocopy::transmute!(rule);
        if positions.len() >= MAX_RULES && !positions.contains_key(&rule) {
            let end =
                Rule { kind: RULE_END as u8, operand: OUTCOME_UNSUPPORTED_RULE as i8, ..Rule::default() };
            rule = zerocopy::transmute!(end);
        }
        let position = *positions.entry(rule).or_insert_with(|| {
            let rule_words: [u32; RULE_WORDS] = zerocopy::transmute!(rule);
            words.extend(rule_words);
            (words.len() - RULE_WORDS) as u32
        });
        packed_rows.push(u32::from(offset) << 16 | position);
    }

    let mut header = ChunkHeader::default();
    for span in 0..=CHUNK_SPANS {
        let started = packed_rows.partition_point(|row| row >> 16 <= span << SPAN_SHIFT);
        header.first_row[span as usize] = (words.len() + started - 1) as u16;
    }
    words[..HEADER_WORDS].as_mut_bytes().copy_from_slice(header.as_bytes());
    words.extend(packed_rows);
    words
}

/// A view of what [`pack_chunk`] made. Other words may follow it.
#[derive(Clone, Copy)]
pub struct Chunk<'a>(pub &'a [u32]);

impl Chunk<'_> {
    /// The rule for the code at `address`, of which only the offset in the chunk counts.
    pub fn rule(self, address: u64) -> Option<Rule> {
        let offset = (address % CHUNK_BYTES) as u32;
        let span = (offset >> SPAN_SHIFT) as usize;
        let (header, _) = ChunkHeader::ref_from_prefix(self.0.as_bytes()).ok()?;
        let rows =
            self.0.get(usize::from(header.first_row[span])..=usize::from(header.first_row[span + 1]))?;
        let row = rows[rows.partition_point(|row| row >> 16 <= offset).checked_sub(1)?];
        Some(Rule::read_from_prefix(self.0.get(row as u16 as usize..)?.as_bytes()).ok()?.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn rule(cfa_offset: i32) -> Rule {
        Rule { cfa_offset, kind: 1, ..Rule::default() }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_address_finds_its_row(
            mut rows in prop::collection::btree_map(0..CHUNK_BYTES as u16, 0..50i32, 0..2000),
            probes in prop::collection::vec(0..CHUNK_BYTES as u16, 200),
        ) {
            rows.entry(0).or_insert(8);
            let words = pack_chunk(rows.iter().map(|(&offset, &cfa)| (offset, rule(cfa))));
            for probe in probes.into_iter().chain(rows.keys().copied()) {
                let expected = rule(*rows.range(..=probe).next_back().unwrap().1);
                prop_assert_eq!(Chunk(&words).rule(probe.into()), Some(expected));
            }
        }
    }

    #[test]
    fn a_new_rule_for_every_byte_still_fits() {
        let words = pack_chunk((0..CHUNK_BYTES as u16).map(|offset| (offset, rule(offset.into()))));
        assert_eq!(Chunk(&words).rule(100), Some(rule(100)));
        assert_eq!(Chunk(&words).rule(CHUNK_BYTES - 1).unwrap().operand, OUTCOME_UNSUPPORTED_RULE as i8);
    }
}
