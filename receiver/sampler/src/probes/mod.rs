//! Probes in files: gives them to each target that maps a FILE, and to no other process.
//!
//! A probe for all processes would be in time for a new one's first instruction, but would also trap
//! those that are no targets. So each process gets its own, as soon as it is known to be one.

mod attachment;
mod census;
mod files;
mod inbox;
mod lease;
mod listing;
mod processes;
mod sites;
mod standing;
mod task;

use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};
use rustix::event::{PollFd, PollFlags, poll};
use stacktap_discovery::{Decision, Discovery};
use stacktap_ebpf::abi::{NEWS_BORN, NEWS_THREAD_ENDED};
use stacktap_ebpf::{Error, Mmap, Targets, UserProbes};
use stacktap_host::live;

use self::files::Files;
pub use self::inbox::{FollowerHandle, Prober};
use self::inbox::{Inbox, Mail};
use self::lease::Writers;
pub use self::listing::list_probes;
use self::processes::{Occasion, Processes};
use self::sites::Wanted;
use self::task::{membership_of, root_of};
use crate::ingest::ProcessEvent;
use crate::{Options, StartError};

/// After events are lost, every process is looked at. That gets one part in this many of the time.
const SCANNING_SHARE: u32 = 50;
const SHORTEST_SCAN_PERIOD: Duration = Duration::from_secs(1);

/// Why a process does not get a probe.
enum Problem {
    Passing(String),
    /// A call was given up, which passes too.
    Stalled(String),
    Lasting(String),
    /// The file cannot be leased, which is no mistake in the event.
    Unguarded(String),
}

impl Problem {
    fn being_written() -> Self {
        Self::Passing("the file is open for writing, or its file system gives no lease".into())
    }
}

pub struct Follower {
    processes: Processes,
    inbox: Arc<Inbox>,
    wants_scan: bool,
    next_scan: Instant,
}

impl Follower {
    /// When this returns, the present targets are probed.
    pub fn start(
        options: &Options,
        mut programs: UserProbes,
        discovery: &Arc<Discovery>,
    ) -> Result<Option<FollowerHandle>, StartError> {
        let Some(watch) = programs.watch.take() else { return Ok(None) };
        let (wanted, requires_files) = (Wanted::all(options), options.probes.requires_files);
        let named = options.kernel.targets.clone().filter(|targets| !targets.among_others);
        let ((started, start), (is_running, ended)) = (mpsc::channel(), mpsc::channel());
        let handle = FollowerHandle {
            inbox: Arc::new(Inbox::new()?),
            discovery: Arc::clone(discovery),
            told_version: discovery.version(),
            wants_libraries: wanted.iter().any(Wanted::is_library),
            seeks_malloc: wanted.iter().any(Wanted::is_malloc),
            ended,
        };
        let (inbox, discovery) = (Arc::clone(&handle.inbox), Arc::clone(discovery));
        let run = move || -> Result<(), StartError> {
            let files = Files::new(wanted, programs, Writers::new()?);
            let processes = Processes::new(files, watch, discovery, named.is_none());
            let mut follower = Self { processes, inbox, wants_scan: true, next_scan: Instant::now() };
            (0..follower.processes.files.wanted.len())
                .try_for_each(|index| follower.check(index, named.as_ref(), requires_files))?;
            follower.round(Mail::default());
            let _ = started.send(());
            follower.follow();
            Ok(())
        };
        // Demanglers recurse as deep as a symbol nests.
        let thread = std::thread::Builder::new().name("stacktap-probes".into()).stack_size(8 << 20);
        let thread = thread.spawn(move || {
            let _is_running: mpsc::Sender<()> = is_running;
            run()
        })?;
        if start.recv().is_err() {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        }
        Ok(Some(handle))
    }

    /// Refuses what can be probed in no root of a possible target, whether or not any runs it.
    fn check(&mut self, index: usize, named: Option<&Targets>, requires_file: bool) -> Result<(), Error> {
        let processes = &mut self.processes;
        let (discovery, wanted) = (&processes.discovery, &processes.files.wanted[index]);
        let Some(file) = wanted.file.clone() else { return Ok(()) };
        let may_be_target = |&pid: &u32| {
            membership_of(pid).is_some_and(|membership| {
                let own = wanted.decide(discovery, &membership, None);
                discovery.decide(&membership, None).and(own) != Decision::Excluded
            })
        };
        let pids: Vec<_> = match named {
            Some(named) => {
                named.pids.iter().copied().chain(named.own_children.then(std::process::id)).collect()
            }
            None => live().numbers_in("/proc").filter(may_be_target).collect(),
        };
        let (mut seen, mut refusal) = (HashSet::new(), None);
        for pid in pids {
            let root = root_of(pid).filter(|root| seen.insert(root.identity()));
            let Some(found) = root.and_then(|root| processes.files.find_by_path(index, &root, pid)) else {
                continue;
            };
            match processes.files.hold(index, &found, pid).and_then(|file| processes.touch(&file)) {
                Ok(()) => return Ok(()),
                Err(Problem::Passing(reason) | Problem::Stalled(reason)) => {
                    tracing::warn!("{} must wait: {reason}", processes.files.wanted[index].name);
                    return Ok(());
                }
                Err(Problem::Unguarded(reason)) if !requires_file => {
                    tracing::warn!("cannot sample {}: {reason}", processes.files.wanted[index].name);
                    return Ok(());
                }
                Err(Problem::Lasting(reason) | Problem::Unguarded(reason)) => refusal = Some(reason),
            }
        }
        let wanted = &processes.files.wanted[index];
        let missing = format!("no target has the file {}", file.display());
        match refusal.or(requires_file.then(|| missing.clone())) {
            Some(reason) => return Err(Error::Event { event: wanted.name.clone(), reason }),
            None => tracing::warn!("{}: {missing} yet", wanted.name),
        }
        Ok(())
    }

