//! Reads a process while it is stopped.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use rustix::process::{Pid, Signal, kill_process};
use stacktap_host::{ProcessMemory, live};
use stacktap_integration::wait_until;
use stacktap_replay::{
    FORMAT_VERSION, File, Fixture, Manifest, Mapping, Source, Sparse, Thread, World, scenarios,
};

use crate::oracle::{self, Truth};
use crate::workloads::Workload;

/// Dropping it lets the process go on.
pub struct Stopped {
    pid: u32,
    manifest: Manifest,
}

/// Notes what is read of it.
struct LiveSource {
    /// `None` for the memory.
    file: Option<fs::File>,
    pid: u32,
    reads: Mutex<Vec<Range<u64>>>,
}

impl Source for LiveSource {
    fn read(&self, start: u64, out: &mut [u8]) -> Option<usize> {
        self.reads.lock().unwrap().push(start..start + out.len() as u64);
        Some(match &self.file {
            Some(file) => file.read_at(out, start).unwrap(),
            None => ProcessMemory::of(live(), self.pid).copy(start, out),
        })
    }
}

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

fn stat_field(task: &str, number: usize) -> String {
    let stat = fs::read(format!("/proc/{task}/stat")).unwrap();
    let stat = String::from_utf8_lossy(&stat);
    stat.rsplit(')').next().unwrap().split_whitespace().nth(number - 3).unwrap().into()
}

fn read_thread(tid: u32) -> Thread {
    // SAFETY: the struct is plain integers, and the only call with a pointer writes no more than the struct.
    let saved = unsafe {
        let (tid, mut saved) = (tid as libc::pid_t, std::mem::zeroed::<libc::user_regs_struct>());
        assert_eq!(libc::ptrace(libc::PTRACE_SEIZE, tid, 0, 0), 0);
        libc::waitpid(tid, std::ptr::null_mut(), libc::__WALL);
        assert_eq!(libc::ptrace(libc::PTRACE_GETREGS, tid, 0, &raw mut saved), 0);
        libc::ptrace(libc::PTRACE_DETACH, tid, 0, 0);
        saved
    };
    let libc::user_regs_struct {
        rax,
        rdx,
        rcx,
        rbx,
        rsi,
        rdi,
        rbp,
        rsp,
        r8,
        r9,
        r10,
        r11,
        r12,
        r13,
        r14,
        r15,
        ..
    } = saved;
    let registers = vec![rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15];
    Thread { registers, pc: saved.rip, thread_pointer: saved.fs_base }
}

/// Shared anonymous memory has the path `/dev/zero (deleted)`. Code in a memfd is read as memory too.
fn open(path: &str) -> fs::File {
    let path = if path.starts_with("/memfd:") { "/dev/zero" } else { path };
    fs::File::open(path.trim_end_matches(" (deleted)")).unwrap()
}

/// The program is the first file. The kernel's own code is left out.
fn read_mappings(pid: u32) -> (Vec<File>, Vec<Mapping>) {
    let file = |path: &str| File { path: path.into(), size: open(path).metadata().unwrap().len() };
    let mut files = vec![file(fs::read_link(format!("/proc/{pid}/exe")).unwrap().to_str().unwrap())];
    let mut mappings = Vec::new();
    for line in fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().lines() {
        let fields: Vec<_> = line.split([' ', '-']).filter(|field| !field.is_empty()).take(2).collect();
        let [_, access, offset, _, _, path @ ..] = &line.split_whitespace().collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        if access.contains('x') && !path.first().is_some_and(|path| path.starts_with("[v")) {
            let [start, end, offset] =
                [fields[0], fields[1], offset].map(|hex| u64::from_str_radix(hex, 16).unwrap());
            let index = Some(path.join(" ")).filter(|path| path.starts_with('/')).map(|path| {
                files.iter().position(|known| known.path == path).unwrap_or_else(|| {
                    files.push(file(&path));
                    files.len() - 1
                })
            });
            mappings.push(Mapping { start, end, offset, file: index });
        }
    }
    (files, mappings)
}

impl Stopped {
    pub fn new(pid: u32, name: &str, workload: &Workload) -> Self {
        signal(pid, Signal::STOP);
        let tasks = || live().numbers_in(&format!("/proc/{pid}/task"));
        wait_until("every thread has stopped", || {
            tasks().all(|tid| stat_field(&format!("{pid}/task/{tid}"), 3) == "T")
        });
        let (files, mappings) = read_mappings(pid);
        let manifest = Manifest {
            format_version: FORMAT_VERSION,
            architecture: std::env::consts::ARCH.into(),
            made_by: format!("make fixture NAME={name}"),
            command: workload.command.clone(),
            packages: Vec::new(),
            runtimes: workload.runtimes,
            walk: workload.walk,
            name: fs::read_to_string(format!("/proc/{pid}/comm")).unwrap().trim_end().into(),
            files,
            mappings,
            stack_start: stat_field(&pid.to_string(), 28).parse().unwrap(),
            robust_list: live().robust_list(pid).unwrap(),
            threads: tasks().map(read_thread).collect(),
        };
        Self { pid, manifest }
    }

    fn sources(&self) -> Vec<Arc<LiveSource>> {
        let files = self.manifest.files.iter().map(|file| Some(open(&file.path)));
        [None]
            .into_iter()
            .chain(files)
            .map(|file| Arc::new(LiveSource { file, pid: self.pid, reads: Mutex::default() }))
            .collect()
    }

    /// Keeps the threads whose stacks are known. Also gives their stacks as text.
    pub fn record(&self, truth: &Truth) -> Result<(Manifest, Vec<Sparse>, String), String> {
        let fixture = |manifest: &Manifest, sources: &[Arc<LiveSource>]| {
            Arc::new(Fixture {
                manifest: manifest.clone(),
                sources: sources.iter().map(|source| Arc::clone(source) as _).collect(),
            })
        };
        let mut world = World::with_agent();
        world.spawn(1, &fixture(&self.manifest, &self.sources()));
        let rounds = std::iter::repeat_with(|| {
            world.tick(1);
            world.export()
        });
        let wanted = oracle::threads_with(truth, &rounds.take(3).last().unwrap())?;
        let threads = wanted.iter().map(|&index| self.manifest.threads[index].clone()).collect();

        let (manifest, sources) = (Manifest { threads, ..self.manifest.clone() }, self.sources());
        let stacks = scenarios::all(&fixture(&manifest, &sources))?;
        oracle::threads_with(truth, &stacks)?;
        let copy = |source: &Arc<LiveSource>| {
            let reads = std::mem::take(&mut *source.reads.lock().unwrap());
            Sparse::copy(reads, &**source)
        };
        Ok((manifest, sources.iter().map(copy).collect(), scenarios::text_of(&stacks)))
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        signal(self.pid, Signal::CONT);
    }
}
