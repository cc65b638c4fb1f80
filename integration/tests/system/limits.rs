//! `memory_limit` and `cpu_limit`.

use std::os::unix::process::ExitStatusExt;

use stacktap_integration::telemetry::Metrics;
use stacktap_integration::workloads::compile;
use stacktap_integration::*;

const LIMIT_BYTES: u64 = 48 << 20;

/// The agent in a cgroup of the least size, with no backend, beside processes of many mappings and
/// stacks that never repeat.
fn start_under_load(cgroup: &Cgroups, settings: &str) -> (Agent, [Running; 2]) {
    compile("maze.c", "maze", &[]);
    compile("crowd.c", "crowd", &[]);
    let exporter = format!("{}, retry_on_failure: {{ max_interval: 1s }}", Agent::TO_COLLECTOR);
    Agent::configure_with(
        &format!("frequency: 1999, collection_interval: 1s, {settings}"),
        &[("otlp_grpc", exporter)],
        "",
    );
    let agent = Agent::launch(
        &mut cgroup.command("", &[&built("release/stacktap"), "run", "--config", "stacktap.yaml"]),
    );
    let crowds = "for n in $(seq 400); do ./crowd 300 file wait <&0 & sleep 0.01; done; wait";
    (agent, [&["./maze"][..], &["bash", "-c", crowds]].map(|words| Running::start(&mut command(words))))
}

#[test]
fn in_a_small_cgroup_with_no_backend_it_sheds_says_so_and_lives() {
    alone(|| {
        let cgroup = Cgroups::with_memory(LIMIT_BYTES);
        let (mut agent, load) = start_under_load(&cgroup, "");
        wait_until("the queue and the process table have been cut back again and again", || {
            assert!(agent.0.is_alive(), "{}", agent.0.output());
            let metrics = Metrics::scrape();
            assert_eq!(metrics.sum("memory_limit_bytes", ""), LIMIT_BYTES as f64);
            assert!(metrics.sum("memory_used_bytes", "") < LIMIT_BYTES as f64, "{metrics:?}");
            let sheddings = |share| metrics.sum("memory_sheddings_total", share);
            sheddings("queues") >= 10.0 && sheddings("processes") >= 2.0
        });

        let collector = Collector::start();
        wait_until("export resumes", || Metrics::scrape().of("otlp_grpc", "samples_exported_total") > 0);
        drop(load);
        let recording = agent.figures();
        for words in ["for queues, so the oldest", "for processes, so idle"] {
            assert!(recording.log.contains(words), "{}", recording.log);
        }
        let [exported, dropped] = ["exported", "dropped"].map(|name| recording.figure_of("otlp_grpc", name));
        assert_eq!(recording.figure("reported"), exported + dropped, "{}", recording.log);
        collector.finish().of("maze").assert_share(0.99, "whole and named", |sample| {
            sample.is_whole() && sample.frame("main").is_some()
        });
    });
}

#[test]
fn a_reload_that_does_not_fit_is_refused_and_the_old_sampler_goes_on() {
    alone(|| {
        // Beside the agent's code and maps this is too little, whatever has just been shed.
        const LOWERED_BYTES: u64 = 40 << 20;
        let cgroup = Cgroups::with_memory(LIMIT_BYTES);
        let (agent, _load) = start_under_load(&cgroup, "");
        cgroup.limit_memory(LOWERED_BYTES);
        wait_until("the queue is full, under the new limit", || {
            let metrics = Metrics::scrape();
            metrics.sum("memory_limit_bytes", "") == LOWERED_BYTES as f64
                && metrics.sum("memory_sheddings_total", "queues") >= 10.0
        });
        Agent::configure("frequency: 99");
        agent.reload("leaves no room to load a second sampler");
        let taken = || Metrics::scrape().sum("samples_taken_total", "");
        let so_far = taken();
        wait_until("it has sampled on", || taken() > so_far);
        assert!(Metrics::scrape().sum("memory_used_bytes", "") < LOWERED_BYTES as f64);
        assert!(!agent.0.output().contains("sampling at 99 Hz"), "{}", agent.0.output());
    });
}

