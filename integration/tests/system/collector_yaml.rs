//! A file as the Collector's users write it, in a running agent.

use std::fs;
use std::net::TcpStream;

use stacktap_integration::mock::{Mock, Reply};
use stacktap_integration::telemetry::get_from;
use stacktap_integration::*;

use crate::export::spinner;

#[test]
fn validate_refuses_only_the_misspelt_case() {
    let folder = repository().join("receiver/cli/tests/collector-yaml");
    let names = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let refused = names.filter(|name| name.ends_with(".yaml")).filter(|name| {
        let mut validate = stacktap(&["validate", "--config", name]);
        !validate.current_dir(&folder).env("EXPORTERS", "[otlp]").output().unwrap().status.success()
    });
    assert_eq!(refused.collect::<Vec<_>>(), ["mistake.yaml"]);
}

const CONFIG: &str = "
x-queue: &queue { enabled: true, storage: file_storage }
receivers:
  stacktap: { frequency: 199, collection_interval: 200ms }
processors:
  batch:
  memory_limiter: { limit_mib: 400 }
exporters:
  otlp:
    endpoint: dns:///${env:SERVER}
    tls: { insecure: true }
    headers: { authorization: 'Bearer ${file:token}' }
    sending_queue: *queue
  debug: { verbosity: VERBOSITY }
extensions:
  health_check: { path: PATH }
  file_storage: { directory: queue }
service:
  extensions: [health_check, file_storage]
  telemetry: { logs: { encoding: json } }
  pipelines:
    profiles: { receivers: [stacktap], processors: [memory_limiter, batch], exporters: '${env:EXPORTERS}' }
---
";

#[test]
fn the_collectors_settings_take_effect_and_follow_a_reload() {
    isolated(|| {
        let (_spin, server) = (spinner(), Mock::start(true, |_, _| Reply::default()));
        let configure = |token: &str, verbosity, path| {
            fs::write("token", format!("{token}\r\n")).unwrap();
            fs::write("stacktap.yaml", CONFIG.replace("VERBOSITY", verbosity).replace("PATH", path)).unwrap();
        };
        let wait_for_token = |token: &str| {
            wait_until(token, || {
                server
                    .received()
                    .iter()
                    .any(|call| call.headers["authorization"] == format!("Bearer {token}"))
            })
        };
        let health = |path| get_from("127.0.0.1:13133", path).0;

        configure("hunter2", "basic", "/");
        let variables =
            [("SERVER", server.endpoint.trim_start_matches("http://")), ("EXPORTERS", "[otlp, debug]")];
        let mut agent = Agent::launch(stacktap(&["run", "--config=stacktap.yaml"]).envs(variables));
        wait_for_token("hunter2");
        assert_eq!((health("/"), get_from("127.0.0.1:13133", "/metrics")), (200, (200, "ok\n".into())));
        assert_eq!(telemetry::Metrics::scrape().sum("memory_limit_bytes", ""), f64::from(400 << 20));
        assert!(fs::exists("queue/otlp").unwrap());
        agent.0.wait_for_output("whole stacks");
        let log = agent.0.output();
        assert!(log.matches("ignoring `batch`").count() == 1 && !log.contains("function"), "{log}");

        configure("hunter3", "detailed", "/health");
        agent.reload("reloaded");
        wait_for_token("hunter3");
        assert_eq!(["/health", "/", "/metrics"].map(health), [200, 404, 404]);
        agent.0.wait_for_output(r#"process.executable.name=\"spin\""#);

        Agent::configure_with("", &[("debug", "")], "telemetry: { logs: { encoding: json } }");
        agent.reload("reloaded");
        wait_until("the health check has closed", || TcpStream::connect("127.0.0.1:13133").is_err());
        let log = agent.stop();
        assert!(!log.contains("hunter") && log.lines().all(|line| line.starts_with('{')), "{log}");
    });
}
