//! Probes in files: finds each FILE in the root of every target, now and as targets start.
//!
//! A probe belongs to a file, not to a path. The containers of one image share their files, so each
//! file is probed once, however many roots have it.

mod listing;
mod sites;

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};
use stacktap_binary::{Executable, Faults, OpenFile, Root};
use stacktap_discovery::{Discovery, Membership, Verdict};
use stacktap_ebpf::{Clock, Error, Handler, UserProbes};

pub use self::listing::list_probes;
use self::sites::Wanted;
use crate::{Options, StartError, procfs};

const SWEEP_PERIOD: Duration = Duration::from_secs(30);
const MAX_WAITING_PROCESSES: usize = 4096;
const MAX_FILES: usize = 1024;
/// Over all files. Each takes a descriptor and memory in the kernel.
const MAX_SITES: usize = 4096;
const MAX_WARNINGS: usize = 20;

#[derive(Clone, Debug, Default)]
pub struct ProbeOptions {
    /// The interpreters or libraries whose function probes are to give Python stacks.
    pub python_files: Vec<PathBuf>,
    /// Else a file that no root has yet is waited for.
    pub requires_files: bool,
}

/// The files that a path has had before, which running processes may still map.
const MAX_REPLACED_FILES: u32 = 4;

type FileKey = (u64, i128);
type RootKey = (u64, u64, u64);

#[derive(Default)]
struct Probed {
    sites: Vec<OwnedFd>,
    /// Its size and time of modification.
    version: (u64, i128),
    /// Each with the number of files that have taken its path there since.
    roots: HashMap<RootKey, u32>,
}

pub struct Follower {
    wanted: Vec<Wanted>,
    programs: UserProbes,
    discovery: Arc<Discovery>,
    /// Only named processes get probes, and each its own. Otherwise a probe traps every process that
    /// maps its file, which is the only way to be there before a new process's first instruction.
    is_per_process: bool,
    /// By the index in `wanted`. A file that lacks the probe is here too, with no sites.
    probed: HashMap<(usize, FileKey, Option<u32>), Probed>,
    warnings: usize,
}

pub struct FollowerHandle {
    pids: SyncSender<u32>,
    is_per_process: bool,
}

impl FollowerHandle {
    pub fn notify(&self, pid: u32, has_new_program: bool) {
        // What does not fit is found by the next sweep.
        if has_new_program || self.is_per_process {
            let _ = self.pids.try_send(pid);
        }
    }
}

impl Follower {
    /// When this returns, the files of the present targets are probed.
    pub fn start(
        options: &Options,
        programs: UserProbes,
        discovery: &Arc<Discovery>,
    ) -> Result<Option<FollowerHandle>, StartError> {
        let wanted = Wanted::all(options);
        if wanted.is_empty() {
            return Ok(None);
        }
        let named = options.kernel.targets.as_ref().filter(|targets| !targets.among_others);
        let is_per_process = named.is_some_and(|targets| !targets.own_children);
        let discovery = Arc::clone(discovery);
        let mut follower =
            Self { wanted, programs, discovery, is_per_process, probed: HashMap::new(), warnings: 0 };

        let pids: Vec<_> = match named {
            Some(targets) => {
                targets.pids.iter().copied().chain(targets.own_children.then(std::process::id)).collect()
            }
            None => procfs::all_pids().collect(),
        };
        let (mut seen, mut problems) = (HashSet::new(), HashMap::new());
        for pid in pids {
            problems.extend(follower.visit(pid, named.is_none(), &mut seen));
        }
        for (index, wanted) in follower.wanted.iter().enumerate() {
            if follower.probed.iter().any(|(key, probed)| key.0 == index && !probed.sites.is_empty()) {
                continue;
            }
            let missing = format!("no target has the file {}", wanted.file.display());
            match problems.remove(&index).or(options.probes.requires_files.then(|| missing.clone())) {
                Some(reason) => return Err(Error::Event { event: wanted.name.clone(), reason }.into()),
                None => tracing::warn!("{}: {missing} yet", wanted.name),
            }
        }

        let (sender, pids) = mpsc::sync_channel(MAX_WAITING_PROCESSES);
        let has_rules = named.is_none();
        // Demanglers recurse as deep as a symbol nests.
        std::thread::Builder::new()
            .name("stacktap-probes".into())
            .stack_size(8 << 20)
            .spawn(move || follower.follow(&pids, has_rules))?;
        Ok(Some(FollowerHandle { pids: sender, is_per_process }))
    }

    fn follow(&mut self, pids: &Receiver<u32>, has_rules: bool) {
        let mut next_sweep = Instant::now() + SWEEP_PERIOD;
        loop {
            let mut batch = match pids.recv_timeout(next_sweep.saturating_duration_since(Instant::now())) {
                Ok(first) => [first].into_iter().chain(pids.try_iter().take(MAX_WAITING_PROCESSES)).collect(),
                Err(RecvTimeoutError::Timeout) => Vec::new(),
                Err(RecvTimeoutError::Disconnected) => return,
            };
            if Instant::now() >= next_sweep {
                next_sweep = Instant::now() + SWEEP_PERIOD;
                self.release_unused();
                batch.extend(procfs::all_pids().filter(|_| has_rules));
            }
            let mut seen = HashSet::new();
            for pid in batch {
                for (index, problem) in self.visit(pid, has_rules, &mut seen) {
                    self.warnings += 1;
                    if self.warnings <= MAX_WARNINGS {
                        tracing::warn!(
                            "cannot sample {} in process {pid}: {problem}",
                            self.wanted[index].name
                        );
                    }
                }
            }
        }
    }

