//! The sampler, from registers to named stacks, on recorded processes. None of this needs root.

// The fixtures are recorded there, and the walkers are compiled for the machine that runs them.
#![cfg(target_arch = "x86_64")]

mod attaching;
mod fixtures;
mod late_source;
mod races;

use stacktap_replay::Stack;

fn folded(stacks: &[Stack]) -> Vec<String> {
    stacks.iter().map(Stack::folded).collect()
}

/// The one stack of the fixtures `program-WORD` and `plugin-WORD`.
fn native_stack(process: &str, word: &str) -> String {
    format!("{process};_start;__libc_start_main;libc.so.6+0x271d0;main;enter;work_{word};spin")
}
