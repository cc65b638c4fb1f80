//! The files that have probes. Each is held only for as long as one of its probes is.

use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, Weak};

use hashbrown::HashMap;
use stacktap_binary::{Error, Executable, Faults};
use stacktap_ebpf::{Handler, Mmap, Probe, UserProbes};
use stacktap_host::{OpenFile, Root, Status, live};
use stacktap_model::clean_text;

use super::Problem;
use super::lease::{Lease, Writers};
use super::sites::{Site, Wanted, open_in};
use crate::SECOND;
use crate::common::procfs;

const MAX_FILES: usize = 1024;
const MAX_REMEMBERED_SITES: usize = 4096;
/// Some file systems give two writes the same time unless they are this far apart.
const TIME_GRAIN: u64 = 2 * SECOND;

/// Tells a file among a process's mappings.
#[derive(Clone, PartialEq)]
pub struct Likeness {
    /// The same in every mount of the file.
    pub content: (u64, i128),
    device: u64,
    inode: u64,
    /// Where mappings may show the numbers of another layer.
    name: Option<Box<[u8]>>,
}

/// What a FILE is in one root.
pub struct Found {
    pub likeness: Likeness,
    root: Root,
    path: PathBuf,
}

pub struct ProbedFile {
    /// In the list of what is wanted.
    pub index: usize,
    pub likeness: Likeness,
    pub lease: Lease,
    pub probes: Arc<[Probe]>,
}

/// A content, with its size and its times of modification and change.
type Version = ((u64, i128), u64, [i128; 2]);
type RootKey = (u64, u64, u64);
/// Or why the file has none.
type Probes = Result<Arc<[Probe]>, String>;

pub struct Files {
    pub wanted: Vec<Wanted>,
    pub writers: Writers,
    programs: UserProbes,
    /// By root and index, for one round of looks.
    found: HashMap<(RootKey, usize), Option<Rc<Found>>>,
    /// By index, mount and content: a probe keeps the mount busy through which it was made.
    held: HashMap<(usize, u64, (u64, i128)), Weak<ProbedFile>>,
    /// Spares a program that runs again and again the search of its symbols.
    remembered: HashMap<(usize, Version), Probes>,
}

impl Likeness {
    fn of(file: &OpenFile, path: &Path) -> Self {
        let name = path.file_name().filter(|_| file.is_layered()).map(|name| name.as_bytes().into());
        Self {
            content: file.content_identity(),
            device: file.stamp().device,
            inode: file.stamp().inode,
            name,
        }
    }

    /// A false match does no harm: a probe is in a file, and so traps only where that is mapped.
    pub fn is_in(&self, mappings: &[Mmap]) -> bool {
        mappings.iter().any(|Mmap { file, path, .. }| match &self.name {
            Some(name) => {
                file.inode as u32 == self.inode as u32
                    || path.rsplit(|&byte| byte == b'/').next() == Some(name)
            }
            None => {
                (file.inode, rustix::fs::makedev(file.device.0, file.device.1)) == (self.inode, self.device)
            }
        })
    }
}

impl Files {
    pub fn new(wanted: Vec<Wanted>, programs: UserProbes, writers: Writers) -> Self {
        Self {
            wanted,
            writers,
            programs,
            found: HashMap::new(),
            held: HashMap::new(),
            remembered: HashMap::new(),
        }
    }

    pub fn find_by_path(&mut self, index: usize, root: &Root, pid: u32) -> Option<Rc<Found>> {
        if self.found.len() >= MAX_FILES / 16 {
            self.found.clear();
        }
        let find = || {
            let (path, file) = open_in(self.wanted[index].file.as_ref()?, root, pid)?;
            Some(Rc::new(Found { likeness: Likeness::of(&file, &path), root: root.clone(), path }))
        };
        self.found.entry((root.identity(), index)).or_insert_with(find).clone()
    }

    /// The file of a mapping, by its path. A process that has changed its root shows paths from ours.
    pub fn find_mapped(mapping: &Mmap, root: &Root, pid: u32) -> Result<Rc<Found>, Problem> {
        let path = Path::new(std::ffi::OsStr::from_bytes(procfs::without_deleted(&mapping.path)));
        let mut roots =
            std::iter::once(root.clone()).chain(std::iter::once_with(|| Root::open(live(), "/")).flatten());
        let in_root = |root: Root| {
            let likeness = Likeness::of(&root.open_file(path, stacktap_host::process_lane(pid)).ok()?, path);
            let is_deleted = path.as_os_str().len() != mapping.path.len();
            (!is_deleted && likeness.is_in(std::slice::from_ref(mapping)))
                .then(|| Rc::new(Found { likeness, root, path: path.into() }))
        };
        roots.find_map(in_root).ok_or_else(|| {
            Problem::Lasting(format!(
                "{} has been deleted or replaced since the process mapped it: `resident` can see it",
                clean_text(path.as_os_str().as_bytes())
            ))
        })
    }

