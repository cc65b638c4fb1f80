//! What a file says of a thread-local variable. What that means is up to the architecture.

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64};

use crate::error::Result;
use crate::executable::Executable;

const MAX_RELOCATIONS: usize = 64;

/// The template from which each thread's copy of a file's thread-local variables is made.
#[derive(Clone, Copy, Debug)]
pub struct ThreadBlock {
    pub address: u64,
    pub size: u64,
    pub align: u64,
}

/// A word that the dynamic linker fills in.
#[derive(Clone, Copy, Debug)]
pub struct Relocation {
    pub kind: u32,
    pub address: u64,
    pub addend: i64,
    /// If false, the relocation refers to an offset in the file's own block.
    pub has_symbol: bool,
}

#[derive(Debug, Default)]
pub struct ThreadVariable {
    /// The file's block and the variable's place in it, if this file defines it.
    pub definition: Option<(ThreadBlock, u64)>,
    /// Those that name the variable, then those for the block that defines it.
    pub relocations: Vec<Relocation>,
}

impl Executable {
    /// Only a program is searched for a variable that it does not export, and only relocations of
    /// the `kinds` are given.
    pub fn thread_variable(&self, name: &str, is_program: bool, kinds: &[u32]) -> ThreadVariable {
        let find = || {
            let exported = self.dynamic_symbol(name)?;
            let place = match exported {
                Some((_, place)) => place,
                None if is_program => self.symbols([name])[0].map(|symbol| symbol.address),
                None => None,
            };
            let block = place.and_then(|_| self.thread_block().transpose()).transpose()?;
            let definition = block.zip(place).filter(|&(block, place)| place < block.size);
            let wanted =
                |index| exported.is_some_and(|(own, _)| index == own || (index == 0 && definition.is_some()));
            let relocations = if exported.is_some() { self.relocations(kinds, wanted)? } else { Vec::new() };
            Ok(ThreadVariable { definition, relocations })
        };
        self.tolerate(find()).ok().flatten().unwrap_or_default()
    }

    fn thread_block(&self) -> Result<Option<ThreadBlock>> {
        let header: FileHeader64<LE> = self.elf.data.read(0)?;
        let bytes = u64::from(header.e_phnum.get(LE)) * size_of::<ProgramHeader64<LE>>() as u64;
        let mut block = None;
        self.elf.data.slice(header.e_phoff.get(LE), bytes)?.for_each(|segment: ProgramHeader64<LE>| {
            let (size, align) = (segment.p_memsz.get(LE), segment.p_align.get(LE).max(1));
            if segment.p_type.get(LE) == elf::PT_TLS && (size | align) >> 32 == 0 && align.is_power_of_two() {
                block = Some(ThreadBlock { address: segment.p_vaddr.get(LE), size, align });
            }
        })?;
        Ok(block)
    }

    fn relocations(&self, kinds: &[u32], is_wanted_symbol: impl Fn(u32) -> bool) -> Result<Vec<Relocation>> {
        let mut found = [Vec::new(), Vec::new()];
        self.for_each_relocation(|entry| {
            let (kind, symbol) = (entry.r_type(LE, false), entry.r_sym(LE, false));
            let list = &mut found[usize::from(symbol == 0)];
            if kinds.contains(&kind) && is_wanted_symbol(symbol) && list.len() < MAX_RELOCATIONS {
                let (address, addend) = (entry.r_offset.get(LE), entry.r_addend.get(LE));
                list.push(Relocation { kind, address, addend, has_symbol: symbol != 0 });
            }
        })?;
        Ok(found.concat())
    }
}
