/// What was sampled. Each is a profile type of its own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Event {
    /// As the user gave it: `cpu`, `off_cpu`, `tracepoint:sched:sched_wakeup`.
    pub name: String,
    pub measure: Measure,
}

/// What the values of an event's samples are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Measure {
    /// Ticks of a CPU's clock, each of this much CPU time.
    Ticks { period_nanos: u64 },
    /// Nanoseconds off a CPU.
    Blocked,
    /// Times that the event happened.
    Count,
}

impl Event {
    pub fn cpu(period_nanos: u64) -> Self {
        Self { name: "cpu".into(), measure: Measure::Ticks { period_nanos } }
    }

    /// The name in letters, digits and single underscores, which is all that some backends accept.
    pub fn type_name(&self) -> String {
        let words = self.name.split(|letter: char| !letter.is_ascii_alphanumeric());
        words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_")
    }

    /// The time that a value stands for, unless it is a count.
    pub fn nanos(&self, value: u64) -> Option<u64> {
        match self.measure {
            Measure::Ticks { period_nanos } => Some(value.saturating_mul(period_nanos)),
            Measure::Blocked => Some(value),
            Measure::Count => None,
        }
    }
}
