//! Attaches to a runtime before its first sample: as it is loaded, or as the agent starts.

use std::sync::Arc;
use std::time::Duration;

use stacktap_ebpf::{Mmap, TableStore};
use stacktap_host::{Host, ProcessMemory, Root};

use super::attacher::{Attacher, Attempt};
use crate::SECOND;
use crate::common::Backoff;
use crate::files::{Files, MappedFile, Mapper};
use crate::processes::SampleContext;

/// A program that looks like an interpreter and holds none may be about to load it. Nothing wakes the agent
/// for one mapping, so it looks this many times.
const LOADING_DELAYS: Backoff = Backoff(SECOND / 2000, SECOND / 100);
const LOADING_LOOKS: u32 = 6;
const MAX_AWAITED_PROGRAMS: usize = 1024;

#[derive(Default)]
pub struct EarlyAttacher {
    /// When to look next for a library that is being loaded, and how many looks have come before.
    next_look: Option<(u64, u32)>,
    /// The keys of the programs that have been waited for, and have loaded no runtime. None is waited for twice.
    awaited: Vec<u64>,
}

impl EarlyAttacher {
    /// How long until the next look is due.
    pub fn timeout(&self, now: u64) -> Duration {
        self.next_look.map_or(Duration::MAX, |(due, _)| Duration::from_nanos(due.saturating_sub(now)))
    }

    /// For each drain.
    pub fn note_look(&mut self, now: u64) {
        if let Some((_, count)) = self.next_look.take_if(|&mut (due, _)| due <= now) {
            self.next_look =
                (count + 1 < LOADING_LOOKS).then(|| (now + LOADING_DELAYS.delay(count + 1), count + 1));
        }
    }

    /// For a file that has just been mapped and whose name suggests a runtime, ahead of the timeline.
    pub fn note_mapping(
        &mut self,
        memory: ProcessMemory,
        mmap: Mmap,
        files: &mut Files,
        tables: &TableStore,
        attacher: &mut Attacher,
    ) {
        let ProcessMemory { host, pid, .. } = memory;
        let is_unserved = |&key: &u64| tables.configs(key).is_none() && !attacher.expects(key);
        let Some(key) = executable_key(host, pid).filter(is_unserved) else { return };
        let (mut mapper, now) =
            (Mapper { tid: pid, root: &mut Root::of_task(host, pid, None), program: None }, host.now());
        let opened = files.open(&MappedFile::unopened(mmap), &mut mapper, now);
        if let Some(file) = opened.code.runtimes.first() {
            self.awaited.retain(|&other| other != key);
            self.next_look = None;
            let instance = file.image.instantiate(opened.bias);
            if instance.template().is_some() {
                attacher.expect(Attempt { instance, memory, thread_pointer: None, executable_key: key }, now);
            }
        } else if !self.awaited.contains(&key) {
            self.awaited.drain(..self.awaited.len().saturating_sub(MAX_AWAITED_PROGRAMS - 1));
            self.awaited.push(key);
            self.next_look = Some((now + LOADING_DELAYS.delay(0), 0));
        }
    }
}

/// For a process that was running before the agent. A server's master may be idle, yet the workers that it
/// forks are to have script frames from their first sample.
pub fn attach_to_running(executable_key: u64, context: &mut SampleContext<'_>) {
    context.search_for_runtimes();
    context.process.runtimes.keys.executable = executable_key;
    let instances = &context.process.runtimes.instances;
    if let Some(known) = instances.iter().find(|known| known.instance.template().is_some()) {
        let (instance, memory) = (Arc::clone(&known.instance), context.memory());
        Attempt { instance, memory, thread_pointer: None, executable_key }.make(context.tables);
    }
}

/// What the samples of this process will have as their `executable_key`.
pub fn executable_key(host: Host, pid: u32) -> Option<u64> {
    let stamp = host.status(&format!("/proc/{pid}/exe")).ok()?.stamp;
    Some(stacktap_ebpf::executable_key(stamp.inode, stamp.size))
}
