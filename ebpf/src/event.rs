//! The events that can be sampled, as users name them.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use perf_event_open_sys::bindings as perf;

/// Each with its type and number.
const COUNTERS: [(&str, u32, u32); 17] = [
    ("page-faults", perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_PAGE_FAULTS),
    ("minor-faults", perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_PAGE_FAULTS_MIN),
    ("major-faults", perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_PAGE_FAULTS_MAJ),
    ("context-switches", perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_CONTEXT_SWITCHES),
    ("cpu-migrations", perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_CPU_MIGRATIONS),
    ("alignment-faults", perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_ALIGNMENT_FAULTS),
    ("emulation-faults", perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_EMULATION_FAULTS),
    ("cycles", perf::PERF_TYPE_HARDWARE, perf::PERF_COUNT_HW_CPU_CYCLES),
    ("instructions", perf::PERF_TYPE_HARDWARE, perf::PERF_COUNT_HW_INSTRUCTIONS),
    ("cache-references", perf::PERF_TYPE_HARDWARE, perf::PERF_COUNT_HW_CACHE_REFERENCES),
    ("cache-misses", perf::PERF_TYPE_HARDWARE, perf::PERF_COUNT_HW_CACHE_MISSES),
    ("branches", perf::PERF_TYPE_HARDWARE, perf::PERF_COUNT_HW_BRANCH_INSTRUCTIONS),
    ("branch-misses", perf::PERF_TYPE_HARDWARE, perf::PERF_COUNT_HW_BRANCH_MISSES),
    ("bus-cycles", perf::PERF_TYPE_HARDWARE, perf::PERF_COUNT_HW_BUS_CYCLES),
    ("ref-cycles", perf::PERF_TYPE_HARDWARE, perf::PERF_COUNT_HW_REF_CPU_CYCLES),
    ("stalled-cycles-frontend", perf::PERF_TYPE_HARDWARE, perf::PERF_COUNT_HW_STALLED_CYCLES_FRONTEND),
    ("stalled-cycles-backend", perf::PERF_TYPE_HARDWARE, perf::PERF_COUNT_HW_STALLED_CYCLES_BACKEND),
];

const FORMS: [&str; 11] = [
    "cpu",
    "off_cpu",
    "await",
    "alloc",
    "heap",
    "resident",
    "tracepoint:CATEGORY:NAME",
    "kprobe:SYMBOL",
    "uprobe:FILE:SYMBOL",
    "usdt:FILE:PROVIDER:NAME",
    "perf:NAME",
];
const MAX_NEAREST: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EventSource {
    Cpu,
    OffCpu,
    Await,
    Alloc,
    Heap,
    Resident,
    Tracepoint { category: String, name: String },
    Kprobe { symbol: String },
    Uprobe { file: PathBuf, symbol: String },
    Usdt { file: PathBuf, provider: String, name: String },
    Perf { name: &'static str, kind: u32, number: u32 },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventOptions {
    pub source: EventSource,
    /// One sample in so many. Without it, all; or for a hardware counter, the frequency.
    pub every: Option<u64>,
    /// The samples a second that each CPU keeps up, after a burst. The CPU clock has its frequency.
    pub rate_limit: u32,
}

impl EventOptions {
    pub fn of(source: EventSource) -> Self {
        // Memory is meant to be left on, and a busy allocator would always run at the limit.
        Self { every: None, rate_limit: if source.is_of_memory() { 100 } else { 1000 }, source }
    }
}

impl EventSource {
    pub fn is_of_memory(&self) -> bool {
        matches!(self, Self::Alloc | Self::Heap | Self::Resident)
    }
}

impl FromStr for EventSource {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let kind = text.split(':').next().unwrap_or_default();
        let Some(form) = FORMS.into_iter().find(|form| form.split(':').next() == Some(kind)) else {
            return Err(format!("expected one of {}, found `{}`", FORMS.join(", "), text.escape_debug()));
        };
        // The last part may hold colons, as a C++ or Rust name does.
        let parts: Vec<_> = text.splitn(form.split(':').count(), ':').collect();
        let is_plain = |name: &str| !name.contains(['/', '.', ':']);
        let source = match parts[..] {
            _ if parts.contains(&"") || text.contains(char::is_control) => None,
            ["cpu"] => Some(Self::Cpu),
            ["off_cpu"] => Some(Self::OffCpu),
            ["await"] => Some(Self::Await),
            ["alloc"] => Some(Self::Alloc),
            ["heap"] => Some(Self::Heap),
            ["resident"] => Some(Self::Resident),
            ["tracepoint", category, name] => (is_plain(category) && is_plain(name))
                .then(|| Self::Tracepoint { category: category.into(), name: name.into() }),
            ["kprobe", symbol] => Some(Self::Kprobe { symbol: symbol.into() }),
            ["uprobe", file, symbol] => Some(Self::Uprobe { file: file.into(), symbol: symbol.into() }),
            ["usdt", file, provider, name] => {
                Some(Self::Usdt { file: file.into(), provider: provider.into(), name: name.into() })
            }
            ["perf", wanted] => {
                let names = COUNTERS.map(|(name, ..)| name);
                let (name, kind, number) = (COUNTERS.into_iter().find(|(name, ..)| *name == wanted))
                    .ok_or_else(|| {
                        format!("there is no counter `{wanted}`, expected one of {}", names.join(", "))
                    })?;
                Some(Self::Perf { name, kind, number })
            }
            _ => None,
        };
        source.ok_or_else(|| format!("expected {form}, found `{}`", text.escape_debug()))
    }
}

