//! Programs that do the same thing for as long as they are left to.

use rustix::thread::{CpuSet, sched_getaffinity};
use stacktap_integration::workloads::{compile, script};
use stacktap_integration::{Running, Sample, built, command};

use crate::mix::FOR_EVER;

/// Of a program that sorts, and writes one byte for each round.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Language {
    C,
    Python,
    Ruby,
}

impl Language {
    pub const ALL: [Self; 3] = [Self::C, Self::Python, Self::Ruby];

    /// Builds the program if it needs that, and returns its command.
    pub fn prepare(self) -> Vec<String> {
        match self {
            Self::C => {
                compile("rounds.c", "rounds", &["-g"]);
                vec!["./rounds".into()]
            }
            Self::Python => vec![built("rig/python-3.12/bin/python"), script("python/rounds.py")],
            Self::Ruby => vec![built("rig/ruby-3.3/bin/ruby"), script("ruby/rounds.rb")],
        }
    }
}

/// Builds a program that burns CPU under `depth` calls, and returns its command.
pub fn recursion(depth: usize) -> Vec<String> {
    if !std::path::Path::new("recurse").exists() {
        compile("recurse.c", "recurse", &[]);
    }
    vec!["./recurse".into(), depth.to_string(), FOR_EVER.to_string()]
}

pub fn start(words: &[String]) -> Running {
    Running::start(command(&[&words[0]]).args(&words[1..]))
}

/// A copy on each CPU, so that none is idle and the scheduler has no choice to make.
pub fn start_on_each_cpu(words: &[String]) -> Vec<Running> {
    let allowed = sched_getaffinity(None).unwrap();
    let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    cpus.map(|cpu| Running::start(command(&["taskset", "-c", &cpu.to_string()]).args(words))).collect()
}

pub fn is_of(sample: &Sample, program: &Running) -> bool {
    sample.attribute("process.pid").parse() == Ok(program.pid())
}

pub fn user_frames(sample: &Sample) -> usize {
    let frames = sample.frames.iter().filter(|frame| !frame.is_inlined);
    frames.filter(|frame| !["kernel", "abort-marker"].contains(&frame.kind())).count()
}
