//! How `diff --fail-above` judges real runs of a fixed amount of work.

use serde_json::Value;
use stacktap_integration::workloads::compile;
use stacktap_integration::{run, stacktap};

const PAIRS: usize = 20;
const ROUNDS: &str = "5000";

fn compare(after: &str) -> Value {
    let output =
        stacktap(&["diff", "--fail-above=5%", "--format=json", "before.otlp", after]).output().unwrap();
    let comparison: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(if comparison["fails"] == true { 3 } else { 0 }));
    comparison["types"][0].clone()
}

pub fn verdicts() -> String {
    compile("orders.c", "orders", &[]);
    let (mut equal, mut slower) = (Vec::new(), Vec::new());
    for _ in 0..PAIRS {
        for (file, extra) in [("equal.otlp", None), ("before.otlp", None), ("slower.otlp", Some("audit"))] {
            // Where the stack happens to lie can make one function of libc's several times slower.
            run(stacktap(&["record", "-o", file, "--", "setarch", "-R", "./orders", ROUNDS]).args(extra));
        }
        equal.push(compare("equal.otlp"));
        if equal.last().is_some_and(|pair| pair["fails"] == true) {
            let table = stacktap(&["diff", "--fail-above=5%", "before.otlp", "equal.otlp"]).output().unwrap();
            eprintln!("Equal pair {} fails. {}", equal.len(), String::from_utf8_lossy(&table.stdout));
        }
        slower.push(compare("slower.otlp"));
    }
    let row = |name: &str, pairs: &[Value]| {
        let blames_audit =
            |function: &Value| function["name"] == "audit" && function["total"]["fails"] == true;
        let named = pairs
            .iter()
            .filter(|pair| pair["functions"].as_array().unwrap().iter().any(blames_audit))
            .count();
        let failed = pairs.iter().filter(|pair| pair["fails"] == true).count();
        let figures = |key: &'static str| pairs.iter().map(move |pair| pair["total"][key].as_f64().unwrap());
        let (least, most) =
            (figures("growth").fold(f64::MAX, f64::min), figures("growth").fold(f64::MIN, f64::max));
        let seconds = figures("before").sum::<f64>() / 1e9 / PAIRS as f64;
        format!(
            "| {name} | {seconds:.1} s | {:+.1}% to {:+.1}% | {failed} of {PAIRS} | {named} |",
            100.0 * least,
            100.0 * most
        )
    };
    let heading = "| Pairs | CPU time before | Change of the total | Failed | Named the function |\n|---|---|---|---|---|";
    [heading.into(), row("Equal runs", &equal), row("A function adds 15%", &slower)].join("\n")
}
