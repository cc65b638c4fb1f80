//! The index of a perf map: lines of `START SIZE NAME`, in which any JIT may name its code.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;

/// A longer line names nothing.
pub const MAX_LINE_BYTES: usize = 4096;
const MAX_CODE_BYTES: u64 = 256 << 20;
/// Beyond this, all code counts as replaced.
const MAX_REPLACED: usize = 1024;
const ALL_CODE: Range<u64> = 0..u64::MAX;

/// Where a line is in the file. The names stay there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PerfMapLine {
    pub offset: u32,
    pub length: u16,
    checksum: u16,
}

impl PerfMapLine {
    /// The file may have been written anew since the line was taken in.
    pub fn is(&self, bytes: &[u8]) -> bool {
        checksum(bytes) == self.checksum && bytes.ends_with(b"\n")
    }
}

fn checksum(line: &[u8]) -> u16 {
    let mut hasher = DefaultHasher::new();
    hasher.write(line);
    hasher.finish() as u16
}

#[derive(Default)]
pub struct PerfMapIndex {
    /// By the start of the code, with its size. No two overlap.
    entries: BTreeMap<u64, (u32, PerfMapLine)>,
    /// Up to here the file has been taken in.
    pub consumed: u32,
    pub bad_lines: u64,
    is_in_long_line: bool,
    /// The code that lines have displaced since [`Self::settle`].
    replaced: Vec<Range<u64>>,
}

/// The code's start and size, and its name.
pub fn parse_perf_map_line(line: &[u8]) -> Option<(u64, u32, &[u8])> {
    let mut fields = line.splitn(3, |&byte| byte == b' ');
    let mut number = || {
        let text = str::from_utf8(fields.next()?).ok()?;
        u64::from_str_radix(text.strip_prefix("0x").unwrap_or(text), 16).ok()
    };
    let (start, size) = (number()?, number().filter(|&size| size <= MAX_CODE_BYTES)?);
    let name = fields.next().map(<[u8]>::trim_ascii).filter(|name| !name.is_empty() && !name.contains(&0))?;
    start.checked_add(size).map(|_| (start, size as u32, name))
}

impl PerfMapIndex {
    pub const ENTRY_BYTES: usize = 40;

    /// An empty index, for a file that takes the place of this one's.
    pub fn successor(&self) -> Self {
        let has_had_code = !self.entries.is_empty() || !self.replaced.is_empty();
        Self { replaced: Vec::from_iter(has_had_code.then_some(ALL_CODE)), ..Self::default() }
    }

    /// Leaves out the start of the file, and the rest of a line that begins there.
    pub fn skip(&mut self, length: u32, is_in_line: bool) {
        (self.consumed, self.is_in_long_line) = (length, is_in_line);
    }

    /// Whether other code has had this address since [`Self::settle`]. A map does not say until when.
    pub fn was_replaced(&self, address: u64) -> bool {
        self.replaced.iter().any(|code| code.contains(&address))
    }

    pub fn settle(&mut self) {
        self.replaced = Vec::new();
    }

