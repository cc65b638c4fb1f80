//! What each fixture runs. Its runtime and its scripts are mounted at paths that are the same on any machine.

use std::time::Duration;

use stacktap_integration::workloads::{JAVA_ORACLE_FLAGS, compile, script};
use stacktap_integration::{built, shell};
use stacktap_replay::Walk;

use crate::{dotnet, erlang, hard_cases, perl, php};

pub const RUNTIME: &str = "/opt/runtime";
pub const APP: &str = "/opt/app";

pub struct Workload {
    pub command: Vec<String>,
    pub runtimes: usize,
    /// For its compilers.
    pub warm_up: Duration,
    pub walk: Walk,
    /// In place of the stacks that it would print.
    pub calls: Option<&'static [&'static str]>,
}

pub fn install_runtime(name: &str) {
    shell(&format!("mount --bind -o ro {} {RUNTIME}", built(&format!("rig/{name}"))));
}

pub fn install(files: &[&str]) {
    files.iter().for_each(|file| drop(shell(&format!("cp {} {APP}", script(file)))));
}

/// Debian's, by the start of its name.
fn library(name: &str) -> String {
    shell(&format!("ldconfig -p | grep -o '/[^ ]*/{name}[^ ]*' | sort | tail -1")).trim().into()
}

impl Workload {
    pub fn prepare(name: &str) -> Self {
        shell(&format!("mount -t tmpfs none /opt && mkdir {RUNTIME} {APP}"));
        let others = [hard_cases::prepare, php::prepare, dotnet::prepare, perl::prepare, erlang::prepare];
        if let Some(workload) = others.iter().find_map(|prepare| prepare(name)) {
            return workload;
        }
        let (mut runtimes, mut warm_up) = (1, Duration::from_millis(100));
        let command = match name.split_once('-').unwrap_or((name, "")) {
            ("program", word) => {
                runtimes = 0;
                compile("parked.c", &format!("{APP}/{word}"), &[&format!("-DWORD={word}")]);
                format!("{APP}/{word}")
            }
            ("plugin", word) => {
                runtimes = 0;
                compile("parked.c", &format!("{APP}/loader"), &["-DLOADER", "-ldl"]);
                compile(
                    "parked.c",
                    &format!("{APP}/{word}.so"),
                    &[&format!("-DWORD={word}"), "-DPLUGIN", "-shared", "-fPIC"],
                );
                format!("{APP}/loader {APP}/{word}.so")
            }
            ("two", "languages") => {
                runtimes = 2;
                install(&["python/oracle.py", "python/around_ruby.py", "ruby/oracle.rb"]);
                format!("/usr/bin/python3 -B {APP}/around_ruby.py {}", library("libruby-"))
            }
            ("two", "copies") => {
                runtimes = 2;
                install(&["python/oracle.py"]);
                let python = library("libpython3");
                shell(&format!("mkdir {APP}/other && cp {python} {APP}/other"));
                compile("python/two_copies.c", &format!("{APP}/host"), &["-ldl", "-pthread"]);
                format!("{APP}/host {APP} {python} {APP}/other/{}", python.rsplit('/').next().unwrap())
            }
            ("python", _) => {
                install_runtime(name);
                install(&["python/oracle.py", "python/parked.py"]);
                format!("{RUNTIME}/bin/python -B -X utf8 {APP}/parked.py")
            }
            ("ruby", _) => {
                let (runtime, jit) =
                    name.strip_suffix("-yjit").map_or((name, "-W0"), |runtime| (runtime, "--yjit"));
                install_runtime(runtime);
                install(&["ruby/oracle.rb", "ruby/parked.rb"]);
                warm_up = Duration::from_millis(500);
                format!("{RUNTIME}/bin/ruby --disable-gems {jit} {APP}/parked.rb")
            }
            ("openjdk", _) => {
                install_runtime(name);
                let sources =
                    ["Oracle", "Parked"].map(|class| script(&format!("java/{class}.java"))).join(" ");
                shell(&format!("{RUNTIME}/bin/javac -J-XX:-UsePerfData -encoding UTF-8 -d {APP} {sources}"));
                warm_up = Duration::from_secs(3);
                format!("{RUNTIME}/bin/java {} Parked", JAVA_ORACLE_FLAGS.join(" "))
            }
            ("nodejs", _) => {
                install_runtime(name);
                install(&["javascript/oracle.js", "javascript/parked.js"]);
                warm_up = Duration::from_secs(3);
                format!("{RUNTIME}/bin/node {APP}/parked.js")
            }
            _ => panic!("no workload is known for the fixture `{name}`: add one to workloads.rs"),
        };
        Self {
            command: command.split(' ').map(String::from).collect(),
            runtimes,
            warm_up,
            walk: Walk::Anywhere,
            calls: None,
        }
    }
}
