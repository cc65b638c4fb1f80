//! Follows the paths through a run of instructions, to find the frame before each.
//!
//! The targets of calls begin functions. Other code that nothing is seen to reach is tried as a function, and
//! then as a case of a nearby `switch`. A guess is dropped when its paths contradict it, and kept only if
//! something speaks for it: a return with a bare stack, a prologue, or the lack of any other explanation.

use std::collections::{BTreeSet, VecDeque};
use std::ops::RangeBounds;

use super::FUNCTION_ALIGNMENT;
use super::decode::{Effect, Flow, Instruction, RBP};
use super::frame::Frame;

/// Keeps the work linear in the length of the code.
const MAX_VISITS: u8 = 40;
const MAX_JUMPS_SEARCHED: usize = 32;
const MAX_SWITCHES_TRIED: usize = 4;
/// From the system call in `clone` to where the new thread clears its frame pointer.
const MAX_INSTRUCTIONS_TO_NEW_THREAD: usize = 4;
const MAX_ROOT_INSTRUCTIONS: usize = 40;

#[derive(Clone, Copy, PartialEq)]
pub enum Finding {
    Frame(Frame),
    /// The first code of a new thread.
    Root,
}

#[derive(Clone, Copy, Default)]
struct Node {
    finding: Option<Finding>,
    /// The guess that first reached it.
    guess: u32,
    /// The index of the instruction that it calls or jumps to.
    target: Option<u32>,
    is_called: bool,
    is_jumped_to: bool,
    /// For a function that is called: whether it returns, if that is certain.
    returns: Option<bool>,
    visits: u8,
}

/// What the paths of one guess have shown.
#[derive(Clone, Copy, Default)]
struct Evidence {
    is_confirmed: bool,
    has_aligned_call: bool,
    has_unaligned_call: bool,
    has_joined: bool,
    has_freed_frame: bool,
    /// A path has freed more than the frame, or has lost it.
    has_broken_frame: bool,
    /// A path goes to code that is not at hand.
    has_left: bool,
    /// It goes to an address where no function would begin.
    has_left_unaligned: bool,
    has_indirect_jump: bool,
    has_switch_after_prologue: bool,
}

impl Evidence {
    fn may_return(&self) -> bool {
        self.is_confirmed || self.has_left || self.has_indirect_jump
    }

    /// Inside a function the stack is aligned, so code that needs one more word for a call is an entry.
    fn shows_prologue(&self) -> bool {
        self.has_aligned_call || self.has_switch_after_prologue
    }

    /// A few instructions and a jump to afar look the same at any depth, and many functions are no more.
    fn is_only_far_jump(&self) -> bool {
        let shows_depth =
            self.is_confirmed || self.has_joined || self.has_aligned_call || self.has_freed_frame;
        self.has_left && !shows_depth && !self.has_indirect_jump
    }
}

struct Paths<'a> {
    instructions: &'a [Instruction],
    /// Of the gap.
    address: u64,
    nodes: Vec<Node>,
    /// The functions that are known so far.
    entries: BTreeSet<usize>,
    indirect_jumps: Vec<usize>,
    guess: u32,
    /// The present guess begins at the target of a call.
    is_certain: bool,
    needs_proof: bool,
    /// What the present guess has overwritten.
    journal: Vec<(usize, Option<Finding>)>,
}

/// Where functions keep frame pointers, code that makes calls without one is more likely part of some frame, as
/// V8's builtins are. So there, with `needs_proof`, only a return or a join is evidence.
pub fn follow(
    instructions: &[Instruction],
    address: u64,
    needs_proof: bool,
) -> impl Iterator<Item = Option<Finding>> + use<> {
    let mut paths = Paths { needs_proof, is_certain: true, ..Paths::new(instructions, address) };
    for entry in paths.entries.clone() {
        paths.follow_called(entry);
    }
    paths.is_certain = false;
    // A `switch` may be reached only through a case that lies after its own.
    for is_last_round in [false, true] {
        for index in 0..instructions.len() {
            if paths.nodes[index].finding.is_none() && paths.may_begin_run(index) {
                paths.explain(index, is_last_round && !needs_proof);
            }
        }
    }
    paths.nodes.into_iter().map(|node| node.finding)
}

