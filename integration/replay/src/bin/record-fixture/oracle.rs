//! Compares replayed stacks with those that a workload has printed.
//!
//! A workload prints `stacks`, a tab and their number. It then prints each as `stack` and the name, file and
//! line of each caller of `spin`, all with tabs between them, and stays in `spin`. A native one prints only names.

use stacktap_integration::without_class;
use stacktap_model::FrameKind;
use stacktap_replay::{Frame, Stack, scenarios};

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

/// The indices of the whole stacks that have the printed ones.
pub fn threads_with(printed: &[String], stacks: &[Stack]) -> Result<Vec<usize>, String> {
    let find = |printed: &String| {
        let has_it = |stack: &Stack| {
            stack.frames[0].kind != FrameKind::Truncated
                && stack.frames.iter().any(|frame| agrees(printed, stack, frame.kind))
        };
        stacks
            .iter()
            .position(has_it)
            .ok_or_else(|| format!("no thread has {printed:?}:\n\n{}", scenarios::text_of(stacks)))
    };
    let mut threads = printed.iter().map(find).collect::<Result<Vec<_>, _>>()?;
    threads.sort_unstable();
    threads.dedup();
    Ok(threads)
}
