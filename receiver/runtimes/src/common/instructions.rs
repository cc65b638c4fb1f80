//! Finds calls and jumps in the code at an address. Each is given by where it ends, and where it leads.
//!
//! x86-64's code is not decoded, so whatever else reads like one counts too.

use stacktap_binary::IS_ARM64;
use stacktap_binary::arm64::{self, Instruction};

/// x86-64's instructions with a distance of 32 bits. The second opcode of a conditional jump names its condition.
const CALL: u8 = 0xe8;
const TWO_BYTE_OPCODE: u8 = 0x0f;
const FIRST_CONDITIONAL_JUMP: u8 = 0x80;
const LAST_CONDITIONAL_JUMP: u8 = 0x8f;

pub(crate) fn direct_calls(code: &[u8], start: u64) -> Vec<(u64, u64)> {
    if IS_ARM64 { arm64_calls(code, start).collect() } else { x86_64_calls(code, start).collect() }
}

fn arm64_calls(code: &[u8], start: u64) -> impl Iterator<Item = (u64, u64)> {
    (start..).step_by(4).zip(arm64::words(code)).filter_map(|(address, word)| {
        let Instruction::Call(Some(distance)) = Instruction::decode(word) else { return None };
        Some((address + 4, address.wrapping_add_signed(distance)))
    })
}

fn x86_64_calls(code: &[u8], start: u64) -> impl Iterator<Item = (u64, u64)> {
    (start + 5..).zip(code.windows(5)).filter_map(|(end, bytes)| match *bytes {
        [CALL, a, b, c, d] => Some((end, target(end, [a, b, c, d]))),
        _ => None,
    })
}

/// The conditional jumps with 32-bit distances.
pub(crate) fn x86_64_branches(code: &[u8], start: u64) -> impl Iterator<Item = (u64, u64)> {
    (start + 6..).zip(code.windows(6)).filter_map(|(end, bytes)| match *bytes {
        [TWO_BYTE_OPCODE, FIRST_CONDITIONAL_JUMP..=LAST_CONDITIONAL_JUMP, a, b, c, d] => {
            Some((end, target(end, [a, b, c, d])))
        }
        _ => None,
    })
}

fn target(end: u64, distance: [u8; 4]) -> u64 {
    end.wrapping_add_signed(i32::from_le_bytes(distance).into())
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn each_leads_back_to_the_start_after_a_nop() {
        let call = [0x90, CALL, 0xfa, 0xff, 0xff, 0xff];
        let branch = [0x90, 0x0f, 0x84, 0xf9, 0xff, 0xff, 0xff];
        assert_eq!(Vec::from_iter(x86_64_calls(&call, 0x100)), [(0x106, 0x100)]);
        assert_eq!(Vec::from_iter(x86_64_branches(&branch, 0x100)), [(0x107, 0x100)]);
        let words = [0xd503_201fu32, 0x97ff_ffff];
        assert_eq!(Vec::from_iter(arm64_calls(words.as_bytes(), 0x100)), [(0x108, 0x100)]);
    }
}
