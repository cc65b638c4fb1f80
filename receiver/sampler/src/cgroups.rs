//! The cgroups that samples have been taken in, by the key that the kernel side gives them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use hashbrown::HashMap;
use stacktap_discovery::{Environment, Membership};
use stacktap_ebpf::shared::CGROUP_REFRESH_NANOS;

/// Longer than the kernel side ever goes without announcing a key that is in use.
const KEEP_UNUSED: u64 = 3 * CGROUP_REFRESH_NANOS;

pub struct Cgroup {
    pub key: u64,
    pub membership: RefCell<Arc<Membership>>,
    pub first_seen: u64,
    last_seen: Cell<u64>,
    /// Empty until a process's environment is seen; `Some(None)` once two have differed.
    environment: RefCell<Option<Option<Arc<Environment>>>>,
}

#[derive(Default)]
pub struct Cgroups(HashMap<u64, Rc<Cgroup>>);

impl Cgroup {
    pub fn note_environment(&self, environment: &Arc<Environment>) {
        self.environment
            .borrow_mut()
            .get_or_insert_with(|| Some(Arc::clone(environment)))
            .take_if(|shared| shared != environment);
    }

    /// Stands in for the environment of a process that was only sampled inside exec or exit.
    pub fn unanimous_environment(&self) -> Option<Arc<Environment>> {
        self.environment.borrow().clone()?
    }
}

impl Cgroups {
    pub fn get(&mut self, key: u64, now: u64) -> &Rc<Cgroup> {
        let new = || Cgroup {
            key,
            membership: RefCell::default(),
            first_seen: now,
            last_seen: Cell::new(now),
            environment: RefCell::default(),
        };
        let cgroup = self.0.entry(key).or_insert_with(|| Rc::new(new()));
        cgroup.last_seen.set(now.max(cgroup.last_seen.get()));
        cgroup
    }

    pub fn add_path(&mut self, key: u64, path: &str, now: u64) {
        Arc::make_mut(&mut self.get(key, now).membership.borrow_mut()).merge(Membership::of(path));
    }

    pub fn sweep(&mut self, now: u64) {
        self.0.retain(|_, cgroup| Rc::strong_count(cgroup) > 1 || cgroup.last_seen.get() + KEEP_UNUSED > now);
    }
}
