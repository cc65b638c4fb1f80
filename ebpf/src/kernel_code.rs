//! Has the kernel side list the eBPF code that is loaded, with its sizes.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use aya::programs::{Iter, ProgramFd};
use aya::{Btf, Ebpf};
use aya_obj::generated::bpf_attach_type::BPF_TRACE_ITER;
use aya_obj::generated::bpf_cmd::{self, BPF_ITER_CREATE, BPF_LINK_CREATE};

use crate::Error;
use crate::programs::program;

const LOAD: &str = "load the program that lists eBPF code";

pub(crate) struct KernelCode(ProgramFd);

impl KernelCode {
    pub fn load(ebpf: &mut Ebpf) -> Result<Self, Error> {
        let btf = Btf::from_sys_fs().map_err(Error::aya(LOAD))?;
        let lister: &mut Iter = program(ebpf, "on_each_program")?;
        lister.load("bpf_prog", &btf).map_err(Error::aya(LOAD))?;
        lister.fd().map_err(Error::aya(LOAD))?.try_clone().map(Self).map_err(Error::io(LOAD))
    }

    /// The symbols come through the ring. aya can run an iterator only while it has the whole object.
    pub fn list(&self) -> io::Result<()> {
        let link = bpf(BPF_LINK_CREATE, [self.0.as_fd().as_raw_fd() as u32, 0, BPF_TRACE_ITER as u32])?;
        let mut programs = File::from(bpf(BPF_ITER_CREATE, [link.as_raw_fd() as u32, 0, 0])?);
        // The program writes nothing, so one read runs it for all.
        programs.read(&mut [0; 8]).map(drop)
    }
}

/// For the commands that take a few numbers, and return a descriptor.
fn bpf(command: bpf_cmd, attributes: [u32; 3]) -> io::Result<OwnedFd> {
    // SAFETY: the kernel reads only the stated size of the attributes, which hold no pointer.
    let fd = unsafe { libc::syscall(libc::SYS_bpf, command as u32, &attributes, size_of_val(&attributes)) };
    // SAFETY: the call above has just returned this descriptor.
    (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd as i32) }).ok_or_else(io::Error::last_os_error)
}
