//! Which PHP a file holds, and where that keeps things.

use std::collections::BTreeMap;

use stacktap_binary::Executable;
use stacktap_ebpf::abi::PhpLayout;
use stacktap_model::clean_text;

use super::LANGUAGE;
use crate::Unsupported;

/// By series. PHP keeps its structs as they are within one, for the sake of its extensions.
const LAYOUTS: &str = include_str!("../../layouts/php.json");
/// No symbol holds the version, but this header ends with it.
const HEADER: &[u8] = b"X-Powered-By: PHP/";
const MAX_VERSION_BYTES: usize = 32;

pub(super) fn of(executable: &Executable) -> Result<(String, PhpLayout), Unsupported> {
    let header = executable.find_constant(HEADER);
    let text = header.and_then(|at| executable.bytes_at(at, HEADER.len() + MAX_VERSION_BYTES));
    let version = text.as_deref().and_then(version_in).unwrap_or_else(|| "of this build".into());
    match generated(&version) {
        Some(layout) => Ok((version, layout)),
        None => Err(Unsupported { runtime: LANGUAGE.name, version, problem: Unsupported::UNKNOWN }),
    }
}

fn version_in(header: &[u8]) -> Option<String> {
    Some(clean_text(header.strip_prefix(HEADER)?.split(|&byte| byte == 0).next()?))
}

pub(super) fn all() -> BTreeMap<&'static str, PhpLayout> {
    serde_json::from_str(LAYOUTS).expect("the generated layouts are valid")
}

fn generated(version: &str) -> Option<PhpLayout> {
    let (end, _) = version.match_indices('.').nth(1)?;
    all().remove(&version[..end])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_gets_the_layout_of_its_own_series_or_none() {
        let layout = |text: &[u8]| generated(&version_in(&[HEADER, text].concat())?);
        assert_eq!(Vec::from_iter(all().into_keys()), ["7.4", "8.0", "8.1", "8.2", "8.3", "8.4", "8.5"]);
        assert_eq!(layout(b"8.1.2-1ubuntu2.14\0more"), Some(all()["8.1"]));
        assert_eq!(layout(b"8.5.0RC1\0"), Some(all()["8.5"]));
        assert_eq!([&b"7.3.33\0"[..], b"8.10.0\0", b"8\0.1.0", b""].map(layout), [None; 4]);
    }
}
