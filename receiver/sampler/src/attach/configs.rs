//! Under which keys the walk configurations of a process go, and for how long.
//!
//! The set under an executable's key is only a suggestion. Where that does not fit, or a process has several
//! runtimes, the process and its forks get their own, which later processes in their cgroups try first.

use stacktap_ebpf::TableStore;
use stacktap_ebpf::abi::WalkConfig;

use crate::SECOND;
use crate::processes::{Processes, RuntimeInstance, Runtimes, unwinder_key};

/// For how long after its last process a set is kept. A script may run once a day.
const EXECUTABLE_LIFETIME: u64 = 25 * 3600 * SECOND;
const SERVICE_LIFETIME: u64 = 600 * SECOND;
pub const FAMILY_LIFETIME: u64 = SECOND;

pub fn suggest_for_executable(key: u64, config: &WalkConfig, now: u64, tables: &mut TableStore) {
    tables.insert_configs(key, std::slice::from_ref(config), now, EXECUTABLE_LIFETIME);
}

/// Each instance that has a configuration: its own, or the one that the kernel side now uses for it.
fn configured<'a>(runtimes: &'a Runtimes, tables: &TableStore) -> Vec<(&'a RuntimeInstance, WalkConfig)> {
    let present = tables.configs_for(runtimes.keys);
    let of = |known: &'a RuntimeInstance| {
        let is_its = |config: &&WalkConfig| config.layout_id == known.layout_id();
        let may_be_its = known.is_proven || !runtimes.has_copies_of(known.language);
        let suggested = || present.iter().find(is_its).filter(|_| may_be_its);
        Some((known, known.adopt(known.config.as_deref().or_else(suggested)?)?))
    };
    runtimes.instances.iter().filter_map(of).collect()
}

fn insert_family_set(
    runtimes: &Runtimes,
    configs: &[(&RuntimeInstance, WalkConfig)],
    now: u64,
    tables: &mut TableStore,
) {
    let for_family = |(known, config): &(&RuntimeInstance, WalkConfig)| {
        known.instance.family_config(config).unwrap_or(*config)
    };
    tables.insert_configs(
        runtimes.keys.family,
        &Vec::from_iter(configs.iter().map(for_family)),
        now,
        FAMILY_LIFETIME,
    );
}

/// For a process that its executable's suggestion does not serve.
pub fn publish_own(runtimes: &Runtimes, now: u64, tables: &mut TableStore) {
    let (keys, configs) = (runtimes.keys, configured(runtimes, tables));
    if tables.configs(keys.executable).is_none() {
        tables.insert_configs(keys.executable, &[], now, SERVICE_LIFETIME);
    }
    insert_family_set(runtimes, &configs, now, tables);
    // So that the next process here need not wait, whatever the one that came first has left.
    let plain: Vec<_> = configs.into_iter().map(|(_, config)| config).collect();
    tables.insert_configs(keys.service, &plain, now, SERVICE_LIFETIME);
}

/// Lets the kernel side give the process's forks the same keys for the same code, if that takes more than
/// the suggested configurations have.
pub fn share_with_forks(runtimes: &Runtimes, now: u64, tables: &mut TableStore) {
    let has_more = |known: &RuntimeInstance| {
        known.instance.template().is_some_and(|template| known.instance.family_config(template).is_some())
    };
    if runtimes.instances.iter().any(has_more) {
        let configs = configured(runtimes, tables);
        if !configs.is_empty() {
            insert_family_set(runtimes, &configs, now, tables);
        }
    }
}

/// Frees the sets that no process has needed for their lifetime.
pub fn keep_configs_of_live_processes(processes: &Processes, now: u64, tables: &mut TableStore) {
    for runtimes in
        processes.iter().map(|process| &process.runtimes).filter(|runtimes| !runtimes.instances.is_empty())
    {
        let of_unwinders =
            runtimes.unwinders().filter_map(|unwinder| unwinder.config.as_ref()).map(unwinder_key);
        for key in [runtimes.keys.family, runtimes.keys.service, runtimes.keys.executable]
            .into_iter()
            .chain(of_unwinders)
        {
            tables.note_configs_in_use(key, now);
        }
    }
    tables.remove_unused_configs(now);
}
