//! The calls of `bpf` that aya lacks.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use aya::programs::{Iter, ProgramFd, RawTracePoint};
use aya::{Btf, Ebpf};
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd};
use zerocopy::{FromBytes, IntoBytes};

use crate::Error;
use crate::programs::{LOAD, program};

/// # Safety
/// The kernel reads and writes whatever `fill` makes the attributes point to.
unsafe fn call(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> (io::Result<i32>, bpf_attr) {
    // SAFETY: the attributes are integers and have the stated size, and the caller answers for the rest.
    unsafe {
        let mut attributes: bpf_attr = std::mem::zeroed();
        fill(&mut attributes);
        let result = libc::syscall(libc::SYS_bpf, command as u32, &mut attributes, size_of::<bpf_attr>());
        (if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }, attributes)
    }
}

/// # Safety
/// As for [`call`], and the command must return a new descriptor.
unsafe fn create(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: the caller answers for both.
    unsafe { call(command, fill).0.map(|descriptor| OwnedFd::from_raw_fd(descriptor)) }
}

/// A program that is attached to nothing, and runs when the agent calls it.
pub(crate) struct Procedure(pub ProgramFd);

impl Procedure {
    pub fn load(ebpf: &mut Ebpf, name: &str) -> Result<Self, Error> {
        let procedure: &mut RawTracePoint = program(ebpf, name)?;
        procedure.load().map_err(Error::aya(LOAD))?;
        procedure.fd().map_err(Error::aya(LOAD))?.try_clone().map(Self).map_err(Error::io(LOAD))
    }

    pub fn run(&self, argument: u64) -> io::Result<()> {
        let fill = |attributes: &mut bpf_attr| {
            attributes.test.prog_fd = self.0.as_fd().as_raw_fd() as u32;
            (attributes.test.ctx_in, attributes.test.ctx_size_in) =
                ((&raw const argument) as u64, size_of_val(&argument) as u32);
        };
        // SAFETY: the only address is that of a local with the stated size.
        unsafe { call(bpf_cmd::BPF_PROG_TEST_RUN, fill) }.0.map(drop)
    }
}

/// A program that the kernel runs for each task. aya could do that only once.
pub(crate) struct ForEachTask(OwnedFd);

impl ForEachTask {
    pub fn load(ebpf: &mut Ebpf, btf: &Btf, name: &str) -> Result<Self, Error> {
        let iterator: &mut Iter = program(ebpf, name)?;
        iterator.load("task", btf).map_err(Error::aya(LOAD))?;
        let descriptor = iterator.fd().map_err(Error::aya(LOAD))?.as_fd().as_raw_fd();
        let fill = |attributes: &mut bpf_attr| {
            attributes.link_create.__bindgen_anon_1.prog_fd = descriptor as u32;
            attributes.link_create.attach_type = bpf_attach_type::BPF_TRACE_ITER as u32;
        };
        // SAFETY: the command makes a link, and is given no address.
        unsafe { create(bpf_cmd::BPF_LINK_CREATE, fill) }.map(Self).map_err(Error::io(LOAD))
    }

    pub fn begin(&self) -> io::Result<Visit> {
        let fill = |attributes: &mut bpf_attr| attributes.iter_create.link_fd = self.0.as_raw_fd() as u32;
        // SAFETY: the command makes a file, and is given no address.
        unsafe { create(bpf_cmd::BPF_ITER_CREATE, fill) }.map(|file| Visit(file.into()))
    }

    pub fn run(&self) -> io::Result<()> {
        let mut visit = self.begin()?;
        while visit.go_on() {}
        Ok(())
    }
}

/// One run of a program over all tasks, in steps that the ring has room for.
pub struct Visit(File);

impl Visit {
    /// False once it is over. The program writes a byte for each sample.
    pub fn go_on(&mut self) -> bool {
        match self.0.read(&mut [0; 128]) {
            Ok(samples) => samples > 0,
            Err(error) => matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted),
        }
    }
}

/// Visits the keys of a hash map, up to `count` at a time. Asking for one after the other would start again
/// whenever the last has been deleted.
///
/// # Safety
/// The map's keys and values must have the sizes of `K` and `V`.
pub(crate) unsafe fn for_each_batch<K: FromBytes + IntoBytes + Clone, V: FromBytes + IntoBytes + Clone>(
    map: BorrowedFd<'_>,
    count: usize,
    mut visit: impl FnMut(&[K]) -> io::Result<()>,
) -> io::Result<()> {
    let (mut keys, mut values, mut position) =
        (vec![K::new_zeroed(); count], vec![V::new_zeroed(); count], 0u64);
    for round in 0.. {
        let fill = |attributes: &mut bpf_attr| {
            let position = (&raw mut position) as u64;
            (attributes.batch.in_batch, attributes.batch.out_batch) =
                (if round == 0 { 0 } else { position }, position);
            (attributes.batch.keys, attributes.batch.values) =
                (keys.as_mut_ptr() as u64, values.as_mut_ptr() as u64);
            (attributes.batch.count, attributes.batch.map_fd) = (count as u32, map.as_raw_fd() as u32);
        };
        // SAFETY: both lists have room for `count`, a position takes four bytes, and the count is set in any case.
        let (outcome, found) = unsafe {
            let (outcome, attributes) = call(bpf_cmd::BPF_MAP_LOOKUP_BATCH, fill);
            (outcome, attributes.batch.count as usize)
        };
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return visit(&keys[..found]),
            outcome => outcome.and_then(|_| visit(&keys[..found]))?,
        }
    }
    Ok(())
}
