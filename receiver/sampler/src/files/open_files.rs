//! The files that samples have hit, and how long each stays open.
//!
//! An open file keeps its mount busy and its space taken. So it is closed a second after its last
//! sample, unless something else holds it just as firmly, and the next sample opens it again.
//! Each root has entries of its own: what one container says of a file never reaches another.

use std::cell::Cell;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use hashbrown::HashMap;
use rustix::process::{Resource, getrlimit};
use stacktap_binary::{Error, Executable, Faults};
use stacktap_ebpf::{InodeId, TableStore};
use stacktap_host::{Host, OpenFile, Root, Stamp, WeakRoot};
use stacktap_model::clean_text;
use stacktap_runtimes::{RuntimeFile, Runtimes};

use super::chunks::Chunks;
use super::code::{Code, KEEP_OPEN, Source};
use super::held::{Held, Loan};
use super::mapped::{MappedFile, Opened, VDSO};
use super::opening::{CLOCK_SLACK, open_mapped, refresh_root};
use crate::SECOND;
use crate::common::warn_once;

/// For a file that something else holds too.
const KEEP_OPEN_IF_HARMLESS: u64 = 20 * SECOND;
const MAX_OPEN: usize = 2048;
/// What is known of a file that no process maps is kept this long, for the next run of the same program.
const KEEP_UNUSED: u64 = 30 * SECOND;
const MAX_UNUSED: usize = 256;
const LOOP_MAJOR: u32 = 7;
const MAX_LOANS: usize = 8;
const RETRY_DELAY: u64 = SECOND;
const REOPENING_DELAY: u64 = SECOND / 4;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Place {
    /// The serial number of the root, or 0.
    root: u64,
    path: Box<[u8]>,
}

#[derive(PartialEq, Eq, Hash)]
struct Version {
    place: Place,
    stamp: Stamp,
    /// For a file so new that a further write might leave its stamp as it is. No other mapping gets it.
    opened_at: Option<u64>,
}

struct Entry {
    code: Rc<Code>,
    owner: u32,
    /// The root that its debug files and its full copies may come from.
    root: WeakRoot,
    is_on_root_mount: bool,
    /// A process cannot unmap its program, so that is never open for longer than the process has it.
    is_program: bool,
    is_served: bool,
    /// When its files are next looked at, unless its root or its process ends before that.
    next_check: Cell<(u64, [bool; 2])>,
}

pub struct Files {
    entries: HashMap<Version, Entry>,
    /// Spares each new process of a program the search, while the open file keeps its inode number taken.
    by_mapping: HashMap<(InodeId, Place), Weak<Code>>,
    chunks: Chunks,
    /// For the naming thread.
    pub loans: Vec<Loan>,
    max_open: usize,
    /// How many were still open after the idlest were last closed, held for the naming thread.
    open_after_closing: usize,
    vdso: Option<Rc<Code>>,
    own_root: Option<Root>,
    host: Host,
    faults: Faults,
    runtimes: Runtimes,
}

/// The process in which a mapping was hit.
pub struct Mapper<'a> {
    pub tid: u32,
    /// As last seen. It is brought up to date before a file is opened.
    pub root: &'a mut Option<Root>,
    pub program: Option<&'a [u8]>,
}

fn max_open() -> usize {
    getrlimit(Resource::Nofile).current.map_or(MAX_OPEN, |limit| MAX_OPEN.min(limit as usize / 4))
}

fn place_of(mapped: &MappedFile, root: &Option<Root>) -> Place {
    Place { root: root.as_ref().map_or(0, Root::serial), path: mapped.path().as_os_str().as_bytes().into() }
}

impl Files {
    pub fn new(host: Host, faults: Faults, runtimes: &stacktap_runtimes::Options) -> Self {
        let vdso = Executable::vdso(host, &faults).inspect_err(|error| faults.report("[vdso]", error)).ok();
        let mut files = Self {
            entries: HashMap::new(),
            by_mapping: HashMap::new(),
            chunks: Chunks::default(),
            loans: Vec::new(),
            max_open: max_open(),
            open_after_closing: 0,
            vdso: None,
            own_root: Root::open(host, "/").ok(),
            host,
            faults,
            runtimes: Runtimes::start(runtimes),
        };
        files.vdso = vdso.map(|vdso| files.register(Arc::new(vdso), Vec::new(), None));
        files
    }