impl<'a> Paths<'a> {
    fn new(instructions: &'a [Instruction], address: u64) -> Self {
        let mut nodes = vec![Node::default(); instructions.len()];
        let (mut entries, mut indirect_jumps) = (BTreeSet::new(), Vec::new());
        for (index, instruction) in instructions.iter().enumerate() {
            let (Flow::Call(Some(distance)) | Flow::Branch(distance) | Flow::Jump(distance)) =
                instruction.flow
            else {
                indirect_jumps.extend((instruction.flow == Flow::IndirectJump).then_some(index));
                continue;
            };
            let target = instruction.end().checked_add_signed(distance);
            let target = target.and_then(|at| instructions.binary_search_by_key(&at, |other| other.at).ok());
            let Some(target) = target else { continue };
            nodes[index].target = Some(target as u32);
            if !matches!(instruction.flow, Flow::Call(_)) {
                nodes[target].is_jumped_to = true;
            } else if distance != 0 {
                nodes[target].is_called = true;
                entries.insert(target);
            }
        }
        Self {
            instructions,
            address,
            nodes,
            entries,
            indirect_jumps,
            guess: 0,
            is_certain: false,
            needs_proof: false,
            journal: Vec::new(),
        }
    }

    fn next(&self, index: usize) -> Option<usize> {
        (self.instructions.get(index + 1)?.at == self.instructions[index].end()).then_some(index + 1)
    }

    fn may_begin_run(&self, index: usize) -> bool {
        if self.instructions[index].is_padding() {
            return false;
        }
        let is_reached =
            |before: usize| self.next(before).is_some() && !self.instructions[before].may_end_run();
        let last =
            (0..index).rfind(|&before| self.instructions[before].flow != Flow::Nop || !is_reached(before));
        !last.is_some_and(is_reached)
    }

    fn follow_called(&mut self, entry: usize) {
        let mut returns = None;
        self.try_guess(entry, Frame::AT_ENTRY, |evidence| {
            returns = (evidence.is_confirmed || !evidence.may_return()).then_some(evidence.is_confirmed);
            true
        });
        self.nodes[entry].returns = returns;
    }

    /// Tries to find the frame of code that nothing is seen to reach.
    fn explain(&mut self, start: usize, is_last_round: bool) {
        let (mut may_be_function, needs_proof) = (false, self.needs_proof);
        let is_nothing_else = is_last_round && self.lies_between_functions(start);
        let is_aligned = self.is_aligned(start);
        let is_function = self.try_guess(start, Frame::AT_ENTRY, |evidence| {
            may_be_function = !evidence.has_unaligned_call && !evidence.has_broken_frame;
            // A part that the compiler has moved away also ends in a far jump, but seldom from or to such an address.
            let is_thunk = (evidence.has_indirect_jump && !evidence.has_left)
                || (is_aligned && !evidence.has_left_unaligned);
            let seems_function = evidence.shows_prologue() || (is_nothing_else && is_thunk);
            evidence.is_confirmed || (seems_function && may_be_function && !needs_proof)
        });
        if is_function {
            return;
        }
        let switches = self.switches_around(start);
        let is_only_choice =
            is_last_round && switches.len() == 1 && !may_be_function && self.knows_jumps(start, ..);
        switches
            .into_iter()
            .any(|frame| self.try_guess(start, frame, |evidence| evidence.is_confirmed || is_only_choice));
    }

    /// The indirect jumps between the entries around `index`, the nearest first.
    fn jumps_around(&self, index: usize) -> impl Iterator<Item = usize> {
        let start = self.entries.range(..index).next_back().copied().unwrap_or(0);
        let end = self.entries.range(index..).next().copied().unwrap_or(usize::MAX);
        let [start, middle, end] =
            [start, index, end].map(|at| self.indirect_jumps.partition_point(|&jump| jump < at));
        let before = self.indirect_jumps[start..middle].iter().rev().take(MAX_JUMPS_SEARCHED);
        let after = self.indirect_jumps[middle..end].iter().take(MAX_JUMPS_SEARCHED);
        before.chain(after).copied()
    }

    /// Whether nothing around it could reach it with a frame.
    fn lies_between_functions(&self, index: usize) -> bool {
        !self.nodes[index].is_jumped_to
            && self.knows_jumps(index, ..index)
            && self.switches_around(index).is_empty()
    }

    /// Whether the function around `index` is seen from its start, with the frame of each indirect jump in `part`.
    fn knows_jumps(&self, index: usize, part: impl RangeBounds<usize>) -> bool {
        self.entries.first().is_some_and(|&first| first < index)
            && self
                .jumps_around(index)
                .all(|jump| !part.contains(&jump) || self.nodes[jump].finding.is_some())
    }

