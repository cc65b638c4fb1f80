//! Finds where a JVM has its code, and steps through it after a miss.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use stacktap_binary::within_deadline;
use stacktap_ebpf::shared::{
    self as packed, HotspotOffsets, Mapping, Outcome, Recipe, Registers, SampleHeader,
};
use stacktap_ebpf::{ScriptWalk, StackCopy, TableStore, walk_hotspot};
use stacktap_runtimes::{Language, LiveMemory};
use zerocopy::{FromBytes, IntoBytes};

use crate::attachment::{Hosted, warn_once};
use crate::procfs;

#[derive(Clone, Default)]
pub enum Jvm {
    /// Or there is none.
    #[default]
    Sought,
    Found(Rc<CodeCache>),
    Unsupported,
}

pub struct CodeCache {
    recipe: Recipe,
    pub addresses: Range<u64>,
}

impl Hosted {
    /// `None` for another language, and for a JVM that is starting or unknown.
    pub fn code_cache(&mut self, header: &SampleHeader, now: u64) -> Option<Rc<CodeCache>> {
        if self.is_seeking_jvm() && self.begin_attempt(header.time, now) {
            let (interpreter, bias) = (Arc::clone(&self.interpreter), self.bias);
            let memory = LiveMemory { pid: header.pid, tid: header.tid };
            match within_deadline(procfs::lane_of(header.pid), move || {
                Ok(interpreter.locate_jvm(memory, bias))
            }) {
                Ok(Ok(Some(recipe))) => self.jvm = Jvm::Found(Rc::new(CodeCache::new(recipe))),
                Ok(Err(unsupported)) => {
                    warn_once(&unsupported);
                    self.jvm = Jvm::Unsupported;
                }
                _ => {}
            }
        }
        if let Jvm::Found(cache) = &self.jvm { Some(Rc::clone(cache)) } else { None }
    }

    pub fn is_seeking_jvm(&self) -> bool {
        self.interpreter.language() == Language::Java && matches!(self.jvm, Jvm::Sought)
    }
}

impl CodeCache {
    fn new(recipe: Recipe) -> Self {
        let (offsets, _) =
            HotspotOffsets::read_from_prefix(recipe.layout.as_bytes()).expect("a layout fits its recipe");
        let addresses = offsets.code_start..offsets.code_start + offsets.code_bytes;
        Self { recipe, addresses }
    }

    /// Gives the kernel side the recipe, and returns the mapping that names it.
    pub fn publish(&self, tables: &mut TableStore) -> Mapping {
        tables.insert_recipe(&self.recipe);
        let Range { start, end } = self.addresses;
        Mapping { start, end, bias: self.recipe.key, stepper: packed::STEPPER_HOTSPOT, ..Mapping::default() }
    }

    /// Steps to the first frame outside the cache. `depth` frames have come before. Gives the script
    /// frames, and the addresses of the native frames that they stand for.
    pub fn walk(
        &self,
        header: &SampleHeader,
        depth: usize,
        registers: &mut Registers,
        stack: &StackCopy,
    ) -> Option<(ScriptWalk, Vec<u64>, Outcome)> {
        let header = SampleHeader { user_frames: depth as u16, ..*header };
        let (recipe, mut caller, stack) = (self.recipe, *registers, stack.clone());
        let memory = LiveMemory { pid: header.pid, tid: header.tid };
        let walk = move || {
            let walk = memory.cached(|read| walk_hotspot(&recipe, header, (&mut caller, &stack), read));
            Ok((walk, caller))
        };
        let (walk, caller) = within_deadline(procfs::lane_of(header.pid), walk).ok()?;
        *registers = caller;
        Some(walk)
    }
}
