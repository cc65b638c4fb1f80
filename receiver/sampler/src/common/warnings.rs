//! Warnings that many processes would repeat.

use std::sync::{Mutex, PoisonError};

use stacktap_runtimes::Unsupported;

const MAX_WARNINGS: usize = 64;

/// Once for each runtime and version.
pub fn warn_once(unsupported: &Unsupported) {
    static WARNED: Mutex<Vec<(&str, String)>> = Mutex::new(Vec::new());
    let mut warned = WARNED.lock().unwrap_or_else(PoisonError::into_inner);
    let subject = (unsupported.runtime, unsupported.version.clone());
    if !warned.contains(&subject) && warned.len() < MAX_WARNINGS {
        tracing::warn!("{unsupported}");
        warned.push(subject);
    }
}
