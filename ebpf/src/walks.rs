//! Runs the kernel side's walks in user space.

use std::ffi::{c_int, c_void};
use std::ptr;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::abi::{
    Bucket, ConfigSet, DIRECTORY_BUCKETS, MAX_RUNTIMES, MAX_USER_FRAMES, Mapping, Outcome,
    RECORD_DESCRIPTION, Registers, SampleHeader, ScriptFrame, ScriptHeader, ScriptResult, SpanRecord,
    TraceConfig, WalkConfig,
};
use crate::configs::directory_key;
use crate::{Description, KeySet, StackCopy, TableStore};

const RUNTIMES: usize = MAX_RUNTIMES as usize;

/// The frames of each entry of a sample's `scripts`, leaf first.
pub type ScriptFrames = [Vec<ScriptFrame>; RUNTIMES];

/// What a walk in user space has found.
#[derive(Default)]
pub struct ScriptWalk {
    pub descriptions: Vec<Description>,
    pub results: [ScriptResult; RUNTIMES],
    pub frames: ScriptFrames,
}

/// A thread at the moment of a sample.
#[derive(Clone, Copy)]
pub struct StoppedThread<'a> {
    pub header: &'a SampleHeader,
    pub stack: &'a StackCopy,
    /// Reads the rest of its memory, and returns how many bytes, from the first, it could read.
    pub read: &'a dyn Fn(u64, &mut [u8]) -> usize,
}

/// What the C code reads from and sends to.
struct Process<'a> {
    read: &'a dyn Fn(u64, &mut [u8]) -> usize,
    /// `None` to read the stack like all other memory.
    stack: Option<&'a StackCopy>,
    take_record: &'a mut dyn FnMut(&[u8]),
}

/// `struct maps` in `user_space/walks.c`.
#[repr(C)]
struct Maps {
    directory: *const Bucket,
    bucket_count: u64,
    slabs: *const *const u8,
    slab_count: u64,
    known_keys: *const Bucket,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct FullSet(ConfigSet, [WalkConfig; RUNTIMES]);

unsafe extern "C" {
    fn stacktap_walk_scripts(process: *mut c_void, maps: &Maps, header: &mut SampleHeader, regs: &Registers);
    fn stacktap_unwind_generated(
        process: *mut c_void,
        maps: &Maps,
        header: &mut SampleHeader,
        regs: &mut Registers,
        mapping: &Mapping,
        frames: &mut [[u64; 2]; MAX_USER_FRAMES as usize],
    ) -> c_int;
    fn stacktap_read_span(
        process: *mut c_void,
        header: &SampleHeader,
        regs: &Registers,
        config: &TraceConfig,
        span: &mut SpanRecord,
    ) -> c_int;
    fn stacktap_read_go_labels(
        process: *mut c_void,
        source: u32,
        labels: u64,
        span: &mut SpanRecord,
    ) -> c_int;
    fn stacktap_take_sample(
        process: *mut c_void,
        maps: &Maps,
        header: &SampleHeader,
        regs: &Registers,
        main_stack_top: u64,
        is_forked: c_int,
    );
}

impl ScriptWalk {
    /// Adds what a later part of the same stack has.
    pub fn append(&mut self, later: Self) {
        self.descriptions.extend(later.descriptions);
        for (result, frames) in later.results.into_iter().zip(later.frames) {
            let is_its_place = |own: &ScriptResult| [0, result.layout_id].contains(&own.layout_id);
            if let Some(index) = self.results.iter().position(is_its_place).filter(|_| result.layout_id != 0)
            {
                self.results[index] = result;
                self.frames[index].extend(frames);
            }
        }
    }

    fn take_record(&mut self, record: &[u8]) {
        match ScriptHeader::read_from_prefix(record) {
            Ok((header, _)) if u32::from(header.kind) == RECORD_DESCRIPTION => {
                self.descriptions.extend(Description::parse(record))
            }
            Ok((header, frames)) => add_frames(&mut self.frames, &header, frames),
            Err(_) => {}
        }
    }
}

pub(crate) fn add_frames(all: &mut ScriptFrames, header: &ScriptHeader, frames: &[u8]) {
    if let (Some(own), Ok(frames)) =
        (all.get_mut(header.result as usize), <[ScriptFrame]>::ref_from_bytes(frames))
    {
        own.extend_from_slice(frames);
    }
}

impl StoppedThread<'_> {
    /// Finds all script frames that these configurations lead to.
    pub fn walk_scripts(self, configs: &[WalkConfig], registers: &Registers) -> ScriptWalk {
        self.run(self.header.executable_key, configs, |process, maps, header| {
            // SAFETY: the C code only hands `process` back to the functions below, during this call. It
            // bounds every access to its own buffers, as the verifier checks of the same source.
            unsafe { stacktap_walk_scripts(process, maps, header, registers) }
        })
    }

    /// Steps through one mapping of generated code, from the frame with the index `depth`. Leaves `registers`
    /// at the first frame that its runtime does not step over. Also gives the address and the stack pointer
    /// of each frame before that.
    pub fn unwind_generated(
        self,
        (mapping, config): (&Mapping, Option<&WalkConfig>),
        depth: usize,
        registers: &mut Registers,
    ) -> (ScriptWalk, Vec<[u64; 2]>, Outcome) {
        let (mut frames, mut end, mut outcome) = ([[0; 2]; MAX_USER_FRAMES as usize], depth, 0);
        let configs = config.map(std::slice::from_ref).unwrap_or_default();
        let walk = self.run(mapping.bias, configs, |process, maps, header| {
            header.user_frames = depth as u16;
            // SAFETY: as in `walk_scripts`.
            outcome =
                unsafe { stacktap_unwind_generated(process, maps, header, registers, mapping, &mut frames) };
            end = header.user_frames.into();
        });
        (walk, frames.get(depth..end).unwrap_or_default().into(), outcome as Outcome)
    }