    fn is_aligned(&self, index: usize) -> bool {
        (self.address + u64::from(self.instructions[index].at)).is_multiple_of(FUNCTION_ALIGNMENT)
    }

    fn switches_around(&self, index: usize) -> Vec<Frame> {
        let mut frames = Vec::<Frame>::new();
        for jump in self.jumps_around(index) {
            if let Some(Finding::Frame(frame)) = self.nodes[jump].finding
                && !frame.is_bare()
                && frames.len() < MAX_SWITCHES_TRIED
                && !frames.iter().any(|known| known.has_same_depth(&frame))
            {
                frames.push(frame);
            }
        }
        frames
    }

    /// Follows every path from `start`, and keeps the findings if they are consistent and `accept` agrees.
    fn try_guess(&mut self, start: usize, frame: Frame, accept: impl FnOnce(Evidence) -> bool) -> bool {
        self.guess += 1;
        self.journal.clear();
        let (mut evidence, mut calls) = (Evidence::default(), VecDeque::new());
        if self.spread(start, frame, &mut evidence, &mut calls).is_none() {
            self.undo(0);
            return false;
        }
        let mut may_confirm = true;
        while let Some(call) = calls.pop_front() {
            evidence.has_left |= self.after_padding(call).is_none();
            let Some((next, frame)) = self.return_site(call) else { continue };
            // A call that never returns is followed by other code, whose paths then contradict the frame.
            let (mark, mut seen, mut further) = (self.journal.len(), Evidence::default(), VecDeque::new());
            let is_consistent = self.spread(next, frame, &mut seen, &mut further).is_some()
                && !(frame.is_aligned() == Some(true) && seen.has_unaligned_call)
                && !seen.is_only_far_jump();
            evidence.has_left |= seen.may_return();
            evidence.has_broken_frame |= seen.has_broken_frame;
            if !is_consistent {
                self.undo(mark);
                continue;
            }
            // After a bare call that never returns, the next function would seem to confirm the guess.
            may_confirm &= !frame.is_bare() || self.callee_returns(call) == Some(true);
            evidence.is_confirmed |= seen.is_confirmed && may_confirm;
            evidence.has_unaligned_call |= seen.has_unaligned_call;
            further.into_iter().for_each(|call| self.queue(call, &mut calls));
        }
        let is_accepted = accept(evidence);
        if !is_accepted {
            self.undo(0);
        } else if frame == Frame::AT_ENTRY && evidence.shows_prologue() {
            self.entries.insert(start);
        }
        is_accepted
    }

    /// Code that is also jumped to waits, since a jump says more about it than a call that may not return.
    fn queue(&self, call: usize, calls: &mut VecDeque<usize>) {
        match self.after_padding(call).is_some_and(|next| self.nodes[next].is_jumped_to) {
            true => calls.push_back(call),
            false => calls.push_front(call),
        }
    }

    fn after_padding(&self, index: usize) -> Option<usize> {
        let following = std::iter::successors(self.next(index), |&index| self.next(index));
        let mut following = following.take(FUNCTION_ALIGNMENT as usize);
        following.find(|&next| self.instructions[next].flow != Flow::Nop || self.nodes[next].is_jumped_to)
    }

    fn callee_returns(&self, call: usize) -> Option<bool> {
        self.nodes[self.nodes[call].target? as usize].returns
    }

    /// Where a call returns to, and the frame there. `None` if what follows is evidently other code.
    fn return_site(&self, call: usize) -> Option<(usize, Frame)> {
        let Finding::Frame(frame) = self.nodes[call].finding? else { return None };
        if self.callee_returns(call) == Some(false) {
            return None;
        }
        let (frame, next) = (frame.after_call()?, self.after_padding(call)?);
        let (at, node) = (self.instructions[next].at, &self.nodes[next]);
        // Code that is not optimised has a `nop` of its own after some calls.
        let is_aligned_anew = at > self.instructions[call].end() + u32::from(frame.has_frame_pointer())
            && self.is_aligned(next)
            && !node.is_jumped_to;
        (!node.is_called && !is_aligned_anew).then_some((call + 1, frame))
    }

