//! The flame graph page in headless Chromium, on real recordings; `view` and `diff`.

use std::fs;

use stacktap_integration::workloads::{compile, spin_with_leaf};
use stacktap_integration::*;

const RANKING: &str =
    "import time\ndef rank():\n    while time.process_time() < 0.4: sum(range(1000))\nrank()\n";

/// `early` runs for 0.3 s of CPU time, and then `late` for 0.9 s, each as a process of that name.
fn record_two_phases(flags: &[&str]) {
    spin_with_leaf("early_leaf", "early", &["-g", "-fno-inline"]);
    spin_with_leaf("late_leaf", "late", &[]);
    let script = "OTEL_SERVICE_NAME=first ./early 300; OTEL_SERVICE_NAME=second ./late 900";
    run(stacktap(&["record"]).args(flags).args(["--", "sh", "-c", script]));
}

fn open(page: &str) -> Browser {
    let mut browser = Browser::start();
    browser.open(page);
    browser
}

/// Writes a saved profile's page, and opens it.
fn view(browser: &mut Browser, file: &str) {
    run(&mut stacktap(&["view", file, "-o", "viewed.html"]));
    browser.open("viewed.html");
}

#[track_caller]
fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!((found - expected).abs() <= tolerance, "found {found}, expected {expected} ± {tolerance}");
}

fn matched(browser: &mut Browser) -> f64 {
    browser.text("#matched").strip_suffix("% matched").unwrap().parse().unwrap()
}

#[test]
fn a_recording_is_one_page_to_zoom_search_and_filter() {
    alone(|| {
        record_two_phases(&[]);
        let mut browser = open("profile.html");
        let early = browser.frame("early_leaf");
        assert_near(early.width, 0.25, 0.05);
        assert_near(browser.figures_of("late_leaf")[1], 75.0, 5.0);
        let tooltip = browser.tooltip_of("early_leaf");
        assert!(tooltip.contains("workloads/spin.c:15") && tooltip.contains("Total"), "{tooltip}");

        browser.click_at(early.middle);
        assert!(browser.frame("early_leaf").width > 0.999 && !browser.has_frame("late_leaf"));
        let zoomed = browser.evaluate("location.href");
        browser.evaluate("history.back()");
        browser.wait_for("document.querySelector('#unzoom').hidden");
        assert!(browser.has_frame("late_leaf"));
        browser.open(zoomed.as_str().unwrap());
        assert!(browser.frame("early_leaf").width > 0.999, "the URL keeps the zoom");
        browser.press("Escape");

        let late = browser.frame("late_leaf");
        browser.press("/");
        browser.type_text("EARLY_l");
        assert_near(matched(&mut browser), 100.0 * early.width, 0.2);
        assert_eq!(browser.texts("td.name"), ["early_leaf"]);
        assert!(
            browser.frame("early_leaf").colour == early.colour
                && browser.frame("late_leaf").colour != late.colour
        );
        browser.press("Escape");
        browser.press("/");
        // A stack that holds several matches counts once.
        browser.type_text("/^(a|b|.*_leaf)$/");
        assert!((95.0..=100.0).contains(
            &browser.text("#matched").trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap()
        ));
        browser.type_text("x");
        assert_eq!(browser.text("#matched"), "no match");
        browser.click("#reset");

        for (filter, value) in
            [("#filter-process", "early"), ("#filter-thread", "early"), ("#filter-service", "first")]
        {
            browser.select(filter, value);
            assert!(browser.frame("early_leaf").width > 0.9 && !browser.has_frame("late_leaf"), "{filter}");
            browser.select(filter, "");
        }
        browser.open("profile.html#process=early&service=second");
        assert_eq!(browser.text("#empty-title"), "No samples match");
        browser.click("#empty-reset");
        assert_eq!(browser.evaluate("document.querySelector('#filter-process').selectedIndex"), 0);
        assert!(browser.has_frame("late_leaf"));

        let foreign: Vec<_> = browser
            .requests
            .iter()
            .filter(|url| !url.contains("/profile.html") && !url.starts_with("data:"))
            .collect();
        assert!(foreign.is_empty(), "{foreign:?}");
    });
}

