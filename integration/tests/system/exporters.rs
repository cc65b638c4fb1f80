//! Each exporter and each way to reach a server.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;
use std::{fs, io, thread};

use stacktap_integration::mock::{Mock, Received, Reply};
use stacktap_integration::*;

use crate::delivery::{BRISK, EAGER, wait_for_metric};
use crate::export::{make_certificate, spinner};

/// Checks that the Collector has a copy of every sample from each of these exporters.
fn assert_all_deliver(collector: Collector, exporters: &[(&str, String)], variables: &[(&str, &str)]) {
    Agent::configure_with(BRISK, exporters, "");
    let agent = Agent::launch(stacktap(&["run", "--config=stacktap.yaml"]).envs(variables.iter().copied()));
    wait_until("some samples were taken", || {
        telemetry::Metrics::scrape().sum("samples_reported_total", "") > 100.0
    });
    let (recording, samples) = (agent.figures(), collector.finish());
    assert_eq!(samples.len() as u64, recording.figure("taken") * exporters.len() as u64, "{}", recording.log);
    samples.of("spin").assert_share(0.8, "in c", |sample| sample.frame("c").is_some());
}

#[test]
fn both_protocols_reach_the_collector_with_each_compression_and_over_a_socket() {
    isolated(|| {
        let _spin = spinner();
        let collector = Collector::start_as(
            "otlp: { protocols: { grpc: { endpoint: '127.0.0.1:4317' }, http: { endpoint: '127.0.0.1:4318' } } }, \
             otlp/socket: { protocols: { grpc: { endpoint: /run/otlp.sock, transport: unix } } }",
            "profiles: { receivers: [otlp, otlp/socket], exporters: [file] }",
        );
        let packed = |port, how| format!("endpoint: 'http://127.0.0.1:{port}/', compression: {how}");
        let exporters = [
            ("otlp_grpc/gzip", packed(4317, "gzip")),
            ("otlp_grpc/zstd", packed(4317, "zstd")),
            ("otlp_grpc/none", packed(4317, "none")),
            ("otlp_grpc/socket", "endpoint: 'unix:///run/otlp.sock', tls: { insecure: true }".into()),
            ("otlp_http/gzip", packed(4318, "gzip")),
            ("otlp_http/zstd", packed(4318, "zstd")),
            ("otlp_http/none", packed(4318, "none")),
            ("otlp_http/url", "profiles_endpoint: 'http://localhost:4318/v1development/profiles'".into()),
        ];
        // Loopback is never proxied.
        assert_all_deliver(collector, &exporters, &[("ALL_PROXY", "http://127.0.0.1:1")]);
    });
}

/// The Collector takes any compression, so it cannot show which was used.
#[test]
fn both_protocols_use_the_compression_that_is_asked_for() {
    isolated(|| {
        let _spin = spinner();
        let (mut exporters, mut servers) = (Vec::new(), Vec::new());
        for (kind, header) in [("otlp_grpc", "grpc-encoding"), ("otlp_http", "content-encoding")] {
            for how in ["gzip", "zstd", "none"] {
                let mock = Mock::start(kind == "otlp_grpc", |_, _| Reply::default());
                let keys = format!("endpoint: '{}', compression: {how}", mock.endpoint);
                exporters.push((format!("{kind}/{how}"), keys));
                servers.push((mock, header, how));
            }
        }
        Agent::configure_with(BRISK, &exporters, "");
        let _agent = Agent::from_file();
        for (mock, header, how) in servers {
            wait_until("a request arrives", || !mock.received().is_empty());
            let headers = mock.received().remove(0).headers;
            let used = headers.get(header).map_or("none", |value| value.to_str().unwrap());
            assert_eq!(used, how, "{header}");
        }
    });
}

/// A proxy that takes `CONNECT` to a port on loopback, whatever the host. It reports each request's head.
fn tunnelling_proxy() -> (String, mpsc::Receiver<String>) {
    let (listener, (heads, seen)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let url = format!("http://me:secret@{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let head: Vec<_> = BufReader::new(&client)
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect();
            let port: u16 = head[0].split([':', ' ']).nth(2).unwrap().parse().unwrap();
            let server = TcpStream::connect(("127.0.0.1", port)).unwrap();
            heads.send(head.join("\n")).unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            for (from, to) in [(&client, &server), (&server, &client)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                thread::spawn(move || {
                    io::copy(&mut from, &mut to).and_then(|_| to.shutdown(std::net::Shutdown::Write))
                });
            }
        }
    });
    (url, seen)
}

