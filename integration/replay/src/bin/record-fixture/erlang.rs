//! The workloads of the fixtures of Erlang.

use std::time::Duration;

use stacktap_integration::workloads::compile;
use stacktap_integration::{built, shell};
use stacktap_replay::Walk;

use crate::workloads::{APP, RUNTIME, Workload, install, install_runtime};

pub fn prepare(name: &str) -> Option<Workload> {
    name.strip_prefix("otp-")?;
    install_runtime(name);
    install(&["erlang/oracle.erl", "erlang/relay.erl", "erlang/parked.erl"]);
    let root = format!("{RUNTIME}/lib/erlang");
    compile(
        "erlang/relay.c",
        &format!("{APP}/relay.so"),
        &["-shared", "-fPIC", "-I", &format!("{root}/usr/include")],
    );
    let programs = shell(&format!(
        "cd {APP} && {} *.erl && echo {root}/erts-*/bin",
        built(&format!("rig/{name}/bin/erlc"))
    ));
    let programs = programs.trim();
    // What `erl` does, without the path at which it was installed.
    let command = format!(
        "env ROOTDIR={root} BINDIR={programs} EMU=beam PROGNAME=erl {programs}/erlexec -noinput +S 2 +SDio 1 -s parked main"
    );
    Some(Workload {
        command: command.split(' ').map(String::from).collect(),
        runtimes: 1,
        warm_up: Duration::from_millis(500),
        walk: Walk::Anywhere,
        calls: None,
    })
}
