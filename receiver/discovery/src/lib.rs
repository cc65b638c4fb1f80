//! What a process belongs to (cgroups, Docker, Kubernetes), and whether it is to be profiled.
//!
//! Docker and Kubernetes are followed by tasks of their own. A look-up only reads what those have
//! learnt so far, so it never waits: it says which answers are still missing.

mod attributes;
mod cgroup;
mod discovery;
mod docker;
mod environment;
mod handover;
mod health;
mod image;
mod kubernetes;
mod own;
mod published;
mod registry;
mod rules;
mod selection;
mod sources;

pub use attributes::Subject;
pub use cgroup::Membership;
pub use discovery::{Description, Discovery, Options};
pub use docker::DockerOptions;
pub use environment::{Environment, key_value_list};
pub use handover::{Handover, Held, Released};
pub use kubernetes::KubernetesOptions;
pub use published::Published;
pub use rules::{Condition, Decision, Rule, Targets};
pub use sources::Doubt;

/// A container label or pod annotation with this key and the value `false` opts out of profiling.
const OPT_OUT_KEY: &str = "stacktap/profile";
