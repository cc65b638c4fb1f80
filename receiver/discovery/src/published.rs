//! What is kept of the resource that a process has published in its OpenTelemetry process context.

use crate::selection::bounded;

/// Only the keys that identify the service are kept. The agent knows the host and the container better, and
/// other keys may hold secrets.
const KEYS: [&str; 5] = [
    "service.name",
    "service.namespace",
    "service.version",
    "service.instance.id",
    "deployment.environment.name",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Published([Option<Box<str>>; KEYS.len()]);

impl Published {
    pub fn new(attributes: &[(String, String)]) -> Self {
        // An SDK that was given no name makes up one like this, which says less than the container's name
        // does.
        let says_nothing = |key: &str, value: &str| {
            value.is_empty() || (key == KEYS[0] && value.starts_with("unknown_service"))
        };
        Self(KEYS.map(|wanted| {
            let found = attributes.iter().rfind(|(key, value)| key == wanted && !says_nothing(key, value));
            found.map(|(_, value)| bounded(value))
        }))
    }

    pub(crate) fn get(&self, key: &str) -> Option<&str> {
        self.0[KEYS.iter().position(|&known| known == key)?].as_deref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_names_a_service_is_kept() {
        let pairs = [("service.name", "unknown_service:java"), ("service.version", "1\n"), ("token", "x")];
        let published = Published::new(&pairs.map(|(key, value)| (key.into(), value.into())));
        assert_eq!(pairs.map(|(key, _)| published.get(key)), [None, Some("1\u{fffd}"), None]);
    }
}
