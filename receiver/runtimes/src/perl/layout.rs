//! Which Perl a file holds, and where that keeps things.

use std::collections::BTreeMap;

use stacktap_binary::{Executable, IS_ARM64};
use stacktap_ebpf::abi::{PERL_VALUE_FLAGS, PerlLayout};

use super::LANGUAGE;
use crate::Unsupported;
use crate::common::memory::{Memory, is_pointer};

/// By series, since the releases of one run the same compiled modules.
const LAYOUTS: &str = include_str!("../../layouts/perl.json");
/// Of a `struct stat`. The interpreter has one, which the generated offsets leave out.
const STAT_BYTES: u32 = if IS_ARM64 { 128 } else { 144 };
/// What the walker reads of an interpreter, as a build without threads names it.
const VARIABLES: [&str; 6] =
    ["PL_op", "PL_curcop", "PL_curstackinfo", "PL_mainstack", "PL_savestack", "PL_top_env"];
const MAX_JUMPS: usize = 1024;

#[derive(Clone)]
pub(super) struct Perl {
    pub version: String,
    pub layout: PerlLayout,
    /// In a build without threads: the first variable of its one interpreter, in the file's own numbering.
    pub variables: Option<u64>,
}

impl Perl {
    pub fn of(file: &Executable) -> Result<Self, Unsupported> {
        let [series, patch, thread_key] = file.symbols(["PL_version", "PL_subversion", "PL_thr_key"]);
        let [series, patch] =
            [series, patch].map(|symbol| file.bytes_at(symbol?.address, 1)?.first().copied());
        let version =
            series.zip(patch).map_or("of this build".into(), |(series, patch)| format!("5.{series}.{patch}"));
        let unsupported = |problem| Unsupported { runtime: LANGUAGE.name, version: version.clone(), problem };
        let mut layout = series.and_then(generated).ok_or_else(|| unsupported(Unsupported::UNKNOWN))?;
        let variables = match thread_key {
            Some(_) => None,
            None => {
                Some(use_variables(file, &mut layout).ok_or_else(|| unsupported(Unsupported::OTHER_LAYOUT))?)
            }
        };
        Ok(Self { version, layout, variables })
    }

    /// An interpreter has its stacks, a statement, and a chain of JMPENVs.
    pub fn is_interpreter(&self, memory: &impl Memory, interpreter: u64) -> bool {
        let layout = &self.layout;
        let pointer = |base, offset| memory.word(base, offset).filter(|&word| is_pointer(word));
        let is_array = |value| Some(memory.half(value, PERL_VALUE_FLAGS)? & 0xff == layout.type_array);
        let check = || {
            is_array(pointer(interpreter, layout.interpreter_main_stack)?)?.then_some(())?;
            let info = pointer(interpreter, layout.interpreter_stack_info)?;
            is_array(pointer(info, layout.info_stack)?)?.then_some(())?;
            pointer(interpreter, layout.interpreter_cop)?;
            let outer = |&jump: &u64| pointer(jump, layout.jump_previous);
            let first = std::iter::successors(pointer(interpreter, layout.interpreter_jump), outer)
                .take(MAX_JUMPS)
                .last()?;
            // The first JMPENV follows the pointer to the last.
            Some(self.variables.is_some() || first == interpreter + u64::from(layout.interpreter_jump) + 8)
        };
        check() == Some(true)
    }
}

/// For a build with threads.
pub(super) fn generated(series: u8) -> Option<PerlLayout> {
    let layouts: BTreeMap<&str, PerlLayout> =
        serde_json::from_str(LAYOUTS).expect("the generated layouts are valid");
    let layout = *layouts.get(&*format!("5.{series}"))?;
    Some(PerlLayout { interpreter_jump: layout.interpreter_jump + STAT_BYTES, ..layout })
}

/// Makes the layout count from the first of the global variables, and gives its address.
fn use_variables(file: &Executable, layout: &mut PerlLayout) -> Option<u64> {
    let addresses: Vec<_> =
        file.symbols(VARIABLES).into_iter().map(|symbol| Some(symbol?.address)).collect::<Option<_>>()?;
    let first = *addresses.iter().min()?;
    let offsets: Vec<u32> =
        addresses.iter().map(|address| (address - first).try_into().ok()).collect::<Option<_>>()?;
    [
        layout.interpreter_op,
        layout.interpreter_cop,
        layout.interpreter_stack_info,
        layout.interpreter_main_stack,
        layout.interpreter_save_stack,
        layout.interpreter_jump,
    ] = offsets.try_into().ok()?;
    layout.has_file_globs = 1;
    Some(first)
}
