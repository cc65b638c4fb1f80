//! The rig that the system tests and the benchmark share. All but [`mock`] is the real thing, and
//! anything that goes wrong panics with its cause.

mod agent;
mod batch;
mod browser;
mod cgroups;
mod collector;
mod debuginfod;
mod docker;
mod flame_graph;
mod guest;
mod images;
mod isolation;
mod kubernetes;
pub mod mock;
mod node;
mod oracle;
mod process;
mod profile;
pub mod survey;
pub mod telemetry;
mod terminal;
pub mod web_apps;
pub mod workloads;

use std::path::{Path, PathBuf};

pub use agent::{Agent, Recorder, Recording, record, refusal, report, stacktap};
pub use batch::{Batch, deliver};
pub use browser::Browser;
pub use cgroups::{Cgroups, container_id};
pub use collector::Collector;
pub use debuginfod::Debuginfod;
pub use docker::Docker;
pub use flame_graph::DrawnFrame;
pub use guest::{Guest, Machine};
pub use isolation::{alone, alone_after, enter_own_host, isolated};
pub use kubernetes::Kubernetes;
pub use node::Node;
pub use oracle::{
    assert_agrees_with_oracle, assert_no_old_names, assert_stacks_agree, assert_whole_and_named, record_held,
    without_class,
};
pub use process::{Running, command, run, shell, wait_until};
pub use profile::{Frame, Sample, Samples, decode_request, stack_count};
pub use terminal::Terminal;

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// A file that the Makefile builds, by its path under `target`. `make test` has the tests take
/// the binary of its own profile for the release binary.
pub fn built(path: &str) -> String {
    let path = match (path, option_env!("STACKTAP_PROFILE")) {
        ("release/stacktap", Some(profile)) => &format!("{profile}/stacktap"),
        _ => path,
    };
    let path: PathBuf = repository().join("target").join(path);
    assert!(path.exists(), "{} is missing: `make test` and `make test-all` build it", path.display());
    path.into_os_string().into_string().unwrap()
}
