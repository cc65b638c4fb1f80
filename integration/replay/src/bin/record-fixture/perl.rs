//! The workloads of the fixtures of Perl.

use crate::workloads::Workload;

pub fn prepare(_name: &str) -> Option<Workload> {
    None
}
