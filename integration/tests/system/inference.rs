//! Compares the rules that are inferred from real programs' instructions with those of their own tables.
#![cfg(target_arch = "x86_64")]

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::Path;

use stacktap_binary::unwind::{Cfa, FrameRule, Row, Rule, Saved};
use stacktap_binary::{Executable, Faults};
use stacktap_host::OpenFile;
use stacktap_integration::workloads::{perl_script, script, sql_script};
use stacktap_integration::*;

const CHUNK_BYTES: u64 = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    Right,
    /// The stack would be truncated.
    Unknown,
    Wrong,
}

/// A file's rules, by chunks as the agent has them.
struct Rules(Executable, RefCell<HashMap<u64, Vec<Row>>>);

/// A file with its tables, and without.
struct Pair {
    truth: Rules,
    inferred: Rules,
}

impl Rules {
    fn of(path: &str) -> Self {
        let file = OpenFile::open(stacktap_host::live(), Path::new(path), 0).unwrap();
        Self(Executable::open(file, Path::new(path), &[], &Faults::default()).unwrap(), RefCell::default())
    }

    fn at(&self, address: u64) -> Rule {
        let (start, mut chunks) = (address / CHUNK_BYTES * CHUNK_BYTES, self.1.borrow_mut());
        let rows = chunks.entry(start).or_insert_with(|| self.0.rows(start..start + CHUNK_BYTES).unwrap());
        rows[rows.partition_point(|row| row.address <= address) - 1].rule
    }
}

impl Pair {
    fn of(path: &str) -> Self {
        let bare = format!("{}.bare", path.rsplit('/').next().unwrap());
        run(&mut command(&["objcopy", "--remove-section=.eh_frame*", "--strip-debug", path, &bare]));
        Self { truth: Rules::of(path), inferred: Rules::of(&bare) }
    }

    /// `None` where the two cannot be compared.
    fn judge(&self, address: u64, is_call: bool) -> Option<Verdict> {
        let Rule::Frame(truth) = self.truth.at(address) else { return None };
        let is_right = match self.inferred.at(address) {
            Rule::Frame(frame) => agrees(frame, truth, is_call)?,
            Rule::GuessFramePointer => truth.cfa == Cfa::Offset { register: 6, offset: 16 },
            Rule::Unknown => return Some(Verdict::Unknown),
            _ => false,
        };
        Some(if is_right { Verdict::Right } else { Verdict::Wrong })
    }
}

/// `None` if the two find the CFA by different registers, and cannot be compared.
fn agrees(inferred: FrameRule, truth: FrameRule, is_call: bool) -> Option<bool> {
    let (Cfa::Offset { register, offset }, Cfa::Offset { register: true_register, offset: true_offset }) =
        (inferred.cfa, truth.cfa)
    else {
        return None;
    };
    // Tables tell of a save some instructions late, and often not of the restore at all.
    let is_saved_alike = |inferred, truth| match (inferred, truth) {
        (Saved::AtCfa(_), Saved::AtCfa(_)) => inferred == truth,
        (Saved::Unchanged, Saved::AtCfa(_)) => !is_call,
        _ => true,
    };
    (register == true_register).then(|| {
        offset == true_offset
            && inferred.return_address == truth.return_address
            && is_saved_alike(inferred.frame_pointer, truth.frame_pointer)
            && is_saved_alike(inferred.base, truth.base)
    })
}

/// The addresses of the instructions that can run, by another decoder than ours, and whether each is a call.
fn instructions(path: &str) -> Vec<(u64, bool)> {
    let listing =
        run(&mut command(&["objdump", "--disassemble", "--no-show-raw-insn", "--section=.text", path]));
    let lines = listing.lines().filter_map(|line| line.split_once(":\t"));
    let is_padding = |text: &str| ["nop", "xchg   %ax,%ax", "int3"].iter().any(|name| text.contains(name));
    let lines = lines.filter(|(_, text)| !is_padding(text));
    lines
        .map(|(address, text)| (u64::from_str_radix(address.trim(), 16).unwrap(), text.starts_with("call")))
        .collect()
}

