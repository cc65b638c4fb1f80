/// Whose samples these are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Resource {
    /// The process name, for formats that have no attributes.
    pub name: String,
    /// Keys are unique, and follow OpenTelemetry's semantic conventions.
    pub attributes: Vec<Attribute>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attribute {
    pub key: String,
    pub value: Value,
    /// It tells the samples of one process apart, so a format that can do so keeps it with them.
    pub is_label: bool,
}

/// How the keys begin that say whose a sample is. The page's `dataset.js` has them too.
const RESERVED: [&str; 12] = [
    "container.",
    "deployment.",
    "docker.",
    "host.",
    "k8s.",
    "os.",
    "process.",
    "profile.",
    "service.",
    "stacktap.",
    "systemd.",
    "thread.",
];

/// Whether a process could pass for another with a label of this key.
pub fn is_reserved_key(key: &str) -> bool {
    RESERVED.iter().any(|start| key.starts_with(start))
        || ["", "process", "trace_id", "span_id"].contains(&key)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    Text(String),
    Integer(i64),
    /// The conventions want an array for `container.image.tags`.
    List(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Thread {
    pub id: u32,
    pub name: String,
}

impl Attribute {
    pub fn new(key: impl Into<String>, value: Value) -> Self {
        Self { key: key.into(), value, is_label: false }
    }

    pub fn text(key: impl Into<String>, value: impl Into<String>) -> Self {
        Self::new(key, Value::Text(value.into()))
    }

    pub fn label(key: impl Into<String>, value: impl Into<String>) -> Self {
        Self { is_label: true, ..Self::text(key, value) }
    }

    pub fn integer(key: impl Into<String>, value: impl Into<i64>) -> Self {
        Self::new(key, Value::Integer(value.into()))
    }
}

impl std::fmt::Display for Value {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Text(text) => out.write_str(text),
            Self::Integer(number) => number.fmt(out),
            Self::List(texts) => out.write_str(&texts.join(",")),
        }
    }
}

impl Resource {
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.attributes.iter().find(|attribute| attribute.key == key).map(|attribute| &attribute.value)
    }

    /// Adds the attribute unless its key is taken.
    pub fn insert(&mut self, attribute: Attribute) {
        if self.attributes.iter().all(|present| present.key != attribute.key) {
            self.attributes.push(attribute);
        }
    }
}

/// Turns a name from a profiled process into text that every backend accepts and that cannot
/// steer a terminal: invalid UTF-8 and control characters become U+FFFD.
pub fn clean_text(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    if bytes.iter().all(|byte| (b' '..=b'~').contains(byte)) {
        return text.into_owned();
    }
    text.replace(char::is_control, "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use super::clean_text;

    #[test]
    fn names_are_cleaned() {
        assert_eq!(clean_text("größe".as_bytes()), "größe");
        assert_eq!(clean_text(b"gr\xc3"), "gr\u{fffd}");
        assert_eq!(clean_text(b"a\nb\x1b[2J\xff"), "a\u{fffd}b\u{fffd}[2J\u{fffd}");
    }
}
