//! Tells the kernel side where a process has its code.

use stacktap_ebpf::TableStore;
use stacktap_ebpf::abi::{self, MAX_MAPPINGS, Mapping};
use stacktap_runtimes::Unwinder;

use super::generated::mapping_for;
use crate::SECOND;
use crate::attach::FAMILY_LIFETIME;
use crate::files::{Opened, Source};
use crate::processes::{Process, Region, unwinder_key};

/// The kernel side learns late that code was replaced, so code in such a place is unwound in user
/// space until it has lasted this long.
const SETTLING_TIME: u64 = 2 * SECOND;

/// Gives the kernel side the mappings that samples have hit, so that it can walk this process alone.
pub fn publish_mappings(process: &Process, now: u64, tables: &mut TableStore) {
    let Some(generation) = process.generation else { return };
    let is_settled = |region: &&Region| region.replaced_at == 0 || region.replaced_at + SETTLING_TIME < now;
    let of_anonymous = |region: &Region| process.runtimes.unwinder_of_anonymous(region.is_shared);
    let of_files = process.runtimes.unwinder_of_opaque_files();
    let unwinder_of = |region: &Region| if region.file.is_some() { of_files } else { of_anonymous(region) };
    let is_inferred = process.runtimes.infers_generated_code();
    let regions = process.space.regions().iter().filter(is_settled);
    let regions =
        regions.filter(|region| region.file.is_some() || !is_inferred || of_anonymous(region).is_some());
    let mut mappings: Vec<_> =
        regions.filter_map(|region| kernel_mapping(region, unwinder_of(region))).collect();
    if process.runtimes.has_unknown_code() {
        mappings
            .retain(|mapping| matches!(mapping.stepper.into(), abi::STEPPER_ROWS | abi::STEPPER_UNREADABLE));
    }
    for config in process.runtimes.unwinders().filter_map(|unwinder| unwinder.config.as_ref()) {
        tables.insert_configs(unwinder_key(config), std::slice::from_ref(config), now, FAMILY_LIFETIME);
    }
    for (unwinder, code) in
        process.runtimes.unwinders().filter_map(|unwinder| Some((unwinder, unwinder.addresses.clone()?)))
    {
        let own = mapping_for(unwinder, code);
        mappings.retain(|mapping| mapping.end <= own.start || own.end <= mapping.start);
        mappings.insert(mappings.partition_point(|mapping| mapping.start < own.start), own);
    }
    if mappings.len() > MAX_MAPPINGS as usize {
        mappings.sort_by_key(|mapping| {
            matches!(mapping.stepper.into(), abi::STEPPER_FRAME_POINTER | abi::STEPPER_UNREADABLE)
        });
        mappings.truncate(MAX_MAPPINGS as usize);
        mappings.sort_by_key(|mapping| mapping.start);
    }
    tables.insert_mappings(process.identity.pid, generation, now, &mappings);
}

/// `None` for a file that no sample has hit.
fn kernel_mapping(region: &Region, unwinder: Option<&Unwinder>) -> Option<Mapping> {
    let whole = |stepper: abi::Stepper| Mapping {
        start: region.start,
        end: region.end,
        stepper: stepper as u16,
        ..Mapping::default()
    };
    let without_rows = || match unwinder {
        Some(unwinder) => mapping_for(unwinder, region.start..region.end),
        None => whole(abi::STEPPER_FRAME_POINTER),
    };
    let Some(file) = &region.file else { return Some(without_rows()) };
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
                ..whole(abi::STEPPER_ROWS)
            }
        }
        (Source::Opaque(_), _) if retry_at.is_none() => without_rows(),
        _ => whole(abi::STEPPER_UNREADABLE),
    })
}
