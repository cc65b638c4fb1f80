//! Reads the list of ELF objects that a compiler keeps in memory for debuggers.

use std::ops::Range;

use object::elf::{self, FileHeader64, SectionHeader64, Sym64};
use object::{LittleEndian as LE, Pod};
use stacktap_binary::Demangle;

use crate::common::memory::{Cached, MAX_TEXT_BYTES, Memory, PAGE_BYTES};

const VERSION: u32 = 1;
const MAX_OBJECTS: usize = 4096;
/// Bounds the headers and the symbols that one search reads.
const MAX_SEARCHED_BYTES: u64 = 16 << 20;
/// In an entry of the list, which begins with the address of the next.
const ENTRY_OBJECT: u32 = 16;

/// The list's first entry, and its latest change.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Descriptor {
    action: u32,
    changed: u64,
    first: u64,
}

impl Descriptor {
    pub fn read(memory: &impl Memory, address: u64) -> Option<Self> {
        let [head, changed, first] = memory.words(address, 3).try_into().ok()?;
        Some(if head as u32 == VERSION && !is_for_plug_in(memory, first) {
            Self { action: (head >> 32) as u32, changed, first }
        } else {
            Self::default()
        })
    }

    pub fn is_empty(self) -> bool {
        self.first == 0
    }

    /// The name of the function at `address`, if there is one, and the addresses that have the same answer.
    pub fn function_at(self, memory: &impl Memory, address: u64) -> (Range<u64>, Option<Box<str>>) {
        let entries =
            std::iter::successors(Some(self.first), |&entry| memory.word(entry, 0).filter(|&next| next != 0));
        let page = address / PAGE_BYTES * PAGE_BYTES;
        let mut search = Search {
            memory,
            address,
            vacant: page..page.saturating_add(PAGE_BYTES),
            bytes_left: MAX_SEARCHED_BYTES,
        };
        let found =
            entries.take(MAX_OBJECTS).find_map(|entry| search.in_object(memory.word(entry, ENTRY_OBJECT)?));
        found.map_or((search.vacant, None), |(code, name)| (code, Some(name)))
    }
}

/// Whether a list has a format of its compiler's own. Erlang's is such, and is long: searching it for each new
/// address would cost more than all else.
fn is_for_plug_in(memory: &impl Memory, first: u64) -> bool {
    let memory = Cached::new(memory);
    let magic = || memory.bytes(memory.word(first, ENTRY_OBJECT)?, elf::ELFMAG.len() as u64);
    first != 0 && magic().is_some_and(|magic| magic != elf::ELFMAG)
}

struct Search<'a, M> {
    memory: &'a M,
    address: u64,
    /// Around the address, with no object's code in it.
    vacant: Range<u64>,
    bytes_left: u64,
}

impl<M: Memory> Search<'_, M> {
    fn table<T: Pod>(&mut self, object: u64, offset: u64, bytes: u64) -> Option<Vec<T>> {
        self.bytes_left = self.bytes_left.checked_sub(bytes)?;
        let bytes = self.memory.bytes(object.checked_add(offset)?, bytes)?;
        Some(object::slice_from_all_bytes(&bytes).ok()?.to_vec())
    }

    /// The compiler has written the address at which it has loaded each section into that section's header.
    fn in_object(&mut self, object: u64) -> Option<(Range<u64>, Box<str>)> {
        let header: FileHeader64<LE> = self.table(object, 0, size_of::<FileHeader64<LE>>() as u64)?.pop()?;
        (header.e_ident.magic == elf::ELFMAG).then_some(())?;
        let bytes = u64::from(header.e_shnum.get(LE)) * size_of::<SectionHeader64<LE>>() as u64;
        let sections: Vec<SectionHeader64<LE>> = self.table(object, header.e_shoff.get(LE), bytes)?;
        let index = sections.iter().position(|section| self.holds_address(section))?;
        let base = if header.e_type.get(LE) == elf::ET_REL { sections[index].sh_addr.get(LE) } else { 0 };

        let table = sections.iter().find(|section| section.sh_type.get(LE) == elf::SHT_SYMTAB)?;
        let symbols: Vec<Sym64<LE>> = self.table(object, table.sh_offset.get(LE), table.sh_size.get(LE))?;
        let (code, symbol) = symbols.iter().find_map(|symbol| {
            let start = base.checked_add(symbol.st_value.get(LE))?;
            let code = start..start.checked_add(symbol.st_size.get(LE))?;
            (usize::from(symbol.st_shndx.get(LE)) == index && code.contains(&self.address))
                .then_some((code, symbol))
        })?;
        let names = sections.get(table.sh_link.get(LE) as usize)?.sh_offset.get(LE);
        let name = object.checked_add(names)?.checked_add(symbol.st_name.get(LE).into())?;
        Some((code, readable(&self.memory.c_string(name, MAX_TEXT_BYTES as usize)?)))
    }

    fn holds_address(&mut self, section: &SectionHeader64<LE>) -> bool {
        let start = section.sh_addr.get(LE);
        let end = start.saturating_add(section.sh_size.get(LE));
        if section.sh_flags.get(LE) & u64::from(elf::SHF_EXECINSTR) == 0 {
            return false;
        }
        self.vacant = match self.address {
            address if end <= address => self.vacant.start.max(end)..self.vacant.end,
            address if address < start => self.vacant.start..self.vacant.end.min(start),
            address => address..address + 1,
        };
        (start..end).contains(&self.address)
    }
}

