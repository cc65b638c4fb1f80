//! What more than one runtime needs.

pub mod code;
pub mod compiled;
pub mod config;
pub mod eval_loop;
#[cfg(test)]
pub mod fuzz;
pub mod instructions;
pub mod interleave;
pub mod memory;
pub mod naming;
pub mod segments;
pub mod threads;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
