//! Symbols for the PLT stubs through which a file calls other files. No symbol table lists them.

use std::ops::Range;

use hashbrown::HashMap;
use object::LittleEndian as LE;
use object::elf::{Rela64, Sym64};

use super::table::{Names, Symbol, SymbolList};
use crate::arm64::{self, Instruction, Transfer};
use crate::elf::Elf;
use crate::error::Result;
use crate::io::Allowance;
use crate::machine::{INDIRECT, IS_ARM64, RELATIVE};
use crate::x86::{BOUND_PREFIX, END_BRANCH, JUMP_THROUGH_SLOT};

const MAX_PLT_BYTES: u64 = 16 << 20;
const MAX_RELOCATION_BYTES: u64 = 256 << 20;

#[derive(Default, Hash)]
pub(super) struct Stubs {
    sections: Vec<Symbol>,
    imported: Vec<Symbol>,
    /// The stubs of indirect functions, each with the offset of its resolver.
    indirect: Vec<(Symbol, u32)>,
}

pub(super) fn read(elf: &Elf, code: &Range<u64>) -> Result<Stubs> {
    let (mut by_slot, mut sections, mut allowances) = (HashMap::new(), Vec::new(), Vec::new());
    for section in [".plt", ".plt.sec", ".plt.got"].into_iter().filter_map(|name| elf.section(name)) {
        if code.contains(&section.addresses.start) && section.addresses.end <= code.end {
            let start = (section.addresses.start - code.start) as u32;
            let bytes = elf.load_section(section, MAX_PLT_BYTES)?;
            // A stub may be as short as 6 bytes, and the entries that track it take ten times that.
            allowances.push(Allowance::of(bytes.len() as u64 * 10, "table of stubs")?);
            let find = if IS_ARM64 { find_arm64_jumps } else { find_jumps };
            find(&bytes, section.addresses.start, &mut |slot, stub| {
                by_slot
                    .insert(slot, Symbol { start: start + stub.start, size: stub.end - stub.start, name: 0 });
            });
            sections.push(Symbol { start, size: bytes.len() as u32, name: 0 });
        }
    }

    let mut relocations = Vec::new();
    for section in [".rela.plt", ".rela.dyn"].into_iter().filter_map(|name| elf.section(name)) {
        let entries = elf.raw_data(section)?;
        if !by_slot.is_empty() && entries.len() <= MAX_RELOCATION_BYTES {
            entries.for_each(|entry: Rela64<LE>| {
                if entry.r_type(LE, false) != RELATIVE {
                    relocations.extend(by_slot.remove(&entry.r_offset.get(LE)).map(|stub| (stub, entry)));
                }
            })?;
        }
    }

    let (mut imported, mut indirect) = (Vec::new(), Vec::new());
    let dynamic_symbols = elf.section(".dynsym").map(|section| elf.raw_data(section)).transpose()?;
    let mut dynamic_symbols = dynamic_symbols.as_ref().map(crate::io::Reader::new);
    for (stub, relocation) in relocations {
        if relocation.r_type(LE, false) == INDIRECT {
            let resolver = u32::try_from((relocation.r_addend.get(LE) as u64).wrapping_sub(code.start));
            indirect.extend(resolver.map(|resolver| (stub, resolver)));
        } else if let Some(symbols) = &mut dynamic_symbols {
            let name = symbols.u32(u64::from(relocation.r_sym(LE, false)) * size_of::<Sym64<LE>>() as u64)?;
            imported.push(Symbol { name, ..stub });
        }
    }

    Ok(Stubs { sections, imported, indirect })
}

impl Stubs {
    /// `known` are the file's own symbols, which name the stubs of its indirect functions.
    pub fn into_lists(self, known: Option<&SymbolList>) -> Vec<SymbolList> {
        let aliases = |&(stub, resolver): &(Symbol, u32)| {
            let aliases = known.map_or(&[][..], |list| list.aliases(resolver));
            aliases.iter().map(move |alias| Symbol { name: alias.name, ..stub })
        };
        let indirect: Vec<_> = self.indirect.iter().flat_map(aliases).collect();
        let mut named: Vec<_> = self.imported.iter().chain(&indirect).copied().collect();
        named.sort_unstable();
        let shared = self.sections.iter().flat_map(|section| uncovered(*section, &named)).collect();

        let lists = [
            (self.imported, Some(Names::Exported), "@plt"),
            (indirect, known.map(|list| list.names.clone()), "@plt"),
            // The code that all stubs share, for lazy binding.
            (shared, Some(Names::InMemory(b".plt\0".to_vec().into())), ""),
        ];
        let list = |(mut symbols, names, suffix): (Vec<Symbol>, Option<_>, _)| {
            symbols.sort_unstable();
            Some(SymbolList { symbols: symbols.into(), names: names?, suffix })
        };
        lists.into_iter().filter(|(symbols, ..)| !symbols.is_empty()).filter_map(list).collect()
    }
}

/// The parts of `section` that none of the sorted `stubs` covers.
fn uncovered(section: Symbol, stubs: &[Symbol]) -> Vec<Symbol> {
    let end = section.start + section.size;
    let stubs = stubs.iter().filter(|stub| (section.start..end).contains(&stub.start));
    let mut parts = Vec::new();
    let mut start = section.start;
    for (from, to) in stubs.map(|stub| (stub.start, stub.start + stub.size)).chain([(end, end)]) {
        if start < from {
            parts.push(Symbol { start, size: from - start, name: 0 });
        }
        start = start.max(to);
    }
    parts
}

/// Reports the slot that each stub jumps through, and the stub's offsets. Stubs take 8 or 16 bytes.
fn find_jumps(plt: &[u8], address: u64, report: &mut dyn FnMut(u64, Range<u32>)) {
    let slot_at = |offset: usize| {
        let stub = plt.get(offset..)?;
        let rest = stub.strip_prefix(&END_BRANCH).unwrap_or(stub);
        let rest = rest.strip_prefix(&[BOUND_PREFIX]).unwrap_or(rest).strip_prefix(&JUMP_THROUGH_SLOT)?;
        let (distance, rest) = rest.split_first_chunk()?;
        Some(
            (address + (plt.len() - rest.len()) as u64)
                .wrapping_add_signed(i32::from_le_bytes(*distance).into()),
        )
    };
    for offset in (0..plt.len()).step_by(8) {
        if let Some(slot) = slot_at(offset) {
            let end = offset + if slot_at(offset + 8).is_some() { 8 } else { 16 };
            report(slot, offset as u32..end.min(plt.len()) as u32);
        }
    }
}

/// The same for arm64, where a stub is `adrp`, `ldr`, `add` and `br`, perhaps with checks around them.
fn find_arm64_jumps(plt: &[u8], address: u64, report: &mut dyn FnMut(u64, Range<u32>)) {
    let (mut start, mut page, mut slot) = (0, 0, None);
    for (offset, word) in (0u32..).step_by(4).zip(arm64::words(plt)) {
        match Instruction::decode(word) {
            Instruction::Page { distance, .. } => {
                page = ((address + u64::from(offset)) & !0xfff).wrapping_add_signed(distance);
            }
            Instruction::Transfer(Transfer { is_load: true, offset, .. }) => {
                slot = Some(page.wrapping_add_signed(offset.into()));
            }
            Instruction::JumpThrough(_) | Instruction::Padding => {
                slot.take().into_iter().for_each(|slot| report(slot, start..offset + 4));
                start = offset + 4;
            }
            _ => {}
        }
    }
}
