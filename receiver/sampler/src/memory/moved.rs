//! Pages that the kernel has freed of its own accord: it has either moved their content, or swapped it out.

use std::io::Result;

use hashbrown::{HashMap, HashSet};
use stacktap_ebpf::abi::{FATE_RUNNING, LIVE_IN_USE, LIVE_MOVED, LiveRecord};
use stacktap_host::{Host, OpenFile, process_lane};

/// In a word of `pagemap`.
const PRESENT: u64 = 1 << 63;

/// The indices of the entries whose pages have moved and are still there.
pub fn still_present(host: Host, records: &[LiveRecord], resident: Option<u32>) -> HashSet<usize> {
    let mut processes = HashMap::<u32, (u64, Vec<_>)>::new();
    for (index, LiveRecord { entry, fate, .. }) in records.iter().enumerate() {
        if Some(entry.event.into()) == resident && *fate == u64::from(FATE_RUNNING) {
            let (unmoved_bytes, moved) = processes.entry(entry.pid).or_default();
            match entry.state.into() {
                LIVE_IN_USE => *unmoved_bytes += entry.weight,
                LIVE_MOVED => moved.push((index, *entry)),
                _ => {}
            }
        }
    }
    let mut present = HashSet::new();
    for (pid, (unmoved_bytes, mut moved)) in processes.into_iter().filter(|(_, (_, moved))| !moved.is_empty())
    {
        moved.sort_unstable_by_key(|(_, entry)| std::cmp::Reverse(entry.time));
        let all: Vec<_> = moved.iter().map(|&(index, _)| index).collect();
        let check = move || -> Option<Vec<_>> {
            let (map, page_bytes) = (
                OpenFile::open(host, format!("/proc/{pid}/pagemap"), process_lane(pid)).ok()?,
                rustix::param::page_size() as u64,
            );
            // Nothing tells when such a page is released and its address is touched again. Those that
            // cannot all be there, since the process is not that large, are taken to be the oldest.
            let mut room =
                (anonymous_pages(host, pid).ok()? * page_bytes / 8 * 9).saturating_sub(unmoved_bytes);
            moved.retain(|(_, entry)| {
                let mut word = [0; 8];
                let is_present = map.read_at(entry.detail / page_bytes * 8, &mut word).is_ok()
                    && u64::from_ne_bytes(word) & PRESENT != 0;
                is_present && room.checked_sub(entry.weight).map(|rest| room = rest).is_some()
            });
            Some(moved.into_iter().map(|(index, _)| index).collect())
        };
        present.extend(host.within_deadline(pid, check).ok().flatten().unwrap_or(all));
    }
    present
}

fn anonymous_pages(host: Host, pid: u32) -> Result<u64> {
    let text = host.read_text(&format!("/proc/{pid}/statm"))?;
    let text = String::from_utf8_lossy(&text);
    let [resident, shared] = [1, 2]
        .map(|field| text.split(' ').nth(field).and_then(|pages| pages.parse::<u64>().ok()).unwrap_or(0));
    Ok(resident.saturating_sub(shared))
}
