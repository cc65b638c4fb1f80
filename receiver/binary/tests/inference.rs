//! Compares the rules that are inferred from real programs' instructions with those of their own tables.
#![cfg(target_arch = "x86_64")]

use std::path::Path;
use std::process::Command;

use stacktap_binary::unwind::{Cfa, FrameRule, Row, Rule, Saved};
use stacktap_binary::{Executable, Faults};
use stacktap_host::OpenFile;

const CHUNK_BYTES: u64 = 16 << 10;

#[derive(Debug, Default)]
struct Score {
    right: usize,
    unknown: usize,
    wrong: Vec<String>,
}

fn rows(path: &Path) -> Vec<Row> {
    let file = OpenFile::open(stacktap_host::live(), path, 0).unwrap();
    let executable = Executable::open(file, path, &[], &Faults::default()).unwrap();
    let code = executable.code();
    let chunks = (code.start / CHUNK_BYTES * CHUNK_BYTES..code.end).step_by(CHUNK_BYTES as usize);
    chunks.flat_map(|start| executable.rows(start..start + CHUNK_BYTES).unwrap()).collect()
}

fn run(program: &str, arguments: &[&str], path: &Path) -> String {
    let output = Command::new(program).args(arguments).arg(path).output().expect("binutils are installed");
    assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The addresses of the instructions that can run, by another decoder than ours.
fn instructions(path: &Path) -> Vec<(u64, String)> {
    let listing = run("objdump", &["--disassemble", "--no-show-raw-insn", "--section=.text"], path);
    let lines = listing.lines().filter_map(|line| line.split_once(":\t"));
    let is_padding = |text: &str| ["nop", "xchg   %ax,%ax", "int3"].iter().any(|name| text.contains(name));
    let lines = lines.filter(|(_, text)| !is_padding(text));
    lines.map(|(address, text)| (u64::from_str_radix(address.trim(), 16).unwrap(), text.into())).collect()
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

fn score(path: &Path) -> Score {
    let bare = tempfile::NamedTempFile::new().unwrap();
    run("objcopy", &["--remove-section=.eh_frame*", path.to_str().unwrap()], bare.path());
    let (inferred, truth) = (rows(bare.path()), rows(path));
    let rule_at = |rows: &[Row], address| rows[rows.partition_point(|row| row.address <= address) - 1].rule;
    let mut score = Score::default();
    for (address, text) in instructions(path) {
        let (inferred, truth) = (rule_at(&inferred, address), rule_at(&truth, address));
        let Rule::Frame(true_frame) = truth else { continue };
        let is_right = match inferred {
            Rule::Frame(frame) => agrees(frame, true_frame, text.starts_with("call")),
            Rule::GuessFramePointer => Some(true_frame.cfa == Cfa::Offset { register: 6, offset: 16 }),
            Rule::Unknown => {
                score.unknown += 1;
                continue;
            }
            _ => Some(false),
        };
        match is_right {
            Some(true) => score.right += 1,
            Some(false) => score.wrong.push(format!("{address:x}: {inferred:?} in place of {truth:?}")),
            None => {}
        }
    }
    score
}

#[test]
fn real_programs_are_unwound_as_by_their_own_tables() {
    // Between them: a switch in most functions, assembly, `alloca`, and parts that the compiler has moved away.
    for path in ["/bin/bash", "/bin/gzip", "/lib64/ld-linux-x86-64.so.2"] {
        let Score { right, unknown, wrong } = score(Path::new(path));
        let all = right + unknown + wrong.len();
        println!("{path}: {right} right, {unknown} unknown, {} wrong", wrong.len());
        assert!(wrong.len() * 1000 < all, "{path}: {wrong:#?}");
        assert!(right * 100 > all * 97, "{path}: only {right} of {all}");
    }
}