    /// Lets go of the roots.
    pub fn end_round(&mut self) {
        self.found.clear();
    }

    pub fn hold(&mut self, index: usize, found: &Found, pid: u32) -> Result<Arc<ProbedFile>, Problem> {
        let file = found.root.open_file(&found.path, stacktap_host::process_lane(pid));
        let file = file.map_err(|error| Problem::Passing(error.to_string()))?;
        if file.content_identity() != found.likeness.content {
            return Err(Problem::being_written());
        }
        let lease = self.writers.lease(&file).map_err(|error| refusal(&found.path, &error))?;
        let Status { stamp, mount, .. } = file.status();
        let key = (index, mount, found.likeness.content);
        if let Some(held) = self.held.get(&key).and_then(Weak::upgrade).filter(|held| held.lease.holds()) {
            return Ok(held);
        }
        self.held.retain(|_, held| held.strong_count() > 0);
        if self.held.len() >= MAX_FILES {
            return Err(Problem::Lasting(format!("{MAX_FILES} files are probed already")));
        }
        // It may have been written between the opening and the lease.
        if !file.is_unchanged() {
            return Err(Problem::being_written());
        }

        let times = [stamp.modified_unix_nanos, stamp.changed_unix_nanos];
        let version = (index, (found.likeness.content, stamp.size, times));
        let probes = match self.remembered.get(&version) {
            Some(probes) => probes.clone(),
            None => {
                let faults = Faults::default();
                let probes = self.read(index, file, &found.path, &faults)?;
                let age = i128::from(live().unix_now()) - stamp.changed_unix_nanos;
                if age > i128::from(TIME_GRAIN) && faults.count() == 0 {
                    self.remember(version, probes.clone());
                }
                probes
            }
        };
        let likeness = found.likeness.clone();
        let held = Arc::new(ProbedFile { index, likeness, lease, probes: probes.map_err(Problem::Lasting)? });
        self.held.insert(key, Arc::downgrade(&held));
        Ok(held)
    }

    fn remember(&mut self, version: (usize, Version), probes: Probes) {
        let sites = |probes: &Probes| probes.as_ref().map_or(1, |probes| probes.len().max(1));
        if self.remembered.values().map(sites).sum::<usize>() + sites(&probes) > MAX_REMEMBERED_SITES {
            self.remembered.clear();
        }
        self.remembered.insert(version, probes);
    }

    /// A [`Problem`] says nothing of the file, and so is not to be remembered.
    fn read(
        &mut self,
        index: usize,
        file: OpenFile,
        path: &Path,
        faults: &Faults,
    ) -> Result<Probes, Problem> {
        // A container's own debug file could put a trap anywhere in code that others share.
        let root = &Root::open(live(), "/").map_err(|error| Problem::Passing(error.to_string()))?;
        let failure = |error: Error| format!("{}: {error}", path.display());
        let (sites, has_stalled) = match Executable::open(file, path, &[root], faults) {
            Ok(executable) => (self.wanted[index].sites(&executable), executable.has_stalled()),
            Err(Error::Stalled) => (Ok(Vec::new()), true),
            Err(error) => (Err(failure(error)), false),
        };
        if has_stalled {
            return Err(Problem::Stalled(failure(Error::Stalled)));
        }
        Ok(sites.and_then(|sites| self.probes_at(&sites)))
    }

    fn probes_at(&mut self, sites: &[Site]) -> Probes {
        for site in
            sites.iter().filter(|site| matches!(site.handler, Handler::CallEntry | Handler::CallReturn))
        {
            self.programs.describe_call_site(site.file_offset, site.code_after, &site.arguments)?;
        }
        sites.iter().map(|site| self.programs.probe(site.handler, site.file_offset, site.semaphore)).collect()
    }
}

fn refusal(path: &Path, error: &std::io::Error) -> Problem {
    let remedy = match error.kind() {
        ErrorKind::WouldBlock => return Problem::being_written(),
        ErrorKind::PermissionDenied => "grant CAP_LEASE",
        _ => "put it on a local file system, and leave fs.leases-enable at 1",
    };
    let path = path.display();
    Problem::Unguarded(format!(
        "{path} cannot be guarded against writers, since it has no lease ({error}): {remedy}"
    ))
}
