//! The probes that one process has in one file, from their opening to their closing.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use stacktap_ebpf::abi::MAX_USER_PROBES;
use stacktap_host::{probe_lane, with_patience, within_deadline};

use super::Problem;
use super::census::Census;
use super::files::ProbedFile;

pub const QUEUEING_TIME: Duration = Duration::from_secs(10);

/// Dropping it closes the probes in the background. The file stays leased until that is done.
pub struct Attachment {
    pub file: Arc<ProbedFile>,
    probes: Vec<OwnedFd>,
    census: Arc<Census>,
}

impl Attachment {
    /// A process that `is_held` waits for this, and cannot be in its way.
    pub fn open(
        file: &Arc<ProbedFile>,
        pid: u32,
        thread: u32,
        is_held: bool,
        census: &Arc<Census>,
    ) -> Result<Self, Problem> {
        if !file.lease.holds() {
            return Err(Problem::being_written());
        }
        // The rest of the agent needs descriptors too.
        let limit = (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4).min(MAX_USER_PROBES.into());
        if census.open_after_backlog() + file.probes.len() > limit as usize {
            return Err(Problem::Lasting(format!(
                "it has {} sites, and {limit} is the limit for all probes in all processes together",
                file.probes.len()
            )));
        }
        let mut attachment = Self { file: Arc::clone(file), probes: Vec::new(), census: Arc::clone(census) };
        for index in 0..file.probes.len() {
            // The kernel takes the lock on the process's mappings, and may read the file.
            let add = move || attachment.add(index, thread).map(|()| attachment);
            // Closing any probe on the host holds a lock that this needs. Giving up would close further ones.
            let outcome = match is_held || census.is_closing() {
                true => with_patience(probe_lane(pid), QUEUEING_TIME, add),
                false => within_deadline(probe_lane(pid), move || Ok(add())),
            };
            attachment = outcome.map_err(|error| Problem::Stalled(error.to_string()))??;
        }
        Ok(attachment)
    }

    fn add(&mut self, index: usize, thread: u32) -> Result<(), Problem> {
        let probe =
            self.file.probes[index].attach(self.file.lease.as_fd(), thread).map_err(Problem::Lasting)?;
        self.probes.push(probe.ok_or_else(|| Problem::Passing("its threads keep ending".into()))?);
        self.census.count_one();
        Ok(())
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.census.close(std::mem::take(&mut self.probes), &self.file);
    }
}
