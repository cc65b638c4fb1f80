//! Has a runtime step through the code that it has generated, after a miss.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use stacktap_ebpf::abi::{self, Mapping, Outcome, Registers, SampleHeader};
use stacktap_ebpf::{StackCopy, StoppedThread};
use stacktap_runtimes::{Unwinder, with_cached_reads};

use super::stack::Stack;
use crate::common::warn_once;
use crate::processes::{Place, SampleContext, unwinder_key};

/// The mapping that has an unwinder step through these addresses.
pub fn mapping_for(unwinder: &Unwinder, Range { start, end }: Range<u64>) -> Mapping {
    let (bias, extent) = unwinder.operands;
    Mapping {
        start,
        end,
        bias: unwinder.config.as_ref().map_or(bias, unwinder_key),
        extent,
        stepper: (abi::STEPPER_RUNTIME + unwinder.walker) as u16,
        names_config: unwinder.config.is_some().into(),
    }
}

/// For a frame in no executable. Adds the frames that a runtime steps over, and leaves `registers` at the next.
pub fn unwind(
    place: &Place,
    (header, copy): (&SampleHeader, &StackCopy),
    registers: &mut Registers,
    context: &mut SampleContext<'_>,
    stack: &mut Stack,
) -> Outcome {
    context.search_for_runtimes();
    locate_code(header, context);
    let is_anonymous = Rc::ptr_eq(&place.opened.code, &context.locator.anonymous);
    let (memory, runtimes) = (context.memory(), &mut context.process.runtimes);
    let owner =
        |unwinder: &&Unwinder| unwinder.addresses.as_ref().is_some_and(|code| code.contains(&registers.pc));
    let unwinder = match runtimes.unwinders().find(owner) {
        None if runtimes.has_unknown_code() => return abi::OUTCOME_UNKNOWN_CODE,
        None if !is_anonymous => runtimes.unwinder_of_opaque_files(),
        owner => owner.or_else(|| runtimes.unwinder_of_anonymous(place.is_shared)),
    };
    let Some(unwinder) = unwinder else { return abi::OUTCOME_BY_FRAME_POINTER };
    let mapping = mapping_for(unwinder, unwinder.addresses.clone().unwrap_or(place.region.clone()));
    let depth = stack.user.len();
    let (walk, frames, outcome) = match unwinder.config {
        None => StoppedThread { header, stack: copy, read: &|_, _| 0 }.unwind_generated(
            (&mapping, None),
            depth,
            registers,
        ),
        Some(config) => {
            let (header, copy, mut caller) = (*header, copy.clone(), *registers);
            let walk = move |memory| {
                let walk = with_cached_reads(memory, |read| {
                    let thread = StoppedThread { header: &header, stack: &copy, read };
                    thread.unwind_generated((&mapping, Some(&config)), depth, &mut caller)
                });
                (walk, caller)
            };
            let read = runtimes.budget.spend(memory.host, header.time, || memory.within_deadline(walk));
            let Some(Ok((walk, caller))) = read else { return abi::OUTCOME_UNKNOWN_CODE };
            *registers = caller;
            walk
        }
    };
    frames
        .into_iter()
        .for_each(|[address, pointer]| stack.push_user(&place.opened, address, Some(pointer as u32)));
    stack.resumed.append(walk);
    outcome
}

/// Asks the runtimes that have yet to say where their code is.
fn locate_code(header: &SampleHeader, context: &mut SampleContext<'_>) {
    let memory = context.memory();
    for known in context.process.runtimes.instances.iter_mut().filter(|known| known.has_unknown_code()) {
        if known.begin_attempt(header.time, memory.host.now()) {
            let instance = Arc::clone(&known.instance);
            if let Ok(Err(unsupported)) = memory.within_deadline(move |memory| instance.locate_code(memory)) {
                warn_once(&unsupported);
                known.is_unsupported = true;
            }
        }
    }
}