    /// Takes in the whole lines of `bytes`, which are the file's from `consumed` on.
    pub fn extend(&mut self, bytes: &[u8]) {
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            let (is_whole, is_long) =
                (line.ends_with(b"\n"), self.is_in_long_line || line.len() > MAX_LINE_BYTES);
            if !is_whole && !is_long {
                return;
            }
            let place =
                PerfMapLine { offset: self.consumed, length: line.len() as u16, checksum: checksum(line) };
            let code = parse_perf_map_line(line).filter(|&(_, size, _)| size > 0 && !self.is_in_long_line);
            if let Some((start, size, _)) = code {
                self.forget(start, size);
                self.entries.extend((!is_long).then_some((start, (size, place))));
            }
            let is_bad = is_long || (code.is_none() && parse_perf_map_line(line).is_none());
            self.bad_lines += u64::from(is_bad && is_whole && !line.trim_ascii().is_empty());
            self.is_in_long_line = !is_whole;
            self.consumed = self.consumed.saturating_add(line.len() as u32);
        }
    }

    /// New code proves that all it touches is gone.
    fn forget(&mut self, start: u64, size: u32) {
        while let Some((&other, &(other_size, _))) = self
            .last_before(start + u64::from(size))
            .filter(|&(other, entry)| other + u64::from(entry.0) > start)
        {
            self.entries.remove(&other);
            if self.replaced.len() == MAX_REPLACED {
                self.replaced = vec![ALL_CODE];
            } else if self.replaced.first() != Some(&ALL_CODE) {
                self.replaced.push(other..other + u64::from(other_size));
            }
        }
    }

    fn last_before(&self, address: u64) -> Option<(&u64, &(u32, PerfMapLine))> {
        self.entries.range(..address).next_back()
    }

    /// The start of the code at an address, and its line.
    pub fn find(&self, address: u64) -> Option<(u64, PerfMapLine)> {
        let (&start, &(size, line)) = self.last_before(address.checked_add(1)?)?;
        (address - start < size.into()).then_some((start, line))
    }

    pub fn size_bytes(&self) -> usize {
        self.entries.len() * Self::ENTRY_BYTES + self.replaced.capacity() * size_of::<Range<u64>>()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn name_at<'a>(index: &PerfMapIndex, file: &'a [u8], address: u64) -> Option<&'a [u8]> {
        let (_, line) = index.find(address)?;
        Some(parse_perf_map_line(&file[line.offset as usize..][..line.length.into()])?.2)
    }

    #[test]
    fn good_lines_are_used_and_bad_ones_skipped() {
        let long = format!("3000 10 old\n3000 10 {}\n", "x".repeat(MAX_LINE_BYTES));
        let file = format!("0x1000 0x10 a b\r\nnonsense\n2000 10\n{long}ffffffffffffffff 2 c\n4000 10 half");
        let mut index = PerfMapIndex::default();
        index.extend(file.as_bytes());
        let names =
            [0x100f, 0x1010, 0x2000, 0x3000, 0x4000].map(|address| name_at(&index, file.as_bytes(), address));
        assert_eq!((names, index.bad_lines), ([Some(&b"a b"[..]), None, None, None, None], 4));
    }

    #[test]
    fn all_of_displaced_code_is_in_doubt_until_it_is_settled() {
        let mut index = PerfMapIndex::default();
        index.extend(b"1000 100 old\n2000 10 other\n1000 10 new\n1050 10 newer\n");
        let doubts =
            |index: &PerfMapIndex| [0x1000, 0x1050, 0x2000].map(|address| index.was_replaced(address));
        assert_eq!(doubts(&index), [true, true, false]);
        index.settle();
        assert_eq!([doubts(&index), doubts(&index.successor())], [[false; 3], [true; 3]]);
        index.extend("3000 10 again\n".repeat(3 * MAX_REPLACED).as_bytes());
        assert!(doubts(&index) == [true; 3] && index.replaced.len() == 1);
    }

    #[test]
    fn fuzz_perf_maps() {
        stacktap_fuzz::run("perf_maps", &["1000 10 first\n0x1008 0x20 second rule\n2000 1 half"], |file| {
            let mut index = PerfMapIndex::default();
            for end in (0..file.len()).step_by(7).chain([file.len()]) {
                index.extend(&file[index.consumed as usize..end]);
            }
            assert!(index.entries.keys().all(|&start| name_at(&index, file, start).is_some()));
            index.size_bytes() > 0
        });
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_latest_line_wins_however_the_file_arrives(lines in prop::collection::vec((0..90u64, 1..10u64), 1..30), step in 1..40usize) {
            let (mut file, mut expected) = (String::new(), [None; 100]);
            for (number, &(start, size)) in lines.iter().enumerate() {
                file += &format!("{start:x} {size:x} f{number}\n");
                let span = start as usize..(start + size) as usize;
                let displaced = expected[span.clone()].to_vec();
                expected.iter_mut().filter(|owner| displaced.contains(owner)).for_each(|owner| *owner = None);
                expected[span].fill(Some(number));
            }
            let mut index = PerfMapIndex::default();
            for end in (0..file.len()).step_by(step).chain([file.len()]) {
                index.extend(&file.as_bytes()[index.consumed as usize..end]);
            }
            for (expected, address) in expected.into_iter().zip(0..) {
                let expected = expected.map(|number| format!("f{number}"));
                prop_assert_eq!(name_at(&index, file.as_bytes(), address), expected.as_ref().map(String::as_bytes));
            }
        }
    }
}
