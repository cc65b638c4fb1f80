//! Which CRuby a file holds, and where that keeps things.

use std::collections::BTreeMap;

use stacktap_binary::Executable;
use stacktap_ebpf::abi::RubyLayout;
use stacktap_model::clean_text;

use super::{LANGUAGE, collector};
use crate::Unsupported;

/// By the first release that has each.
const LAYOUTS: &str = include_str!("../../layouts/ruby.json");

pub(super) fn of(
    executable: &Executable,
    gc_function: u64,
) -> Result<(String, [u32; 3], RubyLayout), Unsupported> {
    let [symbol] = executable.symbols(["ruby_version"]);
    let text = symbol.and_then(|symbol| executable.bytes_at(symbol.address, 16)).unwrap_or_default();
    let version = clean_text(text.split(|&byte| byte == 0).next().unwrap_or_default());
    let Some((release, mut layout)) =
        parse(&version).and_then(|release| Some((release, generated(release)?)))
    else {
        return Err(Unsupported { runtime: LANGUAGE.name, version, problem: Unsupported::UNKNOWN });
    };
    collector::add_offsets(&mut layout, release, executable, gc_function);
    Ok((version, release, layout))
}

fn parse(version: &str) -> Option<[u32; 3]> {
    version.split('.').map(str::parse).collect::<Result<Vec<_>, _>>().ok()?.try_into().ok()
}

/// A patch release that is newer than the data is tried with the last layout of its series.
pub(super) fn generated(release: [u32; 3]) -> Option<RubyLayout> {
    let layouts: BTreeMap<&str, RubyLayout> =
        serde_json::from_str(LAYOUTS).expect("the generated layouts are valid");
    let layouts = layouts.into_iter().filter_map(|(first, layout)| Some((parse(first)?, layout)));
    let earlier = layouts.filter(|(first, _)| first[..2] == release[..2] && *first <= release);
    earlier.max_by_key(|(first, _)| *first).map(|(_, layout)| layout)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_gets_the_layout_of_its_own_series_or_none() {
        let status = |release| generated(release).map(|layout| layout.thread_status);
        assert_ne!(status([4, 0, 5]), status([4, 0, 6]));
        assert_eq!(status([4, 0, 99]), status([4, 0, 6]));
        assert_eq!([status([2, 5, 9]), status([9, 0, 0])], [None, None]);
        assert!(status([3, 0, 7]).is_some());
    }
}
