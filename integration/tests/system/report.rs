//! `stacktap report` and the API, on real recordings and on other tools' files.

use std::fs;

use serde_json::Value;
use stacktap_integration::workloads::{compile, spin_with_leaf};
use stacktap_integration::*;

const SHOP: &str = "import time
def price():
    return sorted(range(3000), key=abs)
def serve():
    while time.process_time() < 0.5: price()
serve()
";

#[track_caller]
fn row<'a>(table: &'a Value, name: &str) -> &'a Value {
    let found = table["rows"].as_array().unwrap().iter().find(|row| row["name"] == name);
    found.unwrap_or_else(|| panic!("no {name} in {table}"))
}

#[track_caller]
fn share_of(table: &Value, name: &str) -> f64 {
    row(table, name)["total_share"].as_f64().unwrap()
}

fn pprof(arguments: &[&str]) -> String {
    run(command(&[&built("rig/pprof")]).args(arguments).env("PPROF_TMPDIR", "."))
}

#[test]
fn every_format_and_the_page_give_the_same_table() {
    isolated(|| {
        fs::write("shop.py", SHOP).unwrap();
        run(&mut stacktap(&["record", "-o", "shop.otlp", "--", "/usr/bin/python3", "shop.py"]));
        let table = report(&["shop.otlp"]);
        assert!(share_of(&table, "price") > 0.7, "{table}");
        for file in ["a.pprof", "b.pb", "c.html", "d.speedscope.json", "e.folded"] {
            run(&mut stacktap(&["report", "shop.otlp", "-o", file]));
            assert!((share_of(&report(&[file]), "price") - share_of(&table, "price")).abs() < 1e-9, "{file}");
            let diff: Value =
                serde_json::from_str(&run(&mut stacktap(&["diff", "--format=json", file, "shop.otlp"])))
                    .unwrap();
            assert!(
                diff["types"][0]["functions"] == serde_json::json!([])
                    && diff["types"][0]["total"]["growth"] == 0.0,
                "{diff}"
            );
        }
        assert_eq!(
            report(&["shop.otlp", "a.pprof"])["total"].as_u64(),
            table["total"].as_u64().map(|total| 2 * total)
        );
        let callers = report(&["shop.otlp", "--frames=script", "--callers=price", "--by=line"]);
        assert_eq!(
            (&row(&callers, "serve")["line"], &callers["matched"]),
            (&5.into(), &row(&table, "price")["total"])
        );

        let mut browser = Browser::start();
        browser.open("c.html");
        for frames in ["script", "native", "all"] {
            browser.select("#frames", if frames == "all" { "" } else { frames });
            let table = report(&["shop.otlp", "--frames", frames]);
            let rows = table["rows"].as_array().unwrap();
            assert_eq!(browser.texts("td.name").len(), rows.len().min(100), "{frames}");
            for row in rows.iter().filter(|row| row["self_share"].as_f64().unwrap() > 0.02) {
                let shown = browser.figures_of(row["name"].as_str().unwrap());
                let expected = ["self_share", "total_share"].map(|key| 100.0 * row[key].as_f64().unwrap());
                assert!(
                    (0..2).all(|cell| (shown[cell] - expected[cell]).abs() < 0.11),
                    "{shown:?} for {row}"
                );
            }
        }
    });
}

#[test]
fn pprof_finds_the_binary_of_a_recording() {
    isolated(|| {
        shell("mkdir far");
        compile("spin.c", "far/spin", &["-g", "-DLEAF=price"]);
        run(&mut stacktap(&["record", "-o", "spin.pprof", "--", "far/spin", "200"]));
        let listing = pprof(&["-disasm=price", "spin.pprof"]);
        assert!(listing.contains("ROUTINE ======================== price"), "{listing}");
    });
}

#[test]
fn record_takes_in_the_workers_that_a_master_already_has() {
    isolated(|| {
        spin_with_leaf("of_worker", "worker", &[]);
        spin_with_leaf("of_stranger", "stranger", &[]);
        let _stranger = Running::start(&mut command(&["./stranger", "600000"]));
        let mut master =
            Running::start(&mut command(&["sh", "-c", "sh -c './worker 600000 & echo ready; wait' & wait"]));
        master.wait_for_output("ready");
        let worker = || shell("grep -lsx worker /proc/*/comm | cut -d/ -f3 || true").trim().parse();
        wait_until("the worker runs", || worker().is_ok());
        let samples = Recorder::start(&["-p", &master.pid().to_string()])
            .finish_after_work_of(worker().unwrap())
            .samples;
        assert!(samples.within("of_worker").len() > 20 && samples.within("of_stranger").is_empty());
    });
}

