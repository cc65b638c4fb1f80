//! A compact index of a file's function symbols. The names stay in the file, so an index holds no
//! file open, and serves any file that has the same symbols at the same places.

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

pub(super) struct SymbolTable {
    /// The address that the symbols' offsets count from.
    base: u64,
    /// The first list that knows an address names it.
    lists: Vec<SymbolList>,
}

pub(super) struct SymbolList {
    /// Sorted.
    pub symbols: Box<[Symbol]>,
    pub names: Names,
    pub suffix: &'static str,
}

/// The string table that a list's names are in.
#[derive(Clone)]
pub(super) enum Names {
    Own,
    OfDebugFile,
    Exported,
    InMemory(Region),
}

/// A file's string tables, in the order of [`Names`].
#[derive(Default)]
pub(super) struct Strings([Option<Region>; 3]);

/// All that a table is made from, as it was read.
#[derive(Hash)]
pub(super) struct RawSymbols {
    code: Range<u64>,
    own: Option<Vec<Symbol>>,
    of_debug_file: Option<Vec<Symbol>>,
    /// `.gnu_debugdata`, if there is no `.symtab`.
    packed: Option<Vec<u8>>,
    exported: Option<Vec<Symbol>>,
    stubs: plt::Stubs,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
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

impl Strings {
    /// Tables of up to `kept_bytes` are copied to memory.
    pub fn of(executable: &Executable, debug: Option<&Elf>, kept_bytes: u64) -> Self {
        let own = Some(&executable.elf);
        Self([(own, ".strtab"), (debug, ".strtab"), (own, ".dynstr")].map(|(file, name)| {
            let names = file?.raw_data(file?.section(name)?).ok()?;
            Some(names.read_all(kept_bytes, "string table").map_or(names, Region::from))
        }))
    }

    pub fn resident_bytes(&self) -> usize {
        self.0.iter().flatten().map(Region::resident_bytes).sum()
    }

    fn get<'a>(&'a self, names: &'a Names) -> Option<&'a Region> {
        match names {
            Names::Own => self.0[0].as_ref(),
            Names::OfDebugFile => self.0[1].as_ref(),
            Names::Exported => self.0[2].as_ref(),
            Names::InMemory(names) => Some(names),
        }
    }
}

impl RawSymbols {
    /// A part that cannot be read is counted and left out. Only a stall is an error.
    pub fn read(executable: &Executable, debug: Option<&Elf>) -> Result<Self> {
        let (elf, code) = (&executable.elf, executable.code());
        let read = |file, section| {
            Ok::<_, Error>(executable.tolerate(read_symbols(file, section, &code))?.flatten())
        };
        let own = read(elf, ".symtab")?;
        let of_debug_file = debug.map(|debug| read(debug, ".symtab")).transpose()?.flatten();
        let packed = elf.section(".gnu_debugdata").filter(|_| own.is_none() && of_debug_file.is_none());
        let packed = packed.map(|section| elf.load_section(section, MAX_MINI_DEBUG_BYTES)).transpose();
        Ok(Self {
            own,
            of_debug_file,
            packed: executable.tolerate(packed)?.flatten(),
            exported: read(elf, ".dynsym")?,
            stubs: executable.tolerate(plt::read(elf, &code))?.unwrap_or_default(),
            code,
        })
    }

    /// `executable` is only used to report damage.
    pub fn into_table(self, executable: &Executable) -> SymbolTable {
        let mini = self.packed.map(|packed| mini_debug_info(packed, &self.code)).transpose();
        let sources = [
            // The file's own names come first, since a debug file may be that of an earlier build.
            self.own.map(|symbols| (symbols, Names::Own)),
            self.of_debug_file.map(|symbols| (symbols, Names::OfDebugFile)),
            executable.tolerate(mini).ok().flatten().flatten().flatten(),
            // A `.symtab` may have been partly stripped, so the exported symbols are the fallback.
            self.exported.map(|symbols| (symbols, Names::Exported)),
        ];
        let mut lists = Vec::new();
        for (symbols, names) in sources.into_iter().flatten() {
            lists.push(SymbolList::new(symbols, names).without(lists.first()));
        }
        let stubs = self.stubs.into_lists(lists.first());
        lists.splice(0..0, stubs);
        SymbolTable { base: self.code.start, lists }
    }
}

impl SymbolTable {
    pub fn size_bytes(&self) -> usize {
        let list_bytes = |list: &SymbolList| {
            size_of_val(&*list.symbols)
                + Strings::default().get(&list.names).map_or(0, Region::resident_bytes)
        };
        512 + self.lists.iter().map(list_bytes).sum::<usize>()
    }

    pub fn reader<'a>(&'a self, strings: &'a Strings) -> SymbolReader<'a> {
        let lists = self.lists.iter().filter_map(|list| Some((list, Reader::new(strings.get(&list.names)?))));
        SymbolReader { base: self.base, lists: lists.collect() }
    }
}

fn read_symbols(file: &Elf, section: &str, code: &Range<u64>) -> Result<Option<Vec<Symbol>>> {
    let Some(section) = file.section(section) else { return Ok(None) };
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
        let is_marker = IS_ARM64 && (entry.st_type(), entry.st_bind()) == (elf::STT_NOTYPE, elf::STB_LOCAL);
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
    Ok(Some(symbols))
}

impl SymbolList {
    fn new(mut symbols: Vec<Symbol>, names: Names) -> Self {
        symbols.sort_unstable_by_key(|symbol| (symbol.start, std::cmp::Reverse(symbol.size)));
        // Between two exported symbols lies other code, so there a missing size cannot be guessed.
        settle_sizes(&mut symbols, !matches!(names, Names::Exported));
        Self { symbols: symbols.into(), names, suffix: "" }
    }

    /// Keeps only the symbols that `other` does not cover.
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

/// The symbols of the ELF file that `.gnu_debugdata` holds, compressed with xz.
fn mini_debug_info(packed: Vec<u8>, code: &Range<u64>) -> Result<Option<(Vec<Symbol>, Names)>> {
    let packed = std::io::Cursor::new(packed);
    let decoder = XzDecoder::in_heap_with_alloc_dict_size(4096, MAX_MINI_DEBUG_BYTES as usize);
    // The limit allows for the decoder's dictionary, which grows along with the decompressed image.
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
    let file = Elf::parse_with_sections(image.into())?;
    let names = file.section(".strtab").map(|names| file.raw_data(names)).transpose()?;
    Ok(read_symbols(&file, ".symtab", code)?.zip(names.map(Names::InMemory)))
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
