//! Tells the kernel side where a process has its code.

use std::ops::Range;

use stacktap_ebpf::TableStore;
use stacktap_ebpf::shared::{self as packed, MAX_MAPPINGS, Mapping};

use crate::SECOND;
use crate::address_space::{Opened, Region};
use crate::attachment::Hosted;
use crate::code::Source;
use crate::jvm::Jvm;
use crate::processes::Process;

/// The kernel side learns late that code was replaced, so code in such a place stays on the miss
/// path until it has lasted this long.
const SETTLING_TIME: u64 = 2 * SECOND;

/// Gives the kernel side the mappings that samples have hit, so that it can walk this process alone.
pub fn publish(process: &Process, now: u64, tables: &mut TableStore) {
    let Some(generation) = process.generation else { return };
    let is_settled = |region: &&Region| region.replaced_at == 0 || region.replaced_at + SETTLING_TIME < now;
    let jit_caller = process.hosted.as_ref().and_then(Hosted::jit_caller);
    let mut mappings: Vec<_> = process
        .space
        .regions()
        .iter()
        .filter(is_settled)
        .filter_map(|region| kernel_mapping(region, jit_caller.clone()))
        .collect();
    if let Some(Hosted { jvm: Jvm::Found(cache), .. }) = &process.hosted {
        mappings
            .retain(|mapping| mapping.end <= cache.addresses.start || cache.addresses.end <= mapping.start);
        mappings.insert(
            mappings.partition_point(|mapping| mapping.start < cache.addresses.start),
            cache.publish(tables),
        );
    } else if process.hosted.as_ref().is_some_and(Hosted::is_seeking_jvm) {
        mappings.retain(|mapping| mapping.stepper != packed::STEPPER_FRAME_POINTER);
    }
    if mappings.len() > MAX_MAPPINGS as usize {
        mappings.sort_by_key(|mapping| mapping.stepper);
        mappings.truncate(MAX_MAPPINGS as usize);
        mappings.sort_by_key(|mapping| mapping.start);
    }
    tables.insert_mappings(process.identity.pid, generation, now, &mappings);
}

/// `None` for a file that no sample has hit.
fn kernel_mapping(region: &Region, jit_caller: Option<Range<u64>>) -> Option<Mapping> {
    let whole = |stepper: packed::Stepper| Mapping {
        start: region.start,
        end: region.end,
        stepper,
        ..Mapping::default()
    };
    let Some(file) = &region.file else {
        return Some(jit_caller.map_or(whole(packed::STEPPER_FRAME_POINTER), |code| Mapping {
            bias: code.start,
            interpreter_bytes: (code.end - code.start) as u32,
            ..whole(packed::STEPPER_YJIT)
        }));
    };
    let Opened { code, bias, retry_at, .. } = file.opened.borrow().clone()?;
    Some(match (&code.source, &code.keys) {
        // A mapping may be longer than the file's code; beyond it lie the keys of other files.
        (_, Some(keys)) => {
            let (keyed, first) = (keys.addresses(), region.start.wrapping_add(bias) as i64);
            let run_time = |address: u64| {
                region
                    .start
                    .saturating_add_signed((address as i64).saturating_sub(first))
                    .clamp(region.start, region.end)
            };
            Mapping {
                start: run_time(keyed.start),
                end: run_time(keyed.end),
                bias: bias.wrapping_add(keys.bias),
                ..whole(packed::STEPPER_ROWS)
            }
        }
        (Source::Opaque(_), _) if retry_at.is_none() => whole(packed::STEPPER_FRAME_POINTER),
        _ => whole(packed::STEPPER_UNREADABLE),
    })
}
