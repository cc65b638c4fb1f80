//! Finds where a function's frame may have stale words.
//!
//! The BEAM knows a return address by its tag, and clears the slots of a new frame only before the next call. A
//! sample may come sooner, and find there the return addresses of calls that have ended.

use std::collections::HashSet;

use stacktap_binary::IS_ARM64;

use super::{arm64, x86_64};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effect {
    None,
    /// The frame grows by so many bytes.
    Grows(i32),
    Calls,
    /// To this offset, which may be outside the function.
    Branches(u32),
    Jumps(u32),
    Leaves,
}

/// From each offset in the code on, the words of its frame. They are 0 where it has none, or that is not known.
pub(super) fn frame_sizes(code: &[u8]) -> Vec<(u32, u8)> {
    sizes_along(&if IS_ARM64 { arm64::effects(code) } else { x86_64::effects(code) })
}

pub(super) fn sizes_along(steps: &[(u32, Effect)]) -> Vec<(u32, u8)> {
    let targets: HashSet<_> = (steps.iter())
        .filter_map(|&(_, effect)| match effect {
            Effect::Branches(target) | Effect::Jumps(target) => Some(target),
            _ => None,
        })
        .collect();
    let index_of = |offset| steps.binary_search_by_key(&offset, |&(start, _)| start).ok();
    let mut sizes = vec![None; steps.len()];
    // The entry comes first. What only a table of jumps leads to is taken up where it makes a frame.
    let allocations = (0..steps.len()).filter(|&index| matches!(steps[index].1, Effect::Grows(1..)));
    let mut paths: Vec<_> = allocations.rev().chain([0]).map(|index| (index, 0i32)).collect();
    while let Some((index, bytes)) = paths.pop() {
        let Some(size @ None) = sizes.get_mut(index) else { continue };
        *size = Some(u8::try_from(bytes / 8).unwrap_or(0));
        let next = index + 1;
        match steps[index].1 {
            Effect::None => paths.push((next, bytes)),
            Effect::Grows(more) => paths.push((next, bytes.saturating_add(more).max(0))),
            // A call that raises an exception does not return, and another clause follows it.
            Effect::Calls if steps.get(next).is_some_and(|(start, _)| targets.contains(start)) => {}
            Effect::Calls => paths.push((next, bytes)),
            Effect::Branches(target) => {
                paths.extend(index_of(target).into_iter().chain([next]).map(|to| (to, bytes)))
            }
            Effect::Jumps(target) => paths.extend(index_of(target).map(|to| (to, bytes))),
            Effect::Leaves => {}
        }
    }
    let mut runs: Vec<_> =
        steps.iter().zip(sizes).map(|(&(start, _), size)| (start, size.unwrap_or(0))).collect();
    runs.dedup_by_key(|&mut (_, size)| size);
    runs
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_code_gives_runs_in_order(code: Vec<u8>) {
            let runs = frame_sizes(&code);
            prop_assert!(runs.windows(2).all(|pair| pair[0].0 < pair[1].0 && pair[0].1 != pair[1].1));
            prop_assert!(runs.iter().all(|&(start, _)| (start as usize) < code.len()));
        }
    }
}