#[test]
fn both_protocols_reach_the_collector_with_mutual_tls_also_through_a_proxy() {
    isolated(|| {
        let (_spin, (proxy, heads)) = (spinner(), tunnelling_proxy());
        ["", "client-"].into_iter().for_each(make_certificate);
        let server = ", tls: { cert_file: cert.pem, key_file: key.pem, client_ca_file: client-cert.pem }";
        let keys = |host: &str, tls: &str| {
            format!(
                "endpoint: 'https://{host}', tls: {{ cert_file: client-cert.pem, key_file: client-key.pem, {tls} }}"
            )
        };
        let exporters = [
            ("otlp_grpc", keys("127.0.0.1:4317", "ca_file: cert.pem, min_version: 1.3")),
            ("otlp_http", keys("127.0.0.1:4318", "ca_pem: '${env:AUTHORITY}', max_version: 1.2")),
            (
                "otlp_grpc/named",
                keys("localhost:4317", "ca_file: cert.pem, server_name_override: collector.test"),
            ),
            ("otlp_http/trusting", keys("localhost:4318", "insecure_skip_verify: true")),
            ("otlp_grpc/proxied", keys("collector.test:4317", "ca_file: cert.pem")),
            ("otlp_http/proxied", keys("collector.test:4318", "ca_file: cert.pem")),
        ];
        let variables = [("HTTPS_PROXY", &*proxy), ("AUTHORITY", &fs::read_to_string("cert.pem").unwrap())];
        assert_all_deliver(Collector::start_with(server, "profiles"), &exporters, &variables);
        let heads: Vec<_> = heads.try_iter().collect();
        assert!(
            heads.len() == 2 && heads.iter().all(|head| head.contains("Basic bWU6c2VjcmV0")),
            "{heads:?}"
        );
    });
}

/// A gzipped pprof, as Go's pprof prints it.
fn read_pprof(packed: &[u8]) -> String {
    fs::write("upload.pb.gz", packed).unwrap();
    shell("pprof -raw -symbolize=none upload.pb.gz")
}

#[test]
fn pyroscope_and_coroot_get_a_profile_for_each_service_though_one_is_refused() {
    isolated(|| {
        workloads::compile("spin.c", "spin", &[]);
        let serve = |name| Running::start(command(&["./spin", "600000"]).env("OTEL_SERVICE_NAME", name));
        let _services = ["bad-service", "good&service"].map(serve);
        let mentions = |request: &Received, word: &str| {
            request.target.contains(word)
                || request.body.windows(word.len()).any(|part| part == word.as_bytes())
        };
        let refuse_one = move |_, request: &Received| {
            Reply::status(if mentions(request, "bad-service") { 503 } else { 0 }, &[])
        };
        let (pyroscope, coroot) = (Mock::start(false, refuse_one), Mock::start(false, refuse_one));
        let login = "tenant_id: team-a, basic_auth: { username: me, password: secret }";
        let exporters = [
            ("pyroscope", format!("endpoint: '{}/base/', {login}, {EAGER}", pyroscope.endpoint)),
            ("coroot", format!("endpoint: 'http://coroot.test', api_key: my-key, {EAGER}")),
        ];
        Agent::configure_with(BRISK, &exporters, "");
        let agent =
            Agent::launch(stacktap(&["run", "--config=stacktap.yaml"]).env("HTTP_PROXY", &coroot.endpoint));
        let good = |mock: &Mock| {
            mock.received().into_iter().filter(|request| mentions(request, "good")).collect::<Vec<_>>()
        };
        wait_until("the good service has had five uploads", || {
            good(&pyroscope).len().min(good(&coroot).len()) >= 5
        });
        let recording = agent.figures();
        for (id, _) in exporters {
            recording.assert_accounts_for_all(id);
            assert!(recording.figure_of(id, "dropped_shutdown") > 0);
        }

        let push = &good(&pyroscope)[2];
        assert_eq!(push.target, "/base/push.v1.PusherService/Push");
        let headers = ["content-type", "x-scope-orgid", "authorization"]
            .map(|name| push.headers[name].to_str().unwrap());
        assert_eq!(headers, ["application/proto", "team-a", "Basic bWU6c2VjcmV0"]);
        assert!(
            mentions(push, "__name__\x12\x0bprocess_cpu")
                && mentions(push, "service_name\x12\x0cgood&service")
        );
        let pprof = read_pprof(
            &push.body[push.body.windows(4).position(|start| start == b"\x1f\x8b\x08\0").unwrap()..],
        );
        assert!(
            pprof.contains("\ncpu/nanoseconds")
                && pprof.contains("process_name:[spin]")
                && pprof.contains(" main "),
            "{pprof}"
        );

        let upload = &good(&coroot)[2];
        assert!(upload.target.starts_with("http://coroot.test/v1/profiles?"), "{}", upload.target);
        assert!(
            upload.target.ends_with("&service.name=good%26service") && upload.target.contains("host.name=")
        );
        assert_eq!(upload.headers["x-api-key"], "my-key");
        let pprof = read_pprof(&upload.body);
        assert!(pprof.contains("\nebpf:cpu:nanoseconds/nanoseconds") && pprof.contains(" main "), "{pprof}");
    });
}

