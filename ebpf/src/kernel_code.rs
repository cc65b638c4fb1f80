//! Has the kernel side list the eBPF code that is loaded, with its sizes.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use aya::Ebpf;

use crate::Error;
use crate::calls::Procedure;

pub(crate) struct KernelCode(Procedure);

impl KernelCode {
    pub fn load(ebpf: &mut Ebpf) -> Result<Self, Error> {
        Procedure::load(ebpf, "list_kernel_code").map(Self)
    }

    /// The symbols come through the ring.
    pub fn list(&self) -> io::Result<()> {
        self.0.run(self.0.0.as_fd().as_raw_fd() as u64)
    }
}
