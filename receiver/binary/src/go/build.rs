//! How a Go program was built: by which release, and with which functions.

use std::ops::Range;

use memchr::memmem::Finder;

use super::GoReader;
use crate::executable::Executable;

const BUILD_INFO_MAGIC: &[u8] = b"\xff Go buildinf:";
/// From Go 1.18 the version follows the header, after its length.
const VERSION_AT: usize = 32;
const MAX_NAME_BYTES: u64 = 256 << 20;

impl Executable {
    /// Such as `go1.26.8`.
    pub fn go_version(&self) -> Option<String> {
        let info = self.bytes_at(self.elf.section(".go.buildinfo")?.addresses.start, VERSION_AT + 128)?;
        let (&length, text) =
            info.get(VERSION_AT..).filter(|_| info.starts_with(BUILD_INFO_MAGIC))?.split_first()?;
        Some(stacktap_model::clean_text(text.get(..length.into())?))
    }

    /// The 26 of `go1.26.8`.
    pub fn go_release(&self) -> Option<u32> {
        release_of(&self.go_version()?)
    }

    /// The addresses of the code that Go's own tools made.
    pub fn go_code(&self) -> Option<Range<u64>> {
        Some(self.go.as_ref()?.code.clone())
    }

    /// The code of the functions with these names.
    pub fn go_functions<const N: usize>(&self, names: [&str; N]) -> [Option<Range<u64>>; N] {
        let mut found = [const { None }; N];
        let (Some(mut reader), mut position) = (self.go.as_ref().map(GoReader::new), 0) else { return found };
        while found.contains(&None)
            && let Ok(Some(function)) = reader.function(position)
            && let Ok(name) = reader.name(&function)
        {
            if let Some(index) = names.iter().position(|wanted| wanted.as_bytes() == name) {
                found[index] = Some(function.code).filter(|code| !code.is_empty());
            }
            position += 1;
        }
        found
    }

    /// Whether the linker has kept a function whose name ends with `name`.
    pub fn has_go_function(&self, name: &str) -> bool {
        let Some(go) = &self.go else { return false };
        let needle = format!("{name}\0");
        let (finder, mut window, mut is_found) = (Finder::new(&needle), Vec::new(), false);
        // The table of units comes next after the names.
        let names = go.names.slice(0, go.names.len().saturating_sub(go.units.len()).min(MAX_NAME_BYTES));
        let searched = names.and_then(|names| {
            names.for_each_block(1, |block| {
                window.drain(..window.len().saturating_sub(needle.len()));
                window.extend_from_slice(block);
                is_found = is_found || finder.find(&window).is_some();
            })
        });
        searched.is_ok() && is_found
    }
}

fn release_of(version: &str) -> Option<u32> {
    version.strip_prefix("go1.")?.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_release_is_read_whatever_follows_it() {
        let versions = ["go1.23.4 X:boringcrypto", "go1.24rc1", "go1.", "devel +abc"];
        assert_eq!(versions.map(super::release_of), [Some(23), Some(24), None, None]);
    }
}
