//! Feeds parsers hostile input. A target is a unit test whose name starts with `fuzz_`, so it can reach
//! what is private. As a test it runs its findings and some seeded mutations; `scripts/fuzz` builds the
//! same test with coverage counters, and it then hands over to libFuzzer.

#[cfg(fuzzing)]
mod guided;
mod reads;

use std::fs;
use std::path::Path;

pub use reads::Reads;

const QUICK_RUNS: usize = 1000;

/// `parse` returns whether it made sense of its input. Some inputs must get that far, or the run
/// would only try the parser's first check.
pub fn run(name: &str, seeds: &[impl AsRef<[u8]>], parse: impl Fn(&[u8]) -> bool) {
    let mut inputs: Vec<_> = seeds.iter().map(|seed| seed.as_ref().to_vec()).collect();
    let findings = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("findings").join(name));
    let mut findings: Vec<_> = findings.into_iter().flatten().map(|entry| entry.unwrap().path()).collect();
    findings.sort();
    inputs.extend(findings.iter().map(|path| fs::read(path).unwrap()));
    #[cfg(fuzzing)]
    guided::run(name, &inputs, &parse);

    inputs.iter().for_each(|input| _ = parse(input));
    let mut random = fastrand::Rng::with_seed(1);
    let accepted = (0..QUICK_RUNS).filter(|_| parse(&mutate(&inputs, &mut random))).count();
    assert!(accepted > 0, "{name} refused every input");
}

fn mutate(inputs: &[Vec<u8>], random: &mut fastrand::Rng) -> Vec<u8> {
    const EDGES: [u64; 6] = [0, 1, i32::MAX as u64, 1 << 31, 1 << 55, u64::MAX];
    let mut input = inputs[random.usize(..inputs.len())].clone();
    for _ in 0..random.usize(1..=8) {
        let at = random.usize(..=input.len());
        let patch = match random.u8(..16) {
            0 => {
                input.truncate(at);
                continue;
            }
            1..4 => input[random.usize(..=input.len())..].iter().copied().take(random.usize(..64)).collect(),
            4..8 => EDGES[random.usize(..EDGES.len())].to_le_bytes()[..4 << random.u8(..2)].to_vec(),
            _ => vec![random.u8(..)],
        };
        input.splice(at..input.len().min(at + patch.len()), patch);
    }
    input
}
