//! `resident` in a recording, and its page.

use stacktap_integration::workloads::compile;
use stacktap_integration::*;

use super::{MIB, assert_near, record_with, total_in};

/// `tolerance` must allow for sampling: each function keeps 32 MiB.
pub fn assert_pages_are_followed(Recording { samples, log }: &Recording, tolerance: f64) {
    for function in ["stay", "populate", "read_into", "remap", "shrink", "huge"] {
        assert_near(
            total_in(samples, "resident", function),
            32.0 * MIB,
            tolerance,
            &format!("{function} in {log}"),
        );
    }
    for function in ["unmap", "advise", "lower_break", "in_file", "in_child"] {
        // Its stack and the page at the old break are its own too.
        assert!(total_in(samples, "resident", function) <= MIB, "{function} in {log}");
    }
    let touched = samples.filter(|sample| sample.is_whole() && sample.path().ends_with(";main;stay;"));
    assert_near(touched.total() as f64, 32.0 * MIB, tolerance, "the toucher is the leaf");
}

#[test]
fn pages_count_until_they_are_released_in_any_way() {
    isolated(|| {
        compile("memory/pages.c", "pages", &[]);
        assert_pages_are_followed(&record_with("resident", &["./pages"]), 0.2);
        run(&mut stacktap(&["report", "recording.otlp", "-o", "resident.pb.gz"]));
        assert!(
            run(&mut command(&[&built("rig/pprof"), "-inuse_space", "-top", "resident.pb.gz"]))
                .contains("stay")
        );
        assert_eq!(report(&["resident.pb.gz"])["type"], "resident");
    });
}

#[test]
#[ignore = "make test-all"]
fn a_page_that_was_copied_after_a_fork_ends_with_the_child() {
    isolated(|| {
        compile("memory/pages.c", "pages", &[]);
        let Recording { samples, log } = record_with("resident", &["./pages", "snapshot"]);
        assert_near(total_in(&samples, "resident", "rewrite"), 32.0 * MIB, 0.2, &log);
        // A page that compaction has moved meanwhile stays. If all did, they would make 4 MiB.
        assert!(total_in(&samples, "resident", "stay") <= 2.0 * MIB, "{log}");
    });
}

#[test]
fn the_last_reading_is_whole_while_another_process_takes_the_pages() {
    isolated(|| {
        compile("memory/pages.c", "pages", &[]);
        compile("memory/busy.c", "busy", &[]);
        let _neighbour = Running::start(&mut command(&["./busy", "pages"]));
        assert_pages_are_followed(&record_with("resident", &["./pages"]), 0.2);
    });
}

#[test]
fn the_page_shows_one_reading_and_the_growth_between_two() {
    isolated(|| {
        compile("memory/pages.c", "pages", &[]);
        run(&mut stacktap(&["record", "-e", "resident", "-d", "1800ms", "--", "./pages", "grow"]));
        let mebibytes = |text: &str| {
            text.split(" MiB").next().unwrap().trim_start_matches('+').parse::<f64>().expect(text)
        };
        let last = report(&["profile.html"])["total"].as_f64().unwrap() / MIB;
        assert!((10.0..=200.0).contains(&last), "it takes 2 MiB at most every 20 ms: {last}");
        let mut browser = Browser::start();
        browser.open("profile.html");
        assert_near(mebibytes(&browser.text("#summary")), last, 0.01, "the last reading");

        browser.click("#compare");
        let summary = browser.text("#summary");
        let [before, after] = [0, 1].map(|side| mebibytes(summary.split(" → ").nth(side).unwrap()));
        assert!(before < after, "{summary}");
        assert_near(after, last, 0.01, &summary);
        assert_eq!(browser.texts("#functions td.name")[0], "leak");
        assert_near(mebibytes(&browser.texts("#functions .grew")[0]), after - before, 0.03, "the growth");
        browser.click("tbody tr");
        assert!(browser.texts("#callers .faint")[0].ends_with(" MiB"));
    });
}