    /// Files with the same `stamp` must have the same content.
    fn register(
        &mut self,
        executable: Arc<Executable>,
        runtimes: Vec<RuntimeFile>,
        stamp: Option<Stamp>,
    ) -> Rc<Code> {
        let keys = self.chunks.keys_for(&executable, stamp);
        Rc::new(Code { keys, runtimes, ..Code::of(Source::Executable(executable)) })
    }

    pub fn open(&mut self, mapped: &MappedFile, mapper: &mut Mapper<'_>, now: u64) -> Opened {
        let mmap = &mapped.mmap;
        let code = if &*mmap.path == VDSO { self.vdso.clone() } else { self.find(mapped, mapper, now) };
        let is_appended =
            |code: &Rc<Code>| code.executable().is_some_and(|file| file.is_appended(mmap.file_offset));
        let code = code.map(|code| if is_appended(&code) { opaque(mapped.path()) } else { code });
        code.and_then(|code| Opened::new(code, mmap))
            .inspect(|opened| opened.code.note_use(now))
            .unwrap_or_else(|| {
                let bias = mmap.file_offset.wrapping_sub(mmap.start);
                Opened { retry_at: Some(now + RETRY_DELAY), ..Opened::at(opaque(mapped.path()), bias) }
            })
    }

    /// Opens a file again that has been closed. If it has been written to while it is still mapped, the
    /// process runs the new content, which then takes the place of the old.
    pub fn reopen(&mut self, opened: &mut Opened, mapped: &MappedFile, mapper: &mut Mapper<'_>, now: u64) {
        let Some(old) = opened.code.executable().filter(|_| now >= opened.next_reopening).cloned() else {
            return;
        };
        opened.next_reopening = now + REOPENING_DELAY;
        if !old.has_changed() {
            let Some(file) = self.open_file(mapped, mapper, now) else { return };
            if old.reopen(file, &self.debug_roots(mapper.root)) {
                opened.code.is_open.set(true);
                opened.next_reopening = 0;
                return;
            }
        }
        let new = self.open(mapped, mapper, now);
        // overlayfs writes to a copy, which the process does not map.
        let birth = |executable: &Executable| executable.stamp().map(|stamp| stamp.created_unix_nanos);
        if new.code.executable().is_some_and(|new| birth(new) == birth(&old) && new.id() != old.id()) {
            *opened = Opened { replaced_at: now, ..new };
        }
    }

    fn open_file(&self, mapped: &MappedFile, mapper: &mut Mapper<'_>, now: u64) -> Option<OpenFile> {
        refresh_root(self.host, mapper.tid, mapper.root);
        let former = mapped.root.upgrade();
        let mut roots: Vec<_> = [&*mapper.root, &former, &self.own_root].into_iter().flatten().collect();
        roots.dedup_by_key(|root| root.serial());
        open_mapped(mapped, mapper.tid, &roots, now, self.host)
    }

    fn debug_roots<'a>(&'a self, root: &'a Option<Root>) -> Vec<&'a Root> {
        let mut roots: Vec<_> = root.iter().chain(&self.own_root).collect();
        roots.dedup_by_key(|root| root.serial());
        roots
    }

    fn find(&mut self, mapped: &MappedFile, mapper: &mut Mapper<'_>, now: u64) -> Option<Rc<Code>> {
        let known =
            self.by_mapping.get(&(mapped.mmap.file, place_of(mapped, mapper.root))).and_then(Weak::upgrade);
        if let Some(code) = known.filter(|code| code.is_open.get())
            && code.executable().is_some_and(|executable| executable.is_untouched())
        {
            return Some(code);
        }

        let file = self.open_file(mapped, mapper, now)?;
        let (place, stamp, opened_at) = (place_of(mapped, mapper.root), file.stamp(), self.host.now());
        let age = i128::from(opened_at.wrapping_add(self.host.unix_offset())) - stamp.changed_unix_nanos;
        let opened_at = (0..CLOCK_SLACK.into()).contains(&age).then_some(opened_at);
        let version = Version { place: place.clone(), stamp, opened_at };
        let code = match self.entries.get(&version).map(|entry| Rc::clone(&entry.code)) {
            Some(code) if code.executable().is_none() || code.is_ready() => code,
            Some(code) => {
                if !code.executable()?.reopen(file, &self.debug_roots(mapper.root)) {
                    // Its debug file has changed. Only those who have the old entry keep it.
                    let old = self.entries.remove(&version)?;
                    self.entries.insert(Version { opened_at: Some(self.host.now()), ..version }, old);
                    return self.find(mapped, mapper, now);
                }
                code
            }
            None => self.add(version, file, mapped.path(), mapper)?,
        };
        code.is_open.set(true);
        if mapped.mmap.file.generation.is_some() && opened_at.is_none() {
            self.by_mapping.insert((mapped.mmap.file, place), Rc::downgrade(&code));
        }
        Some(code)
    }

