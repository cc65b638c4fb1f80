//! Files that a release wrote. Every later release must read them whole.

use std::collections::BTreeMap;
use std::path::Path;

use stacktap_model::{Attribute, Event, FrameKind, Measure, Profile};

use crate::{Recording, folded};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/f78c4e9");

fn read(name: &str) -> Profile {
    Recording::read(&Path::new(FOLDER).join(name)).unwrap().profile
}

/// The total of each stack, root first, from `main` on.
fn stacks(profile: &Profile) -> Vec<(String, u64)> {
    let mut totals = BTreeMap::<String, u64>::new();
    for sample in &profile.samples {
        let names: Vec<_> = profile.lines(sample.stack).rev().map(|(_, line)| &*line.function.name).collect();
        let from_main = names.strip_prefix(&["_start", "__libc_start_main", "__libc_start_call_main"]);
        *totals.entry(from_main.unwrap().join(";")).or_default() += sample.value;
    }
    totals.into_iter().collect()
}

/// Each file is a recording of its own, of the same program.
fn assert_is_of_split(profile: &Profile, period_nanos: u64, expected: &[(&str, u64)]) {
    assert_eq!(profile.events, [Event::cpu(period_nanos)]);
    assert_eq!(stacks(profile), Vec::from_iter(expected.iter().map(|&(stack, total)| (stack.into(), total))));
    for resource in &profile.resources {
        assert_eq!(resource.name, "split");
        assert!(resource.attributes.contains(&Attribute::text("host.name", "shop-1")));
    }
}

const SORTING: &str = "main;thirty;qsort_r;msort_with_tmp;msort_with_tmp.part.0;by_weight;churn";

#[test]
fn folded_stacks_keep_every_line() {
    let profile = read("record.folded");
    assert_eq!(profile.events[0].measure, Measure::Count);
    assert_eq!(profile.samples.iter().map(|sample| sample.value).collect::<Vec<_>>(), [61, 1, 1, 7, 1, 28]);
    let mut text = Vec::new();
    folded::write(&profile, &mut text).unwrap();
    assert_eq!(text, std::fs::read(format!("{FOLDER}/record.folded")).unwrap());
}

#[test]
fn a_pprof_file_has_all_its_samples() {
    assert_is_of_split(
        &read("record.pb.gz"),
        10_101_010,
        &[("main;sixty;churn", 59), ("main;ten;churn", 14), (SORTING, 32)],
    );
}

#[test]
fn an_otlp_file_has_all_its_samples() {
    let profile = read("record.otlp");
    assert_is_of_split(
        &profile,
        10_101_010,
        &[("main;sixty;churn", 62), ("main;ten;churn", 7), (SORTING, 37)],
    );
    assert_eq!(profile.threads[0].name, "split");
}

#[test]
fn a_page_of_version_2_has_all_its_samples() {
    let profile = read("record.html");
    let interrupted = "main;sixty;churn;asm_sysvec_apic_timer_interrupt;sysvec_apic_timer_interrupt;__irq_exit_rcu;handle_softirqs";
    assert_is_of_split(
        &profile,
        10_101_010,
        &[("main;sixty;churn", 63), (interrupted, 1), ("main;ten;churn", 9), (SORTING, 29)],
    );
    assert_eq!(profile.start_unix_nanos, 1_798_533_853_312_569_000);
    for frame in &profile.frames {
        let is_kernel = frame.mapping.as_ref().unwrap().file_name == "vmlinux";
        assert_eq!(frame.kind, if is_kernel { FrameKind::Kernel } else { FrameKind::Native });
    }
}

#[test]
fn the_file_exporters_output_has_all_its_samples() {
    let profile = read("file-exporter.otlp");
    // The agent reads no DWARF by default, so the inlined `msort_with_tmp` is not there.
    let sorting = "main;thirty;qsort_r;msort_with_tmp.part.0;by_weight;churn";
    assert_is_of_split(
        &profile,
        20_408_163,
        &[("main;sixty;churn", 66), ("main;ten;churn", 10), (sorting, 38)],
    );
}
