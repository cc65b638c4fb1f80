//! Finds `otel_thread_ctx_v1` in every thread, from what the dynamic linker has told the code that uses it.

use stacktap_binary::Relocation;
use stacktap_ebpf::abi::{TRACES_THREAD_CONTEXT, ThreadVariable, TraceConfig};

use super::architecture::{self, DESCRIPTOR, MODULE_NUMBER, THREAD_OFFSET, is_thread_offset};
use super::generations::Linker;
use super::{Loaded, Problem};
use crate::common::memory::Memory;
use stacktap_host::ProcessMemory;

const NAME: &str = "otel_thread_ctx_v1";
const MAX_MODULE: u64 = 4095;
const MAX_SLOTS: usize = 64;

/// They differ in a thread's table of the libraries' blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CLibrary {
    Glibc,
    Musl,
}

impl CLibrary {
    /// By the path of a mapped file.
    pub fn of(path: &[u8]) -> Option<Self> {
        let name = path.rsplit(|&byte| byte == b'/').next()?;
        if name.starts_with(b"ld-musl-") || path.ends_with(b"-musl/libc.so") {
            Some(Self::Musl)
        } else {
            (name.starts_with(b"ld-linux") || name.starts_with(b"ld-2.")).then_some(Self::Glibc)
        }
    }
}

/// What a process's files say of the variable.
#[derive(Clone, Debug, Default)]
pub struct Places {
    /// If the program defines it, every library uses that one.
    in_program: Option<i64>,
    slots: Vec<Slot>,
    linker: Linker,
}

/// A relocation, at its run-time address.
#[derive(Clone, Copy, Debug)]
struct Slot {
    relocation: Relocation,
    /// The variable's offset in the block, if the relocation is for that and not for the variable.
    in_block: Option<u64>,
}

impl Places {
    pub fn in_files(files: &[Loaded]) -> Self {
        let mut places = Self { linker: Linker::among(files), ..Self::default() };
        for file in files {
            let kinds = [THREAD_OFFSET, DESCRIPTOR, MODULE_NUMBER];
            let found = file.executable.thread_variable(NAME, file.is_program, &kinds);
            if let Some((block, offset)) = found.definition.filter(|_| file.is_program) {
                places.in_program = Some(architecture::program_block_offset(block) + offset as i64);
            }
            places.linker.libraries.extend(found.definition.map(|_| file.bias.wrapping_neg()));
            places.slots.extend(found.relocations.into_iter().map(|relocation| Slot {
                relocation: Relocation { address: relocation.address.wrapping_sub(file.bias), ..relocation },
                in_block: found.definition.filter(|_| !relocation.has_symbol).map(|(_, offset)| offset),
            }));
        }
        // A fixed offset holds also in a thread that has never gone through its table.
        places.slots.sort_by_key(|slot| (slot.in_block.is_some(), slot.relocation.kind == MODULE_NUMBER));
        places.slots.truncate(MAX_SLOTS);
        places
    }

    /// Whether the answer holds whatever libraries come and go.
    pub fn is_in_program(&self) -> bool {
        self.in_program.is_some()
    }

    pub fn config(&self, memory: ProcessMemory, library: Option<CLibrary>) -> Result<TraceConfig, Problem> {
        let variable =
            self.variable(&memory, library).ok_or(Problem::NoVariable(if self.slots.is_empty() {
                "no file of it exports and uses the thread-local variable `otel_thread_ctx_v1`"
            } else {
                "its dynamic linker has not placed `otel_thread_ctx_v1` in a known way"
            }))?;
        Ok(TraceConfig { source: TRACES_THREAD_CONTEXT, variable, ..TraceConfig::default() })
    }

    fn variable(&self, memory: &impl Memory, library: Option<CLibrary>) -> Option<ThreadVariable> {
        let in_program = self.in_program.map(|offset| ThreadVariable { offset, ..ThreadVariable::default() });
        let in_library = |slot: &Slot| {
            let mut variable = slot.read(memory, library)?;
            // General-dynamic code is not told the generation. musl has none, since it unloads nothing.
            if slot.relocation.kind == MODULE_NUMBER && library == Some(CLibrary::Glibc) {
                variable.generation = self.linker.generation_of(variable.module, memory)?;
            }
            Some(variable)
        };
        in_program.or_else(|| self.slots.iter().find_map(in_library))
    }
}

