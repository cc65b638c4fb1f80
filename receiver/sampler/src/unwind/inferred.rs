//! Unwinds anonymous code by its instructions, where no runtime says how.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use hashbrown::HashMap;
use stacktap_binary::unwind::{Row, Rule, infer_rows};
use stacktap_ebpf::StackCopy;
use stacktap_ebpf::abi::{self, Registers};
use stacktap_host::ProcessMemory;

use crate::files::pack_rule;
use crate::processes::SampleContext;

const PAGE_BYTES: u64 = 4096;
/// A page is read with this much of the code on each side.
const CONTEXT_BYTES: u64 = 32 << 10;
/// All pages are forgotten once this many rows have been inserted, also if some have been replaced since.
const MAX_ROWS: usize = 32 << 10;
/// A page counts as this many rows beside its own.
const PAGE_OVERHEAD_ROWS: usize = 4;

#[derive(Default)]
pub struct InferredCode {
    /// By process key and address.
    pages: HashMap<(u64, u64), Page>,
    row_count: usize,
    hasher: RandomState,
}

struct Page {
    /// The rows hold for samples up to this time. For a later one, the page is compared with its hash.
    read_at: u64,
    hash: u64,
    rows: Vec<Row>,
}

impl InferredCode {
    /// The rule for a frame in the anonymous `region`.
    pub fn rule(
        &mut self,
        (registers, stack): (&Registers, &StackCopy),
        region: &Range<u64>,
        process_key: u64,
        context: &mut SampleContext<'_>,
    ) -> abi::Rule {
        if !context.process.runtimes.infers_generated_code() {
            return pack_rule(Rule::GuessFramePointer);
        }
        let address = registers.pc;
        let key = (process_key, address / PAGE_BYTES * PAGE_BYTES);
        if self.pages.get(&key).is_none_or(|page| page.read_at < context.time) {
            self.read(key, region.clone(), context);
        }
        let rows = self.pages.get(&key).map_or(&[][..], |page| &page.rows);
        let row = rows[..rows.partition_point(|row| row.address <= address)].last();
        let (rule, process) = (row.map_or(Rule::Unknown, |row| row.rule), &mut *context.process);
        let leads_to_code = |rule| {
            let mut caller = *registers;
            stack.step(&mut caller, &pack_rule(rule)) == abi::OUTCOME_CONTINUE
                && process.space.find(caller.pc).is_some()
        };
        // An interpreter's handlers look like functions without a frame, and are none.
        let is_refuted =
            matches!(rule, Rule::Frame(_)) && !leads_to_code(rule) && leads_to_code(Rule::GuessFramePointer);
        let seen = &mut process.runtimes.frame_pointers;
        pack_rule(if is_refuted { seen.note_refuted_rule() } else { seen.judge(rule) })
    }

    /// The page of a process that has ended stays as it was last read.
    fn read(&mut self, key: (u64, u64), region: Range<u64>, context: &mut SampleContext<'_>) {
        let (memory, hasher, page) = (context.memory(), self.hasher.clone(), key.1);
        let (known, read_at) = (self.pages.get(&key).map(|known| known.hash), memory.host.now());
        let read = move |memory: ProcessMemory| {
            let mut bytes = [0; PAGE_BYTES as usize];
            let hash = (memory.copy(page, &mut bytes) == bytes.len()).then(|| hasher.hash_one(bytes))?;
            Some((hash, if known == Some(hash) { None } else { Some(infer(memory, page, region)?) }))
        };
        let budget = &mut context.process.runtimes.budget;
        match budget.spend(memory.host, context.time, || memory.within_deadline(read)) {
            Some(Ok(Some((hash, Some(rows))))) => self.insert(key, Page { read_at, hash, rows }),
            Some(Ok(Some(_))) => self.pages.get_mut(&key).into_iter().for_each(|page| page.read_at = read_at),
            Some(Ok(None)) => {}
            // The code may have changed.
            _ => drop(self.pages.remove(&key)),
        }
    }

    fn insert(&mut self, key: (u64, u64), page: Page) {
        self.row_count += page.rows.len() + PAGE_OVERHEAD_ROWS;
        if self.row_count > MAX_ROWS {
            (self.pages, self.row_count) = (HashMap::new(), page.rows.len());
        }
        self.pages.insert(key, page);
    }
}

/// A region may have holes, so this seeks the first start from which the page can be reached.
fn infer(memory: ProcessMemory, page: u64, region: Range<u64>) -> Option<Vec<Row>> {
    let wanted = page..page.checked_add(PAGE_BYTES)?;
    let end = wanted.end.saturating_add(CONTEXT_BYTES).min(region.end).max(wanted.end);
    let first = page.saturating_sub(CONTEXT_BYTES).max(region.start).min(page);
    (first..=page).step_by(PAGE_BYTES as usize).find_map(|start| {
        let mut code = vec![0; (end - start) as usize];
        let length = memory.copy(start, &mut code);
        (start + length as u64 >= wanted.end).then(|| infer_rows(&code[..length], start, wanted.clone()))
    })
}
