//! The parts of a process's memory, or of a file, that have been recorded.

use std::ops::Range;
use std::sync::Arc;

use crate::Source;

/// Sorted runs that do not overlap.
#[derive(Clone, Default)]
pub struct Sparse(Vec<(Range<u64>, Content)>);

#[derive(Clone)]
enum Content {
    /// The process could not be read there.
    Fault,
    /// What was there makes no difference to the stacks.
    Zeros,
    /// From this offset in the buffer.
    Bytes(Arc<[u8]>, usize),
}

impl Sparse {
    const PAGE_BYTES: u64 = 4096;

    /// Copies these ranges of a source.
    pub fn copy(mut ranges: Vec<Range<u64>>, source: &dyn Source) -> Self {
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, last| {
            (next.start <= last.end).then(|| last.end = last.end.max(next.end)).is_some()
        });
        let mut runs = Vec::new();
        for Range { mut start, end } in ranges {
            while start < end {
                let mut bytes = vec![0; (end - start) as usize];
                let count = source.read(start, &mut bytes).expect("a live source lacks nothing");
                let run = match count {
                    0 => (start..end.min((start | (Self::PAGE_BYTES - 1)).saturating_add(1)), Content::Fault),
                    _ => (start..start + count as u64, Content::Bytes(bytes[..count].into(), 0)),
                };
                start = run.0.end;
                runs.push(run);
            }
        }
        Self(runs)
    }

    /// The runs that have bytes of their own.
    pub fn runs(&self) -> impl Iterator<Item = (Range<u64>, &[u8])> {
        self.0.iter().filter_map(|(range, content)| match content {
            Content::Bytes(bytes, offset) => {
                Some((range.clone(), &bytes[*offset..][..(range.end - range.start) as usize]))
            }
            _ => None,
        })
    }

    /// `part` must lie within one of [`Self::runs`].
    pub fn blank(&mut self, part: Range<u64>) {
        let index = self.0.partition_point(|(run, _)| run.end <= part.start);
        let (run, Content::Bytes(bytes, offset)) = self.0[index].clone() else {
            panic!("{part:?} has no bytes")
        };
        let after = Content::Bytes(Arc::clone(&bytes), offset + (part.end - run.start) as usize);
        let pieces = [
            (run.start..part.start, Content::Bytes(bytes, offset)),
            (part.clone(), Content::Zeros),
            (part.end..run.end, after),
        ];
        self.0.splice(index..=index, pieces.into_iter().filter(|(range, _)| !range.is_empty()));
    }

    /// The count of runs. Then for each the gap before it, its length, a letter for its kind, and its bytes.
    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        out.extend((self.0.len() as u64).to_le_bytes());
        let mut end = 0;
        for (range, content) in &self.0 {
            let length = range.end - range.start;
            out.extend(
                [range.start - std::mem::replace(&mut end, range.end), length]
                    .map(u64::to_le_bytes)
                    .as_flattened(),
            );
            match content {
                Content::Fault => out.push(b'F'),
                Content::Zeros => out.push(b'Z'),
                Content::Bytes(bytes, offset) => {
                    out.extend([b"B", &bytes[*offset..][..length as usize]].concat())
                }
            }
        }
    }

    pub(crate) fn parse(input: &mut &[u8]) -> Option<Self> {
        let word = |input: &mut &[u8]| Some(u64::from_le_bytes(input.split_off(..8)?.try_into().ok()?));
        let (count, mut end) = (word(input)?, 0);
        let run = |_| {
            let (start, length) = (end + word(input)?, word(input)?);
            end = start + length;
            let content = match input.split_off_first()? {
                b'F' => Content::Fault,
                b'Z' => Content::Zeros,
                _ => Content::Bytes(input.split_off(..length as usize)?.into(), 0),
            };
            Some((start..end, content))
        };
        (0..count).map(run).collect::<Option<_>>().map(Self)
    }
}

impl Source for Sparse {
    fn read(&self, start: u64, out: &mut [u8]) -> Option<usize> {
        let mut runs = self.0[self.0.partition_point(|(run, _)| run.end <= start)..].iter();
        let mut done = 0;
        while done < out.len() {
            let at = start + done as u64;
            let (run, content) = runs.next().filter(|(run, _)| run.contains(&at))?;
            let length = (out.len() - done).min((run.end - at) as usize);
            let part = &mut out[done..done + length];
            match content {
                Content::Fault => break,
                Content::Zeros => part.fill(0),
                Content::Bytes(bytes, offset) => {
                    part.copy_from_slice(&bytes[offset + (at - run.start) as usize..][..length])
                }
            }
            done += length;
        }
        Some(done)
    }
}