/// Each verdict comes with the address that has decided it.
#[track_caller]
fn assert_seldom_wrong(path: &str, verdicts: &[(Verdict, u64)], least_right: f64) {
    let share = |wanted| {
        verdicts.iter().filter(|(verdict, _)| *verdict == wanted).count() as f64 / verdicts.len() as f64
    };
    let [right, unknown, wrong] = [Verdict::Right, Verdict::Unknown, Verdict::Wrong].map(share);
    let shares = format!("{:.3}% are unknown and {:.3}% wrong", 100.0 * unknown, 100.0 * wrong);
    // The harness would hide what `println!` writes, and the manual quotes these.
    std::io::stdout().write_all(format!("{path}: of {}, {shares}\n", verdicts.len()).as_bytes()).unwrap();
    let mut faults = BTreeMap::<_, usize>::new();
    for (verdict, address) in verdicts.iter().filter(|(verdict, _)| *verdict != Verdict::Right) {
        *faults.entry(format!("{verdict:?} at {address:x}")).or_default() += 1;
    }
    assert!(wrong < 0.001 && right > least_right, "{path}: {faults:?}");
}

#[test]
fn each_instruction_is_unwound_as_by_its_own_tables() {
    isolated(|| {
        // Between them: a switch in most functions, assembly, `alloca`, and parts that the compiler has moved away.
        for path in ["/bin/bash", "/bin/gzip", "/lib64/ld-linux-x86-64.so.2"] {
            let pair = Pair::of(path);
            let judge = |(address, is_call)| Some((pair.judge(address, is_call)?, address));
            assert_seldom_wrong(
                path,
                &Vec::from_iter(instructions(path).into_iter().filter_map(judge)),
                0.97,
            );
        }
    });
}

/// Samples a program with its tables. Without them, each walk would have gone astray or ended at the first
/// frame whose inferred rule is not the true one.
fn assert_stacks(path: &str, words: &[&str]) {
    let path = &std::fs::canonicalize(path).unwrap().display().to_string();
    let flags = ["--no-dwarf", "--no-python", "--no-perl", "-F", "4999", "--"];
    let (samples, pair) = (Recorder::start(&[&flags, words].concat()).finish().samples, Pair::of(path));
    let judge = |sample: &Sample| {
        let user = sample.frames.iter().rev().filter(|frame| frame.kind() == "native");
        let own = user.enumerate().filter(|(_, frame)| path.ends_with(&format!("/{}", frame.mapping)));
        let verdicts: Vec<_> = own
            .filter_map(|(depth, frame)| Some((pair.judge(frame.address, depth > 0)?, frame.address)))
            .collect();
        verdicts.iter().find(|(verdict, _)| *verdict != Verdict::Right).or(verdicts.first()).copied()
    };
    assert_seldom_wrong(path, &Vec::from_iter(samples.iter().filter_map(judge)), 0.9);
}

#[test]
#[ignore = "make test-all"]
fn sampled_stacks_are_unwound_as_by_their_own_tables() {
    isolated(|| {
        assert_stacks(
            "/bin/bash",
            &["bash", "-c", "for ((n = 0; n < 300000; n++)); do seen[n % 99]=${n//1/x}; done"],
        );
        assert_stacks("/usr/bin/perl", &["perl", "-e", &perl_script(100)]);
        assert_stacks(
            "/usr/lib/x86_64-linux-gnu/libsqlite3.so.0",
            &["sqlite3", ":memory:", &sql_script(600)],
        );
        shell("cp -r /usr/lib/python3.11 lib; find lib -name '*.pyc' -delete");
        assert_stacks("/usr/bin/python3", &["/usr/bin/python3", "-m", "compileall", "-q", "lib"]);
        let compiler = shell("g++ -print-prog-name=cc1plus");
        assert_stacks(compiler.trim(), &["g++", "-O2", "-c", "-include", "regex", &script("names.cc")]);
    });
}
