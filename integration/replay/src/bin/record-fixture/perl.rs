//! The workloads of the fixtures of Perl.

use std::time::Duration;

use stacktap_integration::{built, shell};
use stacktap_replay::Walk;

use crate::workloads::{APP, RUNTIME, Workload, install, install_runtime};

pub fn prepare(name: &str) -> Option<Workload> {
    let perl = match name.strip_prefix("perl-")? {
        "5.36" => "/usr/bin/perl".into(),
        // It needs the C library of its own release of Debian.
        "trixie" => {
            shell(&format!("mount --bind -o ro {} {RUNTIME}", built("rig/perl-trixie/usr")));
            let libraries = format!("{RUNTIME}/lib/x86_64-linux-gnu");
            format!("{libraries}/ld-linux-x86-64.so.2 --library-path {libraries} {RUNTIME}/bin/perl")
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
