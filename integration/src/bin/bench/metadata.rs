//! What containers and pods cost in memory.

use std::thread::sleep;
use std::time::Duration;

use stacktap_integration::workloads::compile;
use stacktap_integration::*;

use crate::contender::EXPORT_INTERVAL;
use crate::report::median;
use crate::usage;

const PODS: u32 = 250;
/// Enough to outlast the five minutes for which the table of unwind rows may grow.
const CONTAINERS: u32 = 3000;

/// The median over three export intervals, after three more for things to settle.
fn steady_memory(agent: &Agent) -> f64 {
    sleep(3 * EXPORT_INTERVAL);
    let reading = |_| {
        sleep(EXPORT_INTERVAL / 7);
        let (resident, maps) = usage::memory_mib(agent.0.pid());
        resident + maps
    };
    median((0..21).map(reading).collect())
}

fn start_agent(settings: &str) -> Agent {
    Agent::start(&format!("frequency: 99, collection_interval: {}s, {settings}", EXPORT_INTERVAL.as_secs()))
}

/// The same 250 busy processes twice: in no container with Kubernetes off, then each in a pod.
pub fn pods() -> String {
    compile("spin.c", "spin", &[]);
    let (cgroups, cluster) = (Cgroups::new(), Kubernetes::start());
    let labels: String =
        (0..10).map(|label| format!("example.invalid/label-{label}: value-{label}, ")).collect();
    let metadata = format!("labels: {{ {labels} }}, annotations: {{ notes: {} }}", "x".repeat(2000));
    let paths: Vec<_> = (0..PODS)
        .map(|number| {
            let (name, id) = (format!("service-{number}"), container_id(number));
            let uid = cluster.create_pod(&name, &metadata);
            cluster.report_container(&name, "containerStatuses", "app", &format!("containerd://{id}"));
            format!("kubepods/burstable/pod{uid}/{id}")
        })
        .collect();

    let measure = |settings: &str, path_of: &dyn Fn(&String) -> &str| {
        let collector = Collector::start();
        let agent = start_agent(&format!("kubernetes: {{ {settings} }}"));
        let _load: Vec<_> = paths
            .iter()
            .map(|path| Running::start(&mut cgroups.command(path_of(path), &["./spin", "1000000000"])))
            .collect();
        let memory = steady_memory(&agent);
        let samples = agent.finish(collector).samples;
        let pods: std::collections::BTreeSet<_> = samples
            .iter()
            .map(|sample| sample.attribute("k8s.pod.name"))
            .filter(|name| !name.is_empty())
            .collect();
        (memory, pods.len())
    };
    let (without, _) = measure("enabled: false", &|_| "plain");
    let (with, named) = measure(
        &format!("kubeconfig: {}, node_name: {}", Kubernetes::KUBECONFIG, Kubernetes::NODE),
        &|path| path,
    );
    format!(
        "{PODS} pods ({named} were sampled and named): {without:.1} MiB without, {with:.1} MiB with: {:+.1} MiB",
        with - without
    )
}

/// Real containers, each of which burns 30 ms and is removed.
pub fn churn() -> String {
    let (docker, collector) = (Docker::start(), Collector::start());
    let agent = start_agent("");
    let mut readings = Vec::new();
    for quarter in 1..=4 {
        std::thread::scope(|scope| {
            for _ in 0..5 {
                scope.spawn(|| (0..CONTAINERS / 20).for_each(|_| drop(docker.run("--rm", "/spin 30"))));
            }
        });
        sleep(Duration::from_secs(1));
        let (resident, maps) = usage::memory_mib(agent.0.pid());
        let (heap, count) = (usage::heap_mib(agent.0.pid()), quarter * CONTAINERS / 4);
        readings.push(format!("{:.1} MiB (heap {heap:.1}, maps {maps:.1}) after {count}", resident + maps));
    }
    let samples = agent.finish(collector).samples.of("spin");
    let named = 100.0 * samples.share(|sample| !sample.attribute("container.name").is_empty());
    format!(
        "Container churn ({named:.1}% of their samples have the container's name): {}",
        readings.join(", ")
    )
}
