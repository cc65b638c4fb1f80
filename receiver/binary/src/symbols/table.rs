//! A compact index of a file's function symbols. The names stay in the file.

use std::io::Read;
use std::num::NonZeroUsize;
use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{self, Sym64};
use stacktap_memory::Share;
use xz4rust::{XzDecoder, XzReader};

use super::plt;
use crate::elf::Elf;
use crate::error::{Error, Result};
use crate::executable::Executable;
use crate::io::{Reader, Region};
use crate::machine::IS_ARM64;

const MAX_SYMBOL_BYTES: u64 = 384 << 20;
const MAX_MINI_DEBUG_BYTES: u64 = 64 << 20;
/// A symbol without a size is taken to reach the next one, but no further than this.
const MAX_UNSIZED_BYTES: u32 = 4096;
/// More names for one address are not compared.
const MAX_ALIASES: usize = 8;

/// How much of a file's code its symbols cover. A richer table replaces a poorer one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Richness {
    Exported,
    MiniDebugInfo,
    Full,
}

pub(super) struct SymbolTable {
    pub richness: Richness,
    /// What symbols count from.
    base: u64,
    /// The first list that knows an address names it.
    lists: Vec<SymbolList>,
}

pub(super) struct SymbolList {
    /// Sorted.
    pub symbols: Box<[Symbol]>,
    pub names: Region,
    pub suffix: &'static str,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Symbol {
    pub start: u32,
    /// With [`GUESSED`] set if the file gave none.
    pub size: u32,
    pub name: u32,
}

const GUESSED: u32 = 1 << 31;

impl Symbol {
    fn length(&self) -> u32 {
        self.size & !GUESSED
    }

    fn is_guessed(&self) -> bool {
        self.size & GUESSED != 0
    }
}

impl Richness {
    pub fn of(executable: &Executable, debug: Option<&Elf>) -> Self {
        if [&executable.elf].into_iter().chain(debug).any(|file| file.section(".symtab").is_some()) {
            Self::Full
        } else if executable.elf.section(".gnu_debugdata").is_some() {
            Self::MiniDebugInfo
        } else {
            Self::Exported
        }
    }
}

impl SymbolTable {
    /// A part that cannot be read is counted and left out. Only a stall is an error.
    pub fn build(executable: &Executable, debug: Option<&Elf>) -> Result<Self> {
        let (elf, code) = (&executable.elf, executable.code());
        let mut lists = Vec::new();
        for file in debug.into_iter().chain([elf]) {
            if lists.is_empty() {
                lists.extend(
                    executable.tolerate(SymbolList::read(file, ".symtab", ".strtab", &code))?.flatten(),
                );
            }
        }
        if lists.is_empty() {
            let mini = mini_debug_info(elf).and_then(|file| {
                file.map(|file| SymbolList::read(&file, ".symtab", ".strtab", &code)).transpose()
            });
            lists.extend(executable.tolerate(mini)?.flatten().flatten());
        }
        // A `.symtab` may have been thinned, so the exported symbols back it up.
        let exported = executable.tolerate(SymbolList::read(elf, ".dynsym", ".dynstr", &code))?.flatten();
        lists.extend(exported.map(|exported| exported.without(lists.first())));
        let stubs = executable.tolerate(plt::stubs(elf, &code, &lists))?.unwrap_or_default();
        lists.splice(0..0, stubs);
        Ok(Self { richness: Richness::of(executable, debug), base: code.start, lists })
    }

    pub fn size_bytes(&self) -> usize {
        let list_bytes = |list: &SymbolList| size_of_val(&*list.symbols) + list.names.resident_bytes();
        512 + self.lists.iter().map(list_bytes).sum::<usize>()
    }

    pub fn is_unchanged(&self) -> bool {
        self.lists.iter().all(|list| list.names.is_unchanged())
    }

    pub fn reader(&self) -> SymbolReader<'_> {
        SymbolReader {
            base: self.base,
            lists: self.lists.iter().map(|list| (list, Reader::new(&list.names))).collect(),
        }
    }
}

impl SymbolList {
    fn read(file: &Elf, symbols: &str, names: &str, code: &Range<u64>) -> Result<Option<Self>> {
        let (Some(section), Some(names)) = (file.section(symbols), file.section(names)) else {
            return Ok(None);
        };
        let entries = file.raw_data(section)?;
        if entries.len() > MAX_SYMBOL_BYTES {
            return Err(Error::TooLarge("symbol table"));
        }
        let (mut symbols, max_symbols) = (Vec::new(), Share::Symbols.bytes() / size_of::<Symbol>());
        entries.for_each(|entry: Sym64<LE>| {
            let (address, name) = (entry.st_value.get(LE), entry.st_name.get(LE));
            let is_code = [elf::STT_FUNC, elf::STT_GNU_IFUNC, elf::STT_NOTYPE].contains(&entry.st_type());
            let is_defined = (1..elf::SHN_LORESERVE).contains(&entry.st_shndx.get(LE));
            // On arm64 these are `$x` and `$d`, which mark where code and data begin.
            let is_marker =
                IS_ARM64 && (entry.st_type(), entry.st_bind()) == (elf::STT_NOTYPE, elf::STB_LOCAL);
            if is_code
                && !is_marker
                && is_defined
                && name != 0
                && code.contains(&address)
                && symbols.len() <= max_symbols
            {
                let size = entry.st_size.get(LE).min(code.end - address) as u32;
                symbols.push(Symbol { start: (address - code.start) as u32, size, name });
            }
        })?;
        if symbols.len() > max_symbols {
            Share::Symbols.note_shedding();
            return Err(Error::TooLarge("for `memory_limit`, its symbol table is"));
        }
        symbols.sort_unstable_by_key(|symbol| (symbol.start, std::cmp::Reverse(symbol.size)));
        // Between two exported symbols lies other code, so there a missing size cannot be guessed.
        settle_sizes(&mut symbols, &*section.name == ".symtab");
        Ok(Some(Self { symbols: symbols.into(), names: file.raw_data(names)?, suffix: "" }))
    }

