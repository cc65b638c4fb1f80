//! Names generated code from the perf map that its process writes.

use std::fmt::Display;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, Once};

use hashbrown::HashMap;
use stacktap_binary::{Error, OpenFile, Stamp};
use stacktap_ebpf::shared::SampleHeader;
use stacktap_memory::{Lease, Share};
use stacktap_model::{FrameKind, clean_text};
use stacktap_runtimes::{PerfMapIndex, PerfMapLine, ScriptCode, parse_perf_map_line};

use crate::code::{Code, RawFrame, ScriptAddress, Source};
use crate::interval::Interval;
use crate::unwinder::{Stack, Walked};
use crate::{SECOND, procfs};

const MAX_FILE_BYTES: u64 = 1 << 30;
/// For all maps together, and V8's code. One map may have half.
const MAX_BYTES: usize = 16 << 20;
const LEASE_BYTES: usize = 32 << 10;
const BLOCK_BYTES: u64 = 64 << 10;
/// A process gets one part in this many of the time for reading its map, after the first.
const READING_SHARE: u64 = 20;
const READING_TIME: u64 = SECOND / 10;
const MAX_KEPT_NAME_BYTES: usize = 256 << 10;
const FIRST_DELAY: u64 = SECOND / 50;
const LAST_DELAY: u64 = 10 * SECOND;
/// File times come from a clock that only moves at the kernel's tick.
const CLOCK_SLACK: u64 = SECOND / 50;
const TAIL_BYTES: u32 = 64;

/// What one process has of it.
#[derive(Default)]
pub struct PerfMap {
    /// The PID that the process knows itself by, and its user.
    writer: Option<(u32, u32)>,
    file: Option<OpenFile>,
    index: PerfMapIndex,
    /// The end of what has been read, which shows whether the file was written anew.
    tail: Vec<u8>,
    /// Samples up to this time can be named: a later line may replace any.
    complete_until: u64,
    next_look: u64,
    delay: u64,
    names: HashMap<PerfMapLine, Arc<ScriptCode>>,
    name_bytes: usize,
    leases: Vec<Lease>,
}

pub struct PerfMaps {
    /// `None` if they are switched off.
    source: Option<Rc<Code>>,
}

impl PerfMaps {
    pub fn new(is_enabled: bool) -> Self {
        Self { source: is_enabled.then(|| Code::new(Source::Script(FrameKind::Native))) }
    }

    /// Names the frames that are in no ELF file.
    pub fn name_all(
        &self,
        header: &SampleHeader,
        walked: &mut Walked<'_>,
        interval: &mut Interval,
        stack: &mut Stack,
    ) {
        for (frame, &address) in stack.frames.iter_mut().rev().zip(stack.user_addresses.iter().rev()) {
            if matches!(frame.0.source, Source::Opaque(_))
                && let Some(named) = self.frame(address, header, walked, interval)
            {
                *frame = named;
            }
        }
    }

    pub fn frame(
        &self,
        address: u64,
        header: &SampleHeader,
        walked: &mut Walked<'_>,
        interval: &mut Interval,
    ) -> Option<RawFrame> {
        let source =
            self.source.as_ref().filter(|_| walked.process.perf_map_patience.lasts_at(header.time))?;
        let start = walked.timeline.clock.now();
        let mut map = walked.process.perf_map.take().unwrap_or_default();
        if header.time > map.complete_until && header.time >= map.next_look {
            map.refresh(header, walked);
        }
        let map = walked.process.perf_map.insert(map);
        let name = (header.time <= map.complete_until).then(|| map.name(address));
        walked.process.perf_map_patience.spend(start, walked.timeline.clock.now());
        let index = interval.script_index(name??);
        Some((Rc::clone(source), ScriptAddress { name_of: index, file_of: index, line: 0 }.pack()))
    }
}

fn refuse(pid: u32, reason: impl Display) -> Option<OpenFile> {
    static WARNING: Once = Once::new();
    WARNING.call_once(|| tracing::warn!("the perf map of process {pid} is not read: {reason}"));
    None
}

