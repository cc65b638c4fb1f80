//! Reads the ring's records, and gives each sample those that go with it.

use std::ffi::CStr;
use std::mem::offset_of;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd};

use aya::maps::{MapData, RingBuf};
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::{
    CgroupPath, GeneratedSymbol, ProcessHeader, RECORD_BUCKET, RECORD_CGROUP_PATH, RECORD_DESCRIPTION,
    RECORD_GENERATED_SYMBOL, RECORD_OOM_KILL, RECORD_SAMPLE, RECORD_SCRIPT_STACK, RECORD_SPAN,
    RECORD_STACK_PIECE, RECORD_STACK_POINTERS, RECORD_VARIABLE, Registers, SampleFlag, SampleHeader,
    ScriptHeader, SpanRecord, StackPiece, StackPointersHeader,
};
use crate::walks::add_frames;
use crate::{Description, KernelSymbol, ScriptFrames, StackCopy};

pub enum Record<'a> {
    Sample(RawSample<'a>),
    Description(Description),
    /// One of the paths that a sample's `cgroup_key` stands for, such as `/system.slice/cron.service`.
    CgroupPath {
        key: u64,
        path: String,
    },
    /// `NAME=value` and a NUL: a variable that names a service, as a program was started with it.
    Variable {
        pid: u32,
        time: u64,
        entry: &'a [u8],
    },
    KernelSymbol(KernelSymbol),
    /// The kernel has killed a process for lack of memory.
    OomKill {
        pid: u32,
        time: u64,
    },
    /// A copy of one bucket of the heap profile of a Go process that is ending.
    Bucket {
        pid: u32,
        time: u64,
        address: u64,
        words: &'a [u64],
    },
}

pub struct RawSample<'a> {
    pub header: &'a SampleHeader,
    /// Leaf first. All but the first are return addresses.
    pub kernel_frames: &'a [u64],
    /// Leaf first. Each is an address inside the frame's instruction.
    pub user_frames: &'a [u64],
    /// The low halves, for the last of `user_frames`.
    pub stack_pointers: &'a [u32],
    pub script_frames: &'a ScriptFrames,
    pub span: Option<&'a SpanRecord>,
    /// Where the kernel had to leave off, and the stack from there.
    pub miss: Option<(Registers, &'a StackCopy)>,
}

impl<'a> RawSample<'a> {
    pub fn without_frames(header: &'a SampleHeader) -> Self {
        static NO_FRAMES: ScriptFrames = [const { Vec::new() }; _];
        let (kernel_frames, user_frames, stack_pointers) = Default::default();
        Self {
            header,
            kernel_frames,
            user_frames,
            stack_pointers,
            script_frames: &NO_FRAMES,
            span: None,
            miss: None,
        }
    }

    pub fn has_user_stack(&self) -> bool {
        self.miss.is_some() || !self.user_frames.is_empty()
    }

    /// The process's environment, if it came with this sample. Like a stack, it may hold secrets.
    pub fn environment(&self) -> Option<Vec<u8>> {
        let SampleHeader { environment_start: start, environment_end: end, .. } = *self.header;
        let mut bytes =
            vec![0; end.checked_sub(start).filter(|&length| start != 0 && length <= 1 << 20)? as usize];
        self.miss?.1.read(start, &mut bytes).map(|()| bytes)
    }
}

impl SampleHeader {
    pub fn has(&self, flag: SampleFlag) -> bool {
        self.flags & flag != 0
    }