#[test]
fn a_reload_fits_in_the_least_limit_while_the_host_is_quiet() {
    alone(|| {
        let cgroup = Cgroups::with_memory(LIMIT_BYTES);
        Agent::configure("");
        let words = [&built("release/stacktap"), "run", "--config", "stacktap.yaml"];
        let (collector, mut agent) = (Collector::start(), Agent::launch(&mut cgroup.command("", &words)));
        Agent::configure("frequency: 99");
        agent.0.signal(rustix::process::Signal::HUP);
        agent.0.wait_for_output("sampling at 99 Hz");
        assert!(Metrics::scrape().sum("memory_used_bytes", "") < LIMIT_BYTES as f64);
        agent.stop();
        collector.finish();
    });
}

#[test]
#[ignore = "make test-all"]
fn without_its_limit_the_same_load_gets_it_killed() {
    alone(|| {
        let cgroup = Cgroups::with_memory(LIMIT_BYTES);
        let (mut agent, _load) = start_under_load(&cgroup, "memory_limit: none");
        assert_eq!(agent.0.wait().signal(), Some(libc::SIGKILL));
    });
}

#[test]
fn the_limit_follows_its_cgroup_and_leaves_most_of_a_shared_one_to_the_others() {
    isolated(|| {
        let cgroup = Cgroups::with_memory(256 << 20);
        let _small = Running::start(&mut cgroup.command("", &["sleep", "600"]));
        let _agent = Agent::launch(&mut cgroup.command("", &[&built("release/stacktap"), "run"]));
        let mebibytes = || Metrics::scrape().sum("memory_limit_bytes", "") as u64 >> 20;
        assert_eq!(mebibytes(), 256);

        let hoard = "import time; kept = b'x' * (32 << 20); time.sleep(600)";
        let _large = Running::start(&mut cgroup.command("below", &["python3", "-c", hoard]));
        cgroup.limit_memory(400 << 20);
        wait_until("it takes a quarter of the new limit", || mebibytes() == 100);
    });
}

#[test]
fn under_a_cpu_limit_there_are_fewer_samples_and_the_same_totals() {
    alone(|| {
        const CALLS: u64 = 1_000_000;
        compile("split.c", "split", &["-pthread"]);
        compile("calls.c", "calls", &[]);
        let receiver = "frequency: 4999, collection_interval: 1s, cpu_limit: 2%, \
                        events: [cpu, off_cpu, 'tracepoint:syscalls:sys_enter_getppid']";
        let mut accounted = 0.0;
        let recording = Agent::profile(receiver, || {
            accounted = shell("./split 3000").trim().parse::<f64>().unwrap() / 1e6;
            shell(&format!("./calls {CALLS} & sleep 1; wait"));
            assert!(Metrics::scrape().sum("cpu_limit_ebpf_seconds_total", "") > 0.0);
        });
        assert!(recording.log.contains("`cpu_limit` is reached"), "{}", recording.log);

        // `seconds` multiplies each count by the profile's period, as a backend does.
        let ticks = recording.samples.of("split").of_event("cpu");
        assert!((ticks.len() as f64) < 0.6 * 4999.0 * accounted, "{} samples", ticks.len());
        let calls = recording.samples.of("calls").of_event("tracepoint").total();
        let slept = recording.samples.of("sleep").of_event("off_cpu").within("[sleeping]").total();
        for (what, found, expected, margin) in [
            ("CPU time", ticks.seconds(), accounted, 0.05),
            ("sixty", ticks.within("sixty").seconds(), 0.6 * accounted, 0.08),
            ("calls", calls as f64, CALLS as f64, 0.1),
            ("sleep", slept as f64, 1e9, 0.1),
        ] {
            assert!(
                (found / expected - 1.0).abs() < margin,
                "{what}: {found}, not {expected}\n{}",
                recording.log
            );
        }
    });
}