    /// Keeps the symbols that `other` has no word on.
    fn without(mut self, other: Option<&Self>) -> Self {
        let is_new = |symbol: &Symbol| {
            other.is_none_or(|other| other.aliases(symbol.start).iter().all(Symbol::is_guessed))
        };
        self.symbols = self.symbols.into_iter().filter(is_new).collect();
        self
    }

    /// The symbols that cover `offset`. They share a start.
    pub fn aliases(&self, offset: u32) -> &[Symbol] {
        let before = &self.symbols[..self.symbols.partition_point(|symbol| symbol.start <= offset)];
        let Some(last) = before.last().filter(|last| offset - last.start < last.length()) else { return &[] };
        let count =
            before.iter().rev().take(MAX_ALIASES).take_while(|symbol| symbol.start == last.start).count();
        &before[before.len() - count..]
    }
}

/// Drops labels inside functions, gives aliases one size, and sizes the symbols that have none.
fn settle_sizes(symbols: &mut Vec<Symbol>, may_guess: bool) {
    let mut function = Symbol { start: 0, size: 0, name: 0 };
    symbols.retain_mut(|symbol| {
        if symbol.start == function.start && function.size > 0 {
            symbol.size = function.size;
        } else if symbol.start - function.start < function.size {
            return false;
        } else if symbol.size > 0 {
            function = *symbol;
        }
        symbol.size > 0 || may_guess
    });
    let (mut current, mut next) = (u32::MAX, u32::MAX);
    for symbol in symbols.iter_mut().rev() {
        if symbol.start < current {
            (current, next) = (symbol.start, current);
        }
        if symbol.size == 0 {
            symbol.size = (next - symbol.start).min(MAX_UNSIZED_BYTES) | GUESSED;
        }
    }
}

/// The ELF file that `.gnu_debugdata` holds, compressed with xz.
fn mini_debug_info(elf: &Elf) -> Result<Option<Elf>> {
    let Some(section) = elf.section(".gnu_debugdata") else { return Ok(None) };
    let packed = std::io::Cursor::new(elf.load_section(section, MAX_MINI_DEBUG_BYTES)?);
    let decoder = XzDecoder::in_heap_with_alloc_dict_size(4096, MAX_MINI_DEBUG_BYTES as usize);
    // The decoder's dictionary fills up beside the image.
    let (mut image, limit) = (Vec::new(), MAX_MINI_DEBUG_BYTES.min(Share::Symbols.bytes() as u64 / 2));
    XzReader::new_with_buffer_size_and_decoder(packed, NonZeroUsize::MIN.saturating_add(8191), decoder)
        .take(limit + 1)
        .read_to_end(&mut image)?;
    if image.len() as u64 > limit {
        if limit < MAX_MINI_DEBUG_BYTES {
            Share::Symbols.note_shedding();
        }
        return Err(Error::TooLarge("MiniDebugInfo"));
    }
    image.shrink_to_fit();
    Elf::parse_with_sections(image.into()).map(Some)
}

pub(super) struct SymbolReader<'a> {
    base: u64,
    lists: Vec<(&'a SymbolList, Reader<'a>)>,
}

pub(super) struct Found {
    pub code: Range<u64>,
    /// The symbol has no size, so other code may begin before the address.
    pub is_guessed: bool,
    pub name: Vec<u8>,
    pub suffix: &'static str,
}

impl SymbolReader<'_> {
    pub fn find(&mut self, address: u64) -> Result<Option<Found>> {
        let Some(offset) = address.checked_sub(self.base).and_then(|offset| u32::try_from(offset).ok())
        else {
            return Ok(None);
        };
        let mut guess = None;
        for (list, reader) in &mut self.lists {
            let aliases = list.aliases(offset);
            let mut names = Vec::with_capacity(aliases.len());
            for alias in aliases {
                let unversioned = reader.string(alias.name.into())?.split(|&byte| byte == b'@').next();
                names.extend(unversioned.filter(|name| !name.is_empty()).map(<[u8]>::to_vec));
            }
            // The public name: `write`, not `__GI___libc_write`.
            let rank = |name: &[u8]| (name.iter().take_while(|&&byte| byte == b'_').count(), name.len());
            if let Some(name) = names.into_iter().min_by(|a, b| (rank(a), a).cmp(&(rank(b), b))) {
                let start = self.base + u64::from(aliases[0].start);
                let (code, is_guessed) =
                    (start..start + u64::from(aliases[0].length()), aliases[0].is_guessed());
                let found = Found { code, is_guessed, name, suffix: list.suffix };
                if !is_guessed {
                    return Ok(Some(found));
                }
                guess.get_or_insert(found);
            }
        }
        Ok(guess)
    }
}