#[test]
fn ranges_of_the_timeline_are_chosen_compared_and_downloaded() {
    alone(|| {
        record_two_phases(&["-o", "phases.otlp"]);
        let mut browser = Browser::start();
        view(&mut browser, "phases.otlp");
        // Where the phases lie depends on what else the machine was doing.
        let samples = decode_request(&fs::read("phases.otlp").unwrap());
        let [start, end]: [f64; 2] =
            serde_json::from_value(browser.evaluate("app.flame.scene.whole.sides[0].query.packs[0].span"))
                .unwrap();
        // How far across the timeline so many tenths of a process's samples have been taken.
        let across = |process, tenths: usize| {
            let mut times: Vec<_> = samples.of(process).iter().map(|sample| sample.unix_nanos).collect();
            times.sort_unstable();
            (times[times.len() * tenths / 10] as f64 / 1e3 - start) / (end - start)
        };
        let [early, late] = ["early", "late"]
            .map(|process| [1, 9].map(|tenths| browser.point("#timeline", across(process, tenths))));

        browser.drag(late[0], late[1], false);
        assert!(browser.frame("late_leaf").width > 0.95 && !browser.has_frame("early_leaf"));
        browser.click("#download");
        wait_until("the download ends", || fs::exists("cpu.pb.gz").unwrap());
        let pprof = |option| run(&mut command(&[&built("rig/pprof"), "-unit=ms", option, "cpu.pb.gz"]));
        let top = pprof("-top");
        let row = top.lines().find(|line| line.ends_with(" late_leaf")).unwrap_or_else(|| panic!("{top}"));
        assert_near(row.trim().split_once("ms").unwrap().0.parse().unwrap(), 0.8 * 900.0, 120.0);
        assert!(!top.contains("early_leaf") && pprof("-tags").contains("second"), "{top}");

        browser.drag(early[0], early[1], true);
        let compared = browser.evaluate("location.href");
        browser.open(compared.as_str().unwrap());
        assert!(browser.figures_of("late_leaf")[1] > 95.0 && browser.figures_of("early_leaf")[1] < -95.0);
        let (grew, shrank) = (browser.frame("late_leaf").colour, browser.frame("early_leaf").colour);
        assert!(grew[0] > grew[2] && shrank[0] < shrank[2], "red {grew:?} and blue {shrank:?}");

        browser.press("c");
        assert_near(browser.frame("early_leaf").width, 0.25, 0.05);
        browser.click("#timeline");
        // The first press chooses the first quarter, and each further one moves that by a fortieth.
        browser.press("ArrowRight");
        let mut fortieths = 10.0;
        for process in ["early", "late"] {
            while fortieths < 40.0 * across(process, 5) {
                browser.press("ArrowRight");
                fortieths += 1.0;
            }
            let [from, to]: [f64; 2] =
                serde_json::from_value(browser.evaluate("app.flame.scene.whole.sides[0].query.span"))
                    .unwrap();
            assert_near(40.0 * (from - start) / (end - start), fortieths - 10.0, 0.6);
            assert_near(40.0 * (to - start) / (end - start), fortieths, 0.6);
            assert!(browser.has_frame(&format!("{process}_leaf")));
            assert!(browser.text("#range").contains("Click to show all"));
        }
    });
}

#[test]
fn languages_have_colours_and_functions_have_callers_and_callees() {
    alone(|| {
        fs::write("ranking.py", RANKING).unwrap();
        let script = format!("python3 ranking.py; {} 0.3", built("rig/gospin"));
        run(&mut stacktap(&["record", "--", "sh", "-c", &script]));
        let mut browser = open("profile.html");
        let legend = browser.texts("#legend li");
        assert!(
            ["Python", "Go", "Native"].iter().all(|kind| legend.contains(&kind.to_string())),
            "{legend:?}"
        );
        let light = browser.frame("rank").colour;
        assert!(light != browser.frame("main.main").colour);
        assert!(browser.tooltip_of("rank").contains("ranking.py:3"));
        browser.press("t");
        assert!(browser.frame("rank").colour.iter().zip(light).all(|(&dark, light)| dark < light));

        browser.click("#sort-name");
        let names = browser.texts("td.name");
        assert!(names.len() > 10 && names.is_sorted(), "{names:?}");
        browser.click("#sort-total");
        let totals = browser.texts("td:last-child .share");
        assert!(totals.len() > 10, "{totals:?}");
        assert!(
            totals
                .iter()
                .rev()
                .map(|share| share.trim_matches(['<', '>', '%']).parse::<f64>().unwrap())
                .is_sorted()
        );

        let frame = browser.frame("main.main");
        browser.drag(frame.middle, frame.middle, true);
        assert_eq!(browser.texts("#callers .name"), ["runtime.main"]);
        assert!(browser.texts("#callees .name").contains(&"main.(*server).Serve".into()));
        browser.click("#show-callers");
        let names: Vec<_> = browser.frames().into_iter().map(|frame| frame.name).collect();
        assert_eq!(names[..2], ["main.main", "runtime.main"]);
    });
}