impl fmt::Display for EventSource {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => write!(out, "cpu"),
            Self::OffCpu => write!(out, "off_cpu"),
            Self::Await => write!(out, "await"),
            Self::Alloc => write!(out, "alloc"),
            Self::Heap => write!(out, "heap"),
            Self::Resident => write!(out, "resident"),
            Self::Tracepoint { category, name } => write!(out, "tracepoint:{category}:{name}"),
            Self::Kprobe { symbol } => write!(out, "kprobe:{symbol}"),
            Self::Uprobe { file, symbol } => write!(out, "uprobe:{}:{symbol}", file.display()),
            Self::Usdt { file, provider, name } => write!(out, "usdt:{}:{provider}:{name}", file.display()),
            Self::Perf { name, .. } => write!(out, "perf:{name}"),
        }
    }
}

/// Collects the names that are most like one that was not found.
pub struct Nearest<'a> {
    wanted: &'a str,
    best: Vec<(f64, String)>,
}

impl<'a> Nearest<'a> {
    pub fn to(wanted: &'a str) -> Self {
        Self { wanted, best: Vec::new() }
    }

    pub fn consider(&mut self, name: &str) {
        // Comparing takes the product of the lengths.
        if name.len() > 4 * self.wanted.len() + 32 || self.best.iter().any(|(_, known)| known == name) {
            return;
        }
        let likeness = strsim::normalized_damerau_levenshtein(self.wanted, name)
            + f64::from(u8::from(name.contains(self.wanted))) / 2.0;
        let rank = self.best.partition_point(|&(other, _)| other >= likeness);
        if rank < MAX_NEAREST {
            self.best.insert(rank, (likeness, name.into()));
            self.best.truncate(MAX_NEAREST);
        }
    }
}

impl fmt::Display for Nearest<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.best.iter().map(|(_, name)| &**name).collect();
        if names.is_empty() {
            write!(out, "there are none")
        } else {
            write!(out, "the nearest are {}", names.join(", "))
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_mistake_is_answered_with_the_form() {
        let error = |text: &str| text.parse::<EventSource>().unwrap_err();
        assert!(error("uprobe:/bin/sh").starts_with("expected uprobe:FILE:SYMBOL"));
        assert!(error("tracepoint:../x:y").starts_with("expected tracepoint:CATEGORY:NAME"));
        assert!(error("cpu:fast").starts_with("expected cpu,") && error("offcpu").contains("off_cpu"));
        assert!(error("perf:faults").contains("page-faults"));
        let symbol = "shop::Cart::total(int)";
        assert_eq!(
            format!("uprobe:app:{symbol}").parse(),
            Ok(EventSource::Uprobe { file: "app".into(), symbol: symbol.into() })
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn what_is_accepted_is_written_as_it_was_given(text in "(cpu|off_cpu|await|alloc|heap|resident|tracepoint|kprobe|uprobe|usdt|perf)(:(cycles|[a/é.]{0,2})){0,4}") {
            prop_assert!(text.parse::<EventSource>().ok().is_none_or(|source| source.to_string() == text));
        }
    }
}
