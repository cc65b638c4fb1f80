//! Every metric, with its name and its meaning. The names are stable.

use rustix::time::{ClockId, clock_gettime};
use stacktap_export::Delivery;
use stacktap_export::metrics::Kind::{Counter, Gauge};
use stacktap_export::metrics::{Kind, Metric, Point};
use stacktap_memory::Share;

use super::kernel_objects::Usage;
use crate::pipelines::Pipelines;
use crate::sampling::Sampling;

#[derive(Clone, Copy, Default)]
pub struct Reloads {
    pub succeeded: u64,
    pub failed: u64,
}

fn point(labels: &[(&'static str, &str)], value: u64) -> Point {
    Point { labels: labels.iter().map(|&(key, value)| (key, value.into())).collect(), value: value as f64 }
}

fn alone(value: u64) -> Vec<Point> {
    vec![point(&[], value)]
}

fn seconds(nanos: u64) -> Vec<Point> {
    vec![Point { labels: Vec::new(), value: nanos as f64 / 1e9 }]
}

fn by(key: &'static str, values: &[(&str, u64)]) -> Vec<Point> {
    values.iter().map(|&(label, value)| point(&[(key, label)], value)).collect()
}

fn metric(kind: Kind, name: &'static str, help: &'static str, points: Vec<Point>) -> Metric {
    Metric { name, help, kind, points }
}

pub fn metrics(
    sampling: &Sampling,
    pipelines: &Pipelines,
    reloads: Reloads,
    ebpf: &Usage,
    counts_run_time: bool,
) -> Vec<Metric> {
    let parts = [
        of_sampler(sampling),
        of_limits(sampling),
        of_exporters(&pipelines.deliveries()),
        of_agent(reloads, ebpf, counts_run_time),
    ];
    parts.into_iter().flatten().collect()
}

fn of_sampler(sampling: &Sampling) -> Vec<Metric> {
    let totals = sampling.statistics();
    let dropped = [
        ("excluded", totals.excluded),
        ("undecided", totals.dropped_undecided),
        ("ring_full", totals.dropped_ring_full),
        ("backlog", totals.dropped_backlog),
        ("overlap", sampling.overlapping),
    ];
    let truncated = totals.truncated.iter().map(|((language, reason), &count)| {
        let runtime = language.unwrap_or("native");
        point(&[("runtime", runtime), ("reason", &reason.replace([' ', '-'], "_"))], count)
    });
    let sizes = [
        ("symbols", totals.symbol_table_bytes),
        ("unwind_tables", totals.unwind_table_bytes),
        ("script_names", totals.script_name_bytes),
        ("processes", totals.process_table_bytes),
    ];
    let skipped = [
        ("every", totals.skipped_by_every),
        ("rate_limit", totals.skipped_by_rate_limit),
        ("cpu_limit", totals.skipped_by_cpu_limit),
        ("collision", totals.lost_to_collisions),
        ("untracked", totals.untracked_blocks),
    ];
    let hits = [("symbols", totals.symbol_table_hits)];
    let misses = [("symbols", totals.symbol_tables_built), ("unwind_tables", totals.missed)];
    vec![
        metric(Counter, "stacktap_samples_taken", "Samples taken in the kernel.", alone(totals.taken)),
        metric(
            Counter,
            "stacktap_samples_reported",
            "Samples handed to the pipelines.",
            alone(totals.reported),
        ),
        metric(
            Counter,
            "stacktap_samples_dropped",
            "Samples that reached no pipeline.",
            by("reason", &dropped),
        ),
        metric(
            Counter,
            "stacktap_events_skipped",
            "Occurrences that became no sample.",
            by("reason", &skipped),
        ),
        metric(Counter, "stacktap_stacks_cut", "Stacks that end before their root.", truncated.collect()),
        metric(Gauge, "stacktap_cache_size_bytes", "What each cache holds.", by("cache", &sizes)),
        metric(Counter, "stacktap_cache_hits", "Look-ups that a cache answered.", by("cache", &hits)),
        metric(
            Counter,
            "stacktap_cache_misses",
            "Look-ups that a cache could not answer.",
            by("cache", &misses),
        ),
    ]
}

fn of_limits(sampling: &Sampling) -> Vec<Metric> {
    let (totals, mut metrics) = (sampling.statistics(), Vec::new());
    if let Some(limit) = stacktap_memory::limit() {
        let sheddings: Vec<_> = Share::ALL.iter().map(|share| (share.name(), share.sheddings())).collect();
        let used = stacktap_memory::used_bytes();
        metrics.extend([
            metric(Gauge, "stacktap_memory_limit_bytes", "The limit in force.", alone(limit as u64)),
            metric(Gauge, "stacktap_memory_used_bytes", "What counts against it.", alone(used as u64)),
            metric(
                Counter,
                "stacktap_memory_sheddings",
                "Times that a share was full.",
                by("share", &sheddings),
            ),
        ]);
    }
    if totals.ebpf_nanos > 0 {
        metrics.extend([
            metric(
                Gauge,
                "stacktap_cpu_limit_slowdown",
                "What the rate is divided by.",
                alone(totals.slowdown),
            ),
            metric(
                Counter,
                "stacktap_cpu_limit_ebpf_seconds",
                "Time in eBPF that counts against the limit.",
                seconds(totals.ebpf_nanos),
            ),
        ]);
    }
    metrics
}

fn of_exporters(deliveries: &[(&str, Delivery)]) -> Vec<Metric> {
    let each = |kind, name, help, value: fn(&Delivery) -> u64| {
        metric(
            kind,
            name,
            help,
            deliveries.iter().map(|(id, all)| point(&[("exporter", id)], value(all))).collect(),
        )
    };
    let dropped = deliveries.iter().flat_map(|(id, all)| {
        all.dropped_by_reason()
            .map(move |(reason, samples)| point(&[("exporter", id), ("reason", reason)], samples))
    });
    let sizes = deliveries.iter().flat_map(|(id, all)| {
        [("memory", all.memory_bytes), ("disk", all.disk_bytes)]
            .map(|(place, bytes)| point(&[("exporter", id), ("place", place)], bytes))
    });
    vec![
        each(Counter, "stacktap_exporter_samples_received", "Samples of its pipelines.", |all| all.received),
        each(Counter, "stacktap_exporter_samples_recovered", "Samples found on disk.", |all| all.recovered),
        each(Counter, "stacktap_exporter_samples_exported", "Samples that were accepted.", |all| {
            all.exported
        }),
        metric(
            Counter,
            "stacktap_exporter_samples_dropped",
            "Samples that were given up.",
            dropped.collect(),
        ),
        each(Gauge, "stacktap_exporter_queue_samples", "Samples waiting or in flight.", |all| all.queued),
        each(Gauge, "stacktap_exporter_queue_requests", "Requests waiting or in flight.", |all| {
            all.queued_requests
        }),
        metric(Gauge, "stacktap_exporter_queue_size_bytes", "What the queue takes.", sizes.collect()),
        each(Counter, "stacktap_exporter_failed_attempts", "Attempts that failed.", |all| {
            all.failed_attempts
        }),
    ]
}

fn of_agent(reloads: Reloads, ebpf: &Usage, counts_run_time: bool) -> Vec<Metric> {
    let cpu = clock_gettime(ClockId::ProcessCPUTime);
    let cpu_nanos = (cpu.tv_sec * 1_000_000_000 + cpu.tv_nsec) as u64;
    let pages = std::fs::read_to_string("/proc/self/statm")
        .ok()
        .and_then(|text| text.split(' ').nth(1)?.parse().ok());
    let resident = pages.map_or_else(Vec::new, |pages: u64| alone(pages * rustix::param::page_size() as u64));
    let reloads = [("success", reloads.succeeded), ("failure", reloads.failed)];
    let mut metrics = vec![
        metric(Counter, "stacktap_reloads", "Reloads of the configuration.", by("result", &reloads)),
        metric(Counter, "stacktap_cpu_seconds", "The agent's CPU time, without eBPF.", seconds(cpu_nanos)),
        metric(Gauge, "stacktap_resident_memory_bytes", "The agent's resident set.", resident),
        metric(Gauge, "stacktap_ebpf_map_memory_bytes", "What its eBPF maps take.", alone(ebpf.map_bytes)),
        metric(
            Counter,
            "stacktap_log_lines_dropped",
            "Lines that standard error did not take.",
            alone(crate::standard_error::dropped_lines()),
        ),
    ];
    if counts_run_time {
        metrics.extend([
            metric(
                Counter,
                "stacktap_ebpf_run_seconds",
                "Time in its eBPF programs.",
                seconds(ebpf.run_nanos),
            ),
            metric(Counter, "stacktap_ebpf_runs", "Runs of its eBPF programs.", alone(ebpf.runs)),
        ]);
    }
    metrics
}
