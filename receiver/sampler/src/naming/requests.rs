//! Makes the stack of an allocation end in the function that asked for the memory.

use stacktap_model::{Frame, FrameKind, Stacks};
use stacktap_runtimes::memory::is_allocator_frame;

use crate::aggregate::Batch;
use crate::files::Source;

pub fn without_allocators<'a>(
    batch: &Batch,
    hides_runtimes: bool,
    frame_at: impl Fn(usize) -> &'a Frame,
) -> Stacks {
    let frame_at = |location: &u32| frame_at(*location as usize);
    let source_of = |location: &u32| batch.locations[*location as usize].0 as usize;
    let is_script = |location: &u32| frame_at(location).kind.is_script();
    let is_of_runtime = |location: &u32| {
        !batch.languages[source_of(location)].is_empty()
            || matches!(batch.sources[source_of(location)], Source::Internal(_))
    };
    let mut stacks = Stacks::default();
    for (stack, index) in batch.stacks.iter().zip(0..) {
        if !batch.requests.contains(&index) {
            stacks.push(stack.iter().copied());
            continue;
        }
        let hides_runtime = hides_runtimes && stack.iter().any(is_script);
        let passes_on =
            |location| is_allocator_frame(frame_at(location)) || (hides_runtime && is_of_runtime(location));
        let first = stack
            .iter()
            .position(|location| !passes_on(location))
            .filter(|&first| frame_at(&stack[first]).kind != FrameKind::Truncated)
            .unwrap_or(0);
        let is_new =
            |at: &usize| *at == 0 || !repeats_inlined_call(frame_at(&stack[at - 1]), frame_at(&stack[*at]));
        stacks.push((first..stack.len()).filter(is_new).map(|at| stack[at]));
    }
    stacks
}

/// Go's profile has an address for each inlined call too, although the frame before has named those already.
fn repeats_inlined_call(inner: &Frame, outer: &Frame) -> bool {
    inner.kind == FrameKind::Go
        && inner.lines.len() > outer.lines.len()
        && inner.lines.ends_with(&outer.lines)
}
