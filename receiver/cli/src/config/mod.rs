//! What `run` does, from a file or from the environment.

mod discovery;
mod environment;
mod exporters;
mod file;
mod receiver;
mod substitution;
#[cfg(test)]
mod tests;
mod value;
mod viewer;

use std::time::Duration;

pub use environment::variable;
use stacktap_binary::{Demangle, SymbolizerOptions};
use stacktap_export::ExporterOptions;
use stacktap_sampler::GroupBy;
pub use value::{Event, Frequency, FromText, parse_duration};
pub use viewer::ListenAddress;

const MIB: u64 = 1 << 20;

pub struct Config {
    pub sampler: stacktap_sampler::Options,
    /// Each with its id in the file.
    pub exporters: Vec<(String, ExporterOptions)>,
    pub viewers: Vec<(String, stacktap_viewer::LiveOptions)>,
}

pub fn default_sampler() -> stacktap_sampler::Options {
    stacktap_sampler::Options {
        kernel: stacktap_ebpf::Options {
            frequency: 19,
            kernel_stacks: true,
            user_stacks: true,
            script_stacks: true,
            targets: None,
            min_process_age: Duration::ZERO,
            table_bytes: 32 * MIB as usize,
            allow_unsafe_kernel: false,
        },
        symbols: SymbolizerOptions {
            demangle: Demangle::Full,
            dwarf: false,
            cache_bytes: 32 * MIB,
            debuginfod: None,
        },
        runtimes: stacktap_runtimes::Options::default(),
        interval: Duration::from_secs(10),
        // Soon enough to pin the files of a container that lives a second.
        poll_period: Duration::from_millis(250),
        group_by: GroupBy::Service,
        discovery: environment::default_discovery(),
    }
}
