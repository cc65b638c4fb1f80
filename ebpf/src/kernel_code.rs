//! Has the kernel side list the eBPF code that is loaded, with its sizes.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use aya::Ebpf;
use aya::programs::{ProgramFd, RawTracePoint};
use aya_obj::generated::{bpf_attr, bpf_cmd};

use crate::Error;
use crate::programs::program;

const LOAD: &str = "load the program that lists eBPF code";

pub(crate) struct KernelCode(ProgramFd);

impl KernelCode {
    pub fn load(ebpf: &mut Ebpf) -> Result<Self, Error> {
        let lister: &mut RawTracePoint = program(ebpf, "list_kernel_code")?;
        lister.load().map_err(Error::aya(LOAD))?;
        lister.fd().map_err(Error::aya(LOAD))?.try_clone().map(Self).map_err(Error::io(LOAD))
    }

    /// The symbols come through the ring.
    pub fn list(&self) -> io::Result<()> {
        let descriptor = self.0.as_fd().as_raw_fd() as u64;
        // SAFETY: the attributes are integers, and their only address is that of a local with the stated size.
        let result = unsafe {
            let mut attributes: bpf_attr = std::mem::zeroed();
            attributes.test.prog_fd = descriptor as u32;
            attributes.test.ctx_in = (&raw const descriptor) as u64;
            attributes.test.ctx_size_in = size_of_val(&descriptor) as u32;
            libc::syscall(
                libc::SYS_bpf,
                bpf_cmd::BPF_PROG_TEST_RUN as u32,
                &mut attributes,
                size_of::<bpf_attr>(),
            )
        };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}
