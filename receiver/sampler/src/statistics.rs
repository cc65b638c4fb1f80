//! What a sampler counts.

use std::collections::BTreeMap;
use std::fmt;

/// Totals since the start. Once the sampler has stopped, `taken` is `reported`, `excluded` and the drops.
#[derive(Clone, Debug, Default)]
pub struct Statistics {
    /// With the `[lost: …]` samples that stand for those that were dropped.
    pub taken: u64,
    /// Waits that count as taken once their interval ends.
    pub unbooked: u64,
    /// Handed on in a profile.
    pub reported: u64,
    /// By a target rule or an opt-out, before the kernel knew.
    pub excluded: u64,
    /// Ticks that never became samples, since the kernel knew.
    pub excluded_in_kernel: u64,
    /// A target rule or an opt-out needed an attribute that was not learnt in time.
    pub dropped_undecided: u64,
    pub dropped_ring_full: u64,
    /// Naming had fallen several full intervals behind.
    pub dropped_backlog: u64,
    /// Occurrences that became no sample. The values of those that did make up for them.
    pub skipped_by_every: u64,
    pub skipped_by_rate_limit: u64,
    pub skipped_by_cpu_limit: u64,
    /// Spent on samples in the kernel. Only measured under a CPU limit.
    pub ebpf_nanos: u64,
    /// How many occurrences that limit makes one sample stand for, now.
    pub slowdown: u64,
    /// Occurrences that found all scratch space in use, and switches of threads beyond the limit.
    pub lost_to_collisions: u64,
    pub untracked_blocks: u64,
    /// Unwound in user space, wholly or in part.
    pub missed: u64,
    /// Times that a process was read from /proc.
    pub rescans: u64,
    pub unreadable_files: u64,
    pub symbol_tables_built: u64,
    pub symbol_table_hits: u64,
    /// What is held now.
    pub symbol_table_bytes: u64,
    pub unwind_table_bytes: u64,
    pub script_name_bytes: u64,
    pub process_table_bytes: u64,
    /// The stacks that were truncated: by the key of the language whose frames they lack, if any, and by reason.
    pub truncated: BTreeMap<(Option<&'static str>, &'static str), u64>,
}

impl Statistics {
    /// The samples that were lost because the agent could not keep up.
    pub fn dropped_behind(&self) -> u64 {
        self.dropped_ring_full + self.dropped_backlog
    }
}

impl fmt::Display for Statistics {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields = [
            ("taken", self.taken),
            ("reported", self.reported),
            ("excluded", self.excluded),
            ("excluded_in_kernel", self.excluded_in_kernel),
            ("dropped_undecided", self.dropped_undecided),
            ("dropped_ring_full", self.dropped_ring_full),
            ("dropped_backlog", self.dropped_backlog),
            ("skipped_by_every", self.skipped_by_every),
            ("skipped_by_rate_limit", self.skipped_by_rate_limit),
            ("skipped_by_cpu_limit", self.skipped_by_cpu_limit),
            ("lost_to_collisions", self.lost_to_collisions),
            ("untracked_blocks", self.untracked_blocks),
            ("missed", self.missed),
            ("rescans", self.rescans),
            ("unreadable_files", self.unreadable_files),
            ("symbol_tables_built", self.symbol_tables_built),
            ("symbol_table_bytes", self.symbol_table_bytes),
            ("unwind_table_bytes", self.unwind_table_bytes),
            ("script_name_bytes", self.script_name_bytes),
        ];
        formatter.write_str(&fields.map(|(name, value)| format!("{name}={value}")).join(" "))?;
        self.truncated.iter().try_for_each(|((language, reason), count)| {
            let words: Vec<_> =
                language.iter().chain([reason]).map(|word| word.replace([' ', '-'], "_")).collect();
            write!(formatter, " cut_{}={count}", words.join("_"))
        })
    }
}
