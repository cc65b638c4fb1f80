//! Learns what a program was started with, from its exec, its first sample or /proc.

use std::sync::Arc;

use stacktap_discovery::Discovery;
use stacktap_ebpf::RawSample;
use stacktap_ebpf::abi::{FLAG_HAS_PROGRAM, SampleHeader};

use super::identity::{Identity, Program, StartUp};
use super::moved_environment::{self, MAX_VARIABLE_BYTES};
use super::table::Process;
use crate::SECOND;
use crate::common::procfs;
use crate::ingest::Timeline;

const RETRY_DELAY: u64 = 5 * SECOND;
const MAX_COMMAND_LINE_BYTES: usize = 128 << 10;

/// Completes the identity, if this sample is the one to try that with.
pub fn learn(sample: &RawSample<'_>, identity: &Identity, timeline: &mut Timeline, discovery: &Discovery) {
    let header = sample.header;
    let is_due = header.environment_start != 0 || header.time >= identity.next_start_up_read.get();
    if identity.start_up.get().is_some() || !is_due || !header.has(FLAG_HAS_PROGRAM) {
        return;
    }
    identity.next_start_up_read.set(header.time + RETRY_DELAY);
    identity.decision.set(None);
    if let Some(start_up) = read(sample, &identity.program, timeline, discovery) {
        let _ = identity.start_up.set(start_up);
    }
}

/// For a variable that the kernel side has sent from an exec at this time.
pub fn note_variable(process: &Process, time: u64, entry: &[u8], discovery: &Discovery) {
    let program = &process.identity.program;
    let mut variables = program.service_variables.borrow_mut();
    if (1..=time).contains(&process.executed_at) && variables.len() < 2 * MAX_VARIABLE_BYTES {
        variables.extend(entry);
        program.service.replace(Some(Arc::new(discovery.environment(&variables))));
    }
}

fn read(
    sample: &RawSample<'_>,
    program: &Program,
    timeline: &mut Timeline,
    discovery: &Discovery,
) -> Option<StartUp> {
    let &SampleHeader { pid, tid, environment_start, .. } = sample.header;
    let host = timeline.host;
    // /proc shows the present, in which the PID may be another program's.
    let mut if_current = |pid, bytes: Option<Vec<u8>>| bytes.filter(|_| !timeline.will_replace(pid));
    let environment = match program.environment.get() {
        Some(environment) => Arc::clone(environment),
        None => {
            let block = sample
                .environment()
                .or_else(|| if_current(pid, procfs::start_up_file(host, pid, tid, "environ")))?;
            let moved = match moved_environment::is_intact(&block) {
                true => Some(Vec::new()),
                // A worker may have ended by now, but not the process that it was forked from.
                false => [(pid, None), (program.founder, Some(environment_start))]
                    .into_iter()
                    .find_map(|(pid, address)| if_current(pid, moved_environment::read(host, pid, address))),
            };
            // Only its exec could tell its service otherwise, so the next sample tries again.
            if moved.is_none() && program.service.borrow().is_none() {
                return None;
            }
            // The first of a repeated variable is the one that counts.
            let earlier =
                [&program.service_variables.borrow()[..], moved.as_deref().unwrap_or_default()].concat();
            let block = if earlier.is_empty() { block } else { [earlier, block].concat() };
            let environment = Arc::new(discovery.environment(&block));
            if moved.is_some() {
                let _ = program.environment.set(Arc::clone(&environment));
            }
            environment
        }
    };
    let words = discovery
        .wants_command_line()
        .then(|| if_current(pid, procfs::start_up_file(host, pid, tid, "cmdline")));
    Some(StartUp { environment, command_line: words.flatten().and_then(command_line) })
}

/// What is kept of the content of `cmdline`.
pub fn command_line(words: Vec<u8>) -> Option<Arc<[u8]>> {
    (!words.is_empty()).then(|| words[..words.len().min(MAX_COMMAND_LINE_BYTES)].into())
}
