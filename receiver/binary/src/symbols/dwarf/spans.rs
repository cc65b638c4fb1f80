//! Values by ranges of addresses.

use std::ops::Range;

/// Ranges seldom overlap: where the linker has merged equal functions, and where a unit claims its gaps.
const MAX_OVERLAPS: usize = 16;

pub(super) struct Spans<T>(Box<[(Range<u64>, T)]>);

impl<T> Spans<T> {
    pub fn new(mut spans: Vec<(Range<u64>, T)>) -> Self {
        // The linker leaves the code that it has dropped at address 0.
        spans.retain(|(range, _)| range.start != 0 && !range.is_empty());
        spans.sort_by_key(|(range, _)| range.start);
        Self(spans.into())
    }

    pub fn at(&self, address: u64) -> Option<&T> {
        let earlier = &self.0[..self.0.partition_point(|(range, _)| range.start <= address)];
        let mut nearest = earlier.iter().rev().take(MAX_OVERLAPS);
        nearest.find(|(range, _)| range.contains(&address)).map(|(_, value)| value)
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|(range, _)| range.clone())
    }

    pub fn size_bytes(&self) -> usize {
        size_of_val(&*self.0)
    }
}

impl<T> Default for Spans<T> {
    fn default() -> Self {
        Self(Box::default())
    }
}
