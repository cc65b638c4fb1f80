//! Places the frames of an interpreter that keeps a stack of its own.

use stacktap_ebpf::abi::SCRIPT_WHOLE;

use super::interleave::{Evidence, Role, Slot, Step, interleave, interleave_by_address};
use crate::{Activity, NativeEnd, Origin, Placement, ScriptStack, ScriptTruncation, Shown, Stacks};

/// One sample's frames while they are being merged. All are root first.
#[derive(Default)]
pub struct Segments {
    /// Of the native frames, with their run-time addresses.
    pub roles: Vec<(Role, u64)>,
    pub steps: Vec<Step>,
    /// For each step, or `None` if it is not shown.
    pub shown: Vec<Option<Shown>>,
    /// The result of [`Self::merge`].
    pub slots: Vec<Slot>,
}

impl Segments {
    /// Lends `place` one whose roles tell the interpreter's file from other code.
    pub fn with<T>(
        stacks: &Stacks<'_>,
        out: &mut Placement,
        place: impl FnOnce(&mut Self, &mut Placement) -> T,
    ) -> T {
        let mut segments = std::mem::take(&mut out.segments);
        segments.roles.clear();
        segments.steps.clear();
        segments.shown.clear();
        segments.slots.clear();
        segments.roles.extend(stacks.native.iter().rev().map(|frame| {
            let role = match frame.origin {
                Origin::Runtime(_) => Role::Interpreter,
                Origin::OtherFile => Role::Foreign,
                Origin::UnknownFile | Origin::Anonymous => Role::Generated,
            };
            (role, frame.address)
        }));
        let value = place(&mut segments, out);
        out.segments = segments;
        value
    }

    pub fn count(&self, wanted: Role) -> usize {
        self.roles.iter().filter(|&&(role, _)| role == wanted).count()
    }

    pub fn activity(&self, knows_eval_loop: bool) -> Activity {
        let has = |wanted: &[Role]| self.roles.iter().any(|(role, _)| wanted.contains(role));
        match (has(&[Role::Eval, Role::InnerEval]), has(&[Role::Interpreter])) {
            (true, _) => Activity::RunsScripts,
            (false, true) if knows_eval_loop => Activity::Inside,
            (false, true) => Activity::MayRunScripts,
            (false, false) => Activity::Outside,
        }
    }

    /// Fills `slots`: by the addresses of the segments on the native stack if they have any, or else by
    /// counting. Says why the stack is to be marked, if it is.
    pub fn merge(
        &mut self,
        (stacks, script): (&Stacks<'_>, &ScriptStack<'_>),
        native_end: NativeEnd,
        segments_begin_early: bool,
    ) -> Option<ScriptTruncation> {
        let evidence = Evidence {
            is_native_whole: native_end == NativeEnd::Whole,
            is_script_whole: script.outcome == SCRIPT_WHOLE,
            segments_begin_early,
        };
        let root = stacks.native.last().and_then(|root| root.stack_pointer);
        let has_addresses = self.steps.iter().any(|step| step.stack_address != 0);
        let fits = match root.filter(|_| has_addresses) {
            None => interleave(&self.roles, &self.steps, evidence, &mut self.slots),
            Some(root) => {
                let holds = |index: usize, address| stacks.frame_holds(self.roles.len() - 1 - index, address);
                interleave_by_address(&self.roles, &self.steps, evidence, (root, holds), &mut self.slots)
            }
        };
        script.truncation().or((!fits && evidence.is_native_whole).then_some(ScriptTruncation::OrderUnknown))
    }

    /// Merges anew, with the native frame that has this index in `roles` for the root. Those before are left out.
    pub fn merge_from(
        &mut self,
        root: usize,
        (stacks, script): (&Stacks<'_>, &ScriptStack<'_>),
        out: &mut Placement,
    ) -> Option<ScriptTruncation> {
        self.roles.drain(..root);
        self.slots.clear();
        out.hidden.extend(self.roles.len()..stacks.native.len());
        let inner = Stacks { native: &stacks.native[..self.roles.len()], ..*stacks };
        self.merge((&inner, script), NativeEnd::Whole, false)
    }

    /// Adds the script frames as `slots` has them, and hides the native frames that it lacks. `extra` may give
    /// a frame to go before the slot with some index, and `replace` one to stand for a native frame.
    pub fn emit(
        &self,
        extra: Option<(usize, Shown)>,
        replace: impl Fn(Role) -> Option<Shown>,
        out: &mut Placement,
    ) {
        // Counted from the leaf, as in `out`.
        let mut caller = 0;
        for (position, slot) in self.slots.iter().enumerate().rev() {
            match *slot {
                Slot::Script(index) => out.added.extend(self.shown[index].map(|shown| (caller, shown))),
                Slot::Native(index) => {
                    let own = self.roles.len() - 1 - index;
                    out.hidden.extend(caller..own);
                    if let Some(shown) = replace(self.roles[index].0) {
                        out.hidden.push(own);
                        out.added.push((own, shown));
                    }
                    caller = own + 1;
                }
            }
            out.added
                .extend(extra.filter(|&(before, _)| before == position).map(|(_, shown)| (caller, shown)));
        }
        out.hidden.extend(caller..self.roles.len());
    }
}