    fn follow(mut self) {
        loop {
            let due =
                self.processes.next_look.into_iter().chain(self.wants_scan.then_some(self.next_scan)).min();
            let timeout = due.and_then(|due| due.saturating_duration_since(Instant::now()).try_into().ok());
            let fds =
                [self.inbox.as_fd(), self.processes.watch.as_fd(), self.processes.files.writers.as_fd()];
            let _ = poll(&mut fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)), timeout.as_ref());
            let mail = self.inbox.take();
            if mail.is_over {
                break;
            }
            self.round(mail);
        }
        self.processes.detach_all();
        self.processes.census.wait_until_closed();
    }

    fn round(&mut self, mail: Mail) {
        let (start, mut looks) = (Instant::now(), HashMap::new());
        let (news, has_lost_news) = self.processes.watch.news();
        for news in news {
            match news.kind {
                NEWS_THREAD_ENDED => self.processes.detach(news.pid, |_| true),
                NEWS_BORN => drop(looks.insert(news.pid, Occasion::Forked)),
                _ => drop(looks.entry(news.pid).or_insert(Occasion::Other)),
            }
        }
        self.make_way_for_writers();
        for (pid, _release) in mail.held {
            self.processes.look_at_held(pid);
        }

        let mut others = self.read_events(mail.events);
        others.extend(self.processes.take_due(start));
        if mail.has_new_decisions {
            others.extend(self.processes.with_new_decisions());
        }
        self.wants_scan |= mail.has_lost_events || has_lost_news;
        let is_scan = self.wants_scan && start >= self.next_scan;
        if is_scan {
            others.extend(self.processes.known().chain(live().numbers_in("/proc")));
        }
        for pid in others {
            looks.entry(pid).or_insert(Occasion::Other);
        }
        // Mostly, that puts a parent before its children.
        let mut looks = Vec::from_iter(looks);
        looks.sort_unstable_by_key(|&(pid, _)| pid);
        for (pid, occasion) in looks {
            self.processes.look(pid, occasion);
            self.make_way_for_writers();
        }
        self.processes.files.end_round();
        if is_scan {
            self.wants_scan = false;
            self.next_scan = start + SHORTEST_SCAN_PERIOD.max(start.elapsed() * SCANNING_SHARE);
        }
    }

    fn make_way_for_writers(&mut self) {
        if self.processes.files.writers.have_come() {
            for pid in Vec::from_iter(self.processes.known()) {
                self.processes.detach(pid, |file| !file.lease.holds());
            }
        }
    }

    /// Returns the processes that are worth a look.
    fn read_events(&mut self, events: Vec<(u32, ProcessEvent)>) -> Vec<u32> {
        let (mut changed, mut mapped) = (Vec::new(), HashMap::<_, Vec<Mmap>>::new());
        let (mut forked, mut replaced) = (Vec::new(), HashSet::new());
        for (pid, event) in events {
            match event {
                ProcessEvent::Lost => self.wants_scan = true,
                ProcessEvent::Mapped(mmap) => mapped.entry(pid).or_default().push(mmap),
                ProcessEvent::Fork => forked.push(pid),
                ProcessEvent::Exec | ProcessEvent::Exit => {
                    self.processes.forget_program(pid);
                    replaced.insert(pid);
                    changed.push(pid);
                }
                ProcessEvent::Published(published) => {
                    self.processes.note_published(pid, published);
                    changed.push(pid);
                }
            }
        }
        changed.retain(|&pid| self.processes.knows(pid));
        // Its parent may have mapped a file and ended before it was looked at, as a daemon's does.
        forked.retain(|_| self.processes.files.wanted.iter().any(Wanted::is_inherited));
        changed
            .extend(forked.into_iter().filter(|&pid| !replaced.contains(&pid) && !self.processes.knows(pid)));
        let files = &mut self.processes.files;
        let maps_a_file = |(pid, mappings): &(u32, Vec<Mmap>)| {
            let is_likely = |wanted: &Wanted| {
                mappings.iter().any(|mapping| wanted.may_be_in(&mapping.path, replaced.contains(pid)))
            };
            let has_paths = !files.wanted.iter().all(Wanted::is_allocator);
            files.wanted.iter().any(is_likely)
                || has_paths
                    && root_of(*pid).is_some_and(|root| {
                        (0..files.wanted.len()).any(|index| {
                            files
                                .find_by_path(index, &root, *pid)
                                .is_some_and(|found| found.likeness.is_in(mappings))
                        })
                    })
        };
        changed.extend(mapped.into_iter().filter(maps_a_file).map(|(pid, _)| pid));
        changed
    }
}
