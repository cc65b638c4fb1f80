//! Takes a list of pods apart as it arrives, so that it is never in memory as a whole.
//!
//! This only finds where each pod ends, and serde_json parses the pod. serde_json's own streaming reader
//! blocks its thread while it waits for bytes, and puts no limit on the size of one value.

use kube::core::ListMeta;
use serde::Deserialize;

use super::{Failure, wire};

/// etcd stores at most 1.5 MiB, which JSON's escapes can make six times as long.
const MAX_POD_BYTES: usize = 16 << 20;
/// The nesting depth of the pods: they are in an array, which is in an object.
const ITEM_DEPTH: usize = 2;

#[derive(Default)]
pub(super) struct ListReader {
    /// The list without its items.
    envelope: Vec<u8>,
    item: Vec<u8>,
    depth: usize,
    is_in_array: bool,
    is_in_string: bool,
    is_escaped: bool,
}

impl ListReader {
    /// Calls `add` with each pod that ends in these bytes.
    pub fn read(&mut self, bytes: &[u8], mut add: impl FnMut(wire::Pod)) -> Result<(), Failure> {
        for &byte in bytes {
            let before = self.depth;
            self.scan(byte);
            if self.is_in_array && before.max(self.depth) > ITEM_DEPTH {
                self.item.push(byte);
                if self.depth == ITEM_DEPTH {
                    add(serde_json::from_slice(&self.item)?);
                    self.item.clear();
                }
            } else if !(self.is_in_array && self.depth == ITEM_DEPTH && byte == b',') {
                self.envelope.push(byte);
            }
            if self.item.len() + self.envelope.len() > MAX_POD_BYTES {
                return Err("its list has a pod of more than 16 MiB".into());
            }
        }
        Ok(())
    }

    fn scan(&mut self, byte: u8) {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'"' => self.is_in_string = !self.is_in_string,
            _ if self.is_in_string => self.is_escaped = byte == b'\\',
            b'{' | b'[' => {
                self.depth += 1;
                if self.depth == ITEM_DEPTH {
                    self.is_in_array = byte == b'[';
                }
            }
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }

    /// Returns the list's version. A truncated list is an error.
    pub fn finish(self) -> Result<String, Failure> {
        #[derive(Deserialize)]
        struct Envelope {
            metadata: ListMeta,
        }
        let Envelope { metadata } = serde_json::from_slice(&self.envelope)?;
        Ok(metadata.resource_version.ok_or("its list has no version")?)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    /// The pods' names, and the version.
    fn read(bytes: &[u8], chunk_bytes: usize) -> Result<(Vec<String>, String), Failure> {
        let (mut reader, mut names) = (ListReader::default(), Vec::new());
        for chunk in bytes.chunks(chunk_bytes) {
            reader.read(chunk, |pod| names.extend(pod.metadata.name))?;
        }
        Ok((names, reader.finish()?))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_whole_list_gives_its_pods_and_a_part_is_an_error(
            names in prop::collection::vec(r#"[\[\]{}"\\,:aé\n]{0,8}"#, 0..5),
            chunk_bytes in 1..200usize,
            is_pretty: bool,
            cut: prop::sample::Index,
        ) {
            let pod = |name| json!({ "metadata": { "name": name }, "spec": { "containers": [{}, {}] } });
            let items = Vec::from_iter(names.iter().map(pod));
            let list = json!({ "kind": "PodList", "items": items, "metadata": { "resourceVersion": "7", "x": [{}] } });
            let text = if is_pretty { format!("{list:#}") } else { list.to_string() };
            prop_assert_eq!(read(text.as_bytes(), chunk_bytes).unwrap(), (names, "7".into()));
            prop_assert!(read(&text.as_bytes()[..cut.index(text.len())], chunk_bytes).is_err());
        }
    }

    #[test]
    fn an_endless_pod_is_refused() {
        let endless = [br#"{"items":[{"a":""#, &vec![b'a'; MAX_POD_BYTES][..]].concat();
        assert!(read(&endless, 4096).unwrap_err().to_string().contains("more than 16 MiB"));
    }
}
