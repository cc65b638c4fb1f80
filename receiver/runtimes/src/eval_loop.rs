//! Finds the code of an eval loop without symbols.

use std::collections::BTreeMap;
use std::ops::Range;

use stacktap_binary::arm64::{self, Instruction};
use stacktap_binary::{Executable, IS_ARM64};

const MAX_FUNCTION_BYTES: u64 = 1 << 20;
/// Bytes that only look like a jump lead all over the file, and seldom to one function this often.
const MIN_JUMPS: usize = 16;
const MAX_TARGETS: usize = 8192;

/// The function at `address` and, if the compiler has moved its rare paths away, those too.
pub(crate) fn function_parts(executable: &Executable, address: u64) -> Vec<Range<u64>> {
    let Some(hot) = executable.functions_at([address]).pop().flatten() else { return Vec::new() };
    let code = executable.bytes_at(hot.start, (hot.end - hot.start).min(MAX_FUNCTION_BYTES) as usize);
    let is_elsewhere = |target: &u64| !hot.contains(target) && executable.code().contains(target);
    let code = code.unwrap_or_default();
    let mut targets: Vec<_> = match IS_ARM64 {
        true => arm64_targets(&code, hot.start).filter(is_elsewhere).take(MAX_TARGETS).collect(),
        false => branch_targets(&code, hot.start).filter(is_elsewhere).take(MAX_TARGETS).collect(),
    };
    targets.sort_unstable();
    // A tail call goes to a function's start, however often it is made.
    targets.dedup();

    let mut counts = BTreeMap::<_, usize>::new();
    for function in executable.functions_at(targets).into_iter().flatten() {
        *counts.entry((function.start, function.end)).or_default() += 1;
    }
    let cold = counts.into_iter().filter(|&(_, count)| count >= MIN_JUMPS).max_by_key(|&(_, count)| count);
    [hot].into_iter().chain(cold.map(|((start, end), _)| start..end)).collect()
}

/// Where the conditional jumps with 32-bit distances lead, and whatever else reads like one.
fn branch_targets(code: &[u8], start: u64) -> impl Iterator<Item = u64> {
    (start + 6..).zip(code.windows(6)).filter_map(|(next, bytes)| match *bytes {
        [0x0f, 0x80..=0x8f, a, b, c, d] => {
            Some(next.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()))
        }
        _ => None,
    })
}

fn arm64_targets(code: &[u8], start: u64) -> impl Iterator<Item = u64> {
    (start..).step_by(4).zip(arm64::words(code)).filter_map(|(address, word)| {
        match Instruction::decode(word) {
            Instruction::Jump(distance) | Instruction::Branch(distance) => {
                Some(address.wrapping_add_signed(distance))
            }
            _ => None,
        }
    })
}
