//! One sample's frames, on their way through the stages.

use std::rc::Rc;
use std::sync::Arc;

use stacktap_ebpf::ScriptWalk;
use stacktap_runtimes::ScriptCode;

use super::truncation::Truncation;
use crate::files::{Opened, RawFrame};
use crate::processes::{Place, SampleContext};

#[derive(Default)]
pub struct Stack {
    /// Leaf first.
    pub frames: Vec<RawFrame>,
    /// For each native user frame. Until script frames are merged in, those are the last of `frames`.
    pub user: Vec<UserFrame>,
    /// The script frames that user space has found while it was unwinding.
    pub resumed: ScriptWalk,
    /// What the script frames among `frames` index.
    pub script_code: Vec<Arc<ScriptCode>>,
    pub truncation: Option<Truncation>,
}

#[derive(Clone, Copy)]
pub struct UserFrame {
    /// At run time.
    pub address: u64,
    /// Its low half, if it is known.
    pub stack_pointer: Option<u32>,
}

impl Stack {
    /// Also lets go of the files that the frames keep open.
    pub fn clear(&mut self) {
        self.frames.clear();
        self.user.clear();
        self.resumed = ScriptWalk::default();
        self.script_code.clear();
        self.truncation = None;
    }

    /// For an address that a runtime has listed. False if it is in no code, which truncates the stack.
    pub fn push_native(
        &mut self,
        address: u64,
        last: &mut Option<Place>,
        context: &mut SampleContext<'_>,
    ) -> bool {
        let opened = context.locate_near(last, address).map(|place| &place.opened);
        self.frames.extend(opened.map(|opened| (Rc::clone(&opened.code), address.wrapping_add(opened.bias))));
        self.truncation = if opened.is_some() { self.truncation } else { Some(Truncation::UnknownCode) };
        opened.is_some()
    }

    pub(super) fn push_user(&mut self, opened: &Opened, address: u64, stack_pointer: Option<u32>) {
        self.frames.push((Rc::clone(&opened.code), address.wrapping_add(opened.bias)));
        self.user.push(UserFrame { address, stack_pointer });
    }
}
