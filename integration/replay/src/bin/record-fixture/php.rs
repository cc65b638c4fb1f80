//! The workloads of the fixtures of PHP.

use crate::workloads::Workload;

pub fn prepare(_name: &str) -> Option<Workload> {
    None
}