#[test]
fn files_in_each_format_hold_every_sample_across_rotations_and_a_full_disk() {
    isolated(|| {
        let _spin = spinner();
        shell("mkdir out && mount -t tmpfs -o size=4m none out && fallocate -l 4M out/ballast");
        let exporters = [
            ("file/otlp", "path: out/p.otlp, rotation: { max_age: 300ms, max_backups: 9999 }"),
            ("file/pprof", "path: out/p.pb.gz, rotation: { max_backups: 9999 }"),
            ("file/folded", "path: out/p.txt, format: folded"),
        ];
        Agent::configure_with(BRISK, &exporters, "");
        let mut agent = Agent::from_file();
        agent.0.wait_for_output("No space left on device");
        fs::remove_file("out/ballast").unwrap();
        wait_until("a file has been rotated", || fs::exists("out/p-000002.otlp").unwrap());
        let taken = agent.figures().figure("taken");

        let requests = shell("ls out/*.otlp").lines().flat_map(Collector::requests_in).collect::<Vec<_>>();
        let folded = shell("awk '{ sum += $NF } END { print sum }' out/p.txt");
        let pprof =
            shell("pprof -top -sample_index=samples out/*.pb.gz | sed -n 's/.* of \\([0-9]*\\) total/\\1/p'");
        assert_eq!(requests.iter().map(|samples| samples.len() as u64).sum::<u64>(), taken);
        assert_eq!([folded, pprof].map(|sum| sum.trim().parse::<u64>().unwrap()), [taken; 2]);

        shell("cat out/*.otlp >all.otlp");
        run(&mut stacktap(&["view", "all.otlp", "-o", "all.html"]));
    });
}

#[test]
fn a_budget_bounds_the_bytes_and_keeps_the_total() {
    use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceRequest as Request;

    isolated(|| {
        let (_spin, mock) = (spinner(), Mock::start(false, |_, _| Reply::default()));
        let keys = format!("endpoint: '{}', compression: none, max_bytes_per_interval: 3000", mock.endpoint);
        Agent::configure_with("frequency: 999, collection_interval: 1s", &[("otlp_http", keys)], "");
        let agent = Agent::from_file();
        wait_for_metric("otlp_http", "samples_received_total", 2000);
        let recording = agent.figures();
        recording.assert_accounts_for_all("otlp_http");
        assert!(recording.figure("dropped_thinned") > recording.figure("exported"), "{}", recording.log);

        let (mut total, mut weights) = (0, BTreeSet::new());
        for Received { body, .. } in mock.received() {
            assert!(body.len() <= 3000);
            let resources = <Request as prost::Message>::decode(&*body).unwrap().resource_profiles;
            for sample in resources
                .iter()
                .flat_map(|resource| &resource.scope_profiles[0].profiles)
                .flat_map(|profile| &profile.samples)
            {
                let weight =
                    sample.values.first().copied().unwrap_or(sample.timestamps_unix_nano.len() as i64);
                total += weight;
                weights.extend(sample.values.first().copied());
            }
        }
        // Each round of each batch errs by less than the weight that it gives.
        let slack = 2 * weights.last().unwrap() * mock.received().len() as i64;
        // The batch at the stop may have earned too few bytes for any request.
        let sent = recording.figure("exported") + recording.figure("dropped_thinned");
        assert!(sent >= 2000, "{}", recording.log);
        assert!((total - sent as i64).abs() <= slack, "{total}, {weights:?}:\n{}", recording.log);
    });
}

#[test]
fn every_example_is_valid_to_the_program_that_it_is_for() {
    let examples = fs::read_dir(repository().join("otel-config")).unwrap().map(|entry| entry.unwrap().path());
    let examples = examples.filter(|path| !path.ends_with("builder-manifest.yaml"));
    let (ours, collectors): (Vec<_>, Vec<_>) =
        examples.partition(|path| path.file_name().unwrap().to_string_lossy().starts_with("stacktap"));
    assert!(ours.len() >= 2 && !collectors.is_empty());
    for path in ours {
        run(stacktap(&["validate", "--config"]).arg(path));
    }
    for path in collectors {
        let gate = "--feature-gates=+service.profilesSupport";
        let mut validate = command(&[&built("release/otelcol-stacktap"), "validate", gate, "--config"]);
        run(validate.arg(path).env("PATH", built("release/stacktap").trim_end_matches("stacktap")));
    }
}
