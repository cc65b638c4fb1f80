//! The agent's own metrics, as Prometheus text and over OTLP.

mod push;

use std::fmt::Write;

pub use push::{Pusher, Server};

#[derive(Clone)]
pub struct Metric {
    /// Without the `_total` that Prometheus adds to a counter.
    pub name: &'static str,
    pub help: &'static str,
    pub kind: Kind,
    pub points: Vec<Point>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Counter,
    Gauge,
}

#[derive(Clone)]
pub struct Point {
    pub labels: Vec<(&'static str, String)>,
    pub value: f64,
}

pub fn prometheus_text(metrics: &[Metric]) -> String {
    let mut text = String::new();
    for Metric { name, help, kind, points } in metrics {
        let (suffix, kind) = if *kind == Kind::Counter { ("_total", "counter") } else { ("", "gauge") };
        let _ = writeln!(text, "# HELP {name}{suffix} {help}\n# TYPE {name}{suffix} {kind}");
        for Point { labels, value } in points {
            let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            let pairs: Vec<_> =
                labels.iter().map(|(key, value)| format!("{key}=\"{}\"", escape(value))).collect();
            let labels = if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) };
            let _ = writeln!(text, "{name}{suffix}{labels} {value}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_stays_text() {
        let points = vec![Point { labels: vec![("id", "a\"} 1\n\\".into())], value: 2e10 }];
        assert_eq!(
            prometheus_text(&[Metric { name: "n", help: "Help.", kind: Kind::Counter, points }]),
            "# HELP n_total Help.\n# TYPE n_total counter\nn_total{id=\"a\\\"} 1\\n\\\\\"} 20000000000\n"
        );
    }
}