impl PerfMap {
    fn refresh(&mut self, header: &SampleHeader, walked: &mut Walked<'_>) {
        let clock = walked.timeline.clock;
        let start = clock.now();
        let outcome =
            self.open(header, walked).and_then(|file| self.read(file, || clock.now() > start + READING_TIME));
        if outcome == Some(true) {
            self.complete_until = start;
        }
        let spent = clock.now() - start;
        if outcome.is_none() {
            let delay = (self.delay * 2).clamp(FIRST_DELAY, LAST_DELAY).max(spent * READING_SHARE);
            *self = Self { writer: self.writer, next_look: start + delay, delay, ..Self::default() };
        } else if spent > READING_TIME / 2 && self.index.consumed as u64 > 16 * BLOCK_BYTES {
            self.next_look = start + spent * if self.complete_until == 0 { 2 } else { READING_SHARE };
        }
    }

    /// A file from before the program began is another's, as is that of another user.
    fn open(&mut self, header: &SampleHeader, walked: &mut Walked<'_>) -> Option<OpenFile> {
        self.writer = self.writer.or_else(|| procfs::own_pid_and_user(header.pid));
        let (pid, user) = self.writer?;
        walked.roots.refresh(header.tid, &mut walked.process.root);
        let path = PathBuf::from(format!("/tmp/perf-{pid}.map"));
        let file = match walked.process.root.as_ref()?.open_file(&path, procfs::lane_of(header.pid)) {
            Ok(file) => file,
            Err(Error::Io(error)) if error.kind() == ErrorKind::NotFound => return None,
            Err(error) => return refuse(header.pid, error),
        };
        let began = header.generation.start_time.max(walked.process.executed_at);
        let born = began.wrapping_add(walked.timeline.clock.unix_offset());
        let is_recent = file.stamp().modified_unix_nanos + i128::from(CLOCK_SLACK) >= born.into();
        // It may have given up its privileges since.
        let is_own = [0, user].contains(&file.owner())
            || procfs::own_pid_and_user(header.pid) == Some((pid, file.owner()));
        match (is_recent, is_own) {
            (true, true) => Some(file),
            (true, false) => refuse(header.pid, "it belongs to another user"),
            (false, _) => None,
        }
    }

    /// Says whether it got to the end. `None` if the file cannot be used.
    fn read(&mut self, file: OpenFile, is_late: impl Fn() -> bool) -> Option<bool> {
        let (stamp, mut bytes) = (file.stamp(), Vec::new());
        let mut read = |from: u64, to: u64| {
            bytes.resize(to.checked_sub(from)? as usize, 0);
            file.read_at(from, &mut bytes).ok().map(|()| bytes.clone())
        };
        let tail_of = |index: &PerfMapIndex| u64::from(index.consumed.saturating_sub(TAIL_BYTES));
        let known = self.file.as_ref().map(OpenFile::stamp);
        let is_rewritten =
            |known: Stamp| known.size >= stamp.size && known.modified_unix_nanos != stamp.modified_unix_nanos;
        if known.is_none_or(|known| known.inode != stamp.inode || is_rewritten(known))
            || read(tail_of(&self.index), self.index.consumed.into()).is_none_or(|tail| tail != self.tail)
        {
            *self = Self { writer: self.writer, delay: self.delay, ..Self::default() };
        }

        let mut end = self.index.consumed.into();
        while end < stamp.size && !is_late() {
            end = (u64::from(self.index.consumed) + BLOCK_BYTES).min(stamp.size);
            self.index.extend(&read(self.index.consumed.into(), end)?);
            if stamp.size > MAX_FILE_BYTES || !self.make_room() {
                static WARNING: Once = Once::new();
                WARNING.call_once(|| tracing::warn!("a perf map is too large, so its code has no names"));
                self.delay = LAST_DELAY;
                return None;
            }
        }
        if self.index.bad_lines > 0 {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                tracing::warn!("a perf map has lines that are not `START SIZE NAME`: they are skipped")
            });
        }
        self.tail = read(tail_of(&self.index), self.index.consumed.into())?;
        self.file = Some(file);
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
            let (.., name) = parse_perf_map_line(&bytes)
                .filter(|&(found, ..)| found == start && bytes.ends_with(b"\n"))?;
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