    fn add(
        &mut self,
        version: Version,
        file: OpenFile,
        path: &Path,
        mapper: &Mapper<'_>,
    ) -> Option<Rc<Code>> {
        let root = mapper.root.as_ref();
        let (owner, is_served) = (file.owner(), file.is_served());
        let is_on_root_mount = root.is_some_and(|root| root.shares_mount_with(&file));
        let shared_stamp = version.opened_at.is_none().then(|| file.shared_stamp(root));
        let root = mapper.root.clone().filter(|root| self.has_at(root, path, version.stamp));
        let code = match Executable::open(file, path, &self.debug_roots(&root), &self.faults) {
            Ok(executable) => {
                let executable = Arc::new(executable);
                let runtimes = self.runtimes.recognise(&executable);
                if executable.has_stalled() {
                    return None;
                }
                let runtimes = runtimes.into_iter().filter_map(|runtime| runtime.inspect_err(warn_once).ok());
                self.register(executable, runtimes.collect(), shared_stamp)
            }
            Err(Error::Stalled) => return None,
            // A JIT may keep its code in a file.
            Err(Error::NotElf) => opaque(path),
            Err(error) => {
                self.faults.report(&clean_text(path.as_os_str().as_bytes()), &error);
                opaque(path)
            }
        };
        let is_program = mapper.program == Some(&version.place.path);
        let entry = Entry {
            code: Rc::clone(&code),
            owner,
            root: root.as_ref().map(Root::downgrade).unwrap_or_default(),
            is_on_root_mount,
            is_program,
            is_served,
            next_check: Cell::default(),
        };
        if root.is_some() {
            self.arrange_loans(&version, &entry, &root);
        }
        self.entries.insert(version, entry);
        Some(code)
    }

    /// A process that has changed its root still shares its mappings with its forks outside, so the new root
    /// has no say in the names of a file that it does not hold.
    fn has_at(&self, root: &Root, path: &Path, stamp: Stamp) -> bool {
        self.own_root.as_ref().is_some_and(|own| own.serial() == root.serial())
            || root.open_file(path, stamp.device).is_ok_and(|file| file.stamp() == stamp)
    }

    /// A stripped file may have the names of a full copy, if whoever could write that could have written it too.
    fn arrange_loans(&mut self, version: &Version, new: &Entry, root: &Option<Root>) -> Option<()> {
        let own = new.code.executable().filter(|executable| executable.build_ids().gnu.is_some())?;
        let roots = self.debug_roots(root);
        let loan = |(other_version, other): (&Version, &Entry)| {
            let twin = other.code.executable().filter(|_| {
                other_version.place.root == version.place.root && other.root.upgrade().is_some()
            })?;
            if twin.build_ids().gnu != own.build_ids().gnu || twin.has_all_symbols() == own.has_all_symbols()
            {
                return None;
            }
            let (lender, stripped) = if own.has_all_symbols() { (new, other) } else { (other, new) };
            // On a file system of its own, a user can give a file any owner.
            let is_owner_true = lender.is_on_root_mount || other_version.stamp.device == version.stamp.device;
            if !is_owner_true || ![0, stripped.owner].contains(&lender.owner) {
                return None;
            }
            if !other.code.is_open.get() {
                let path = Path::new(std::ffi::OsStr::from_bytes(&other_version.place.path));
                let file = root.as_ref()?.open_file(path, other_version.stamp.device).ok()?;
                other.code.is_open.set(twin.reopen(file, &roots));
            }
            Some(Loan { lender: Held::of(&lender.code)?, stripped: Held::of(&stripped.code)? })
        };
        let loans: Vec<_> = self.entries.iter().filter_map(loan).take(MAX_LOANS).collect();
        self.loans.extend(loans);
        Some(())
    }

    /// Whether descriptors are running short.
    pub fn is_crowded(&self) -> bool {
        OpenFile::count() > self.max_open.max(self.open_after_closing + self.max_open / 8)
    }

