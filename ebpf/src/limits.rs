//! What the kernel side takes of the agent's memory, and the lever on its CPU time.

use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::Ordering;

use aya::Ebpf;
use aya::maps::{Map, MapData};
use stacktap_memory::KernelMemory;

use crate::Error;
use crate::abi::Slowdowns;
use crate::shared_memory::SharedMemory;

/// Has the kernel side take one sample in so many, with a value that makes up for the others.
pub struct Brake(SharedMemory);

impl Brake {
    pub(crate) fn new(slowdowns: &MapData) -> Result<Self, Error> {
        SharedMemory::map(slowdowns.fd(), size_of::<Slowdowns>())
            .map(Self)
            .map_err(Error::io("map the rates"))
    }

    pub fn set(&self, slowdowns: Slowdowns) {
        let words = self.0.atomics();
        words[offset_of!(Slowdowns, of_ticks) / 8].store(slowdowns.of_ticks, Ordering::Relaxed);
        words[offset_of!(Slowdowns, of_others) / 8].store(slowdowns.of_others, Ordering::Relaxed);
    }
}

/// The largest ring that the memory limit allows.
pub(crate) fn max_ring_bytes() -> u32 {
    stacktap_memory::limit().map_or(u32::MAX, |limit| 1 << (limit / 16).clamp(1 << 20, 1 << 30).ilog2())
}

/// Counts an object's maps against the memory limit.
pub(crate) struct CountedMaps {
    _memory: KernelMemory,
    /// The programs would keep the maps alive, but only one with a descriptor shows in /proc.
    _descriptors: Vec<OwnedFd>,
}

impl CountedMaps {
    /// Not every kernel tells the size of a ring.
    pub fn new(ebpf: &Ebpf, ring_bytes: u32) -> Self {
        let descriptor = |(_, map): (&str, &Map)| match map {
            Map::Array(data)
            | Map::PerCpuArray(data)
            | Map::HashMap(data)
            | Map::LruHashMap(data)
            | Map::PerCpuHashMap(data) => data.fd().as_fd().try_clone_to_owned().ok(),
            _ => None,
        };
        let bytes = |descriptor: &OwnedFd| {
            let info =
                std::fs::read_to_string(format!("/proc/self/fdinfo/{}", descriptor.as_raw_fd())).ok()?;
            info.lines().find_map(|line| line.strip_prefix("memlock:")?.trim().parse::<usize>().ok())
        };
        let descriptors: Vec<_> = ebpf.maps().filter_map(descriptor).collect();
        let total = ring_bytes as usize + descriptors.iter().filter_map(bytes).sum::<usize>();
        Self { _memory: KernelMemory::new(total), _descriptors: descriptors }
    }
}
