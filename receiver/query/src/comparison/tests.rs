use proptest::prelude::*;
use stacktap_formats::{Recording, testing};
use stacktap_model::Profile;

use super::{Basis, Comparison};
use crate::{Answer, Format};

fn compare(before: &str, after: &str, basis: Basis) -> Result<Comparison, String> {
    let read = |title, text: &str| Recording::decode(title, text.as_bytes()).unwrap();
    Comparison::new(read("a.folded", before), read("b.folded", after), basis, "5%".parse().ok())
        .map_err(|error| error.to_string())
}

/// The rows of the list whose title begins so, with single spaces.
fn rows(comparison: &Comparison, title: &str) -> Vec<String> {
    let text = comparison.to_string();
    let list = text.split("\n\n").find(|list| list.contains(&format!(": {title}"))).unwrap_or_default();
    list.lines().skip(2).map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn a_program_that_is_slower_everywhere_fails_unless_shares_are_compared() {
    let [amounts, shares] = [Basis::Amounts, Basis::Shares]
        .map(|basis| compare("m;a 2000\nm;b 6000", "m;a 2400\nm;b 7200", basis).unwrap());
    assert!(
        amounts.fails()
            && amounts.to_string().contains("samples: 8000 before, 9600 after (+20.0%, which fails)")
    );
    assert!(!shares.fails() && shares.json()["types"][0]["functions"] == serde_json::json!([]));
}

#[test]
fn a_function_fails_also_when_the_total_stays() {
    let comparison =
        compare("m;a 1000\nm;gone 3000", "m;a 3000\nm;new;leaf 150\nm;new 850", Basis::Amounts).unwrap();
    assert_eq!(
        rows(&comparison, "what grew"),
        ["1000 3000 +50.0% a", "0 850 +21.2% new", "0 150 +3.8% leaf"]
    );
    assert_eq!(rows(&comparison, "what shrank"), ["3000 0 -75.0% gone"]);
    assert_eq!(rows(&comparison, "what fails"), ["1000 3000 +50.0% a", "0 1000 +25.0% new"]);
}

#[test]
fn growth_fails_only_past_both_the_gate_and_the_noise() {
    let fails = |before: u32, after: u32| {
        compare(&format!("a {before}"), &format!("a {after}"), Basis::Amounts).unwrap().fails()
    };
    assert_eq!(
        [fails(100, 140), fails(100, 150), fails(100_000, 105_000), fails(100_000, 105_001), fails(150, 10)],
        [false, true, false, true, false]
    );
}

#[test]
fn among_many_functions_one_must_stray_further() {
    let fails = |steady_functions: usize| {
        let stack = |extra: u32| {
            (0..steady_functions).map(|number| format!("f{number};")).collect::<String>()
                + &format!("b {extra}")
        };
        let side = |own: u32, other: u32| format!("a {own}\n{}\nc {}", stack(other), 600 - own - other);
        compare(&side(25, 300), &side(59, 299), Basis::Amounts).unwrap().fails()
    };
    assert_eq!([fails(0), fails(40)], [true, false]);
}

#[test]
fn namesakes_are_told_apart_by_their_files_wherever_they_were_built() {
    let before = "run (/ci/1/cart/job.py:1) 1000\nrun (/ci/1/mail/job.py:1) 3000\napp+0x10 500";
    let after = "run (/ci/2/cart/job.py:2) 3000\nrun (/ci/2/mail/job.py:1) 1000\napp+0x20 500";
    let comparison = compare(before, after, Basis::Amounts).unwrap();
    assert_eq!(rows(&comparison, "what grew"), ["1000 3000 +44.4% run /ci/2/cart/job.py"]);
    assert_eq!(rows(&comparison, "what shrank"), ["3000 1000 -44.4% run /ci/2/mail/job.py"]);
}

#[test]
fn names_stay_text_in_markdown() {
    let markdown = compare("a 100", "a 100\noperator|`<b> 100", Basis::Amounts).unwrap().markdown().unwrap();
    assert!(
        markdown.starts_with("**FAIL")
            && markdown.contains("| `` operator\\|`<b> `` |  | 0 | 100 | +100.0% |"),
        "{markdown}"
    );
}

#[test]
fn unlike_recordings_are_refused() {
    let error = |before, after| compare(before, after, Basis::Amounts).err().unwrap();
    assert!(error("", "m 1").contains("a.folded has no samples"));
    assert_eq!(
        error("p;[cpu];f 1", "p;[off_cpu];f 1"),
        "no profile type is in both: a.folded has cpu, and b.folded has off_cpu"
    );
}

fn saved(profile: &Profile, format: Format) -> Recording {
    let page = |profile: &Profile| {
        stacktap_formats::page::data_element("single", &[stacktap_formats::page::pack(profile, "")])
    };
    let mut bytes = Vec::new();
    Answer::Profile(profile.clone()).write(format, page, &mut bytes).unwrap();
    Recording::decode(format.ending(), &bytes).unwrap()
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn two_formats_of_one_recording_do_not_differ(mut profile in testing::mixed_profiles(), has_one_event: bool) {
        profile.resources.iter_mut().for_each(|resource| resource.name.insert_str(0, "comm of "));
        if has_one_event {
            profile.events.truncate(1);
            profile.samples.retain(|sample| sample.event == 0);
        }
        for format in [Format::Folded, Format::Pprof, Format::Html, Format::Speedscope] {
            for [before, after] in [[format, Format::Otlp], [Format::Otlp, format]] {
                let comparison = Comparison::new(saved(&profile, before), saved(&profile, after), Basis::Amounts, None).unwrap();
                prop_assert_eq!(comparison.types.len(), profile.events.len());
                let is_same = comparison.types.iter().all(|change| change.functions.is_empty() && change.total.growth == 0.0);
                prop_assert!(is_same, "{}", comparison);
            }
        }
    }
}
