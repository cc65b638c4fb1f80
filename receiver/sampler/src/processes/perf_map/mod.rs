//! The perf map in which a process names the code that it generates.

mod origin;

use std::fmt::Display;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::{Arc, Once};

use hashbrown::HashMap;
use stacktap_ebpf::abi::SampleHeader;
use stacktap_host::{Error, OpenFile, Root, Stamp, process_lane};
use stacktap_memory::{Lease, Share};
use stacktap_model::clean_text;
use stacktap_runtimes::{PerfMapIndex, PerfMapLine, ScriptCode, parse_perf_map_line};

use self::origin::{Foreign, is_untouched};
use super::address_space::AddressSpace;
use crate::SECOND;
use crate::common::{Backoff, TimeBudget, procfs};
use crate::files::{CLOCK_SLACK, refresh_root};
use crate::ingest::Timeline;

const MAX_FILE_BYTES: u64 = 1 << 30;
/// For all maps together, and what runtimes keep of their compiled code. One map may have half.
const MAX_BYTES: usize = 16 << 20;
const LEASE_BYTES: usize = 32 << 10;
const BLOCK_BYTES: u64 = 64 << 10;
/// A process gets one part in this many of the time for reading its map, after the first.
const READING_SHARE: u64 = 20;
const READING_TIME: u64 = SECOND / 10;
const MAX_KEPT_NAME_BYTES: usize = 256 << 10;
/// Between looks that find no map, or none that can be used.
const LOOKS: Backoff = Backoff(SECOND / 50, 10 * SECOND);
const TAIL_BYTES: u32 = 64;

/// What one process has of it.
#[derive(Default)]
pub struct PerfMap {
    /// The PID that the process knows itself by, and its user.
    owner: Option<(u32, u32)>,
    /// `None` until the file has been looked for.
    foreign: Option<Foreign>,
    /// Only until the end of the drain, so that it keeps no file system busy.
    file: Option<OpenFile>,
    stamp: Option<Stamp>,
    index: PerfMapIndex,
    /// The end of what has been read, which shows whether the file was written anew.
    tail: Vec<u8>,
    /// Samples up to this time can be named: a later line may replace any.
    complete_until: u64,
    /// The index's replacements were made by then. An earlier sample may be of the code before them.
    replaced_by: u64,
    next_look: u64,
    failed_looks: u32,
    budget: TimeBudget,
    names: HashMap<PerfMapLine, Arc<ScriptCode>>,
    name_bytes: usize,
    leases: Vec<Lease>,
}

/// The process that a map belongs to, at one of its samples.
pub struct Writer<'a> {
    pub header: &'a SampleHeader,
    pub root: &'a mut Option<Root>,
    pub space: &'a AddressSpace,
    /// 0 unless its exec was seen.
    pub executed_at: u64,
    pub timeline: &'a mut Timeline,
}

/// The bytes before `end`.
fn tail_of(file: &OpenFile, end: u32) -> Option<Vec<u8>> {
    let mut tail = vec![0; end.min(TAIL_BYTES) as usize];
    file.read_at(u64::from(end) - tail.len() as u64, &mut tail).ok().map(|()| tail)
}

fn refuse(pid: u32, reason: impl Display) -> Option<OpenFile> {
    static WARNING: Once = Once::new();
    WARNING.call_once(|| tracing::warn!("the perf map of process {pid} is not read: {reason}"));
    None
}

impl PerfMap {
    /// The name that the code at `address` had at the time of the sample.
    pub fn name_at(&mut self, address: u64, writer: &mut Writer<'_>) -> Option<Arc<ScriptCode>> {
        let (host, time) = (writer.timeline.host, writer.header.time);
        let start = self.budget.lasts_at(time).then(|| host.now())?;
        if (time > self.complete_until || self.file.is_none()) && time >= self.next_look {
            self.refresh(writer);
        }
        let is_in_doubt = time < self.replaced_by && self.index.was_replaced(address);
        let name = (time <= self.complete_until && !is_in_doubt).then(|| self.name(address).cloned());
        self.budget.spend(start, host.now());
        name?
    }

    pub fn close(&mut self) {
        self.file = None;
    }

    fn refresh(&mut self, writer: &mut Writer<'_>) {
        let host = writer.timeline.host;
        let start = host.now();
        if self.stamp.is_some() && writer.header.time >= self.replaced_by {
            self.index.settle();
        }
        let outcome = self.open(writer).and_then(|file| {
            self.begin(&file, writer)?;
            let modified = (file.stamp().modified_unix_nanos as u64).wrapping_sub(host.unix_offset());
            // A time from before the last reading, or from the future, has been set by hand.
            let is_credible =
                (self.complete_until.saturating_sub(CLOCK_SLACK)..host.now()).contains(&modified);
            if self.stamp != Some(file.stamp()) {
                self.replaced_by =
                    host.now().min(if is_credible { modified + CLOCK_SLACK } else { u64::MAX });
            }
            self.read(file, || host.now() > start + READING_TIME)
        });
        if outcome == Some(true) {
            self.complete_until = start;
        }
        let spent = host.now() - start;
        if outcome.is_none() {
            self.forget();
            self.next_look = start + LOOKS.delay(self.failed_looks).max(spent * READING_SHARE);
            self.failed_looks = self.failed_looks.saturating_add(1);
        } else if spent > READING_TIME / 2 && self.index.consumed as u64 > 16 * BLOCK_BYTES {
            self.next_look = start + spent * if self.complete_until == 0 { 2 } else { READING_SHARE };
        }
    }