#[test]
fn figures_are_exact_under_recursion_and_the_keys_reach_every_frame() {
    isolated(|| {
        fs::write(
            "exact.folded",
            "\u{feff}main;walk;walk;leaf 50\r\n\r\nmain;walk 10\r\nmain;other;leaf 40\r\n",
        )
        .unwrap();
        let mut browser = Browser::start();
        view(&mut browser, "exact.folded");
        assert_eq!((browser.figures_of("walk"), browser.figures_of("leaf")), ([10.0, 60.0], [90.0, 90.0]));
        assert!(browser.text("#summary") == "100 samples" && browser.texts("#time").is_empty());

        for key in ["g", "ArrowDown", "ArrowDown", "ArrowRight", "Enter"] {
            browser.press(key);
        }
        assert_eq!(browser.text("#zoomed"), "40.0% in other");
        browser.press("ArrowDown");
        browser.press("f");
        assert_eq!(browser.texts("#callers .name"), ["walk", "other"]);
        assert_eq!(browser.texts("#callers .share"), ["50.0%", "40.0%"]);
        browser.press("?");
        assert!(browser.text("dialog").contains("Search"));

        fs::write("events.folded", "app;[cpu];compute 5\napp;[off_cpu];read;[sleeping] 2500000000\n")
            .unwrap();
        view(&mut browser, "events.folded");
        assert!(browser.has_frame("compute") && !browser.has_frame("read"));
        browser.select("#type", "off_cpu");
        assert!(browser.has_frame("[sleeping]") && browser.text("#summary") == "2.5 s off CPU");
        assert!(browser.tooltip_of("all").contains("2.5 s"));
        browser.evaluate(
            "app.choose({ type: 'cpu', zoom: app.flame.scene.graph.tree.idOf(app.flame.rows[1][0].node) })",
        );
        let tooltip = browser.tooltip_of("all");
        assert!(tooltip.contains("Total") && !tooltip.contains("2.5 s"), "{tooltip}");

        run(&mut stacktap(&[
            "record",
            "-F",
            "1",
            "--target",
            "process.executable.name=absent",
            "-d",
            "100ms",
        ]));
        browser.open("profile.html");
        assert_eq!(browser.text("#empty-title"), "This recording has no samples");
    });
}

#[test]
fn names_are_text_whatever_they_contain() {
    isolated(|| {
        const NAME: &str = "</script><img src=x onerror=alert(1)><!--&amp;\"'";
        const PROCESS: &str = "<img src=x>&#=";
        compile("spin.c", "spin", &[]);
        run(&mut command(&[
            "objcopy",
            "--redefine-sym",
            &format!("c={}", NAME.replace('=', "~")),
            "spin",
            PROCESS,
        ]));
        let mut record = stacktap(&["record", "--", "sh", "-c", "exec \"./$0\" 200", PROCESS]);
        run(record.env("OTEL_SERVICE_NAME", NAME));
        let (mut browser, function) = (open("profile.html"), NAME.replace('=', "~"));

        browser.select("#filter-service", NAME);
        browser.select("#filter-process", PROCESS);
        browser.click("tbody tr");
        browser.click("#search");
        browser.type_text(&function);
        let url = browser.evaluate("location.href");
        browser.open(url.as_str().unwrap());
        assert_eq!(browser.text("#detail-name"), function);
        assert!(browser.tooltip_of(&function).starts_with(&function) && browser.has_frame(PROCESS));
        assert_eq!(
            browser.evaluate("[document.images.length, document.scripts.length]"),
            serde_json::json!([0, 2])
        );
    });
}

