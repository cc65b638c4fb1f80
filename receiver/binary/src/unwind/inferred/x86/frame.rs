//! What is known about a function's frame before one of its instructions.

use super::decode::{Effect, RBP, RBX, RSP};
use crate::unwind::rule::{Cfa, FrameRule, Rule, Saved};

const WORD: i32 = 8;
/// The registers whose values in the caller a walk carries.
const TRACKED: [u8; 2] = [RBP, RBX];
/// `rbx`, `rbp` and `r12` to `r15`.
const CALLEE_SAVED: u16 = 1 << RBX | 1 << RBP | 0xf000;

/// A depth is a distance below the canonical frame address (CFA).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Frame {
    /// The depth of `rsp`. It is unknown once the stack is aligned, or grown by a variable amount.
    depth: Option<i32>,
    frame_pointer_depth: Option<i32>,
    /// One more register that points into the stack, and its depth.
    copy: Option<(u8, i32)>,
    /// The offset from `rsp` of a word that points into the stack, and its depth.
    stored_copy: Option<(i32, i32)>,
    saved: [Saved; 2],
    /// `vfork` keeps its return address in a register, since the child overwrites the stack.
    return_register: Option<u8>,
}

impl Frame {
    pub const AT_ENTRY: Self = Self {
        depth: Some(WORD),
        frame_pointer_depth: None,
        copy: None,
        stored_copy: None,
        saved: [Saved::Unchanged; 2],
        return_register: None,
    };

    /// Whether the stack holds only the return address.
    pub fn is_bare(&self) -> bool {
        self.depth == Some(WORD) && self.return_register.is_none()
    }

    /// Whether a call from here finds the stack aligned as the ABI asks.
    pub fn is_aligned(&self) -> Option<bool> {
        self.depth.map(|depth| depth % (2 * WORD) == 0)
    }

    pub fn has_same_depth(&self, other: &Self) -> bool {
        self.depth == other.depth
    }

    pub fn has_frame_pointer(&self) -> bool {
        (self.frame_pointer_depth, self.saved[0]) == (Some(2 * WORD), Saved::AtCfa(-16))
    }

    pub fn has_saved_register(&self) -> bool {
        self.saved.iter().any(|saved| matches!(saved, Saved::AtCfa(_)))
    }

    pub fn has_callers_frame_pointer(&self) -> bool {
        self.saved[0] == Saved::Unchanged
    }

    /// `None` if no valid function could do this here, or if the CFA is then lost.
    pub fn after(mut self, effect: Effect) -> Option<Self> {
        match effect {
            Effect::None | Effect::Write(0) => return Some(self),
            Effect::Push(from) => {
                self.move_stack_pointer(-WORD)?;
                if self.return_register.is_some() {
                    self.return_register.take_if(|&mut register| from == Some(register))?;
                }
                from.into_iter().for_each(|from| self.store(from, 0));
            }
            Effect::Pop(to) if self.is_bare() => {
                self.return_register = Some(to.filter(|to| (CALLEE_SAVED | 1 << RSP) & 1 << to == 0)?);
                self.depth = Some(0);
            }
            Effect::Pop(to) => {
                to.into_iter().for_each(|to| self.load(to, 0));
                self.move_stack_pointer(WORD)?;
            }
            Effect::Leave => {
                return self
                    .after(Effect::Move { to: RSP, from: RBP, offset: 0 })?
                    .after(Effect::Pop(Some(RBP)));
            }
            Effect::Move { to: RSP, from: RSP, offset } => self.move_stack_pointer(offset)?,
            Effect::Move { to, from, offset } => {
                self.set(to, self.depth_of(from).and_then(|depth| depth.checked_sub(offset)))
            }
            Effect::Store { from, offset } => self.store(from, offset),
            Effect::Load { to, offset } => self.load(to, offset),
            Effect::Clear(register) => self.set(register, None),
            Effect::Write(registers) => (0..16)
                .filter(|register| registers & 1 << register != 0)
                .for_each(|register| self.set(register, None)),
        }
        let least = if self.return_register.is_some() { 0 } else { WORD };
        (self.cfa().is_some() && self.depth.is_none_or(|depth| depth >= least)).then_some(self)
    }

    pub fn after_call(mut self) -> Option<Self> {
        // Assembly that has nothing but such a copy knows that its callee keeps it.
        if self.depth.is_some() {
            self.copy.take_if(|(register, _)| CALLEE_SAVED & 1 << *register == 0);
        }
        self.return_register.is_none().then_some(self)
    }

