//! What a thread or a task waited for.

use crate::{Attribute, Resource, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Wait {
    Lock,
    /// An interpreter's global lock.
    Gil,
    Disk,
    Network,
    Timer,
    /// Another process, thread or task, to finish.
    Child,
    Cpu,
    Throttled,
    /// Work.
    Idle,
    Other,
}

impl Wait {
    pub const KEY: &str = "stacktap.wait";

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Lock => "lock",
            Self::Gil => "gil",
            Self::Disk => "disk",
            Self::Network => "network",
            Self::Timer => "timer",
            Self::Child => "child",
            Self::Cpu => "cpu",
            Self::Throttled => "throttled",
            Self::Idle => "idle",
            Self::Other => "other",
        }
    }

    pub fn attribute(self) -> Attribute {
        Attribute::label(Self::KEY, self.as_str())
    }
}

impl Resource {
    pub fn is_idle(&self) -> bool {
        matches!(self.get(Wait::KEY), Some(Value::Text(wait)) if wait == Wait::Idle.as_str())
    }
}
