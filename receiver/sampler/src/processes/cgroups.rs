//! The cgroups that samples have been taken in, by the key that the kernel side gives them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use hashbrown::HashMap;
use stacktap_discovery::Membership;
use stacktap_ebpf::abi::CGROUP_REFRESH_NANOS;

/// Longer than the kernel side ever goes without announcing a key that is in use.
const KEEP_UNUSED: u64 = 3 * CGROUP_REFRESH_NANOS;

pub struct Cgroup {
    pub key: u64,
    pub membership: RefCell<Arc<Membership>>,
    pub first_seen: u64,
    last_seen: Cell<u64>,
}

#[derive(Default)]
pub struct Cgroups(HashMap<u64, Rc<Cgroup>>);

impl Cgroups {
    pub fn get(&mut self, key: u64, now: u64) -> &Rc<Cgroup> {
        let new =
            || Cgroup { key, membership: RefCell::default(), first_seen: now, last_seen: Cell::new(now) };
        let cgroup = self.0.entry(key).or_insert_with(|| Rc::new(new()));
        cgroup.last_seen.set(now.max(cgroup.last_seen.get()));
        cgroup
    }

    /// Whether its paths have come.
    pub fn knows(&self, key: u64) -> bool {
        self.0.contains_key(&key)
    }

    pub fn add_path(&mut self, key: u64, path: &str, now: u64) {
        Arc::make_mut(&mut self.get(key, now).membership.borrow_mut()).merge(Membership::of(path));
    }

    pub fn sweep(&mut self, now: u64) {
        self.0.retain(|_, cgroup| Rc::strong_count(cgroup) > 1 || cgroup.last_seen.get() + KEEP_UNUSED > now);
        self.0.shrink_to(2 * self.0.len());
    }
}
