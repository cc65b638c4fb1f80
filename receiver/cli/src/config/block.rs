//! The `stacktap` block alone, as a Collector hands it over.

use std::time::Duration;

use serde_json::{Value, json};
use stacktap_sampler::MemoryLimit;

use super::mistake::Mistake;
use super::{Config, ExporterConfig};
use crate::UsageError;

impl Config {
    /// `block` is JSON, in which the Collector has already replaced `${…}`.
    pub fn from_block(block: &str, socket: &str) -> Result<Self, UsageError> {
        let block: Value = serde_json::from_str(block)
            .map_err(|error| UsageError(format!("expected the `stacktap` block as JSON: {error}")))?;
        // A slow pipeline only applies back-pressure, so the timeout is long. A request that timed out and
        // was sent again would arrive twice.
        let exporter = json!({
            "endpoint": format!("unix://{socket}"),
            "tls": { "insecure": true },
            "compression": "none",
            "timeout": "1h",
        });
        let mut file = json!({
            "receivers": { "stacktap": block },
            "exporters": { "otlp_grpc/collector": exporter },
            "service": {
                "pipelines": { "profiles": { "receivers": ["stacktap"], "exporters": ["otlp_grpc/collector"] } },
            },
        });
        escape_dollars(&mut file);
        let text = format!("{file:#}");
        let mut config =
            Self::from_bytes(text.as_bytes(), &|_| None).map_err(|mistake| by_key(&text, mistake))?;
        // The Collector is in the same cgroup, and its memory keeps growing after the agent has started.
        if config.sampler.limits.memory == MemoryLimit::OfCgroup {
            config.sampler.limits.memory = MemoryLimit::PartOfCgroup;
        }
        for (_, exporter) in &mut config.exporters {
            // Requests are not delayed: a crash would lose them, and no other agent shares this server.
            if let ExporterConfig::Queued(options) = exporter {
                options.interval = Duration::ZERO;
            }
        }
        Ok(config)
    }
}

fn escape_dollars(value: &mut Value) {
    match value {
        Value::String(text) => *text = text.replace('$', "$$"),
        Value::Array(items) => items.iter_mut().for_each(escape_dollars),
        Value::Object(keys) => keys.values_mut().for_each(escape_dollars),
        _ => {}
    }
}

/// Reports a mistake by the keys that lead to it. The user has never seen `text`, so its line numbers would
/// mean nothing.
fn by_key(text: &str, mistake: Mistake) -> UsageError {
    let (line, message) = (mistake.location().line, mistake.to_string());
    let mut around: Vec<(usize, Option<&str>)> = Vec::new();
    for line in text.lines().take(line as usize) {
        let content = line.trim_start();
        let indent = line.len() - content.len();
        around.retain(|&(outer, _)| outer < indent);
        around.push((indent, content.strip_prefix('"').and_then(|rest| Some(rest.split_once("\": ")?.0))));
    }
    let keys: Vec<_> = around.into_iter().filter_map(|(_, key)| key).collect();
    UsageError(match &keys[..] {
        ["receivers", "stacktap", inner @ ..] if !inner.is_empty() => {
            format!("{}: {message}", inner.join("."))
        }
        _ => message,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_mistake_is_placed_by_its_keys() {
        assert!(["null", "{}"].iter().all(|block| Config::from_block(block, "/s").is_ok()));
        for (block, start) in [
            (r#"{"frequenzy":19}"#, "frequenzy: unknown key `frequenzy`, expected one of `frequency`"),
            (
                r#"{"events":["cpu"],"stacks":{"kernel":true,"user":3}}"#,
                "stacks.user: expected `true` or `false`",
            ),
            (r#"{"events":["cpu","cpv"]}"#, "events: "),
            ("{", "expected the `stacktap` block as JSON"),
        ] {
            let message = Config::from_block(block, "/s").err().unwrap().0;
            assert!(message.starts_with(start), "{message}");
        }
    }

    proptest! {
        #![proptest_config(crate::config::tests::seeded())]

        #[test]
        fn text_is_not_expanded_a_second_time(name in r#"n[$}{:A"\\#é\n -]{0,20}"#) {
            let block = json!({ "kubernetes": { "node_name": name } }).to_string();
            let config = Config::from_block(&block, "/s").unwrap();
            prop_assert_eq!(config.sampler.discovery.kubernetes.unwrap().node_name, Some(name));
        }
    }
}
