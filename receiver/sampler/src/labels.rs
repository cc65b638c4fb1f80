//! Chooses among the labels that a process sets, and bounds how many distinct ones there are.

use std::sync::Arc;

use hashbrown::HashMap;
use stacktap_memory::Share;
use stacktap_model::{clean_text, is_reserved_key};
use wildmatch::WildMatch;

use crate::{Purpose, SECOND};

/// Sorted by key.
pub type Labels = Arc<[(Arc<str>, Arc<str>)]>;

const MAX_LABELS: usize = 32;
/// In one cgroup.
const MAX_KEYS: usize = 64;
/// With its slot in a table.
const ENTRY_BYTES: usize = 64;
/// With its table of keys, and that of the first key's values.
const CGROUP_BYTES: usize = 512;
const KEPT_FOR: u64 = 600 * SECOND;
const OTHER: &str = "[other]";

pub struct LabelTable {
    globs: Vec<WildMatch>,
    is_for_backend: bool,
    /// Of one key in one cgroup, so that no service uses up another's.
    max_values: usize,
    max_bytes: usize,
    bytes: usize,
    cgroups: HashMap<u64, HashMap<Arc<str>, Values>>,
    other: Arc<str>,
    has_warned_of_keys: bool,
    has_warned_of_values: bool,
}

/// Each with when it was last used.
type Values = HashMap<Arc<str>, u64>;

impl LabelTable {
    pub fn new(globs: &[String], purpose: Purpose) -> Self {
        let is_for_backend = purpose == Purpose::Continuous;
        let (max_values, max_bytes) = if is_for_backend { (256, 2 << 20) } else { (16_384, 16 << 20) };
        let globs = globs.iter().map(|glob| WildMatch::new(glob)).collect();
        Self {
            globs,
            is_for_backend,
            max_values,
            max_bytes,
            bytes: 0,
            cgroups: HashMap::new(),
            other: OTHER.into(),
            has_warned_of_keys: false,
            has_warned_of_values: false,
        }
    }

    /// Of two with one key, the later counts.
    pub fn choose(&mut self, pairs: &[[&[u8]; 2]], cgroup: u64, time: u64) -> Option<Labels> {
        let mut labels = Vec::<(Arc<str>, Arc<str>)>::new();
        for [key, value] in pairs.iter().rev().filter(|[_, value]| !value.is_empty()) {
            let key = clean_text(key);
            if labels.len() < MAX_LABELS
                && self.globs.iter().any(|glob| glob.matches(&key))
                && !self.is_reserved(&key)
                && labels.iter().all(|(known, _)| **known != *key)
            {
                labels.extend(self.intern(&key, &clean_text(value), cgroup, time));
            }
        }
        labels.sort_unstable();
        (!labels.is_empty()).then(|| labels.into())
    }

    /// A backend reads `_` and `.` alike, and keeps the names that begin with two of them for itself.
    fn is_reserved(&self, key: &str) -> bool {
        let dotted = || key.replace(|letter: char| !letter.is_ascii_alphanumeric(), ".");
        is_reserved_key(key) || (self.is_for_backend && (is_reserved_key(&dotted()) || key.starts_with("__")))
    }

    fn intern(&mut self, key: &str, value: &str, cgroup: u64, time: u64) -> Option<(Arc<str>, Arc<str>)> {
        let has_room = self.bytes < self.max_bytes.min(Share::Metadata.bytes() / 4);
        if !self.cgroups.contains_key(&cgroup) && has_room {
            self.bytes += CGROUP_BYTES;
            self.cgroups.insert(cgroup, HashMap::new());
        }
        let found = self.cgroups.get_mut(&cgroup).and_then(|keys| {
            if !keys.contains_key(key) && keys.len() < MAX_KEYS && has_room {
                self.bytes += ENTRY_BYTES + key.len();
                keys.insert(key.into(), Values::new());
            }
            keys.get_key_value_mut(key)
        });
        let Some((key, values)) = found else {
            if !std::mem::replace(&mut self.has_warned_of_keys, true) {
                tracing::warn!("there are too many labels, so `{key}` and further ones are left out");
            }
            return None;
        };
        if !values.contains_key(value) && values.len() < self.max_values && has_room {
            self.bytes += ENTRY_BYTES + value.len();
            values.insert(value.into(), time);
        }
        let Some((value, used_at)) = values.get_key_value_mut(value) else {
            if !std::mem::replace(&mut self.has_warned_of_values, true) {
                tracing::warn!("the label `{key}` has too many values, so further ones read {OTHER}");
            }
            return Some((Arc::clone(key), Arc::clone(&self.other)));
        };
        *used_at = time;
        Some((Arc::clone(key), Arc::clone(value)))
    }

    pub fn sweep(&mut self, now: u64) {
        self.bytes = 0;
        self.cgroups.retain(|_, keys| {
            keys.retain(|key, values| {
                values.retain(|_, used_at| *used_at + KEPT_FOR > now);
                let texts = values.keys().chain((!values.is_empty()).then_some(key));
                self.bytes += texts.map(|text| ENTRY_BYTES + text.len()).sum::<usize>();
                !values.is_empty()
            });
            !keys.is_empty()
        });
        self.bytes += self.cgroups.len() * CGROUP_BYTES;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(table: &mut LabelTable, pairs: &[[&str; 2]], cgroup: u64) -> String {
        let pairs: Vec<_> = pairs.iter().map(|pair| pair.map(str::as_bytes)).collect();
        let labels = table.choose(&pairs, cgroup, 0).unwrap_or_default();
        Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}"))).join(" ")
    }

    #[test]
    fn only_named_labels_are_kept_and_none_can_pass_for_another_service() {
        let pairs = [
            ["route", "/a"],
            ["user", "ann"],
            ["service.name", "db"],
            ["k8s_pod_name", "db"],
            ["route", "/b\n"],
        ];
        let with = |glob: &str| choose(&mut LabelTable::new(&[glob.into()], Purpose::Continuous), &pairs, 1);
        assert_eq!(
            [with("r*"), with("*"), with("s*")],
            ["route=/b\u{fffd}", "route=/b\u{fffd} user=ann", ""]
        );
    }

    #[test]
    fn only_memory_bounds_the_number_of_cgroups() {
        let mut table = LabelTable::new(&["*".into()], Purpose::Continuous);
        let has_label = |&cgroup: &u64| choose(&mut table, &[["route", "/"]], cgroup) == "route=/";
        let labelled = (0..10_000).take_while(has_label).count();
        assert!((3_000..4_000).contains(&labelled), "{labelled}");
        assert_eq!(table.cgroups.len(), labelled);
    }

    #[test]
    fn values_are_bounded_in_each_cgroup_until_they_are_forgotten() {
        let mut table = LabelTable::new(&["*".into()], Purpose::Continuous);
        let seen: Vec<_> = (0..300).map(|id| choose(&mut table, &[["id", &id.to_string()]], 1)).collect();
        assert_eq!([&seen[255], &seen[256], &seen[299]], ["id=255", "id=[other]", "id=[other]"]);
        assert_eq!(
            [1, 2].map(|cgroup| choose(&mut table, &[["id", "new"]], cgroup)),
            ["id=[other]", "id=new"]
        );
        table.sweep(KEPT_FOR);
        assert_eq!((table.bytes, choose(&mut table, &[["id", "new"]], 1)), (0, "id=new".into()));
    }
}
