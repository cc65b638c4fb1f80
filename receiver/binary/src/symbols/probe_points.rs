//! The places in a file that a probe can be attached to.

use object::LittleEndian as LE;
use object::elf::{self, Sym64};
use stacktap_model::clean_text;

use super::Demangle;
use crate::elf::Elf;
use crate::error::Result;
use crate::executable::Executable;
use crate::io::Reader;

const MAX_NOTE_BYTES: u64 = 16 << 20;
const STATIC_PROBE_NOTE: u32 = 3;

pub struct FunctionEntry<'a> {
    pub symbol: &'a [u8],
    pub address: u64,
    pub file_offset: u64,
    /// The symbol is an indirect function's resolver, which runs once to choose the real function.
    pub is_indirect: bool,
}

/// One site of a USDT probe.
#[derive(Debug, PartialEq, Eq)]
pub struct StaticProbe {
    pub provider: String,
    pub name: String,
    pub address: u64,
    pub file_offset: u64,
    /// Its offset in the file, or 0.
    pub semaphore: u32,
    pub arguments: String,
}

impl FunctionEntry<'_> {
    pub fn name(&self, form: Demangle) -> Box<str> {
        form.function(self.symbol, "").0.name
    }
}

impl Executable {
    /// A function may come more than once, under one name or several.
    pub fn for_each_function(&self, mut visit: impl FnMut(FunctionEntry<'_>)) -> Result<()> {
        let tables = [
            (Some(&self.elf), [".dynsym", ".dynstr"]),
            (Some(&self.elf), [".symtab", ".strtab"]),
            (self.debug(), [".symtab", ".strtab"]),
        ];
        for (file, names) in tables {
            let Some((file, [Some(symbols), Some(strings)])) =
                file.map(|file| (file, names.map(|name| file.section(name))))
            else {
                continue;
            };
            let strings = file.raw_data(strings)?;
            let mut strings = Reader::new(&strings);
            file.raw_data(symbols)?.for_each(|entry: Sym64<LE>| {
                let address = entry.st_value.get(LE);
                if [elf::STT_FUNC, elf::STT_GNU_IFUNC].contains(&entry.st_type())
                    && entry.st_shndx.get(LE) != elf::SHN_UNDEF
                    && let Some(file_offset) = file_offset(&self.elf, address, true)
                    && let Some(symbol) = strings.string(entry.st_name.get(LE).into()).ok().and_then(|name| name.split(|&byte| byte == b'@').next())
                    // These are jumped to, or called by the function that they were split from.
                    && [&b".cold"[..], b".part."].iter().all(|part| memchr::memmem::find(symbol, part).is_none())
                {
                    visit(FunctionEntry { symbol, address, file_offset, is_indirect: entry.st_type() == elf::STT_GNU_IFUNC });
                }
            })?;
        }
        Ok(())
    }

    /// Where in the file the code at this address is.
    pub fn offset_of_code(&self, address: u64) -> Option<u64> {
        file_offset(&self.elf, address, true)
    }

    /// Whether it is a program that the dynamic linker starts.
    pub fn has_interpreter(&self) -> bool {
        self.elf.segments.iter().any(|segment| segment.kind == elf::PT_INTERP)
    }

    pub fn static_probes(&self) -> Result<Vec<StaticProbe>> {
        let Some(section) = self.elf.section(".note.stapsdt") else { return Ok(Vec::new()) };
        let base = self.elf.section(".stapsdt.base").map(|section| section.addresses.start);
        let notes = self.elf.load_section(section, MAX_NOTE_BYTES)?;
        Ok(parse_notes(&notes, base, |address, is_code| file_offset(&self.elf, address, is_code)))
    }
}

fn file_offset(file: &Elf, address: u64, is_code: bool) -> Option<u64> {
    let mut segments =
        file.segments.iter().filter(|segment| if is_code { segment.is_code } else { segment.is_writable });
    segments
        .find(|segment| segment.addresses.contains(&address))
        .map(|segment| segment.offset + (address - segment.addresses.start))
}

/// A note has three addresses: of the site, of `base` as it was linked, and of the semaphore. Then three texts.
fn parse_notes(
    mut notes: &[u8],
    base: Option<u64>,
    file_offset: impl Fn(u64, bool) -> Option<u64>,
) -> Vec<StaticProbe> {
    let mut next = || {
        let (header, rest) = notes.split_first_chunk::<12>()?;
        let [name_bytes, bytes, kind] =
            [0, 1, 2].map(|index| u32::from_le_bytes(header.as_chunks().0[index]));
        let (name, rest) = rest.split_at_checked((name_bytes as usize).next_multiple_of(4))?;
        let content = rest.get(..bytes as usize)?;
        notes = rest.get(content.len().next_multiple_of(4)..).unwrap_or_default();
        Some((name == b"stapsdt\0" && kind == STATIC_PROBE_NOTE).then_some(content))
    };
    let parse = |content: &[u8]| {
        let (addresses, texts) = content.split_first_chunk::<24>()?;
        let [site, linked_base, semaphore] =
            [0, 1, 2].map(|index| u64::from_le_bytes(addresses.as_chunks().0[index]));
        let moved =
            |address: u64| address.wrapping_add(base.map_or(0, |base| base.wrapping_sub(linked_base)));
        let mut texts = texts.split(|&byte| byte == 0).map(clean_text);
        Some(StaticProbe {
            provider: texts.next()?,
            name: texts.next()?,
            arguments: texts.next()?,
            address: moved(site),
            file_offset: file_offset(moved(site), true)?,
            semaphore: if semaphore == 0 {
                0
            } else {
                file_offset(moved(semaphore), false)?.try_into().ok()?
            },
        })
    };
    std::iter::from_fn(&mut next).flatten().filter_map(parse).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(64))]

        #[test]
        fn a_note_is_read_whatever_follows_it(name in "[a-z_]{1,9}", site in 100..900u64, tail: Vec<u8>) {
            let content = [&site.to_le_bytes()[..], &50u64.to_le_bytes(), &1000u64.to_le_bytes(), b"shop\0", name.as_bytes(), b"\08@%rax\0"].concat();
            let header = [8, content.len() as u32, 3].map(u32::to_le_bytes);
            let padding = vec![0; content.len().next_multiple_of(4) - content.len()];
            let notes = [header.as_flattened(), b"stapsdt\0", &content, &padding, &tail].concat();
            let expected = StaticProbe { provider: "shop".into(), name, address: site + 10, file_offset: site + 5, semaphore: 1005, arguments: "8@%rax".into() };
            prop_assert_eq!(&parse_notes(&notes, Some(60), |address, _| address.checked_sub(5))[0], &expected);
        }
    }
}
