//! Places a sample's addresses in their files, and finishes its walk if the kernel side could not.

use std::ops::Range;
use std::rc::Rc;

use stacktap_binary::unwind::Rule;
use stacktap_ebpf::abi::{self, MAX_USER_FRAMES, REG_STACK, Registers};
use stacktap_ebpf::{RawSample, StackCopy, TableStore, frame_address};
use stacktap_model::FrameKind;

use super::inferred::InferredCode;
use super::kernel_code::KernelCode;
use super::stack::Stack;
use super::truncation::Truncation;
use super::{blocked, generated};
use crate::files::{Code, Opened, Source, end_rule, pack_rule};
use crate::processes::SampleContext;

pub struct Unwinder {
    /// The last span of time in which changes to code may have gone unreported.
    pub blind_spot: Range<u64>,
    pub kernel: KernelCode,
    inferred: InferredCode,
    /// These stand for the kernel's side and the user's, where that was switched off.
    omitted: [Rc<Code>; 2],
    /// By `enum block_state`, from its second.
    block_states: [Rc<Code>; 3],
}

impl Default for Unwinder {
    fn default() -> Self {
        Self {
            blind_spot: 0..0,
            kernel: KernelCode::default(),
            inferred: InferredCode::default(),
            omitted: [Code::label(FrameKind::Kernel, "[kernel]"), Code::label(FrameKind::Native, "[user]")],
            block_states: ["[sleeping]", "[waiting for cpu]", "[throttled]"]
                .map(|name| Code::label(FrameKind::Kernel, name)),
        }
    }
}

impl Unwinder {
    /// Fills an empty stack.
    pub fn unwind(&mut self, sample: &RawSample<'_>, context: &mut SampleContext<'_>, stack: &mut Stack) {
        let header = sample.header;
        let block_state =
            usize::from(header.block_state).checked_sub(1).and_then(|index| self.block_states.get(index));
        stack.frames.extend(block_state.map(|label| (Rc::clone(label), 0)));
        // A return address may be the first byte of the next function.
        let kernel = sample
            .kernel_frames
            .iter()
            .enumerate()
            .map(|(depth, address)| address.wrapping_sub(depth.min(1) as u64));
        stack.frames.extend(kernel.map(|address| self.kernel.frame(address)));
        stack.truncation = self.add_user_frames(sample, context, stack);
        if cfg!(target_arch = "aarch64") && stack.truncation.is_some() {
            drop_false_root(context, stack);
        }
        if stack.frames.is_empty() && stack.truncation.is_none() {
            stack.frames.push((Rc::clone(&self.omitted[usize::from(header.has(abi::FLAG_USER_MODE))]), 0));
        }
    }

    fn add_user_frames(
        &mut self,
        sample: &RawSample<'_>,
        context: &mut SampleContext<'_>,
        stack: &mut Stack,
    ) -> Option<Truncation> {
        let (header, blind) = (sample.header, &self.blind_spot);
        let has_old_list = (1..blind.start).contains(&header.mappings_as_of) && header.time > blind.start;
        if (blind.contains(&header.time) || has_old_list) && sample.has_user_stack() {
            return Some(Truncation::LostRecords);
        }
        let (mut last, without_pointer) =
            (None, sample.user_frames.len().saturating_sub(sample.stack_pointers.len()));
        for (index, &address) in sample.user_frames.iter().enumerate() {
            let Some(place) = context.locate_near(&mut last, address) else {
                return Some(Truncation::UnknownCode);
            };
            let stack_pointer = index.checked_sub(without_pointer).map(|index| sample.stack_pointers[index]);
            stack.push_user(&place.opened, address, stack_pointer);
            // The frame is real, but the kernel side stepped out of it by the rules of the code before.
            if place.replaced_at > header.mappings_as_of {
                context.tables.remove_mappings(header.pid);
                return Some(Truncation::CodeReplaced);
            }
        }
        let Some((registers, copy)) = sample.miss else { return Truncation::of(header.outcome) };
        match resume((registers, copy), &mut self.inferred, sample, context, stack) {
            // A frame pointer that leads outside the copy looks like none at all.
            Some(Truncation::UnreadableStack | Truncation::NoUnwindInfo)
                if header.outcome == abi::OUTCOME_COPY_BUDGET =>
            {
                Some(Truncation::CopyBudget)
            }
            truncation => truncation,
        }
    }
}

/// Goes on from where the kernel side has missed, on its copy of the stack.
fn resume(
    (mut registers, copy): (Registers, &StackCopy),
    inferred: &mut InferredCode,
    sample: &RawSample<'_>,
    context: &mut SampleContext<'_>,
    stack: &mut Stack,
) -> Option<Truncation> {
    // The kernel side has followed the frame pointers of any other thread.
    let (mut last, mut must_follow) = (None, sample.header.has(abi::FLAG_STILL_BLOCKED));
    while stack.user.len() < MAX_USER_FRAMES as usize {
        let Some(place) = context.locate_near(&mut last, registers.pc) else {
            return Some(Truncation::UnknownCode);
        };
        let is_anonymous = Rc::ptr_eq(&place.opened.code, &context.locator.anonymous);
        let rule = if matches!(place.opened.code.source, Source::Opaque(_)) && place.opened.retry_at.is_none()
        {
            match generated::unwind(place, (sample.header, copy), &mut registers, context, stack) {
                abi::OUTCOME_BY_FRAME_POINTER if !is_anonymous => pack_rule(Rule::GuessFramePointer),
                abi::OUTCOME_BY_FRAME_POINTER => {
                    inferred.rule((&registers, copy), &place.region, sample.header.process_key, context)
                }
                abi::OUTCOME_CONTINUE => continue,
                outcome => return Truncation::of(outcome),
            }
        } else {
            rule_at(&place.opened, registers.pc, context.tables)
        };
        let stack_pointer = registers.value[REG_STACK as usize] as u32;
        stack.push_user(&place.opened, frame_address(&registers, &rule), Some(stack_pointer));
        if u32::from(rule.kind) == abi::RULE_FRAME_POINTER && std::mem::take(&mut must_follow) {
            stack.resumed.append(
                blocked::follow_frame_pointers(sample.header, registers, copy, context).unwrap_or_default(),
            );
        }
        match copy.step(&mut registers, &rule) {
            abi::OUTCOME_CONTINUE => {}
            outcome => return Truncation::of(outcome),
        }
    }
    Some(Truncation::TooDeep)
}

fn rule_at(Opened { code, bias, .. }: &Opened, address: u64, tables: &mut TableStore) -> abi::Rule {
    let rule = match (&code.source, &code.keys) {
        (Source::Executable(executable), Some(keys)) => {
            keys.rule(executable, address.wrapping_add(*bias), tables)
        }
        _ => None,
    };
    rule.unwrap_or(end_rule(abi::OUTCOME_UNREADABLE_FILE))
}

/// A coroutine that is entered by `ret` on arm64 has its own first instruction for a return address.
fn drop_false_root(context: &mut SampleContext<'_>, stack: &mut Stack) {
    let [.., callee, root] = stack.user[..] else { return };
    if context.function_at(callee.address).is_some_and(|function| function.start == root.address + 1) {
        stack.frames.pop();
        stack.user.pop();
        stack.truncation = Some(Truncation::NullReturn);
    }
}
