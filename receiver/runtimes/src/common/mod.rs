//! What more than one runtime needs.

pub mod code;
pub mod compiled;
pub mod config;
pub mod eval_loop;
#[cfg(test)]
pub mod fuzz;
pub mod interleave;
pub mod memory;
pub mod naming;
pub mod segments;
pub mod threads;
