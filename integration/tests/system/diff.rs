//! `stacktap diff` as a gate.

use std::fs;

use stacktap_integration::workloads::spin_with_leaf;
use stacktap_integration::*;

fn gate(arguments: &[&str]) -> (Option<i32>, String) {
    let mut diff = Running::start(stacktap(&["diff", "--fail-above", "5%"]).args(arguments));
    (diff.wait().code(), diff.output())
}

#[test]
fn a_new_function_fails_the_gate_and_an_equal_run_passes() {
    alone(|| {
        spin_with_leaf("serve", "shop", &[]);
        spin_with_leaf("audit", "extra", &[]);
        for (file, script) in
            [("a.otlp", "./shop 600"), ("b.pprof", "./shop 600"), ("c.folded", "./shop 600; ./extra 90")]
        {
            run(&mut stacktap(&["record", "-o", file, "--", "sh", "-c", script]));
        }
        let (status, text) = gate(&["a.otlp", "b.pprof"]);
        assert!(status == Some(0) && text.contains("PASS"), "{text}");
        let (status, text) = gate(&["a.otlp", "c.folded", "--format=markdown", "-o", "diff.html"]);
        let failures = text.split_once("what fails").unwrap_or_default().1;
        assert!(
            status == Some(3) && failures.contains("| `audit` |") && !failures.contains("`serve`"),
            "{text}"
        );
        assert_eq!(gate(&["a.otlp", "c.folded", "--format=markdown", "-o", "diff.md"]).0, Some(3));
        let table = fs::read_to_string("diff.md").unwrap();
        assert!(table.contains("| `audit` |") && text.starts_with(&table), "{table}");
        assert!(fs::exists("diff.html").unwrap());
        assert!(
            refusal(&mut stacktap(&["diff", "a.otlp", "b.pprof", "--fail-above=5"])).contains("such as 5%")
        );
    });
}

#[test]
fn the_page_compares_what_the_table_does() {
    isolated(|| {
        fs::write("a.folded", "main;run (a/job.py:1) 1000\nmain;run (b/job.py:1) 1000\n").unwrap();
        fs::write("b.folded", "main;run (a/job.py:1) 2000\nmain;run (b/job.py:1) 2000\n").unwrap();
        let mut browser = Browser::start();
        for (flags, status, growth) in [(&[][..], 3, 100.0), (&["--shares"], 0, 0.0)] {
            assert_eq!(gate(&[&["a.folded", "b.folded", "-o", "diff.html"], flags].concat()).0, Some(status));
            browser.open("diff.html");
            assert_eq!([browser.figures_of("main")[1], browser.figures_of("run")[0]], [growth, growth / 2.0]);
        }
    });
}
