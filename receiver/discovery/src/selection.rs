//! Which labels, annotations and variables are kept. The rest are never stored.

use std::collections::BTreeMap;
use std::sync::Arc;

use stacktap_model::clean_text;
use wildmatch::WildMatch;

/// Pyroscope refuses a longer label value.
const MAX_VALUE_BYTES: usize = 2048;
const MAX_PAIRS: usize = 64;

pub(crate) struct Selection {
    /// What turns a key into an attribute's name, such as `container.label.`.
    prefix: &'static str,
    exported: Vec<WildMatch>,
    /// Keys that stacktap itself or a target rule reads.
    consulted: Arc<[String]>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Pairs {
    list: Box<[(Box<str>, Box<str>)]>,
    /// The consulted keys of the selection that kept these pairs.
    consulted: Arc<[String]>,
}

/// Cleans and truncates text from a process or an API, so that it can be exported.
pub(crate) fn bounded(text: impl AsRef<[u8]>) -> Box<str> {
    let bytes = text.as_ref();
    let mut text = clean_text(&bytes[..bytes.len().min(2 * MAX_VALUE_BYTES)]);
    text.truncate(text.floor_char_boundary(MAX_VALUE_BYTES));
    text.into()
}

impl Selection {
    /// `rule_keys` are the names of all the attributes in the target rules.
    pub fn new(prefix: &'static str, exported: &[String], built_in: &[&str], rule_keys: &[&str]) -> Self {
        let consulted =
            rule_keys.iter().filter_map(|key| key.strip_prefix(prefix)).chain(built_in.iter().copied());
        Self {
            prefix,
            exported: exported.iter().map(|glob| WildMatch::new(glob)).collect(),
            consulted: consulted.map(String::from).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.exported.is_empty() && self.consulted.is_empty()
    }

    fn is_exported(&self, key: &str) -> bool {
        self.exported.iter().any(|glob| glob.matches(key))
    }

    pub fn keep<K: AsRef<str>, V: AsRef<[u8]>>(&self, pairs: impl IntoIterator<Item = (K, V)>) -> Pairs {
        // Sorted, so that the order of the input cannot make two equal resources differ.
        let (mut consulted, mut exported) = (BTreeMap::new(), BTreeMap::new());
        for (key, value) in pairs {
            let key = key.as_ref();
            let kept = if self.consulted.iter().any(|known| known == key) {
                &mut consulted
            } else if self.is_exported(key) {
                &mut exported
            } else {
                continue;
            };
            // The first of a repeated variable is the one that counts.
            kept.entry(bounded(key)).or_insert_with(|| bounded(value));
            if exported.len() > MAX_PAIRS {
                exported.pop_last();
            }
        }
        exported.append(&mut consulted);
        Pairs { list: exported.into_iter().collect(), consulted: Arc::clone(&self.consulted) }
    }

    /// Whether `pairs` were selected with every key that this selection consults. If not, a missing key may
    /// only have been discarded.
    pub fn has_kept(&self, pairs: &Pairs) -> bool {
        self.consulted.iter().all(|key| pairs.consulted.contains(key))
    }

    /// Each pair as an attribute's name and value, and whether it was chosen for export.
    pub fn attributes<'a>(&'a self, pairs: &'a Pairs) -> impl Iterator<Item = (String, &'a str, bool)> {
        pairs
            .list
            .iter()
            .map(|(key, value)| (format!("{}{key}", self.prefix), &**value, self.is_exported(key)))
    }
}

impl Pairs {
    /// An empty value counts as none.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.list
            .iter()
            .find(|(known, value)| **known == *key && !value.is_empty())
            .map(|(_, value)| &**value)
    }

    pub fn opts_out(&self) -> bool {
        self.get(crate::OPT_OUT_KEY).is_some_and(|value| value.eq_ignore_ascii_case("false"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_pairs_are_kept_in_any_order_and_the_first_of_two_counts() {
        let selection = Selection::new("", &["*".into()], &[], &[]);
        let pairs = || (0..2 * MAX_PAIRS).map(|number| (number.to_string(), "x"));
        let kept = selection.keep(pairs());
        assert_eq!(kept.list.len(), MAX_PAIRS);
        assert_eq!(kept, selection.keep(pairs().rev()));
        assert_eq!(selection.keep([("A", "2"), ("A", "1")]).get("A"), Some("2"));
    }
}