    /// Whether files may be held open for the naming thread.
    pub fn has_spare_descriptors(&self) -> bool {
        OpenFile::count() < 3 * self.max_open
    }

    /// Closes the half of the open files that were sampled longest ago.
    pub fn close_idlest(&mut self) {
        let mut open: Vec<_> =
            self.entries.values().map(|entry| &entry.code).filter(|code| code.is_open.get()).collect();
        open.sort_unstable_by_key(|code| std::cmp::Reverse(code.used_at.get()));
        open.iter().skip(self.max_open / 2).for_each(|code| code.release());
        self.open_after_closing = OpenFile::count();
    }

    /// The idle files that may soon be unreadable: those that are due to be closed, which come with `true`, and
    /// those that no process maps, which may be overwritten.
    pub fn idle(&self, now: u64) -> Vec<(Rc<Code>, bool)> {
        let judge = |entry: &Entry| {
            let idle = Some(now.saturating_sub(entry.code.used_at.get())).filter(|&idle| idle > KEEP_OPEN)?;
            let is_due = idle > KEEP_OPEN_IF_HARMLESS || !entry.is_harmless(&self.own_root, now);
            (is_due || !entry.is_mapped()).then(|| (Rc::clone(&entry.code), is_due))
        };
        self.entries.values().filter(|entry| entry.code.is_open.get()).filter_map(judge).collect()
    }

    /// Forgets the files that have been out of use for a while, or the oldest if there are many.
    pub fn sweep(&mut self, now: u64, tables: &mut TableStore) {
        (self.max_open, self.open_after_closing) = (max_open(), 0);
        let is_unused = |entry: &Entry| {
            !entry.is_mapped() && (!entry.code.is_open.get() || entry.code.used_at.get() + KEEP_OPEN < now)
        };
        let unused = self.entries.values().filter(|entry| is_unused(entry));
        let mut unused_since: Vec<_> = unused.map(|entry| entry.code.used_at.get()).collect();
        unused_since.sort_unstable_by(|a, b| b.cmp(a));
        let cutoff = now.saturating_sub(KEEP_UNUSED).max(unused_since.get(MAX_UNUSED).copied().unwrap_or(0));
        // Another mount may take the place of one that nothing holds and, unless it is of a disk, repeat its stamps.
        let is_lasting = |version: &Version, entry: &Entry| {
            entry.code.is_open.get()
                || entry.is_on_root_mount
                || ![0, LOOP_MAJOR].contains(&rustix::fs::major(version.stamp.device))
        };
        self.entries.retain(|version, entry| {
            if !is_unused(entry) {
                return true;
            }
            let used_at = entry.code.used_at.get();
            let is_wanted = is_lasting(version, entry) && used_at > cutoff;
            // Nothing finds an entry under a root that has been closed, but the next container may share its rows.
            let is_orphan =
                version.place.root != 0 && !entry.code.is_open.get() && entry.root.upgrade().is_none();
            if let Some(keys) = entry.code.keys.as_ref().filter(|_| is_wanted && is_orphan) {
                keys.kept_until.update(|time| time.max(used_at + KEEP_UNUSED));
            }
            is_wanted && !is_orphan
        });
        self.entries.shrink_to(2 * self.entries.len());
        self.by_mapping.retain(|_, code| code.upgrade().is_some_and(|code| code.is_open.get()));
        self.chunks.sweep(now, tables);
        self.runtimes.sweep(now);
    }
}

impl Entry {
    fn is_mapped(&self) -> bool {
        Rc::strong_count(&self.code) > 1
    }

    /// A file that still has its name takes its space in any case, and a root holds its own mount. Nothing
    /// reports that a library was unloaded, but a process does hold its program.
    fn is_harmless(&self, own_root: &Option<Root>, now: u64) -> bool {
        let (root, is_running) = (self.root.upgrade(), self.is_program && self.is_mapped());
        let state = [root.is_some(), is_running];
        let (due, last_state) = self.next_check.get();
        if now < due && state == last_state {
            return true;
        }
        self.next_check.set((now + SECOND, state));
        let roots: Vec<_> = root.iter().chain(own_root).collect();
        !self.is_served
            && self.code.executable().is_none_or(|executable| executable.lies_in(&roots, is_running))
    }
}

fn opaque(path: &Path) -> Rc<Code> {
    Code::new(Source::Opaque(Arc::from(clean_text(path.file_name().unwrap_or_default().as_bytes()))))
}
