//! What the instructions of the BEAM, and those that it generates, say on arm64.

use stacktap_binary::arm64::{Instruction, words};

use super::fresh_frames::Effect;

/// The register with the top of the Erlang stack.
const STACK: u8 = 20;
const PAGE_MASK: u64 = 0xfff;

fn instructions(code: &[u8], start: u64) -> impl Iterator<Item = (u64, Instruction)> {
    (start..).step_by(4).zip(words(code).map(Instruction::decode))
}

/// What each instruction does to the frame on the Erlang stack, by its offset.
pub(super) fn effects(code: &[u8]) -> Vec<(u32, Effect)> {
    let step = |(start, instruction): (u64, Instruction)| {
        let target = |distance| start.wrapping_add_signed(distance) as u32;
        let effect = match instruction {
            Instruction::Add { to: STACK, from: STACK, amount } => Effect::Grows(-amount),
            Instruction::Transfer(transfer) if transfer.base == STACK && transfer.advance > 0 => {
                Effect::Grows(-transfer.advance)
            }
            Instruction::Call(_) => Effect::Calls,
            Instruction::Branch(distance) => Effect::Branches(target(distance)),
            Instruction::Jump(distance) => Effect::Jumps(target(distance)),
            Instruction::JumpThrough(_) | Instruction::Return | Instruction::Trap => Effect::Leaves,
            _ => Effect::None,
        };
        (start as u32, effect)
    };
    instructions(code, 0).map(step).collect()
}

/// The addresses that the code may spell out. A compiler puts other instructions between the two halves of one.
pub(super) fn addresses_in(code: &[u8], start: u64) -> Vec<u64> {
    let mut pages = [None; 32];
    let address = |(at, instruction): (u64, Instruction)| {
        let (base, offset) = match instruction {
            Instruction::Page { to, distance } => {
                pages[usize::from(to)] = Some((at & !PAGE_MASK).wrapping_add_signed(distance));
                return None;
            }
            Instruction::Add { from, amount, .. } => (from, amount),
            Instruction::Transfer(transfer) => (transfer.base, transfer.offset),
            _ => return None,
        };
        Some(pages[usize::from(base)]?.wrapping_add_signed(offset.into()))
    };
    instructions(code, start).filter_map(address).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::fresh_frames::sizes_along;
    use super::*;

    fn bytes(words: &[u32]) -> Vec<u8> {
        words.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    #[test]
    fn a_frame_lasts_until_it_is_trimmed_or_left() {
        let code = bytes(&[
            0x5400_00c1, // 0: b.ne 24
            0xd100_6294, // 4: sub x20, x20, 24
            0xf840_8699, // 8: ldr x25, [x20], 8
            0x9400_0100, // 12: bl
            0x9100_4294, // 16: add x20, x20, 16
            0xd503_201f, // 20: nop
            0xf840_869e, // 24: ldr x30, [x20], 8
            0xd65f_03c0, // 28: ret
        ]);
        assert_eq!(sizes_along(&effects(&code)), [(0, 0), (8, 3), (12, 2), (20, 0)]);
    }

    #[test]
    fn the_halves_of_an_address_may_lie_apart() {
        let code = bytes(&[
            0xb000_0001, // adrp x1, the next page
            0xd503_201f, // nop
            0x9100_4021, // add x1, x1, 16
        ]);
        assert_eq!(addresses_in(&code, 0x5008), [0x6010]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_code_gives_runs_in_order(code: Vec<u8>, start: u32) {
            prop_assert!(sizes_along(&effects(&code)).is_sorted_by(|one, other| one.0 < other.0));
            prop_assert!(addresses_in(&code, start.into()).len() <= code.len() / 4);
        }
    }
}
