//! Puts Perl's frames among the native ones.
//!
//! Calls of the run loop and segments of frames do not pair off. A call from C of an XS sub has a loop and no
//! frame, and an `eval` may start a second loop for the same frames. A block that `sort` or MULTICALL runs keeps
//! its frame between its calls. So each call of the loop is told by its caller, and takes only a segment of its kind.

use std::ops::Range;

use stacktap_ebpf::abi::{PERL_FRAME_BLOCK, PERL_FRAME_TOP_LEVEL, PERL_FRAME_TRAP, SCRIPT_ENTRY};

use crate::common::interleave::Slot;

/// From a loop to the function that starts a second one to catch an exception. The compiler also has a loop under
/// a JMPENV, to fold constants, but further away.
const MAX_CATCH_DISTANCE: usize = 3;

/// What a native frame is to the interpreter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    RunLoop,
    /// `perl_parse` or `perl_run`.
    Program,
    /// `call_sv` or `eval_sv`.
    CallFromC,
    Overloading,
    Other,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Native {
    pub part: Part,
    pub holds_jump: bool,
}

/// A script frame, as far as its place is concerned.
#[derive(Clone, Copy, Debug)]
pub(super) struct Script {
    pub flags: u32,
    /// For an entry: the native frame of a call that is known to come before its own.
    pub after: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Program,
    FromC,
    Block,
}

/// A place where C code runs Perl code.
struct Call {
    kind: Kind,
    /// The index of the native frame that calls the loop, or is about to.
    caller: usize,
    /// Its loop, and any that go on with the same frames. It is empty while there is none.
    loops: Range<usize>,
}

/// Both stacks are root first.
pub(super) struct Order<'a> {
    native: &'a [Native],
    script: &'a [Script],
    calls: Vec<Call>,
}

impl<'a> Order<'a> {
    pub fn new(native: &'a [Native], script: &'a [Script]) -> Self {
        let mut calls = Vec::<Call>::new();
        for (index, frame) in native.iter().enumerate() {
            let waiting = |kind| Call { kind, caller: index, loops: index + 1..index + 1 };
            match frame.part {
                // Only the innermost interpreter is walked.
                Part::Program => calls = vec![waiting(Kind::Program)],
                Part::CallFromC => calls.push(waiting(Kind::FromC)),
                Part::RunLoop if index > 0 => add_loop(&mut calls, index, native[index - 1]),
                _ => {}
            }
        }
        Self { native, script, calls }
    }

    /// Whether the program runs without the JMPENV that it has set up, as it seems to while this thread
    /// works on the interpreter of another.
    pub fn lacks_jump(&self) -> bool {
        self.program().is_some_and(|call| !call.loops.is_empty() && !self.native[call.caller].holds_jump)
    }

    fn program(&self) -> Option<&Call> {
        self.calls.first().filter(|call| call.kind == Kind::Program)
    }

    /// For two whole stacks. Says whether they fit, and otherwise leaves `slots` empty.
    pub fn merge(&self, slots: &mut Vec<Slot>) -> bool {
        let (mut next_call, mut next_native) = (0, 0);
        for (index, frame) in self.script.iter().enumerate() {
            let is_top_level = frame.flags & PERL_FRAME_TOP_LEVEL != 0;
            let (is_block, is_leaf) = (frame.flags & PERL_FRAME_BLOCK != 0, index + 1 == self.script.len());
            let call = match is_top_level {
                true => self.program().map(|_| 0),
                false if frame.flags & SCRIPT_ENTRY != 0 => self.call_of(frame, next_call),
                false if next_call > 0 => {
                    slots.push(Slot::Script(index));
                    continue;
                }
                false => None,
            };
            match call {
                Some(call) => {
                    next_native = self.native_through(&self.calls[call], next_native, slots);
                    next_call = call + 1;
                }
                // The program has ended, or runs on another thread.
                None if is_top_level => continue,
                // It is between two calls.
                None if is_block && is_leaf => continue,
                None if is_block && next_call > 0 => {}
                None => {
                    slots.clear();
                    return false;
                }
            }
            slots.push(Slot::Script(index));
        }
        slots.extend((next_native..self.native.len()).map(Slot::Native));
        true
    }

    /// The call that runs this entry, among those from `first` on.
    fn call_of(&self, entry: &Script, first: usize) -> Option<usize> {
        let mut calls = self.calls.iter().enumerate().skip(first);
        let is_free = |call: &Call| call.kind != Kind::Program && Some(call.caller) > entry.after;
        if entry.flags & PERL_FRAME_BLOCK != 0 {
            return calls
                .find(|(_, call)| is_free(call))
                .filter(|(_, call)| call.kind == Kind::Block)
                .map(|(index, _)| index);
        }
        // `die` drops the frames of calls before it leaves them, and meanwhile it runs destructors, under a trap.
        let may_trap = |call: &Call| call.loops.is_empty() || self.native[call.caller].holds_jump;
        let is_trap = entry.flags & PERL_FRAME_TRAP != 0;
        calls
            .find(|(_, call)| is_free(call) && call.kind == Kind::FromC && (!is_trap || may_trap(call)))
            .map(|(index, _)| index)
    }

    /// Adds the native frames as far as the call's first loop, and returns the index of the next. What leads
    /// from that loop to the others has been called by frames that may have returned since, and is left out.
    fn native_through(&self, call: &Call, from: usize, slots: &mut Vec<Slot>) -> usize {
        slots.extend((from..call.loops.end.min(call.loops.start + 1)).map(Slot::Native));
        call.loops.end
    }

    /// Keeps the native frames that are certain to come before all script frames, or after.
    pub fn keep_ends(&self, is_native_whole: bool, slots: &mut Vec<Slot>) {
        let first = self.calls.first().filter(|_| is_native_whole);
        let root_end = first.map_or(0, |call| self.native_through(call, 0, slots));
        let has_top_level = !is_native_whole || self.program().is_some();
        let is_shown = |&index: &usize| has_top_level || self.script[index].flags & PERL_FRAME_TOP_LEVEL == 0;
        slots.extend((0..self.script.len()).filter(is_shown).map(Slot::Script));
        let leaf_start = self.calls.last().map_or(0, |call| call.loops.end);
        slots.extend((root_end.max(leaf_start)..self.native.len()).map(Slot::Native));
    }
}

fn add_loop(calls: &mut Vec<Call>, index: usize, caller: Native) {
    let running = |kind| Call { kind, caller: index - 1, loops: index..index + 1 };
    match calls.last_mut() {
        // `perl_run` may have one function between itself and its loop.
        Some(last)
            if last.loops.is_empty()
                && index - last.caller <= 1 + usize::from(last.kind == Kind::Program) =>
        {
            last.loops = index..index + 1;
        }
        _ if caller.part == Part::Overloading => calls.push(running(Kind::FromC)),
        Some(last)
            if caller.holds_jump
                && !last.loops.is_empty()
                && index - last.loops.end <= MAX_CATCH_DISTANCE =>
        {
            last.loops.end = index + 1;
        }
        _ if caller.holds_jump => {}
        _ => calls.push(running(Kind::Block)),
    }
}
