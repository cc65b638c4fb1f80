//! The real programs of `make survey`.
//!
//! Each script in `survey/programs` begins with two comments: a title, and the executables that count.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::{Sample, built, command, repository};

pub struct RealProgram {
    pub title: String,
    executables: String,
    script: String,
}

fn folder() -> PathBuf {
    repository().join("integration/survey")
}

impl RealProgram {
    pub fn names() -> Vec<String> {
        let scripts = fs::read_dir(folder().join("programs")).unwrap().map(|entry| entry.unwrap().path());
        let mut names: Vec<_> = scripts.map(|path| path.file_stem().unwrap().display().to_string()).collect();
        names.sort();
        names
    }

    pub fn named(name: &str) -> Self {
        let script = fs::read_to_string(folder().join(format!("programs/{name}.sh"))).unwrap();
        let mut comments = script.lines().map(|line| line.trim_start_matches("# ").to_owned());
        let (title, executables) = (comments.next().unwrap(), comments.next().unwrap());
        Self { title, executables, script: format!(". {}/common.sh\n{script}", folder().display()) }
    }

    pub fn once(&self) -> Command {
        bash(&self.script)
    }

    /// A server gets its load for ever, and any other program is run again and again.
    pub fn endlessly(&self) -> Command {
        let mut bash = bash("while (cd \"$(mktemp -d -p .)\" && bash -c \"$0\"); do :; done");
        bash.arg(&self.script).env("LOAD_SECONDS", "1000000").env("MESSAGES", "1000000000");
        bash
    }

    /// Neither a lost sample nor a task that is inside `exec` or `exit` has a user stack.
    pub fn counts(&self, sample: &Sample) -> bool {
        self.executables.split(' ').any(|name| name == sample.attribute("process.executable.name"))
            && sample.path() != ";"
            && !sample.path().starts_with(";[lost: ")
    }
}

fn bash(script: &str) -> Command {
    let mut bash = command(&["bash", "-c", script]);
    bash.env("RIG", built("rig")).env("APPS", folder().join("apps"));
    bash
}
