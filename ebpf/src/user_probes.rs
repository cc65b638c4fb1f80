//! Attaches programs to places in files, for one process at a time.

mod watch;

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use aya::maps::{HashMap, MapData};
use aya::programs::ProgramFd;
use perf_event_open_sys::bindings as perf;

pub use self::watch::ProcessWatch;
use crate::AllocatorProbe;
use crate::abi::{ProbeArgument, ProbeSite};
use crate::kernel_probes::{explain, probe_type};
use crate::perf::{Scope, open_with_program};

/// The kernel's `struct pt_regs` on x86-64, in order.
const REGISTERS: [&str; 20] = [
    "r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8", "rax", "rcx", "rdx", "rsi", "rdi",
    "", "", "", "", "rsp",
];

// SAFETY: the struct is integers with no padding.
unsafe impl aya::Pod for ProbeSite {}

/// What runs at a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Handler {
    /// Takes a sample of the event with this index.
    Sample(usize),
    Allocator(AllocatorProbe),
    CallEntry,
    CallReturn,
    /// For a probe that is only there for its semaphore.
    Nothing,
}

/// The programs for probes in files. A probe lasts as long as its descriptor, so it ends with the agent.
#[derive(Default)]
pub struct UserProbes {
    pub(crate) programs: Vec<(Handler, Arc<ProgramFd>)>,
    pub(crate) call_sites: Option<HashMap<MapData, u64, ProbeSite>>,
    /// `None` if there are no programs.
    pub watch: Option<ProcessWatch>,
}

/// A program, and where in a file it is to run.
pub struct Probe {
    program: Arc<ProgramFd>,
    attributes: perf::perf_event_attr,
}

impl Probe {
    /// The kernel puts the breakpoint, and raises the semaphore, in whatever memory this thread has
    /// from now on. The program runs for all threads that share it. `None` if the thread has ended.
    pub fn attach(&self, file: BorrowedFd<'_>, thread: u32) -> Result<Option<OwnedFd>, String> {
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd())).expect("it has no NUL");
        let mut attributes = self.attributes;
        attributes.__bindgen_anon_3.uprobe_path = path.as_ptr() as u64;
        let is_gone = |error: &io::Error| error.raw_os_error() == Some(libc::ESRCH);
        match open_with_program(attributes, Scope::Process(thread), self.program.as_fd()) {
            Err(error) if is_gone(&error) => Ok(None),
            outcome => outcome.map(Some).map_err(explain),
        }
    }
}

impl UserProbes {
    /// Both places are offsets in the file. A `semaphore` of 0 is none.
    pub fn probe(&self, handler: Handler, offset: u64, semaphore: u32) -> Result<Probe, String> {
        let (_, program) =
            self.programs.iter().find(|(known, _)| *known == handler).expect("the program was loaded");
        let type_ = probe_type("uprobe").ok_or("this kernel has no uprobes (CONFIG_UPROBE_EVENTS)")?;
        let mut attributes =
            perf::perf_event_attr { type_, config: u64::from(semaphore) << 32, ..Default::default() };
        attributes.__bindgen_anon_4.probe_offset = offset;
        Ok(Probe { program: Arc::clone(program), attributes })
    }

    /// Tells the handlers of calls where a site has its arguments; until then they ignore it. `code`
    /// is the word at `SITE_CODE_OFFSET` from it.
    pub fn describe_call_site(&mut self, offset: u64, code: u64, arguments: &str) -> Result<(), String> {
        let joined = arguments.replace(", ", ",");
        let mut parsed = joined.split(' ').map(parse_argument);
        let (Some(Some(file)), Some(Some(name))) = (parsed.next(), parsed.next()) else {
            return Err(format!("a probe has its arguments in a form that is not supported: {arguments}"));
        };
        let sites = self.call_sites.as_mut().expect("the programs were loaded");
        sites
            .insert(code << 12 ^ (offset & 0xfff), ProbeSite { file, name }, 0)
            .map_err(|error| error.to_string())
    }
}

/// `8@%rax` or `8@-16(%rbp)`; on arm64 `8@x20` or `8@[sp,16]`.
fn parse_argument(text: &str) -> Option<ProbeArgument> {
    let place = text.strip_prefix("8@").or(text.strip_prefix("-8@"))?;
    let (displacement, register) = if let Some(inside) = place.strip_prefix('[') {
        let inside = inside.strip_suffix(']')?;
        let (register, displacement) = inside.split_once(',').unwrap_or((inside, ""));
        (Some(displacement), register)
    } else {
        let parts = place.strip_suffix(')').and_then(|place| place.split_once('('));
        parts.map_or((None, place), |(displacement, register)| (Some(displacement), register))
    };
    let displacement = match displacement {
        Some(digits) => Some(if digits.is_empty() { 0 } else { digits.parse().ok()? }),
        None => None,
    };
    let index = match register.split_at_checked(1)? {
        ("%", name) => REGISTERS.iter().position(|known| *known == name && !name.is_empty())?,
        ("x", number) => number.parse().ok().filter(|&number| number < 31)?,
        _ => (register == "sp").then_some(31)?,
    };
    let register_offset = 8 * index as u16;
    Some(ProbeArgument {
        register_offset,
        is_in_memory: displacement.is_some().into(),
        displacement: displacement.unwrap_or(0),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_are_in_registers_or_in_memory() {
        let parse = |text| {
            parse_argument(text)
                .map(|argument| (argument.register_offset, argument.is_in_memory, argument.displacement))
        };
        assert_eq!(
            [parse("8@%rbp"), parse("8@-16(%rsp)"), parse("8@(%rdi)")],
            [Some((32, 0, 0)), Some((152, 1, -16)), Some((112, 1, 0))]
        );
        assert_eq!(
            [parse("8@x20"), parse("8@[sp,16]"), parse("8@[x1]"), parse("8@x31")],
            [Some((160, 0, 0)), Some((248, 1, 16)), Some((8, 1, 0)), None]
        );
        assert_eq!(["-4@%eax", "8@$5", "8@%", "8@name(%rip)", "8@8(%rax,%rbx,8)"].map(parse), [None; 5]);
    }
}
