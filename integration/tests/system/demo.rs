//! The images and the Compose demo, by the scripts that `make demo` runs.

use std::collections::BTreeSet;

use stacktap_integration::*;

const HOT_SPOTS: [(&str, &str); 4] = [
    ("orders", "drop_duplicates"),
    ("cart", "Shop::Cart#best_discount"),
    ("search", "main.matches"),
    ("thumbnails", "blur"),
];

fn script(name: &str, arguments: &[&str]) -> String {
    let mut script = Docker::tool(&[repository().join("scripts").join(name).to_str().unwrap()]);
    script.env("CERTIFICATES_IMAGE", Docker::CERTIFICATES_IMAGE);
    run(script
        .env("PYTHON_IMAGE", Docker::PYTHON_IMAGE)
        .env("RUBY_IMAGE", Docker::RUBY_IMAGE)
        .args(arguments))
}

#[test]
fn each_services_hot_function_reaches_the_collector_and_nothing_else_does() {
    isolated(|| {
        let docker = Docker::start();
        docker.import_certificates();
        docker.import_python();
        docker.import_ruby();
        shell(&format!("ln -s {} {} .", built("release/stacktap"), built("release/otelcol-stacktap")));
        script("build-images", &[".", shell("dpkg --print-architecture").trim()]);
        let printed = script("demo", &["up", &built("demo")]);

        docker.run("--name=outsider", "/spin 300");
        let is_complete = |samples: &Samples| {
            HOT_SPOTS
                .iter()
                .all(|(service, function)| samples.with("service.name", service).within(function).len() >= 10)
        };
        let received = || {
            docker.cli(&["cp", "stacktap-demo-collector-1:/profiles", "."]);
            Samples(
                Collector::requests_in("profiles/demo.otlp")
                    .into_iter()
                    .flat_map(|request| request.0)
                    .collect(),
            )
        };
        wait_until("every hot function has arrived", || {
            std::thread::sleep(std::time::Duration::from_millis(500));
            is_complete(&received())
        });
        let url = printed.lines().find_map(|line| line.strip_prefix("The viewer: ")).expect(&printed);
        let mut browser = Browser::start();
        browser.open(url);
        for (service, _) in HOT_SPOTS {
            wait_until(&format!("the viewer offers {service}"), || {
                let options =
                    "[...document.querySelectorAll('option')].map(option => option.textContent).join()";
                browser.evaluate(options).to_string().contains(service)
            });
        }

        let privileged =
            docker.cli(&["inspect", "--format={{.HostConfig.Privileged}}", "stacktap-demo-stacktap-1"]);
        assert_eq!(privileged, "false");
        docker.cli(&["stop", "stacktap-demo-stacktap-1"]);
        let samples = received();
        for (service, function) in HOT_SPOTS {
            let samples = samples.with("service.name", service);
            // How long the service took to start depends on the machine.
            let started = samples.within(function).iter().map(|sample| sample.unix_nanos).min().unwrap();
            samples
                .filter(|sample| sample.unix_nanos >= started)
                .assert_share(0.5, function, |sample| sample.frame(function).is_some() && sample.is_whole());
        }
        let projects =
            BTreeSet::from_iter(samples.iter().map(|sample| sample.attribute("docker.compose.project")));
        assert_eq!(projects, ["stacktap-demo"].into());

        script("demo", &["down"]);
        assert_eq!(docker.cli(&["ps", "--all", "--format={{.Names}}"]), "outsider");

        // The Collector's image, with the receiver at work in it.
        let example = repository().join("otel-config/collector-stacktap.yaml");
        let flags = "run --detach --name=both --network=none --read-only --tmpfs=/tmp --cap-drop=ALL --cap-add=SYS_ADMIN";
        let volume = format!("--volume={}:/etc/otelcol/config.yaml:ro", example.display());
        docker.cli(&Vec::from_iter(flags.split(' ').chain([&*volume, "otelcol-stacktap"])));
        let log = || run(&mut Docker::tool(&["sh", "-c", "docker logs both 2>&1"]));
        wait_until("it samples or fails", || {
            ["Everything is ready", "Error:"].iter().any(|end| log().contains(end))
        });
        assert!(log().contains("sampling at 19 Hz"), "{}", log());
    });
}

/// Their images cannot be had without a registry, so they do not run.
#[test]
fn the_grafana_profile_adds_two_services_and_a_valid_pipeline() {
    isolated(|| {
        let folder = repository().join("docker");
        let mut compose = Docker::tool(&["docker-compose", "config", "--format=json"]);
        let model = run(compose.current_dir(&folder).env("COMPOSE_PROFILES", "grafana"));
        let services = &serde_json::from_str::<serde_json::Value>(&model).unwrap()["services"];
        assert!(services["pyroscope"].is_object() && services["grafana"].is_object());
        let flags = services["collector"]["command"].as_array().unwrap().iter();
        let flags = Vec::from_iter(flags.map(|flag| flag.as_str().unwrap().replace("/etc/demo", "demo")));
        assert_eq!(flags.len(), 2);
        let validate =
            [&built("release/otelcol-stacktap"), "validate", "--feature-gates=+service.profilesSupport"];
        run(command(&validate).args(flags).current_dir(&folder));
    });
}
