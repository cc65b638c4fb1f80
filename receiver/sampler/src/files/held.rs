//! Files that stay open for the naming thread.

use std::sync::Arc;

use stacktap_binary::{Executable, Hold};

use super::code::Code;

/// An executable that stays open until the naming thread has dealt with it.
pub struct Held {
    pub executable: Arc<Executable>,
    _hold: Hold,
}

/// A stripped file, and a copy that may have its names.
pub struct Loan {
    pub lender: Held,
    pub stripped: Held,
}

impl Held {
    pub fn of(code: &Code) -> Option<Self> {
        code.executable().map(Self::new)
    }

    pub fn new(executable: &Arc<Executable>) -> Self {
        Self { executable: Arc::clone(executable), _hold: executable.hold() }
    }
}