    fn forget(&mut self) {
        let index = self.index.successor();
        *self = Self {
            owner: self.owner,
            foreign: self.foreign.take(),
            index,
            failed_looks: self.failed_looks,
            budget: self.budget,
            ..Self::default()
        };
    }

    fn path(&self) -> Option<String> {
        Some(format!("/tmp/perf-{}.map", self.owner?.0))
    }

    fn open(&mut self, writer: &mut Writer<'_>) -> Option<OpenFile> {
        self.owner = self.owner.or_else(|| procfs::own_pid_and_user(writer.timeline.host, writer.header.pid));
        let ((pid, user), path) = self.owner.zip(self.path())?;
        refresh_root(writer.timeline.host, writer.header.tid, writer.root);
        let file = match writer.root.as_ref()?.open_file(Path::new(&path), process_lane(writer.header.pid)) {
            Ok(file) => file,
            Err(Error::Io(error)) if error.kind() == ErrorKind::NotFound => {
                self.foreign = Some(Foreign::default());
                return None;
            }
            Err(error) => return refuse(writer.header.pid, error),
        };
        // It may have given up its privileges since.
        let is_own = [0, user].contains(&file.owner())
            || procfs::own_pid_and_user(writer.timeline.host, writer.header.pid) == Some((pid, file.owner()));
        match is_own {
            false if is_untouched(&file, writer) => None,
            false => refuse(writer.header.pid, "it belongs to another user"),
            true if file.stamp().size > MAX_FILE_BYTES => self.give_up(),
            true => Some(file),
        }
    }

    fn give_up<T>(&mut self) -> Option<T> {
        static WARNING: Once = Once::new();
        WARNING.call_once(|| tracing::warn!("a perf map is too large, so its code has no names"));
        self.failed_looks = u32::MAX;
        None
    }

    /// Starts the index at this program's first line, unless the file has only grown. `None` if it has none.
    fn begin(&mut self, file: &OpenFile, writer: &mut Writer<'_>) -> Option<()> {
        let stamp = file.stamp();
        let has_only_grown = self.stamp.is_some_and(|known| {
            known.inode == stamp.inode
                && (known.size < stamp.size || known.modified_unix_nanos == stamp.modified_unix_nanos)
        });
        if has_only_grown && tail_of(file, self.index.consumed).is_some_and(|tail| tail == self.tail) {
            return Some(());
        }
        self.forget();
        let foreign = match self.foreign.take() {
            Some(known) if known.is_still_in(file) => known,
            Some(_) => Foreign::default(),
            None => Foreign::in_file(file, writer, &self.path()?)?,
        };
        let foreign = self.foreign.insert(foreign);
        self.index.skip(foreign.length, foreign.tail.last().is_some_and(|&last| last != b'\n'));
        let is_all_foreign = u64::from(foreign.length) == stamp.size && is_untouched(file, writer);
        // The file may be that of the next program by now.
        (!is_all_foreign && !writer.timeline.will_replace(writer.header.pid)).then_some(())
    }

    /// Says whether it got to the end. `None` if the file cannot be used.
    fn read(&mut self, file: OpenFile, is_late: impl Fn() -> bool) -> Option<bool> {
        let (stamp, mut bytes) = (file.stamp(), Vec::new());
        let mut end = self.index.consumed.into();
        while end < stamp.size && !is_late() {
            let from = u64::from(self.index.consumed);
            end = (from + BLOCK_BYTES).min(stamp.size);
            bytes.resize((end - from) as usize, 0);
            file.read_at(from, &mut bytes).ok()?;
            self.index.extend(&bytes);
            if !self.make_room() {
                return self.give_up();
            }
        }
        if self.index.bad_lines > 0 {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                tracing::warn!("a perf map has lines that are not `START SIZE NAME`: they are skipped")
            });
        }
        self.tail = tail_of(&file, self.index.consumed)?;
        (self.stamp, self.file) = (Some(stamp), Some(file));
        Some(end >= stamp.size)
    }

    fn make_room(&mut self) -> bool {
        let bytes = self.index.size_bytes() + self.name_bytes;
        let missing = bytes.div_ceil(LEASE_BYTES).saturating_sub(self.leases.len());
        bytes <= MAX_BYTES / 2
            && !Share::JitNames.is_exceeded_by(2 * bytes)
            && (0..missing).all(|_| {
                Share::JitNames.lease(LEASE_BYTES, MAX_BYTES).map(|lease| self.leases.push(lease)).is_some()
            })
    }

    fn name(&mut self, address: u64) -> Option<&Arc<ScriptCode>> {
        let (start, line) = self.index.find(address)?;
        if !self.names.contains_key(&line) {
            let mut bytes = vec![0; line.length.into()];
            self.file.as_ref()?.read_at(line.offset.into(), &mut bytes).ok()?;
            let (.., name) =
                parse_perf_map_line(&bytes).filter(|&(found, ..)| found == start && line.is(&bytes))?;
            let code = ScriptCode { name: clean_text(name).into(), ..ScriptCode::default() };
            if self.name_bytes > MAX_KEPT_NAME_BYTES || !self.make_room() {
                (self.names, self.name_bytes) = Default::default();
            }
            self.name_bytes += code.size_bytes();
            self.names.insert(line, Arc::new(code));
        }
        self.names.get(&line)
    }
}