#[test]
fn the_api_answers_pprof_and_report_under_the_token() {
    isolated(|| {
        compile("spin.c", "spin", &["-DLEAF=hot_spot"]);
        Agent::configure_with(
            "frequency: 199, collection_interval: 200ms",
            &[("viewer", "storage: { directory: none }")],
            "",
        );
        let mut agent = Agent::from_file();
        let page = agent.0.viewer_url();
        let api = page.replace("/?", "/api/v1/profile?");
        let amount = || report(&[&page, "--match=hot_spot"])["matched"].as_f64().unwrap();
        shell("OTEL_SERVICE_NAME=cart ./spin 400; date -u +%FT%T.%NZ >end");
        let end = fs::read_to_string("end").unwrap();
        wait_until("the last samples have arrived", || {
            !report(&[&page, "--from", end.trim()])["to"].is_null() && amount() > 0.0
        });

        let get = |parameters: &str| shell(&format!("busybox wget -qO- '{api}&{parameters}' 2>&1 || true"));
        let chosen = format!("where=service.name%3Dca*&to={}", end.trim());
        let table: Value = serde_json::from_str(&get(&format!("format=json&{chosen}"))).unwrap();
        assert_eq!(table, report(&[&page, "--where=service.name=ca*", "--to", end.trim()]));
        assert!(share_of(&table, "hot_spot") > 0.9 && get("callers=hot_spot").contains("calling function"));
        let top = pprof(&["-top", "-cum", "-unit=ns", &format!("{api}&{chosen}&seconds=600")]);
        let line = top.lines().find(|line| line.ends_with(" hot_spot")).unwrap();
        assert!(line.contains(&format!(" {}ns ", row(&table, "hot_spot")["total"])), "{top}");

        assert!(get("type=heap").contains(" 400 ") && get("output=/tmp/x").contains(" 400 "));
        let address = page.split('?').next().unwrap();
        assert!(shell(&format!("busybox wget -qO- {address}api/v1/profile 2>&1 || true")).contains(" 401 "));
        let error = refusal(stacktap(&["report", address]).env("STACKTAP_TOKEN", "not-the-token"));
        assert!(error.contains("401") && !error.contains("not-the-token"), "{error}");
        assert!(!fs::exists("/var/lib/stacktap").unwrap());
    });
}

#[test]
fn a_cpuprofile_of_nodes_is_read() {
    isolated(|| {
        let script = "function price(until) { while (Date.now() < until); }\nprice(Date.now() + 500); setTimeout(() => {}, 500)";
        fs::write("my shop.js", script).unwrap();
        run(&mut command(&[
            &built("rig/nodejs-24/bin/node"),
            "--cpu-prof",
            "--cpu-prof-name=p.cpuprofile",
            "my shop.js",
        ]));
        let table = report(&["p.cpuprofile"]);
        assert!(
            share_of(&table, "price") > 0.7
                && row(&table, "price")["file"].as_str().unwrap().ends_with("/my shop.js"),
            "{table}"
        );
    });
}

#[test]
#[ignore = "make test-all"]
fn what_perf_and_py_spy_write_is_read() {
    alone(|| {
        compile("spin.c", "spin", &["-DLEAF=price", "-fno-omit-frame-pointer"]);
        let perf = format!(
            "LD_LIBRARY_PATH={} {}",
            built("rig/perf/usr/lib/x86_64-linux-gnu"),
            built("rig/perf/usr/bin/perf")
        );
        for flags in ["-g", "--call-graph dwarf", ""] {
            shell(&format!(
                "{perf} record -q {flags} -F 499 -e cpu-clock -N -o perf.data --no-bpf-event ./spin 300; {perf} script -i perf.data --header >out"
            ));
            let table = report(&["out"]);
            assert!((2.5e8..3.5e8).contains(&table["total"].as_f64().unwrap()), "{table}");
            assert!(share_of(&table, "price") > 0.8, "{flags}: {table}");
        }
        fs::write("shop.py", SHOP).unwrap();
        for format in ["speedscope", "raw"] {
            let mut python = Running::start(&mut command(&[
                "/usr/bin/python3",
                "-uc",
                &format!("print('ready')\n{}", SHOP.replace("0.5", "60")),
            ]));
            python.wait_for_output("ready");
            let pid = python.pid().to_string();
            run(&mut command(&[
                &built("rig/spies/bin/py-spy"),
                "record",
                "-d",
                "1",
                "-f",
                format,
                "-o",
                "out",
                "-p",
                &pid,
            ]));
            assert!(share_of(&report(&["out"]), "price") > 0.7, "{format}");
        }
    });
}