/// numba adds the number of the compilation and its flags as tags, which differ from one run to the next.
fn readable(symbol: &[u8]) -> Box<str> {
    let name = Demangle::Simplified.name(symbol);
    let mut parts = name.split("[abi:");
    let first = parts.next();
    first
        .into_iter()
        .chain(parts.map(|part| part.split_once(']').map_or("", |(_, rest)| rest)))
        .collect::<String>()
        .into()
}

#[cfg(test)]
mod tests {
    use stacktap_fuzz::Reads;

    use super::*;

    #[test]
    fn a_list_of_other_objects_than_elf_counts_as_empty() {
        let is_empty = [b"\x7fELF", b"\x01\0\0\0"].map(|magic| {
            let mut memory = vec![0; 0x1000];
            for (address, word) in
                [(0, VERSION.into()), (16, 0x400), (0x400 + ENTRY_OBJECT as usize, 0x800u64)]
            {
                memory[address..][..8].copy_from_slice(&word.to_le_bytes());
            }
            memory[0x800..][..4].copy_from_slice(magic);
            Descriptor::read(&memory, 0).unwrap().is_empty()
        });
        assert_eq!(is_empty, [false, true]);
    }

    #[test]
    fn a_name_of_numbas_is_the_same_in_every_run() {
        assert_eq!(
            &*readable(b"_ZN8__main__5totalB2v1B12c8tJTIeFIjxBE5ArrayIdLi1E1C7mutable7alignedE"),
            "__main__::total"
        );
        assert_eq!(&*readable(b"NRT_decref"), "NRT_decref");
    }

    /// The answers to the reads of a list with one object, which has one function at [`Reads::POINTER`].
    fn one_function() -> Vec<u8> {
        let (magic, code) = (u64::from(u32::from_le_bytes(elf::ELFMAG)), u64::from(elf::SHF_EXECINSTR));
        let symbol_table = u64::from(elf::SHT_SYMTAB) << 32;
        let reads: [&[u64]; 5] = [
            &[0],
            &[Reads::POINTER],
            &[magic, 0, 0, 0, 0, 0, 0, 2 << 32],
            &[[0, code, Reads::POINTER, 0, 64, 0, 0, 0], [symbol_table, 0, 0, 0, 24, 0, 0, 0]].concat(),
            &[0, Reads::POINTER, 64],
        ];
        let structs = reads.iter().flat_map(|words| Reads::answer(object::bytes_of_slice(words)));
        structs.chain(Reads::answer(&b"mix\0".repeat(256))).collect()
    }

    #[test]
    fn fuzz_gdb_jit_memory() {
        stacktap_fuzz::run("gdb_jit_memory", &[one_function()], |input| {
            let descriptor = Descriptor { first: Reads::POINTER, ..Descriptor::default() };
            let (code, name) = descriptor.function_at(&Reads::new(input), Reads::POINTER);
            assert!(code.contains(&Reads::POINTER));
            name.is_some()
        });
    }
}
