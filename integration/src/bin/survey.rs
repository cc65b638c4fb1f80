//! Profiles real programs under load, and prints how whole and how well named their stacks are.

use std::collections::BTreeMap;
use std::process::ExitCode;

use stacktap_integration::survey::RealProgram;
use stacktap_integration::*;

/// Fewer say nothing about a share of 99%.
const LEAST_SAMPLES: usize = 300;

fn main() -> ExitCode {
    let names: Vec<_> = std::env::args().skip(1).collect();
    // Each program has a host of its own.
    if let [flag, name] = &names[..]
        && flag == "--row"
    {
        enter_own_host([]);
        println!("{}", row(name));
        return ExitCode::SUCCESS;
    }
    let all = RealProgram::names();
    if let Some(unknown) = names.iter().find(|name| !all.contains(name)) {
        eprintln!("the survey has no program `{unknown}`, but these: {}", all.join(" "));
        return ExitCode::from(2);
    }
    println!(
        "| Program | Samples | Whole | Named | Commonest reason for a truncated stack |\n|---|---|---|---|---|"
    );
    let has_failed = |name: &&String| !enter_own_host(["--row".into(), name.into()]).unwrap().success();
    let failures = if names.is_empty() { &all } else { &names }.iter().filter(has_failed).count();
    ExitCode::from(u8::from(failures > 0))
}

fn row(name: &str) -> String {
    let program = RealProgram::named(name);
    let samples = Agent::profile("frequency: 499", || drop(run(&mut program.once()))).samples;
    let samples = samples.filter(|sample| program.counts(sample));
    assert!(samples.len() >= LEAST_SAMPLES, "{name} has only {} samples", samples.len());
    let is_named = |sample: &Sample| {
        !["+0x", "[unknown]", "[compiled code]"].iter().any(|mark| sample.path().contains(mark))
    };
    format!(
        "| {} | {} | {:.1}% | {:.1}% | {} |",
        program.title,
        samples.len(),
        100.0 * samples.share(Sample::is_whole),
        100.0 * samples.share(is_named),
        commonest_reason(&samples)
    )
}

/// Also lists where the stacks end, for whoever is to mend them.
fn commonest_reason(samples: &Samples) -> String {
    let truncated = samples.filter(|sample| !sample.is_whole());
    let ranked = |key: &dyn Fn(&Sample) -> String| {
        let mut counts = BTreeMap::<_, usize>::new();
        truncated.iter().for_each(|sample| *counts.entry(key(sample)).or_default() += 1);
        let mut counts: Vec<_> = counts.into_iter().map(|(key, count)| (count, key)).collect();
        counts.sort_by(|one, other| other.cmp(one));
        counts
    };
    if truncated.len() * 100 > samples.len() {
        let ends = ranked(&|sample| sample.path().split(';').skip(1).take(4).collect::<Vec<_>>().join(";"));
        ends.iter().take(6).for_each(|(count, end)| eprintln!("{count:6} {end:.200}"));
    }
    let reasons = ranked(&|sample| sample.frames[0].name.clone());
    reasons.first().map_or(String::new(), |(_, mark)| {
        format!("`{}`", mark.trim_start_matches("[truncated: ").trim_end_matches(']'))
    })
}