    /// Follows the paths from `start` as far as their next calls. `None` if they contradict the frame.
    fn spread(
        &mut self,
        start: usize,
        frame: Frame,
        seen: &mut Evidence,
        calls: &mut VecDeque<usize>,
    ) -> Option<()> {
        let mut pending = vec![(start, frame)];
        while let Some((index, mut frame)) = pending.pop() {
            let (instruction, node) = (self.instructions[index], self.nodes[index]);
            if node.is_called && index != start {
                frame.is_bare().then_some(())?;
                seen.is_confirmed = true;
                continue;
            }
            if let Some(known) = node.finding {
                let Finding::Frame(known) = known else { continue };
                frame = known.meet(frame)?;
                seen.is_confirmed |= node.guess != self.guess;
                seen.has_joined = true;
                if frame == known {
                    continue;
                }
            }
            if self.starts_thread(index, &frame) {
                self.mark_root(index);
                continue;
            }
            self.nodes[index].visits = Some(node.visits + 1).filter(|&visits| visits <= MAX_VISITS)?;
            self.record(index, Finding::Frame(frame));
            let (next, target) = (self.next(index), node.target.map(|target| target as usize));
            let successors = match instruction.flow {
                Flow::Next | Flow::Nop | Flow::SystemCall => &[next][..],
                Flow::Branch(_) => &[target, next],
                Flow::Jump(_) => &[target],
                Flow::Call(_) => {
                    seen.has_aligned_call |= frame.is_aligned() == Some(true);
                    seen.has_unaligned_call |= frame.is_aligned() == Some(false);
                    // Such code is nearly always the rest of a function, and following it all would take long.
                    (!self.needs_proof || self.is_certain || !frame.is_bare()).then_some(())?;
                    self.queue(index, calls);
                    continue;
                }
                // Only a function that is called is sure enough of its frame to tell that this is no tail call.
                Flow::JumpThroughSlot if !frame.is_bare() && self.is_certain => {
                    seen.has_indirect_jump = true;
                    continue;
                }
                Flow::Return | Flow::JumpThroughSlot => {
                    frame.is_bare().then_some(())?;
                    seen.is_confirmed = true;
                    continue;
                }
                Flow::IndirectJump => {
                    seen.has_indirect_jump = true;
                    seen.has_switch_after_prologue |= frame.has_saved_register();
                    continue;
                }
                Flow::Stop | Flow::Filler => continue,
            };
            seen.has_left |= successors.contains(&None);
            if let (Flow::Branch(distance) | Flow::Jump(distance), None) = (instruction.flow, target) {
                let target =
                    (self.address + u64::from(instruction.end())).wrapping_add_signed(distance.into());
                seen.has_left_unaligned |= !target.is_multiple_of(FUNCTION_ALIGNMENT);
            }
            let after = frame.after(instruction.effect);
            seen.has_broken_frame |= after.is_none();
            let after = after?;
            seen.has_freed_frame |= after.is_bare() && !frame.is_bare();
            pending.extend(successors.iter().flatten().map(|&successor| (successor, after)));
        }
        Some(())
    }

    /// The ABI asks the outermost frame to clear the frame pointer.
    fn starts_thread(&self, index: usize, frame: &Frame) -> bool {
        let before = &self.instructions[index.saturating_sub(MAX_INSTRUCTIONS_TO_NEW_THREAD)..index];
        self.instructions[index].effect == Effect::Clear(RBP)
            && frame.has_callers_frame_pointer()
            && before.iter().any(|instruction| instruction.flow == Flow::SystemCall)
    }

    fn mark_root(&mut self, start: usize) {
        let mut index = Some(start);
        for _ in 0..MAX_ROOT_INSTRUCTIONS {
            let Some(at) = index else { break };
            self.record(at, Finding::Root);
            let goes_on = matches!(self.instructions[at].flow, Flow::Next | Flow::SystemCall | Flow::Call(_));
            index = self
                .next(at)
                .filter(|&next| goes_on && !self.nodes[next].is_jumped_to && !self.nodes[next].is_called);
        }
    }

    fn record(&mut self, index: usize, finding: Finding) {
        let node = &mut self.nodes[index];
        if node.finding.is_none() {
            node.guess = self.guess;
        }
        self.journal.push((index, node.finding.replace(finding)));
    }

    fn undo(&mut self, mark: usize) {
        for (index, finding) in self.journal.drain(mark..).rev() {
            self.nodes[index].finding = finding;
        }
    }
}
