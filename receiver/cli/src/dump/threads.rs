//! What /proc says of a process's threads.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use stacktap_model::clean_text;

/// Of the fields after the name.
const START_FIELD: usize = 19;

pub struct Status {
    pub name: String,
    pub is_stopped: bool,
    pub is_new: bool,
}

/// Those that have not ended, by id. One is new if it may have begun after `time`, which counts from the boot.
pub fn threads_of(pid: u32, time: Duration) -> BTreeMap<u32, Status> {
    let tick = Duration::from_secs(1) / rustix::param::clock_ticks_per_second() as u32;
    let read = |entry: fs::DirEntry| {
        let text = clean_text(fs::read(entry.path().join("stat")).ok()?.trim_ascii_end());
        let (name, fields) = text.split_once('(')?.1.rsplit_once(") ")?;
        let start = tick.mul_f64(fields.split(' ').nth(START_FIELD)?.parse().ok()?);
        let status = Status {
            name: name.into(),
            is_stopped: fields.starts_with(['T', 't']),
            is_new: start + tick > time,
        };
        Some((entry.file_name().to_str()?.parse().ok()?, status)).filter(|_| !fields.starts_with(['Z', 'X']))
    };
    fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten().filter_map(read).collect()
}
