//! Folded stacks: `process;root;…;leaf value`, one on each line. Of several events, each has its
//! name as a frame after the process.

use std::collections::BTreeMap;
use std::io::{self, Write};

use stacktap_model::Profile;

pub fn write(profile: &Profile, mut out: impl Write) -> io::Result<()> {
    let mut counts = BTreeMap::<String, u64>::new();
    for equal in super::sorted_samples(profile).chunk_by(super::differ_only_in_time_and_link) {
        let process = &*profile.resources[equal[0].resource as usize].name;
        let functions = profile.lines(equal[0].stack).rev().map(|(_, line)| &*line.function.name);
        let event =
            (profile.events.len() > 1).then(|| format!("[{}]", profile.events[equal[0].event as usize].name));
        // The format has no escapes, and Rust's `[u8; 4]` holds its separator.
        let names: Vec<_> = [process]
            .into_iter()
            .chain(event.as_deref())
            .chain(functions)
            .map(|name| name.replace(';', ":"))
            .collect();
        *counts.entry(names.join(";")).or_default() += super::total(equal);
    }
    counts.iter().try_for_each(|(stack, count)| writeln!(out, "{stack} {count}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use crate::encode::testing;

    proptest! {
        #![proptest_config(testing::seeded())]

        #[test]
        fn each_stack_has_one_line_and_keeps_its_depth(profile in testing::profiles()) {
            let mut text = Vec::new();
            super::write(&profile, &mut text).unwrap();
            let text = String::from_utf8(text).unwrap();
            let lines: Vec<_> = text.lines().map(|line| line.rsplit_once(' ').unwrap()).collect();
            prop_assert!(lines.windows(2).all(|pair| pair[0].0 < pair[1].0));

            let mut depths: Vec<_> = lines.iter().flat_map(|(stack, count)| vec![stack.matches(';').count(); count.parse().unwrap()]).collect();
            let mut expected: Vec<_> = testing::flatten(&profile).iter().map(|sample| sample.lines.len()).collect();
            depths.sort();
            expected.sort();
            prop_assert_eq!(depths, expected);
        }
    }
}
