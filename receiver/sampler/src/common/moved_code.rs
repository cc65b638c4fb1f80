//! Recognises a file's code after a process has moved it to anonymous or huge pages.

use stacktap_binary::code_offset;
use stacktap_ebpf::Mmap;
use stacktap_host::ProcessMemory;

const HEADER_BYTES: usize = 4096;
const HUGE_PAGES: &[u8] = b"/anon_hugepage";

/// Is shown every mapping of a process, in order.
#[derive(Default)]
pub struct MovedCode {
    /// The start of the file whose mappings are going by, and where the last of those ends.
    file: Option<(Mmap, u64)>,
    /// The index of executable memory that has taken the place after that.
    suspect: Option<usize>,
    /// Each such index that the same file has followed, with the start of that file.
    found: Vec<(usize, Mmap)>,
}

impl MovedCode {
    /// `index` is its place in the list of code, if it has one.
    pub fn note(&mut self, mapping: &Mmap, index: Option<usize>) {
        let suspect = self.suspect.take();
        let is_anonymous = mapping.file.inode == 0 || mapping.path.starts_with(HUGE_PAGES);
        match self.file.as_mut().filter(|(_, end)| *end == mapping.start) {
            Some((first, end)) if first.file == mapping.file => {
                self.found.extend(suspect.map(|index| (index, first.clone())));
                *end = mapping.end;
            }
            Some((_, end)) if is_anonymous && index.is_some() => (self.suspect, *end) = (index, mapping.end),
            _ => {
                self.file =
                    (!is_anonymous && mapping.file_offset == 0).then(|| (mapping.clone(), mapping.end))
            }
        }
    }

    /// Gives each its file back, if the file's headers have code in that place.
    pub fn restore(self, memory: ProcessMemory, code: &mut [Mmap]) {
        for (index, first) in self.found {
            let (mut headers, start, end) = (vec![0; HEADER_BYTES], code[index].start, code[index].end);
            let length = memory.copy(first.start, &mut headers);
            headers.truncate(length);
            if let Some(file_offset) = code_offset(headers, start - first.start..end - first.start) {
                code[index] = Mmap { start, end, file_offset, ..first };
            }
        }
    }
}