    /// A probe keeps its file, and so a container's mount, in use.
    fn release_unused(&mut self) {
        let roots: HashSet<_> = procfs::all_pids().filter_map(|pid| Some(root_of(pid)?.identity())).collect();
        self.probed.retain(|&(_, _, pid), probed| {
            probed.roots.retain(|root, _| roots.contains(root));
            // What could not be probed is tried again.
            !probed.sites.is_empty()
                && !probed.roots.is_empty()
                && pid.is_none_or(|pid| root_of(pid).is_some())
        });
    }

    /// Returns what could not be probed in files that are new. `seen` spares a root a second visit.
    fn visit(
        &mut self,
        pid: u32,
        has_rules: bool,
        seen: &mut HashSet<(RootKey, usize)>,
    ) -> Vec<(usize, String)> {
        let (Some(root), mut problems) = (root_of(pid), Vec::new()) else { return Vec::new() };
        let membership = has_rules.then(|| membership_of(pid));
        for index in 0..self.wanted.len() {
            let wanted = &self.wanted[index];
            let verdict = membership.as_ref().map(|membership| {
                let own = wanted.event().map_or(Verdict::Included, |event| {
                    self.discovery.judge_for_event(event, membership, None)
                });
                self.discovery.judge(membership, None).and(own)
            });
            if verdict == Some(Verdict::Excluded)
                || !(seen.insert((root.identity(), index)) || self.is_per_process)
            {
                continue;
            }
            let Some((path, file)) = wanted.open_in(&root, pid) else { continue };
            let key = (index, file.content_identity(), self.is_per_process.then_some(pid));
            let version = (file.stamp().size, file.stamp().modified_unix_nanos);
            if self.probed.get(&key).is_none_or(|probed| probed.version != version) {
                let roots = self.make_room_for(key, root.identity());
                if self.probed.len() >= MAX_FILES {
                    problems.push((index, format!("{MAX_FILES} files are probed already")));
                    continue;
                }
                let sites =
                    self.attach(index, file, &path, key.2).map_err(|problem| problems.push((index, problem)));
                self.probed.insert(key, Probed { sites: sites.unwrap_or_default(), version, roots });
            }
            self.probed.entry(key).or_default().roots.insert(root.identity(), 0);
        }
        problems
    }

    /// Lets go of what a new file outdates. Returns the roots that had it before it was rewritten.
    fn make_room_for(&mut self, key: (usize, FileKey, Option<u32>), root: RootKey) -> HashMap<RootKey, u32> {
        let roots = self.probed.remove(&key).map(|probed| probed.roots).unwrap_or_default();
        self.probed.retain(|&(index, _, pid), probed| {
            if let (true, Some(successors)) = ((index, pid) == (key.0, key.2), probed.roots.get_mut(&root)) {
                *successors += 1;
            }
            probed.roots.retain(|_, successors| *successors <= MAX_REPLACED_FILES);
            !probed.roots.is_empty() && pid.is_none_or(|pid| root_of(pid).is_some())
        });
        roots
    }

    fn attach(
        &mut self,
        index: usize,
        file: OpenFile,
        path: &std::path::Path,
        pid: Option<u32>,
    ) -> Result<Vec<OwnedFd>, String> {
        // A container's own debug file could put a trap anywhere in code that others share.
        let root = &Root::open("/").map_err(|error| error.to_string())?;
        let handle = file.duplicate().map_err(|error| error.to_string())?;
        let executable = Executable::open(file, path, &[root], &Faults::default())
            .map_err(|error| format!("{}: {error}", path.display()))?;
        let sites = self.wanted[index].sites(&executable)?;
        if self.probed.values().map(|probed| probed.sites.len()).sum::<usize>() + sites.len() > MAX_SITES {
            return Err(format!(
                "it has {} sites, and {MAX_SITES} is the limit for all probes together",
                sites.len()
            ));
        }
        let attach = |site: &sites::Site| {
            self.programs.attach(site.handler, handle.as_fd(), site.file_offset, site.semaphore, pid)
        };
        let attached = sites.iter().map(attach).collect::<Result<_, _>>()?;
        // Returns first: a call that is seen to begin must be seen to end.
        for handler in [Handler::PythonReturn, Handler::PythonEntry] {
            for site in sites.iter().filter(|site| site.handler == handler) {
                self.programs.describe_python_site(
                    site.file_offset,
                    site.code_after,
                    &site.arguments,
                    Clock::default().now(),
                )?;
            }
        }
        Ok(attached)
    }
}

fn root_of(pid: u32) -> Option<Root> {
    Root::open(&format!("/proc/{pid}/root")).ok()
}

fn membership_of(pid: u32) -> Membership {
    let (lines, mut membership) =
        (std::fs::read(format!("/proc/{pid}/cgroup")).unwrap_or_default(), Membership::default());
    let lines = String::from_utf8_lossy(&lines);
    lines
        .lines()
        .filter_map(|line| line.splitn(3, ':').nth(2))
        .for_each(|path| membership.merge(Membership::of(path)));
    membership
}
