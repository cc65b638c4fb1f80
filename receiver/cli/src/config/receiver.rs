//! The `stacktap` block under `receivers`.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use stacktap_binary::{DebuginfodOptions, Demangle};
use stacktap_sampler::{GroupBy, MemoryLimit, Options};

use super::components::Component;
use super::discovery::{Docker, Kubernetes, Process, Targets};
use super::events::{self, EventEntry};
use super::limits::CpuLimit;
use super::mistake::{Location, Mistake};
use super::quantity::Frequency;
use super::reader::{Located, Reader};
use super::runtimes::Runtimes;
use super::value::{HttpUrl, Interval, Mebibytes, Value, or};
use super::{DEBUGINFOD_CACHE, DEBUGINFOD_CACHE_BYTES, MIB, default_sampler};

#[derive(Default, Deserialize)]
pub struct Receiver {
    frequency: Option<Value<Frequency>>,
    collection_interval: Option<Value<Interval>>,
    events: Option<Located<Vec<EventEntry>>>,
    group_by: Option<Value<GroupBy>>,
    memory_limit: Option<Value<MemoryLimit>>,
    cpu_limit: Option<Value<CpuLimit>>,
    stacks: Option<Located<Stacks>>,
    symbols: Option<Symbols>,
    runtimes: Option<Runtimes>,
    targets: Option<Targets>,
    docker: Option<Docker>,
    kubernetes: Option<Kubernetes>,
    process: Option<Process>,
    allow_unsafe_kernel: Option<Value<bool>>,
}

#[derive(Deserialize)]
struct Stacks {
    kernel: Option<Value<bool>>,
    user: Option<Value<bool>>,
    table_size_mib: Option<Value<Mebibytes>>,
}

#[derive(Default, Deserialize)]
struct Symbols {
    demangle: Option<Value<Demangle>>,
    dwarf: Option<Value<bool>>,
    cache_size_mib: Option<Value<Mebibytes>>,
    debuginfod: Option<Debuginfod>,
}

#[derive(Deserialize)]
struct Debuginfod {
    urls: Vec<Value<HttpUrl>>,
    cache_directory: Option<Value<PathBuf>>,
    cache_size_mib: Option<Value<Mebibytes>>,
    timeout: Option<Value<Duration>>,
}

impl Component for Receiver {
    const NOUN: &str = "receiver";
    const TYPES: &[&str] = &["stacktap"];
    const OTHERWISE: &str = "other receivers need a Collector, which can run stacktap as one of them";

    fn read(kind: &str, _: Location, keys: Reader<'_>) -> Result<Option<Self>, Mistake> {
        (kind == "stacktap").then(|| keys.read()).transpose()
    }
}

impl Receiver {
    pub fn has_memory_limit(&self) -> bool {
        self.memory_limit.is_some()
    }

    pub fn into_options(self) -> Result<Options, Mistake> {
        let mut options = default_sampler();
        let kernel = &mut options.kernel;
        kernel.frequency = or(self.frequency, Frequency(kernel.frequency)).0;
        kernel.allow_unsafe_kernel = or(self.allow_unsafe_kernel, false);
        if let Some(Located { value: stacks, location }) = self.stacks {
            (kernel.kernel_stacks, kernel.user_stacks) = (or(stacks.kernel, true), or(stacks.user, true));
            kernel.table_bytes = or(stacks.table_size_mib, Mebibytes(kernel.table_bytes as u64)).0 as usize;
            if !kernel.kernel_stacks && !kernel.user_stacks {
                return Err(Mistake::at(location, "expected at least one of `kernel` and `user` to be true"));
            }
        }
        options.interval = or(self.collection_interval, Interval(options.interval)).0;
        options.group_by = or(self.group_by, options.group_by);
        options.limits.memory = or(self.memory_limit, options.limits.memory);
        options.limits.cpu = or(self.cpu_limit, CpuLimit(None)).0;

        self.runtimes.unwrap_or_default().apply(&mut options);
        self.docker.unwrap_or_default().apply(&mut options.discovery);
        self.kubernetes.unwrap_or_default().apply(&mut options.discovery);
        self.process.unwrap_or_default().apply(&mut options);
        let mut targets = self.targets.unwrap_or_default();
        options.kernel.min_process_age = targets.take_min_process_age();
        targets.apply(&mut options.discovery)?;
        self.events.map(|entries| events::apply(entries, &mut options)).transpose()?;

        let (symbols, defaults) = (self.symbols.unwrap_or_default(), &mut options.symbols);
        defaults.demangle = or(symbols.demangle, defaults.demangle);
        defaults.dwarf = or(symbols.dwarf, defaults.dwarf);
        let default_cache = if defaults.dwarf { 256 * MIB } else { defaults.cache_bytes };
        defaults.cache_bytes = or(symbols.cache_size_mib, Mebibytes(default_cache)).0;
        defaults.debuginfod =
            symbols.debuginfod.filter(|debuginfod| !debuginfod.urls.is_empty()).map(|debuginfod| {
                DebuginfodOptions {
                    urls: debuginfod.urls.into_iter().map(|Value(HttpUrl(url))| url).collect(),
                    cache_directory: or(debuginfod.cache_directory, DEBUGINFOD_CACHE.into()),
                    cache_bytes: or(debuginfod.cache_size_mib, Mebibytes(DEBUGINFOD_CACHE_BYTES)).0,
                    timeout: or(debuginfod.timeout, Duration::from_secs(90)),
                    awaited: None,
                }
            });
        Ok(options)
    }
}
