//! Has a Python that is recorded take its small objects from `malloc`, where the probes see them.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Stdio;

use tokio::process::Command;

use super::user::User;

const SETTING: (&str, &str) = ("PYTHONMALLOC", "malloc");

/// The variable to set for this command, if any. It starts a process, so it must come before the sampler.
pub async fn setting_for(command: &[OsString], user: Option<&User>) -> Option<(&'static str, &'static str)> {
    let program = command.first().filter(|_| std::env::var_os(SETTING.0).is_none())?;
    let mut trial = Command::new(interpreter_of(program)?);
    // A free-threaded Python refuses to start with it.
    trial
        .args(["-S", "-c", ""])
        .envs([SETTING])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    user.map(|user| user.impersonate(&mut trial)).transpose().ok()?;
    trial.status().await.ok()?.success().then_some(SETTING)
}

/// The program itself, or what its `#!` line names.
fn interpreter_of(program: &OsStr) -> Option<OsString> {
    let is_python = |word: &OsStr| {
        let version = Path::new(word).file_name().and_then(|name| name.to_str()?.strip_prefix("python"));
        version.is_some_and(|version| version.chars().all(|letter| letter.is_ascii_digit() || letter == '.'))
    };
    if is_python(program) {
        return Some(program.into());
    }
    let folders =
        if program.as_bytes().contains(&b'/') { OsString::new() } else { std::env::var_os("PATH")? };
    let path =
        std::env::split_paths(&folders).map(|folder| folder.join(program)).find(|path| path.is_file())?;
    let mut head = Vec::new();
    std::fs::File::open(path).ok()?.take(256).read_to_end(&mut head).ok()?;
    let line = head.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    line.split(u8::is_ascii_whitespace)
        .map(OsStr::from_bytes)
        .find(|word| is_python(word))
        .map(OsString::from)
}
