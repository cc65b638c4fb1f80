//! How a Go program was built: by which release, and with which functions.

use std::ops::Range;

use memchr::memmem::Finder;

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

    /// The addresses of the code that Go's own tools made.
    pub fn go_code(&self) -> Option<Range<u64>> {
        Some(self.go.as_ref()?.code.clone())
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