/// False once the library that the configuration was read from has been unloaded.
pub fn is_still_loaded(TraceConfig { variable, .. }: &TraceConfig, memory: ProcessMemory) -> bool {
    variable.witness_at == 0 || memory.word(variable.witness_at, 0) == Some(variable.witness)
}

impl Slot {
    fn read(&self, memory: &impl Memory, library: Option<CLibrary>) -> Option<ThreadVariable> {
        let Relocation { kind, address, addend, .. } = self.relocation;
        let to_variable =
            |found: u64| found.wrapping_sub(addend as u64).wrapping_add(self.in_block.unwrap_or(0));
        let witness_at = address.checked_add(if kind == DESCRIPTOR { 8 } else { 0 })?;
        let word = memory.word(witness_at, 0)?;
        let (module, offset, generation) = match kind {
            THREAD_OFFSET | DESCRIPTOR if is_thread_offset(word) => {
                return Some(ThreadVariable {
                    offset: to_variable(word) as i64,
                    witness_at,
                    witness: word,
                    ..ThreadVariable::default()
                });
            }
            // A library that came too late for a fixed offset has a pointer to these.
            DESCRIPTOR => {
                let generation = if library? == CLibrary::Glibc { memory.word(word, 16)? } else { 0 };
                (memory.word(word, 0)?, to_variable(memory.word(word, 8)?), generation)
            }
            MODULE_NUMBER => (word, self.in_block.or_else(|| memory.word(address, 8))?, 0),
            _ => return None,
        };
        let (length_at, entry_bytes) = if library? == CLibrary::Glibc { (-16, 16) } else { (0, 8) };
        // Until it is bound, a word is 0 or leads to its relocation.
        ((1..=MAX_MODULE).contains(&module) && offset >> 32 == 0).then_some(ThreadVariable {
            offset: offset as i64,
            generation,
            module: module as u32,
            table_at: architecture::module_table_offset(library?),
            length_at,
            entry_bytes,
            witness_at,
            witness: word,
        })
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn fuzz_thread_variables() {
        stacktap_fuzz::run("thread_variables", &stacktap_fuzz::Reads::seeds(), |input| {
            let memory = stacktap_fuzz::Reads::new(input);
            let [choice, address, addend, in_block] = [(); 4].map(|()| memory.word().unwrap_or(0));
            let kind = [THREAD_OFFSET, DESCRIPTOR, MODULE_NUMBER][choice as usize % 3];
            let relocation = Relocation { kind, address, addend: addend as i64, has_symbol: true };
            let slot = Slot { relocation, in_block: (choice & 4 != 0).then_some(in_block) };
            let linker = Linker { state: address..address.saturating_add(32), libraries: vec![in_block] };
            let places = Places { in_program: None, slots: vec![slot], linker };
            places
                .variable(&memory, Some(if choice & 8 == 0 { CLibrary::Glibc } else { CLibrary::Musl }))
                .is_some()
        });
    }

    #[test]
    fn a_word_that_is_not_bound_yet_gives_no_place() {
        let read = |kind, words: [u64; 5]| {
            let relocation = Relocation { kind, address: 0, addend: 0, has_symbol: true };
            let memory = [words.as_bytes(), &[0; 8 << 20], words[2..].as_bytes()].concat();
            let variable = Slot { relocation, in_block: None }.read(&memory, Some(CLibrary::Glibc))?;
            Some((variable.module, variable.offset, variable.generation))
        };
        let far = 40 + (8 << 20);
        assert_eq!(read(DESCRIPTOR, [1, far, 3, 24, 9]), Some((3, 24, 9)));
        assert_eq!(read(MODULE_NUMBER, [3, 24, 0, 0, 0]), Some((3, 24, 0)));
        assert_eq!(read(DESCRIPTOR, [1, far, 0x4008, 5 << 32 | u64::from(DESCRIPTOR), 0]), None);
        assert_eq!([THREAD_OFFSET, DESCRIPTOR, MODULE_NUMBER].map(|kind| read(kind, [0; 5])), [None; 3]);
    }
}
