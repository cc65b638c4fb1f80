//! Who a sample belongs to.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use stacktap_discovery::{Decision, Environment, Published, Subject};
use stacktap_ebpf::abi::{FLAG_KERNEL_THREAD, FLAG_TARGET, SampleHeader};
use stacktap_model::clean_text;

use super::cgroups::Cgroup;

/// Exec, a change of name and a move to other cgroups each make a new one. Its parts are learnt
/// one by one, and all its samples share them.
#[derive(Clone, Default)]
pub struct Identity {
    pub pid: u32,
    pub name: Box<[u8]>,
    pub executable: OnceCell<Rc<[u8]>>,
    pub program: Rc<Program>,
    /// From the first sample that is taken while the program is whole.
    pub start_up: OnceCell<StartUp>,
    /// If /proc would not give that: when to ask again.
    pub next_start_up_read: Cell<u64>,
    /// From its process context. A child does not inherit that.
    published: OnceCell<Arc<Published>>,
    /// From the first sample.
    placement: OnceCell<Placement>,
    /// With the version of discovery that it holds for.
    pub decision: Cell<Option<(u64, Decision)>>,
    /// A bit for each event whose own rules did not exclude it, as of that version.
    pub admitted_events: Cell<u32>,
    /// Only for the last readings of its memory.
    pub is_oom_killed: bool,
}

/// One start of a program, which its forks share.
#[derive(Default)]
pub struct Program {
    /// The process that it started in, or the oldest of its forks that is known.
    pub founder: u32,
    /// From the first of its processes that gave all of it.
    pub environment: OnceCell<Arc<Environment>>,
    /// Those that name a service, as `NAME=value` and a NUL each, if its exec was seen.
    pub service_variables: RefCell<Vec<u8>>,
    /// What those say.
    pub service: RefCell<Option<Arc<Environment>>>,
}

/// What a program was started with.
#[derive(Clone)]
pub struct StartUp {
    pub environment: Arc<Environment>,
    pub command_line: Option<Arc<[u8]>>,
}

#[derive(Clone)]
struct Placement {
    cgroup: Rc<Cgroup>,
    is_target: bool,
    is_kernel_thread: bool,
}

/// An identity as the naming thread gets it.
#[derive(Clone)]
pub struct Owner {
    pub subject: Subject,
    /// When its cgroups were first sampled.
    pub first_seen: u64,
}

impl Identity {
    pub fn new(pid: u32, name: Box<[u8]>) -> Rc<Self> {
        let program = Rc::new(Program { founder: pid, ..Program::default() });
        Rc::new(Self { pid, name, program, ..Self::default() })
    }

    /// Owns the losses whose process is not known.
    pub fn nobody() -> Rc<Self> {
        Self::new(0, b"[unknown]".as_slice().into())
    }

    /// The same program, in a child or under another name.
    pub fn derive(&self, pid: u32, name: Box<[u8]>) -> Rc<Self> {
        Rc::new(Self {
            pid,
            name,
            executable: self.executable.clone(),
            program: Rc::clone(&self.program),
            start_up: self.start_up.clone(),
            published: if pid == self.pid { self.published.clone() } else { OnceCell::new() },
            ..Self::default()
        })
    }

    pub fn marked(&self, is_oom_killed: bool) -> Rc<Self> {
        Rc::new(Self { is_oom_killed, ..self.clone() })
    }

    /// The first resource also names the samples that have not been exported yet; a later one only
    /// those to come. Returns whether it is news.
    pub fn publish(identity: &mut Rc<Self>, published: Published) -> bool {
        if identity.published.get().is_some_and(|known| **known == published) {
            return false;
        }
        if let Err(published) = identity.published.set(Arc::new(published)) {
            *identity = Rc::new(Self { published: published.into(), ..Self::clone(identity) });
        }
        identity.decision.set(None);
        true
    }

    /// Makes `identity` one that is in the sample's cgroups.
    pub fn place(identity: &mut Rc<Self>, cgroup: &Rc<Cgroup>, header: &SampleHeader) {
        let is_target = header.has(FLAG_TARGET);
        if identity
            .placement
            .get()
            .is_some_and(|placed| (placed.cgroup.key, placed.is_target) != (cgroup.key, is_target))
        {
            *identity = identity.derive(identity.pid, identity.name.clone());
        }
        identity.placement.get_or_init(|| Placement {
            cgroup: Rc::clone(cgroup),
            is_target,
            is_kernel_thread: header.has(FLAG_KERNEL_THREAD),
        });
    }

    pub fn command_line(&self) -> Option<&Arc<[u8]>> {
        self.start_up.get()?.command_line.as_ref()
    }

    pub fn size_bytes(&self) -> usize {
        size_of::<Self>()
            + 128
            + self.command_line().map_or(0, |words| words.len() / Arc::strong_count(words))
    }

    /// What is known of it by now.
    pub fn subject(&self) -> Subject {
        let (placement, start_up) = (self.placement.get(), self.start_up.get());
        Subject {
            pid: self.pid,
            name: clean_text(&self.name),
            is_kernel_thread: placement.is_some_and(|placed| placed.is_kernel_thread),
            executable: self.executable.get().map(|path| clean_text(path)),
            environment: start_up
                .map(|start_up| &start_up.environment)
                .or(self.program.environment.get())
                .cloned(),
            is_environment_partial: false,
            published: self.published.get().cloned(),
            command_line: self.command_line().cloned(),
            membership: placement
                .map(|placed| Arc::clone(&placed.cgroup.membership.borrow()))
                .unwrap_or_default(),
            is_target: placement.is_some_and(|placed| placed.is_target),
            is_oom_killed: self.is_oom_killed,
        }
    }

    /// At the end of an interval, when no more is going to be learnt.
    pub fn owner(&self) -> Owner {
        let (mut subject, cgroup) = (self.subject(), self.placement.get().map(|placed| &placed.cgroup));
        if subject.environment.is_none() && !subject.is_kernel_thread {
            subject.is_environment_partial = true;
            subject.environment = self.program.service.borrow().clone();
        }
        Owner { subject, first_seen: cgroup.map_or(0, |cgroup| cgroup.first_seen) }
    }
}
