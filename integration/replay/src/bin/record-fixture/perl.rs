//! The workloads of the fixtures of Perl.

use std::time::Duration;

use stacktap_replay::Walk;

use crate::workloads::{APP, RUNTIME, Workload, install, install_runtime};

pub fn prepare(name: &str) -> Option<Workload> {
    let perl = match name.strip_prefix("perl-")? {
        // Only one package has a file of this name.
        "5.36" => "/usr/bin/perl5.36.0".into(),
        // It needs the C library of its own release of Debian.
        "trixie" => {
            install_runtime(name);
            let libraries = format!("{RUNTIME}/usr/lib/x86_64-linux-gnu");
            format!("{libraries}/ld-linux-x86-64.so.2 --library-path {libraries} {RUNTIME}/usr/bin/perl")
        }
        _ => {
            install_runtime(name);
            format!("{RUNTIME}/bin/perl")
        }
    };
    install(&["perl/oracle.pl", "perl/parked.pl"]);
    Some(Workload {
        command: format!("{perl} {APP}/parked.pl").split(' ').map(String::from).collect(),
        runtimes: 1,
        warm_up: Duration::from_millis(100),
        walk: Walk::Anywhere,
        calls: None,
    })
}
