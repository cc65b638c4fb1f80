//! The walk configurations in the table store: their keys, and how long they stay.

use hashbrown::HashMap;
use zerocopy::{FromBytes, IntoBytes};

use crate::TableStore;
use crate::abi::{ConfigSet, KEY_CONFIGS, MAX_RUNTIMES, SampleHeader, WalkConfig};

/// The keys under which the kernel side seeks the configurations of a process, the most particular first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConfigKeys {
    /// Of the process and its forks.
    pub family: u64,
    /// Of the executable in the process's cgroups.
    pub service: u64,
    /// Without a set under this key, no other is sought.
    pub executable: u64,
}

/// When a set was last in use, and for how long after that it is kept.
#[derive(Clone, Copy)]
pub(crate) struct Use {
    pub at: u64,
    lifetime: u64,
}

pub(crate) type Uses = HashMap<u64, Use>;

/// The `executable_key` that the samples of a program will have. It is `executable_key` in C.
pub fn executable_key(inode: u64, size: u64) -> u64 {
    key_from(size << 32 ^ u64::from(inode as u32))
}

fn key_from(value: u64) -> u64 {
    let stir = |value: u64| (value ^ value >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    let value = stir(stir(value));
    value ^ value >> 32 | 1
}

pub(crate) fn directory_key(key: u64) -> u32 {
    KEY_CONFIGS | (key >> 1) as u32
}

impl SampleHeader {
    pub fn config_keys(&self) -> ConfigKeys {
        // As `service_key` in C.
        let service = key_from(self.executable_key ^ self.cgroup_key);
        ConfigKeys { family: self.family_key, service, executable: self.executable_key }
    }
}

impl TableStore {
    pub fn configs(&self, key: u64) -> Option<&[WalkConfig]> {
        let (set, rest) = ConfigSet::ref_from_prefix(self.record(directory_key(key))?).ok()?;
        let (configs, _) = <[WalkConfig]>::ref_from_prefix_with_elems(rest, set.count as usize).ok()?;
        (set.key == key).then_some(configs)
    }

    /// Those that the kernel side chooses for a process with these keys.
    pub fn configs_for(&self, keys: ConfigKeys) -> &[WalkConfig] {
        let Some(general) = self.configs(keys.executable) else { return &[] };
        self.configs(keys.family).or_else(|| self.configs(keys.service)).unwrap_or(general)
    }

    /// They stay until they have not been in use for `lifetime`: see [`Self::note_configs_in_use`].
    pub fn insert_configs(&mut self, key: u64, configs: &[WalkConfig], now: u64, lifetime: u64) {
        let configs = &configs[..configs.len().min(MAX_RUNTIMES as usize)];
        self.config_uses.insert(key, Use { at: now, lifetime });
        if self.configs(key) != Some(configs) {
            let set = ConfigSet { key, count: configs.len() as u64 };
            self.insert(directory_key(key), &[set.as_bytes(), configs.as_bytes()]);
        }
    }

    pub fn config_set_count(&self) -> usize {
        self.config_uses.keys().filter(|&&key| self.configs(key).is_some()).count()
    }

    pub fn note_configs_in_use(&mut self, key: u64, now: u64) {
        if let Some(known) = self.config_uses.get_mut(&key) {
            known.at = now;
        }
    }

    pub fn remove_unused_configs(&mut self, now: u64) {
        let mut uses = std::mem::take(&mut self.config_uses);
        uses.retain(|&key, known| {
            if known.at + known.lifetime < now && self.configs(key).is_some() {
                self.remove(directory_key(key));
            }
            self.configs(key).is_some()
        });
        self.config_uses = uses;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::SLAB_WORDS;

    fn config(layout_id: u32) -> [WalkConfig; 1] {
        [WalkConfig { layout_id, ..WalkConfig::default() }]
    }

    #[test]
    fn a_set_lasts_while_it_is_in_use_and_then_for_its_lifetime() {
        let mut store = TableStore::in_memory(1).unwrap();
        store.insert_configs(3, &config(7), 0, 10);
        store.note_configs_in_use(3, 100);
        store.remove_unused_configs(110);
        assert_eq!(store.configs(3), Some(&config(7)[..]));
        store.remove_unused_configs(111);
        assert_eq!(store.configs(3), None);
    }

    #[test]
    fn the_sets_of_ended_processes_do_not_push_out_one_that_is_in_use() {
        let (mut store, live) = (TableStore::in_memory(1).unwrap(), 0x7777);
        let sets_in_a_slab = SLAB_WORDS as u64 * 4 / size_of::<WalkConfig>() as u64;
        for time in 0..4 * sets_in_a_slab {
            store.insert_configs(time << 16 | time << 1 | 1, &config(1), time, u64::MAX / 2);
            if time == sets_in_a_slab / 2 {
                store.insert_configs(live, &config(9), time, 1);
            }
            store.note_configs_in_use(live, time);
        }
        assert_eq!(store.configs(live), Some(&config(9)[..]));
    }
}
