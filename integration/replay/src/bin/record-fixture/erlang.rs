//! The workloads of the fixtures of Erlang.

use crate::workloads::Workload;

pub fn prepare(_name: &str) -> Option<Workload> {
    None
}
