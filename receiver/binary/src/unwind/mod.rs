//! Unwind rows for a range of code, from the best source that describes each part of it.

mod call_frames;
mod dwarf_rules;
mod inferred;
mod omissions;
mod rule;

use std::ops::Range;

pub(crate) use call_frames::{CallFrames, Functions};
pub use rule::{Cfa, FrameRule, Rule, Saved};

use crate::error::Result;
use crate::executable::Executable;

/// Code without unwind information is read with this much context on each side: the next amount, for as long
/// as too much of it stays unknown. Some of OpenBLAS's functions are 100 KiB long.
const CONTEXT_BYTES: [u64; 3] = [8 << 10, 40 << 10, 200 << 10];
const TOLERATED_UNKNOWN_BYTES: u64 = 1 << 10;
/// The typical number of spans in a chunk of optimised code.
const USUAL_SPANS: usize = 1024;

/// A rule that holds from `address` to the next row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub address: u64,
    pub rule: Rule,
}

/// Rules for ranges of code, in any order.
pub(crate) type Spans = Vec<(Range<u64>, Rule)>;

/// Most spans are already in order, and a stable sort would allocate even then.
fn sort(spans: &mut Spans) {
    if !spans.is_sorted_by_key(|(span, _)| span.start) {
        spans.sort_by_key(|(span, _)| span.start);
    }
}

fn overlap(one: &Range<u64>, other: &Range<u64>) -> u64 {
    one.end.min(other.end).saturating_sub(one.start.max(other.start))
}

fn rows_of(mut spans: Spans, range: Range<u64>) -> Vec<Row> {
    sort(&mut spans);

    let mut rows = Vec::with_capacity(spans.len() + 1);
    rows.push(Row { address: range.start, rule: Rule::Unknown });
    for (span, rule) in spans.into_iter().take_while(|(span, _)| span.start < range.end) {
        let address = span.start.max(range.start);
        rows.pop_if(|last| last.address == address);
        if rows.last().is_none_or(|last| last.rule != rule) {
            rows.push(Row { address, rule });
        }
    }
    rows
}

/// Rows for `range`, from the instructions in `code`, which lies around it from `address` on and has no file.
pub fn infer_rows(code: &[u8], address: u64, range: Range<u64>) -> Vec<Row> {
    let mut spans = Spans::new();
    inferred::describe_code(code, address, 0, None, &mut spans);
    rows_of(spans, range)
}

impl Executable {
    /// Rows for `range`: the first is at its start, and no two neighbours are equal. Damage to
    /// the file is counted and worked around; the only error is a file system that has stalled.
    pub fn rows(&self, range: Range<u64>) -> Result<Vec<Row>> {
        let mut spans = self.spans(&range)?;
        // Only now, since the code around it is inferred with its help.
        if let Some(root) = self.root_code.get().filter(|root| overlap(root, &range) > 0) {
            let parts = |(span, rule): (Range<u64>, Rule)| {
                [(span.start..span.end.min(root.start), rule), (span.start.max(root.end)..span.end, rule)]
            };
            spans = spans.into_iter().flat_map(parts).filter(|(span, _)| !span.is_empty()).collect();
            spans.push((root.clone(), Rule::Root));
        }
        Ok(rows_of(spans, range))
    }

    fn spans(&self, range: &Range<u64>) -> Result<Spans> {
        let (mut spans, mut gaps) = self.described(range.clone())?;
        let (described, mut window) = (spans.len(), range.clone());
        for context in CONTEXT_BYTES {
            // Only a gap that goes on beyond the window needs more of it.
            let wider = range.start.saturating_sub(context)..range.end + context;
            let mut has_grown = false;
            if let Some(first) = gaps.first_mut().filter(|gap| gap.start == window.start) {
                let before = self.described(wider.start..window.start)?.1.pop();
                first.start =
                    before.filter(|gap| gap.end == first.start).map_or(first.start, |gap| gap.start);
                has_grown |= first.start < window.start;
            }
            if let Some(last) = gaps.last_mut().filter(|gap| gap.end == window.end) {
                let after = self.described(window.end..wider.end)?.1.into_iter().next();
                last.end = after.filter(|gap| gap.start == last.end).map_or(last.end, |gap| gap.end);
                has_grown |= last.end > window.end;
            }
            if !has_grown && window != *range {
                break;
            }
            window = wider;
            spans.truncate(described);
            self.infer(&gaps, &mut spans)?;
            let unknown = spans[described..].iter().filter(|(_, rule)| *rule == Rule::Unknown);
            if unknown.map(|(span, _)| overlap(span, range)).sum::<u64>() <= TOLERATED_UNKNOWN_BYTES {
                break;
            }
        }
        Ok(spans)
    }

    fn infer(&self, gaps: &[Range<u64>], spans: &mut Spans) -> Result<()> {
        if self.tolerate(inferred::describe(&self.elf, gaps, spans))?.is_none() {
            spans.extend(gaps.iter().map(|gap| (gap.clone(), Rule::Unknown)));
        }
        Ok(())
    }

    /// Returns the rules that the file's tables give for `range`, and the parts of it that they do not
    /// describe.
    fn described(&self, range: Range<u64>) -> Result<(Spans, Vec<Range<u64>>)> {
        let mut spans = Spans::new();
        let framed = self.framed_code.get().filter(|code| code.start < range.end && range.start < code.end);
        spans.extend(framed.map(|code| (code.clone(), Rule::GuessFramePointer)));
        if let Some(go) = &self.go {
            self.tolerate(go.describe(range.clone(), &mut spans))?;
        }
        let mut gaps = self.gaps(&range, &mut spans);
        for source in [Self::eh_frame, Self::debug_frame] {
            if let (Some(first), Some(last)) = (gaps.first(), gaps.last())
                && let Some(frames) = source(self)?
            {
                let mut found = Spans::with_capacity(USUAL_SPANS);
                self.tolerate(frames.describe(&self.elf, first.start..last.end, &mut found))?;
                let fills_gap = |span: &Range<u64>| {
                    gaps.get(gaps.partition_point(|gap| gap.end <= span.start))
                        .is_some_and(|gap| gap.start < span.end)
                };
                found.retain(|(span, _)| fills_gap(span));
                found.splice(0..0, spans);
                spans = found;
                gaps = self.gaps(&range, &mut spans);
            }
        }
        Ok((spans, gaps))
    }

    fn gaps(&self, range: &Range<u64>, spans: &mut Spans) -> Vec<Range<u64>> {
        sort(spans);
        let mut gaps = Vec::new();
        let mut covered = range.start;
        for segment in self.elf.code_segments() {
            let end = segment.addresses.end.min(range.end);
            covered = covered.max(segment.addresses.start);
            for span in spans.iter().map(|(span, _)| span.clone()).chain(std::iter::once(end..end)) {
                if covered < span.start.min(end) {
                    gaps.push(covered..span.start.min(end));
                }
                covered = covered.max(span.end.min(end));
            }
        }
        gaps
    }
}
