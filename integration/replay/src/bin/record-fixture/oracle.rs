//! Compares replayed stacks with those that a workload has printed.
//!
//! A workload prints `stacks`, a tab and their number. It then prints each as `stack` and the name, file and
//! line of each caller of `spin`, all with tabs between them, and stays in `spin`. A native one prints only names.
//! For a program that cannot print its stack, the calls that it is known to make stand in.

use stacktap_integration::without_class;
use stacktap_model::FrameKind;
use stacktap_replay::{Frame, Stack, scenarios};

pub enum Truth {
    Printed(Vec<String>),
    /// How the names of some frames of one stack begin, from its root on.
    Calls(&'static [&'static str]),
}

/// `None` until all have come.
pub fn printed(output: &str) -> Option<Vec<String>> {
    let whole_lines = || output.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
    let count: usize = whole_lines().find_map(|line| line.strip_prefix("stacks\t")?.parse().ok())?;
    let stacks: Vec<_> =
        whole_lines().filter_map(|line| line.strip_prefix("stack\t")).map(String::from).collect();
    (stacks.len() == count).then_some(stacks)
}

/// Whether the frames of one kind that come before `spin` are the printed ones.
fn agrees(printed: &str, stack: &Stack, kind: FrameKind) -> bool {
    // A name in brackets is the runtime's own glue, which its stack traces leave out.
    let is_printed = |frame: &&Frame| frame.kind == kind && !frame.name.starts_with('[');
    let frames: Vec<_> = stack.frames.iter().filter(is_printed).collect();
    let Some(spin) = frames.iter().position(|frame| without_class(&frame.name) == "spin") else {
        return false;
    };
    let text = |describe: &dyn Fn(&Frame) -> String| {
        Vec::from_iter(frames[..spin].iter().map(|frame| describe(frame))).join("\t")
    };
    if !kind.is_script() {
        return text(&|frame| frame.name.clone()).ends_with(printed);
    }
    // Before Ruby 3.4, Ruby's own names have no class.
    [str::to_owned, without_class].iter().any(|name| {
        text(&|frame| format!("{}\t{}\t{}", name(&frame.name), frame.file, frame.line)) == printed
    })
}

/// The indices of the whole stacks that are the true ones.
pub fn threads_with(truth: &Truth, stacks: &[Stack]) -> Result<Vec<usize>, String> {
    let find = |wanted: &dyn std::fmt::Debug, has_it: &dyn Fn(&Stack) -> bool| {
        stacks
            .iter()
            .position(|stack| stack.frames[0].kind != FrameKind::Truncated && has_it(stack))
            .ok_or_else(|| format!("no thread has {wanted:?}:\n\n{}", scenarios::text_of(stacks)))
    };
    let mut threads = match truth {
        Truth::Printed(all) => {
            let has = |printed: &str, stack: &Stack| {
                stack.frames.iter().any(|frame| agrees(printed, stack, frame.kind))
            };
            all.iter().map(|printed| find(printed, &|stack| has(printed, stack))).collect::<Result<_, _>>()?
        }
        Truth::Calls(calls) => vec![find(calls, &|stack| {
            let mut frames = stack.frames.iter();
            calls.iter().all(|call| frames.any(|frame| frame.name.starts_with(call)))
        })?],
    };
    threads.sort_unstable();
    threads.dedup();
    Ok(threads)
}
