//! The workloads of the fixtures of .NET.

use std::time::Duration;

use stacktap_integration::{built, shell};
use stacktap_replay::Walk;

use crate::workloads::{APP, RUNTIME, Workload, install_runtime};

pub fn prepare(name: &str) -> Option<Workload> {
    let series = name.strip_prefix("dotnet-")?;
    install_runtime(name);
    shell(&format!("cp {}/* {APP}", built(&format!("rig/csharp-{series}"))));
    // A fixture has only the files that are mapped as code, and each needs a path.
    let variables = "DOTNET_EnableDiagnostics=0 DOTNET_EnableWriteXorExecute=0";
    let command = format!("env {variables} {RUNTIME}/lib/dotnet/dotnet {APP}/embedded.dll parked");
    Some(Workload {
        command: command.split(' ').map(String::from).collect(),
        runtimes: 1,
        warm_up: Duration::from_secs(1),
        walk: Walk::Anywhere,
        calls: None,
    })
}
