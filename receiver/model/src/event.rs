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
    Ticks {
        period_nanos: u64,
    },
    /// Nanoseconds, as a rule of waiting.
    Blocked,
    /// Times that the event happened.
    Count,
    Bytes,
    /// Millionths of a count, for another tool's file whose counts have fractions.
    Millionths,
}

impl Measure {
    /// The name of the unit, as files spell it.
    pub fn unit(self) -> &'static str {
        match self {
            Self::Ticks { .. } | Self::Blocked => "nanoseconds",
            Self::Count => "count",
            Self::Bytes => "bytes",
            Self::Millionths => "millionths",
        }
    }

    /// The amount of the unit that a value of 1 stands for.
    pub fn scale(self) -> u64 {
        if let Self::Ticks { period_nanos } = self { period_nanos } else { 1 }
    }
}

/// The largest amount that all the values are multiples of. In a sampler's file that is its period.
pub fn common_divisor(values: impl IntoIterator<Item = u64>) -> u64 {
    let divisor = values.into_iter().fold(0, |mut a, mut b| {
        while a != 0 {
            (a, b) = (b % a, a);
        }
        b
    });
    divisor.max(1)
}

/// The events of memory that pprof has sample types for, and those types.
const MEMORY_TYPES: [(&str, &str); 3] =
    [(Event::HEAP, "inuse_space"), (HEAP_OBJECTS, "inuse_objects"), (Event::ALLOC, "alloc_space")];
const HEAP_OBJECTS: &str = "heap_objects";
/// Each event of bytes with the one that counts its objects.
const OBJECTS: [(&str, &str); 2] = [(Event::HEAP, HEAP_OBJECTS), (Event::ALLOC, "alloc_objects")];

/// The event that a file means by a sample type.
pub fn event_name(type_name: &str) -> &str {
    MEMORY_TYPES.iter().find(|pair| pair.1 == type_name).map_or(type_name, |pair| pair.0)
}

/// An event's name in letters, digits and single underscores, which is all that some backends accept.
pub fn type_name(event: &str) -> String {
    let event = MEMORY_TYPES.iter().find(|pair| pair.0 == event).map_or(event, |pair| pair.1);
    let words = event.split(|letter: char| !letter.is_ascii_alphanumeric());
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_")
}

impl Event {
    pub const OFF_CPU: &str = "off_cpu";
    pub const AWAIT: &str = "await";
    pub const ALLOC: &str = "alloc";
    pub const HEAP: &str = "heap";
    pub const RESIDENT: &str = "resident";

    pub fn cpu(period_nanos: u64) -> Self {
        Self { name: "cpu".into(), measure: Measure::Ticks { period_nanos } }
    }

    pub fn type_name(&self) -> String {
        type_name(&self.name)
    }

    /// For a backend, which has another place for the event's name, and knows levels by their types.
    pub fn sample_type(&self) -> String {
        type_name(if self.name == Self::RESIDENT { Self::HEAP } else { &self.name })
    }

    /// Whether its samples say how much there was at one moment, so that those of two moments cannot be added.
    pub fn is_level(&self) -> bool {
        [Self::HEAP, Self::RESIDENT].contains(&self.name_of_bytes())
    }

    pub fn is_of_memory(&self) -> bool {
        self.is_level() || self.name_of_bytes() == Self::ALLOC
    }

    /// The event that counts the objects in this one's bytes.
    pub fn objects(&self) -> Option<Self> {
        let (_, name) = OBJECTS.into_iter().find(|pair| pair.0 == self.name)?;
        Some(Self { name: name.into(), measure: Measure::Count })
    }

    /// Its own name, unless it counts the objects of another event.
    pub fn name_of_bytes(&self) -> &str {
        OBJECTS.iter().find(|pair| pair.1 == self.name).map_or(&self.name, |pair| pair.0)
    }

    /// The time that a value stands for, if the event measures time.
    pub fn nanos(&self, value: u64) -> Option<u64> {
        match self.measure {
            Measure::Ticks { period_nanos } => Some(value.saturating_mul(period_nanos)),
            Measure::Blocked => Some(value),
            Measure::Count | Measure::Bytes | Measure::Millionths => None,
        }
    }
}
