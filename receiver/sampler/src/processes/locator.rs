//! From an address in a process to the file that is mapped there.

use std::ops::Range;
use std::rc::Rc;

use stacktap_ebpf::TableStore;
use stacktap_host::{Host, ProcessMemory};
use stacktap_runtimes::may_hold_runtime;

use super::address_space::Region;
use super::table::Process;
use crate::common::procfs;
use crate::files::{Code, Files, Mapper, Opened, Source};
use crate::ingest::Timeline;

const MAX_LIKELY_FILES: usize = 8;

/// What the stages need to know of, and may learn about, the sampled process.
pub struct SampleContext<'a> {
    pub tid: u32,
    /// The sample's.
    pub time: u64,
    pub process: &'a mut Process,
    pub timeline: &'a mut Timeline,
    pub tables: &'a mut TableStore,
    pub locator: &'a mut Locator,
}

pub struct Locator {
    pub files: Files,
    /// Stands for all code that no file backs.
    pub anonymous: Rc<Code>,
}

/// A region with its file opened.
pub struct Place {
    pub region: Range<u64>,
    /// When it took the place of other code; else 0.
    pub replaced_at: u64,
    pub opened: Opened,
    /// Whether it is anonymous code that forks share.
    pub is_shared: bool,
}

impl Locator {
    pub fn new(files: Files) -> Self {
        Self { files, anonymous: Code::new(Source::Opaque("[anon]".into())) }
    }
}

impl SampleContext<'_> {
    pub fn host(&self) -> Host {
        self.timeline.host
    }

    pub fn memory(&self) -> ProcessMemory {
        ProcessMemory { host: self.host(), pid: self.process.identity.pid, tid: self.tid }
    }

    /// Opens the file that is mapped at `address`, and notes the runtimes in it. `None` if no code is known there.
    pub fn locate(&mut self, address: u64) -> Option<Place> {
        let Self { tid, time, process, timeline, tables, locator } = self;
        let (tid, time, pid) = (*tid, *time, process.identity.pid);
        if process.space.find(address).is_none() {
            process.rescan(tid, address, time, timeline, tables);
        }
        let region = process.space.find(address)?;
        let opened = match &region.file {
            None => Opened::at(Rc::clone(&locator.anonymous), 0),
            Some(file) => {
                let mut opened = file.opened.borrow_mut();
                if opened.take_if(|opened| opened.retry_at.is_some_and(|due| due <= time)).is_some() {
                    tables.remove_mappings(pid);
                }
                let program = process.identity.executable.get().map(|path| &**path);
                let mapper = &mut Mapper { tid, root: &mut process.root, program };
                let opened = opened.get_or_insert_with(|| locator.files.open(file, mapper, time));
                opened.code.note_use(time);
                if !opened.code.is_ready() {
                    locator.files.reopen(opened, file, mapper, time);
                }
                opened.clone()
            }
        };
        if process.runtimes.note_file(&opened, address, &process.space) {
            // Its anonymous code may now be stepped through in another way.
            tables.remove_mappings(pid);
        }
        let replaced_at = region.replaced_at.max(opened.replaced_at);
        Some(Place { region: region.start..region.end, replaced_at, opened, is_shared: region.is_shared })
    }

    /// `last` remembers the place of the frame before, which is often this one's too.
    pub fn locate_near<'p>(&mut self, last: &'p mut Option<Place>, address: u64) -> Option<&'p Place> {
        if !last.as_ref().is_some_and(|place| place.region.contains(&address)) {
            *last = self.locate(address);
        }
        last.as_ref()
    }

    /// The process's own executable.
    pub fn program(&mut self) -> Option<Opened> {
        let path = self.process.identity.executable.get()?;
        let is_own = |region: &&Region| {
            region.file.as_ref().is_some_and(|file| *procfs::without_deleted(&file.mmap.path) == **path)
        };
        let address = self.process.space.regions().iter().find(is_own)?.start;
        Some(self.locate(address)?.opened)
    }

    /// The run-time addresses of the function that holds `address`.
    pub fn function_at(&mut self, address: u64) -> Option<Range<u64>> {
        self.process.space.find(address)?;
        let Opened { code, bias, .. } = self.locate(address)?.opened;
        let function = code.executable()?.functions_at([address.wrapping_add(bias)]).pop()??;
        Some(function.start.wrapping_sub(bias)..function.end.wrapping_sub(bias))
    }

    /// Opens the files whose names suggest a runtime, before any sample has hit them.
    pub fn search_for_runtimes(&mut self) {
        if std::mem::replace(&mut self.process.runtimes.has_searched, true) {
            return;
        }
        let is_likely =
            |region: &&Region| region.file.as_ref().is_some_and(|file| may_hold_runtime(&file.mmap.path));
        let likely = self.process.space.regions().iter().filter(is_likely).take(MAX_LIKELY_FILES);
        for address in likely.map(|region| region.start).collect::<Vec<_>>() {
            self.locate(address);
        }
    }
}