    /// What holds where two paths join. `None` if they disagree about the CFA.
    pub fn meet(self, other: Self) -> Option<Self> {
        fn common<T: PartialEq>(one: Option<T>, other: Option<T>) -> Option<T> {
            if one == other { one } else { None }
        }
        let met = Self {
            depth: common(self.depth, other.depth),
            frame_pointer_depth: common(self.frame_pointer_depth, other.frame_pointer_depth),
            copy: common(self.copy, other.copy),
            stored_copy: common(self.stored_copy, other.stored_copy),
            saved: [0, 1].map(|index| match (self.saved[index], other.saved[index]) {
                (one, other) if one == other => one,
                _ => Saved::Lost,
            }),
            return_register: self.return_register,
        };
        (met.cfa().is_some() && self.return_register == other.return_register).then_some(met)
    }

    pub fn rule(&self) -> Rule {
        let return_address = self.return_register.map_or(Saved::AtCfa(-8), Saved::InRegister);
        let [frame_pointer, base] = self.saved;
        self.cfa()
            .map_or(Rule::Unknown, |cfa| Rule::Frame(FrameRule { cfa, return_address, frame_pointer, base }))
    }

    fn cfa(&self) -> Option<Cfa> {
        let by = |register, offset| Cfa::Offset { register, offset };
        let by_frame_pointer = self.frame_pointer_depth.map(|depth| by(RBP, depth));
        // A true frame pointer also holds on paths that were not seen, and needs fewer rows.
        by_frame_pointer
            .filter(|_| self.has_frame_pointer())
            .or(self.depth.map(|depth| by(RSP, depth)))
            .or(by_frame_pointer)
            .or_else(|| {
                let (offset, depth) = self.stored_copy?;
                Some(Cfa::Deref { register: RSP, offset, addend: depth.try_into().ok()? })
            })
            .or(self.copy.map(|(register, depth)| by(register, depth)))
    }

    fn depth_of(&self, register: u8) -> Option<i32> {
        match register {
            RSP => self.depth,
            RBP => self.frame_pointer_depth,
            _ => self.copy.filter(|copy| copy.0 == register).map(|copy| copy.1),
        }
    }

    fn saved_mut(&mut self, register: u8) -> Option<&mut Saved> {
        TRACKED.iter().position(|&tracked| tracked == register).map(|index| &mut self.saved[index])
    }

    fn set(&mut self, register: u8, depth: Option<i32>) {
        if let Some(saved @ Saved::Unchanged) = self.saved_mut(register) {
            *saved = Saved::Lost;
        }
        match (register, depth) {
            (RSP, _) => {
                self.stored_copy = None;
                self.set_depth(depth);
            }
            (RBP, _) => self.frame_pointer_depth = depth,
            (_, Some(depth)) if self.depth.is_some() || self.copy.is_none_or(|copy| copy.0 == register) => {
                self.copy = Some((register, depth))
            }
            _ => _ = self.copy.take_if(|copy| copy.0 == register),
        }
    }

    /// A function restores a register before it frees the place where it saved it.
    fn set_depth(&mut self, depth: Option<i32>) {
        let has_shrunk = self.depth.is_none_or(|old| depth < Some(old));
        self.depth = depth;
        for saved in &mut self.saved {
            if let (Saved::AtCfa(offset), Some(depth)) = (*saved, depth)
                && has_shrunk
                && depth < -i32::from(offset)
            {
                *saved = Saved::Unchanged;
            }
        }
    }

    fn move_stack_pointer(&mut self, bytes: i32) -> Option<()> {
        if let Some(depth) = self.depth {
            self.set_depth(Some(depth.checked_sub(bytes)?));
        }
        self.stored_copy =
            self.stored_copy.and_then(|(offset, depth)| Some((offset.checked_sub(bytes)?, depth)));
        Some(())
    }

    fn slot(&self, offset: i32) -> Option<Saved> {
        offset.checked_sub(self.depth?)?.try_into().ok().map(Saved::AtCfa)
    }

    fn store(&mut self, from: u8, offset: i32) {
        if let (Some(slot), Some(saved @ Saved::Unchanged)) = (self.slot(offset), self.saved_mut(from)) {
            *saved = slot;
        }
        self.stored_copy.take_if(|stored| stored.0 == offset);
        if self.depth.is_none() && self.stored_copy.is_none() {
            self.stored_copy = self.depth_of(from).map(|depth| (offset, depth));
        }
    }

    fn load(&mut self, to: u8, offset: i32) {
        let slot = self.slot(offset);
        self.set(to, self.stored_copy.filter(|stored| stored.0 == offset).map(|stored| stored.1));
        if let Some(saved) = self.saved_mut(to).filter(|saved| Some(**saved) == slot) {
            *saved = Saved::Unchanged;
        }
    }
}
