//! Keeps a file from being written while it has probes.
//!
//! The kernel keeps a probe at its offset, with a copy of the instruction that was there. In other
//! content that would corrupt the program. A read lease makes a writer wait until the probes are gone.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::c_int;
use stacktap_host::{OpenFile, drop_within_deadline};

/// Unlike the usual SIGIO, it does nothing to a thread that does not expect it.
const SIGNAL: c_int = libc::SIGURG;
const F_SETSIG: c_int = 10;
const F_SETOWN_EX: c_int = 15;
const F_OWNER_TID: c_int = 0;

/// Readable when a writer waits for one of its leases. It belongs to the thread that made it.
pub struct Writers {
    signals: OwnedFd,
    thread: c_int,
}

pub struct Lease {
    file: ManuallyDrop<OwnedFd>,
    device: u64,
}

impl Writers {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the set is initialised before it is used, and the descriptor has just been returned.
        let signals = unsafe {
            let mut set = std::mem::zeroed();
            libc::sigemptyset(&mut set);
            libc::sigaddset(&mut set, SIGNAL);
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
            OwnedFd::from_raw_fd(check(libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK))?)
        };
        Ok(Self { signals, thread: rustix::thread::gettid().as_raw_pid() })
    }

    /// Whether one has come since the last call.
    pub fn have_come(&self) -> bool {
        rustix::io::read(&self.signals, &mut [0; size_of::<libc::signalfd_siginfo>()]).is_ok()
    }

    /// `WouldBlock` if the file is open for writing.
    pub fn lease(&self, file: &OpenFile) -> io::Result<Lease> {
        let lease = Lease { file: ManuallyDrop::new(file.duplicate()?), device: file.stamp().device };
        let owner = [F_OWNER_TID, self.thread];
        // SAFETY: the descriptor is open, and `owner` has the layout of `struct f_owner_ex`.
        check(unsafe { libc::fcntl(lease.file.as_raw_fd(), F_SETOWN_EX, &raw const owner) })?;
        lease.control(F_SETSIG, SIGNAL)?;
        lease.control(libc::F_SETLEASE, libc::F_RDLCK)?;
        Ok(lease)
    }
}

impl Lease {
    /// False once a writer is waiting.
    pub fn holds(&self) -> bool {
        self.control(libc::F_GETLEASE, 0).is_ok_and(|kind| kind == libc::F_RDLCK)
    }

    fn control(&self, command: c_int, number: c_int) -> io::Result<c_int> {
        // SAFETY: the descriptor is open, and the commands that are given here take no pointer.
        check(unsafe { libc::fcntl(self.file.as_raw_fd(), command, number) })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // Closing would not end it while another descriptor of the same opening is left.
        let _ = self.control(libc::F_SETLEASE, libc::F_UNLCK);
        // SAFETY: the field is not used again.
        drop_within_deadline(self.device, unsafe { ManuallyDrop::take(&mut self.file) });
    }
}

impl AsFd for Writers {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signals.as_fd()
    }
}

impl AsFd for Lease {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