    /// `None` if it has neither a span nor labels.
    pub fn span(self, config: &TraceConfig, registers: &Registers) -> Option<Box<SpanRecord>> {
        // SAFETY: as in `walk_scripts`.
        fill_span(self.read, |process, span| unsafe {
            stacktap_read_span(process, self.header, registers, config, span)
        })
    }

    /// Gives `walk` a table store that holds nothing but these configurations.
    fn run(
        self,
        key: u64,
        configs: &[WalkConfig],
        walk: impl FnOnce(*mut c_void, &Maps, &mut SampleHeader),
    ) -> ScriptWalk {
        let count = configs.len().min(RUNTIMES) as u64;
        let configs = std::array::from_fn(|index| configs.get(index).copied().unwrap_or_default());
        let set = FullSet(ConfigSet { key, count }, configs);
        let mut bucket = Bucket::default();
        bucket.entry[0] = u64::from(directory_key(key)) << 32;
        let slabs = [set.as_bytes().as_ptr()];
        let maps = Maps {
            directory: &bucket,
            bucket_count: 1,
            slabs: slabs.as_ptr(),
            slab_count: 1,
            known_keys: ptr::null(),
        };
        let mut found = ScriptWalk::default();
        let mut header = SampleHeader { scripts: Default::default(), ..*self.header };
        let take_record = &mut |record: &[u8]| found.take_record(record);
        let mut process = Process { read: self.read, stack: Some(self.stack), take_record };
        walk((&raw mut process).cast(), &maps, &mut header);
        ScriptWalk { results: header.scripts, ..found }
    }
}

/// The span and the labels that a goroutine has at this address.
pub fn read_go_labels(
    read: &dyn Fn(u64, &mut [u8]) -> usize,
    config: &TraceConfig,
    labels: u64,
) -> Option<Box<SpanRecord>> {
    // SAFETY: as in `walk_scripts`.
    fill_span(read, |process, span| unsafe { stacktap_read_go_labels(process, config.source, labels, span) })
}

fn fill_span(
    read: &dyn Fn(u64, &mut [u8]) -> usize,
    fill: impl FnOnce(*mut c_void, &mut SpanRecord) -> c_int,
) -> Option<Box<SpanRecord>> {
    let (mut process, mut span) = (Process { read, stack: None, take_record: &mut |_| {} }, Box::default());
    (fill((&raw mut process).cast(), &mut span) != 0).then_some(span)
}

/// A tick in user mode, as the kernel side finds it.
pub struct Tick<'a> {
    /// With all but what the walks add.
    pub header: SampleHeader,
    pub registers: Registers,
    pub main_stack_top: u64,
    pub is_forked: bool,
    pub read: &'a dyn Fn(u64, &mut [u8]) -> usize,
}

impl Tick<'_> {
    /// Runs the kernel side's own code on tables that are in memory, and gives the records that it sends.
    pub fn sample(&self, tables: &TableStore, described: &KeySet, take_record: &mut dyn FnMut(&[u8])) {
        let (directory, slabs) = tables.addresses();
        let maps = Maps {
            directory: directory.cast(),
            bucket_count: DIRECTORY_BUCKETS.into(),
            slabs: slabs.as_ptr(),
            slab_count: slabs.len() as u64,
            known_keys: described.known_keys_address().cast(),
        };
        let mut process = Process { read: self.read, stack: None, take_record };
        let (process, is_forked) = ((&raw mut process).cast(), self.is_forked.into());
        // SAFETY: as in `walk_scripts`. Both tables are borrowed for the call, and have the sizes of their maps.
        unsafe {
            stacktap_take_sample(
                process,
                &maps,
                &self.header,
                &self.registers,
                self.main_stack_top,
                is_forked,
            )
        };
    }
}

#[unsafe(no_mangle)]
extern "C" fn stacktap_read_stack_word(process: &mut Process<'_>, address: u64) -> u64 {
    let mut word = 0u64;
    let is_read = match process.stack {
        Some(stack) => stack.read(address, word.as_mut_bytes()).is_some(),
        None => (process.read)(address, word.as_mut_bytes()) == size_of::<u64>(),
    };
    if is_read { word } else { 0 }
}

/// # Safety
/// `to` must be writable for `bytes` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn stacktap_read_process(
    process: &mut Process<'_>,
    to: *mut u8,
    bytes: u64,
    address: u64,
) -> c_int {
    // SAFETY: the walk passes one of its buffers and a size within it. Zeroing makes the bytes initialised.
    let out = unsafe {
        to.write_bytes(0, bytes as usize);
        std::slice::from_raw_parts_mut(to, bytes as usize)
    };
    (process.read)(address, out) as c_int
}

/// # Safety
/// `record` must be readable for `bytes` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn stacktap_take_record(process: &mut Process<'_>, record: *const u8, bytes: u64) {
    // SAFETY: the walk passes part of its scratch space, all of which was zeroed at its start.
    (process.take_record)(unsafe { std::slice::from_raw_parts(record, bytes as usize) });
}