    /// The thread's name, without its padding.
    pub fn name(&self) -> &[u8] {
        self.thread_name.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

pub struct SampleRing {
    ring: RingBuf<MapData>,
    parser: RecordParser,
}

/// Keeps what waits for its sample. Records of different CPUs interleave.
#[derive(Default)]
pub struct RecordParser {
    slots: Vec<Slot>,
}

#[derive(Default)]
struct Slot {
    /// A CPU and the time of its sample. A slot without one is spare.
    owner: Option<(u16, u64)>,
    stack: StackCopy,
    stack_pointers: Vec<u32>,
    script_frames: ScriptFrames,
    span: Option<Box<SpanRecord>>,
}

impl RecordParser {
    /// `None` for a record that is kept for its sample. `record` must be aligned to 8 bytes.
    pub fn parse<'a>(&'a mut self, record: &'a [u8]) -> Option<Record<'a>> {
        match u16::read_from_prefix(record).ok()?.0.into() {
            RECORD_SAMPLE => return parse_sample(record, self).map(Record::Sample),
            RECORD_DESCRIPTION => return Description::parse(record).map(Record::Description),
            RECORD_CGROUP_PATH => return parse_cgroup_path(record),
            RECORD_VARIABLE => return parse_variable(record),
            RECORD_GENERATED_SYMBOL => return parse_symbol(record),
            RECORD_OOM_KILL => {
                let ProcessHeader { pid, time, .. } = ProcessHeader::read_from_bytes(record).ok()?;
                return Some(Record::OomKill { pid, time });
            }
            RECORD_BUCKET => {
                let (ProcessHeader { pid, time, .. }, rest) = ProcessHeader::read_from_prefix(record).ok()?;
                let (&address, words) = <[u64]>::ref_from_bytes(rest).ok()?.split_first()?;
                return Some(Record::Bucket { pid, time, address, words });
            }
            RECORD_STACK_PIECE => {
                let piece = StackPiece::ref_from_bytes(record).ok()?;
                self.slot(piece.cpu, piece.time).stack.add(piece.address, &piece.bytes);
            }
            RECORD_STACK_POINTERS => {
                let (header, list) = StackPointersHeader::ref_from_prefix(record).ok()?;
                self.slot(header.cpu, header.time).stack_pointers.extend(<[u32]>::ref_from_bytes(list).ok()?);
            }
            RECORD_SCRIPT_STACK => {
                let (header, frames) = ScriptHeader::ref_from_prefix(record).ok()?;
                add_frames(&mut self.slot(header.cpu, header.time).script_frames, header, frames);
            }
            RECORD_SPAN => {
                let mut span = Box::<SpanRecord>::default();
                span.as_mut_bytes().get_mut(..record.len())?.copy_from_slice(record);
                let (cpu, time) = (span.cpu, span.time);
                self.slot(cpu, time).span = Some(span);
            }
            // It was sent only to wake the reader.
            _ => {}
        }
        None
    }

    fn slot(&mut self, cpu: u16, time: u64) -> &mut Slot {
        let own = self.slots.iter().position(|slot| slot.owner.is_some_and(|owner| owner.0 == cpu));
        let index =
            own.or_else(|| self.slots.iter().position(|slot| slot.owner.is_none())).unwrap_or_else(|| {
                self.slots.push(Default::default());
                self.slots.len() - 1
            });
        let slot = &mut self.slots[index];
        // An older copy of this CPU lost its sample to a full ring.
        if slot.owner.replace((cpu, time)) != Some((cpu, time)) {
            slot.stack.clear();
            slot.stack_pointers.clear();
            slot.script_frames.iter_mut().for_each(Vec::clear);
            slot.span = None;
        }
        slot
    }
}

impl SampleRing {
    pub(crate) fn new(ring: RingBuf<MapData>) -> Self {
        Self { ring, parser: RecordParser::default() }
    }

    /// Hands over records, in place, until the ring is empty or `consume` breaks.
    pub fn drain(&mut self, mut consume: impl FnMut(Record<'_>) -> ControlFlow<()>) -> ControlFlow<()> {
        while let Some(record) = self.ring.next() {
            self.parser.parse(&record).map_or(ControlFlow::Continue(()), &mut consume)?;
        }
        ControlFlow::Continue(())
    }
}

fn parse_cgroup_path(record: &[u8]) -> Option<Record<'static>> {
    let (key, _) = u64::read_from_prefix(record.get(offset_of!(CgroupPath, key)..)?).ok()?;
    let names = record.get(offset_of!(CgroupPath, names)..)?.rsplit(|&byte| byte == 0);
    Some(Record::CgroupPath { key, path: names.map(String::from_utf8_lossy).collect::<Vec<_>>().join("/") })
}

fn parse_variable(record: &[u8]) -> Option<Record<'_>> {
    let (ProcessHeader { pid, time, .. }, rest) = ProcessHeader::read_from_prefix(record).ok()?;
    Some(Record::Variable { pid, time, entry: CStr::from_bytes_until_nul(rest).ok()?.to_bytes_with_nul() })
}

fn parse_symbol(record: &[u8]) -> Option<Record<'static>> {
    let GeneratedSymbol { address, length, name, .. } = GeneratedSymbol::read_from_bytes(record).ok()?;
    let name = CStr::from_bytes_until_nul(&name).ok()?.to_bytes();
    Some(Record::KernelSymbol(KernelSymbol { address, length, name: Some(name.into()) }))
}

fn parse_sample<'a>(record: &'a [u8], parser: &'a mut RecordParser) -> Option<RawSample<'a>> {
    let (header, rest) = SampleHeader::ref_from_prefix(record).ok()?;
    let (kernel_frames, rest) =
        <[u64]>::ref_from_prefix_with_elems(rest, header.kernel_frames.into()).ok()?;
    let (user_frames, rest) = <[u64]>::ref_from_prefix_with_elems(rest, header.user_frames.into()).ok()?;
    let slot = parser.slot(header.cpu, header.time);
    slot.owner = None;
    let miss = Registers::read_from_bytes(rest).ok().map(|registers| (registers, &slot.stack));
    Some(RawSample {
        header,
        kernel_frames,
        user_frames,
        stack_pointers: &slot.stack_pointers,
        script_frames: &slot.script_frames,
        span: slot.span.as_deref(),
        miss,
    })
}

impl AsFd for SampleRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}