#[test]
fn diff_compares_shares_across_lengths_and_formats() {
    alone(|| {
        record_two_phases(&[]);
        for after in ["after.pb.gz", "after.folded"] {
            run(&mut stacktap(&[
                "record",
                "-F",
                "997",
                "-o",
                after,
                "--",
                "sh",
                "-c",
                "./early 300; ./late 100",
            ]));
            let table = run(&mut stacktap(&["diff", "--shares", "--text", "profile.html", after]));
            let shrank = table.split("cpu: what shrank").nth(1).unwrap().lines().nth(2).unwrap();
            let cells: Vec<_> = shrank.split_whitespace().collect();
            assert_eq!(cells[3], "late_leaf", "{table}");
            assert_near(cells[2].parse().unwrap(), -50.0, 10.0);

            let mut diff = Running::start(&mut stacktap(&["diff", "--shares", "profile.html", after]));
            let mut browser = open(&diff.viewer_url());
            assert_near(browser.figures_of("late_leaf")[0], cells[2].parse().unwrap(), 0.11);
            assert_near(browser.figures_of("early_leaf")[1], 50.0, 10.0);
            assert_eq!(browser.text("#subject"), format!("profile.html → {after}"));
            // Both sides are one tree, so the frame has its share of each.
            assert_near(browser.frame("late_leaf").width, 0.5, 0.1);
        }
    });
}

#[test]
fn another_tools_profile_opens_with_its_own_types() {
    isolated(|| {
        // A heap profile from the Go runtime, and what pprof makes of it.
        let mut etcd = Running::start(&mut command(&[&built("rig/etcd/usr/bin/etcd"), "--enable-pprof"]));
        etcd.wait_for_output("serving client traffic");
        let pprof = |arguments: &[&str]| {
            run(command(&[&built("rig/pprof")]).args(arguments).env("PPROF_TMPDIR", "."))
        };
        shell("busybox wget -q -O heap http://127.0.0.1:2379/debug/pprof/heap?gc=1");
        let top = pprof(&["-top", "-sample_index=alloc_space", "-symbolize=none", "heap"]);
        let row: Vec<_> = top
            .lines()
            .skip_while(|line| !line.contains("flat%"))
            .nth(1)
            .unwrap()
            .split_whitespace()
            .collect();

        let mut browser = Browser::start();
        view(&mut browser, "heap");
        assert!(
            browser.text("#summary").contains("iB heap")
                && browser.texts("#legend li").contains(&"Go".into())
        );
        browser.select("#type", "alloc");
        assert_near(browser.figures_of(row[5])[0], row[1].trim_end_matches('%').parse().unwrap(), 0.06);
    });
}

#[test]
fn a_bad_file_gets_one_clear_line() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        run(&mut stacktap(&["record", "-o", "good.otlp", "./spin", "50"]));
        shell(
            "head -c -9 good.otlp >cut.otlp; gzip <good.otlp | head -c 99 >cut.pb.gz; echo 'a;b many' >words.folded; \
             truncate -s 257M huge.otlp; head -c 1M /dev/zero | gzip >one; for _ in {1..257}; do cat one; done >bomb.pb.gz",
        );
        // Within both sizes, but each two bytes of it are an entry of a table.
        fs::write("entries.pb", b"\x32\0".repeat(10 << 20)).unwrap();
        for (arguments, message) in [
            ("view cut.otlp", "cannot read cut.otlp: it is not valid OTLP profiles: it ends in the middle"),
            ("view cut.pb.gz", "its compression is damaged"),
            ("view words.folded", "line 1 does not end in a space and a count"),
            ("view huge.otlp", "it is larger than 256 MiB\n"),
            ("view bomb.pb.gz", "it is larger than 256 MiB when decompressed"),
            ("view entries.pb", "it would take more than 1 GiB of memory"),
            ("view spin", "it is not a valid pprof profile"),
            ("view .", "Is a directory"),
            ("diff good.otlp absent.otlp", "cannot read absent.otlp: No such file"),
            ("view good.otlp -o good.otlp", "-o writes a page"),
        ] {
            let mut refused = Running::start(stacktap(&[]).args(arguments.split(' ')));
            let (status, error) = (refused.wait().code(), refused.output());
            assert!(
                status == Some(2) && error.contains(message) && error.lines().count() == 1,
                "{arguments}: {error}"
            );
        }
    });
}
