//! Go's labels and the attributes of a thread context, on samples.

use std::collections::BTreeSet;

use stacktap_integration::mock::pyroscope::Pyroscope;
use stacktap_integration::workloads::compile;
use stacktap_integration::*;

use super::record_for;

#[track_caller]
fn assert_three_quarters(burning: &Samples, key: &str) {
    let [search, cart] = ["/search", "/cart"].map(|route| burning.with(key, route).total() as f64);
    assert!(
        search + cart > 0.95 * burning.total() as f64 && (search / (search + cart) - 0.75).abs() < 0.1,
        "{search} and {cart}"
    );
}

#[test]
fn record_keeps_all_of_go_s_labels_for_report_and_the_page() {
    alone(|| {
        let samples =
            record_for(&Running::ready(&[&built("rig/gowaits"), "labels"]), "1.5", &[]).within("main.burn");
        assert_three_quarters(&samples, "route");
        samples.assert_share(0.95, "with a user", |sample| sample.attribute("user") == "ann");
        samples.assert_share(1.0, "of its own service", |sample| sample.attribute("service.name") != "bank");
        assert!(BTreeSet::from_iter(samples.iter().map(|sample| sample.attribute("request"))).len() > 300);

        run(&mut stacktap(&["report", "recording.otlp", "-o", "page.html"]));
        run(&mut stacktap(&["report", "recording.otlp", "-o", "cpu.pb.gz"]));
        for file in ["recording.otlp", "page.html", "cpu.pb.gz"] {
            let table = report(&[file, "--by=route", "--where=user=a*", "--match=main.burn"]);
            assert_eq!(
                [&table["rows"][0]["name"], &table["rows"][1]["name"]],
                ["/search", "/cart"],
                "{file}"
            );
        }
        let table = run(&mut stacktap(&["report", "recording.otlp", "--where=route=/cart"]));
        let total = Vec::from_iter(table.split_whitespace().skip(1).take(2)).join(" ");
        let mut page = Browser::start();
        page.open("page.html");
        assert_eq!(page.evaluate("document.getElementById('filter-label:route').selectedIndex"), 0);
        page.select("[id='filter-label:route']", "/cart");
        assert!(page.text("#summary").starts_with(&total), "{}, not {total}", page.text("#summary"));
        page.open("page.html#label:route=/cart&search=burn");
        assert!(page.text("#summary").starts_with(&total));
    });
}

#[test]
fn run_exports_only_the_labels_that_are_named_and_bounds_their_values() {
    alone(|| {
        let _program = Running::ready(&[&built("rig/gowaits"), "labels"]);
        let profile = |keys: &str, count: u64| {
            let (collector, pyroscope) = (Collector::start(), Pyroscope::start(&[]));
            let exporters = [
                ("otlp_grpc", Agent::TO_COLLECTOR.into()),
                ("pyroscope", format!("endpoint: '{}'", pyroscope.http.endpoint)),
            ];
            Agent::configure_with(
                &format!("frequency: 499, collection_interval: 300ms, {keys}"),
                &exporters,
                "",
            );
            let agent = Agent::from_file();
            wait_until("there are samples", || collector.samples().within("main.burn").total() > count);
            let recording = agent.finish(collector);
            recording.assert_accounts_for_all("pyroscope");
            assert_eq!(recording.figure_of("pyroscope", "dropped"), 0);
            recording.samples.within("main.burn")
        };
        let values = |samples: &Samples, key| {
            BTreeSet::from_iter(
                samples
                    .iter()
                    .map(|sample| sample.attribute(key).to_owned())
                    .filter(|value| !value.is_empty()),
            )
        };
        let by_default = profile("", 300);
        assert!(["route", "user", "request"].iter().all(|key| values(&by_default, key).is_empty()));
        let named = profile("process: { labels: [route, 'req*'] }", 700);
        assert_eq!(Vec::from_iter(values(&named, "route")), ["/cart", "/search"]);
        assert!(values(&named, "user").is_empty() && values(&named, "request").contains("[other]"));
        assert_eq!(values(&named, "request").len(), 256 + 1);
    });
}

#[test]
fn a_thread_context_gives_its_attributes_also_to_a_thread_that_never_wakes() {
    alone(|| {
        let examples = repository().join("docs/examples");
        let (include, library) = (format!("-I{}", examples.display()), built("rig/otel_context.o"));
        compile(
            "waits/requests.c",
            "requests",
            &["-pthread", &include, &library, "-Wl,--export-dynamic-symbol=otel_thread_ctx_v1"],
        );
        let samples = record_for(&Running::ready(&["./requests"]), "1", &["cpu", "off_cpu"]);
        assert_three_quarters(&samples.of_event("cpu").within("burn"), "http.route");
        let expected = [("http.route", "/report"), ("tenant", "acme"), ("span_id", "0200000000000000")];
        let hanging = samples.within("hang");
        assert!(hanging.seconds() > 0.9);
        hanging.iter().for_each(|sample| sample.assert_attributes(&expected));
    });
}
