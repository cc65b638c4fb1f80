//! Builds the unwind rows of code that was hit, a chunk at a time, and puts them in the kernel's store.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::{Rc, Weak};

use hashbrown::HashMap;
use stacktap_binary::Executable;
use stacktap_binary::unwind::{Cfa, FrameRule, Rule, Saved};
use stacktap_ebpf::abi::{self, KEY_PROCESS};
use stacktap_ebpf::{CHUNK_BYTES, Chunk, TableStore, pack_chunk};
use stacktap_host::Stamp;
use stacktap_model::BuildIds;

/// The keys of one executable's chunks.
pub struct ChunkKeys {
    keys: Range<u32>,
    /// From an address in the file to one whose chunk number is the key, wrapping.
    pub bias: u64,
    /// Until then they outlast their executables, for the same file in another root.
    pub kept_until: Cell<u64>,
}

#[derive(Default)]
pub struct Chunks {
    /// By first key.
    allocated: BTreeMap<u32, Rc<ChunkKeys>>,
    /// The processes that run one file share its chunks, in any root. A mere copy has its own, since nothing
    /// short of reading both whole would show that it is one.
    by_file: HashMap<(Stamp, BuildIds), Weak<ChunkKeys>>,
}

impl Chunks {
    /// Files with the same `stamp` must have the same content.
    pub fn keys_for(&mut self, executable: &Executable, stamp: Option<Stamp>) -> Option<Rc<ChunkKeys>> {
        let file = stamp.filter(|_| !executable.has_rows_in_debug_file());
        let file = file.map(|stamp| (stamp, executable.build_ids().clone()));
        let shared = file.as_ref().and_then(|file| self.by_file.get(file)?.upgrade());
        let keys = shared.or_else(|| self.allocate(executable.code()));
        self.by_file.extend(file.zip(keys.as_ref().map(Rc::downgrade)));
        keys
    }

    /// Takes the keys after the highest in use, or else the first gap that is wide enough.
    fn allocate(&mut self, code: Range<u64>) -> Option<Rc<ChunkKeys>> {
        let first_chunk = code.start / CHUNK_BYTES;
        // The last page of the code is mapped whole, and may reach into one more chunk.
        let count = (code.end.div_ceil(CHUNK_BYTES) - first_chunk) as u32 + 1;
        let is_free = |&start: &u32| {
            start + count < KEY_PROCESS && self.allocated.range(start..start + count).next().is_none()
        };
        let start = self.allocated.values().rev().map(|other| other.keys.end).chain([1]).find(is_free)?;
        let keys = Rc::new(ChunkKeys {
            keys: start..start + count,
            bias: u64::from(start).wrapping_sub(first_chunk).wrapping_mul(CHUNK_BYTES),
            kept_until: Cell::new(0),
        });
        self.allocated.insert(start, Rc::clone(&keys));
        Some(keys)
    }

    /// Frees the chunks of files that have been forgotten.
    pub fn sweep(&mut self, now: u64, tables: &mut TableStore) {
        let is_unused = |keys: &Rc<ChunkKeys>| Rc::strong_count(keys) == 1 && keys.kept_until.get() <= now;
        for (_, unused) in self.allocated.extract_if(.., |_, keys| is_unused(keys)) {
            tables.remove_chunks(unused.keys.clone());
        }
        self.by_file.retain(|_, keys| keys.strong_count() > 0);
    }
}

impl ChunkKeys {
    /// The file's addresses that have a key.
    pub fn addresses(&self) -> Range<u64> {
        let address = |key: u32| (u64::from(key) * CHUNK_BYTES).wrapping_sub(self.bias);
        address(self.keys.start)..address(self.keys.end)
    }

    /// The rule at an address of the file. Its chunk is in the store afterwards.
    pub fn rule(&self, executable: &Executable, address: u64, tables: &mut TableStore) -> Option<abi::Rule> {
        if !self.addresses().contains(&address) {
            return None;
        }
        let key = (address.wrapping_add(self.bias) / CHUNK_BYTES) as u32;
        if let Some(chunk) = tables.chunk(key) {
            return chunk.rule(address);
        }
        let start = address / CHUNK_BYTES * CHUNK_BYTES;
        let rows = executable.is_unchanged().then(|| executable.rows(start..start + CHUNK_BYTES).ok())??;
        // It may have been written to meanwhile.
        let rows = executable.is_unchanged().then_some(rows)?;
        let words =
            pack_chunk(rows.into_iter().map(|row| ((row.address - start) as u16, pack_rule(row.rule))));
        tables.insert_chunk(key, &words);
        Chunk(&words).rule(address)
    }
}

pub fn pack_rule(rule: Rule) -> abi::Rule {
    let simple = |kind: abi::RuleKind| abi::Rule { kind: kind as u8, ..abi::Rule::default() };
    match rule {
        Rule::Frame(frame) => pack_frame(frame),
        Rule::Signal => simple(abi::RULE_SIGNAL),
        Rule::GuessFramePointer => simple(abi::RULE_FRAME_POINTER),
        Rule::Root => end_rule(abi::OUTCOME_WHOLE),
        Rule::Unknown => end_rule(abi::OUTCOME_NO_UNWIND_INFO),
        Rule::Unsupported => end_rule(abi::OUTCOME_UNSUPPORTED_RULE),
        Rule::StackSwitch => end_rule(abi::OUTCOME_STACK_SWITCH),
    }
}

pub fn end_rule(outcome: abi::Outcome) -> abi::Rule {
    abi::Rule { kind: abi::RULE_END as u8, operand: outcome as i8, ..abi::Rule::default() }
}

fn pack_frame(FrameRule { cfa, return_address, frame_pointer, base }: FrameRule) -> abi::Rule {
    let (kind, register, cfa_offset, operand) = match cfa {
        Cfa::Offset { register, offset } => (abi::RULE_OFFSET, register, offset, 0),
        Cfa::Deref { register, offset, addend } => (abi::RULE_DEREF, register, offset, addend),
        Cfa::DerefTwice { register, offset, addend } => (abi::RULE_DEREF_TWICE, register, offset, addend),
        Cfa::DerefIndexed { index, offset, addend } => (abi::RULE_DEREF_INDEXED, index, offset, addend),
        Cfa::Plt { register, offset, pushed_at } => (abi::RULE_PLT, register, offset, pushed_at),
        Cfa::GoCall { offset } => (abi::RULE_GO_CALL, abi::REG_STACK as u8, offset, 0),
    };
    // In the order of `enum tracked`.
    let saved = [return_address, frame_pointer, base].map(|saved| match saved {
        Saved::Unchanged => (abi::PLACE_UNCHANGED, 0),
        Saved::Lost => (abi::PLACE_LOST, 0),
        Saved::AtCfa(offset) => (abi::PLACE_CFA, offset),
        Saved::AtCfaBase(offset) => (abi::PLACE_CFA_BASE, offset),
        Saved::AtFramePointer(offset) => (abi::PLACE_FRAME_POINTER, offset),
        Saved::InRegister(number) => (abi::PLACE_REGISTER, number.into()),
    });
    let (place, at) = (saved.map(|(place, _)| place as u8), saved.map(|(_, at)| at));
    abi::Rule { cfa_offset, at, place, kind: kind as u8, base: register, operand }
}
