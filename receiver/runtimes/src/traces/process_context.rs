//! OpenTelemetry's process context: a named mapping, whose header points to a protobuf message.

use std::io::BufRead;

use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value};
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;
use stacktap_ebpf::abi::MAX_LABEL_TEXT_BYTES;
use stacktap_model::clean_text;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Problem;
use crate::common::memory::Memory;
use stacktap_host::ProcessMemory;

const MAPPING_NAMES: [&str; 3] = ["/memfd:OTEL_CTX", "[anon_shmem:OTEL_CTX]", "[anon:OTEL_CTX]"];
const SIGNATURE: [u8; 8] = *b"OTEL_CTX";
const VERSION: u32 = 2;
const MAX_PAYLOAD_BYTES: u32 = 64 << 10;
const MAX_SCHEMA_BYTES: usize = 64;

#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    signature: [u8; 8],
    version: u32,
    payload_bytes: u32,
    /// 0 while the rest is being written.
    published_at: u64,
    payload: u64,
}

#[derive(Message)]
struct Payload {
    #[prost(message, optional, tag = "1")]
    resource: Option<Resource>,
    #[prost(message, repeated, tag = "2")]
    extras: Vec<KeyValue>,
}

/// How the process's threads say which span they are in.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Schema {
    #[default]
    Unannounced,
    ThreadLocal,
    GoLabels,
    Unknown(String),
}

#[derive(Debug, PartialEq)]
pub struct ProcessContext {
    /// Changes with each update.
    pub published_at: u64,
    /// The resource's attributes that are text. They have not been cleaned.
    pub attributes: Vec<(String, String)>,
    pub schema: Schema,
    /// The keys of a thread context's attributes, by their indices.
    pub label_keys: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum Reading {
    New(ProcessContext),
    Unchanged,
    /// It is being written.
    Busy,
    /// There is none at that address any more.
    Gone,
    Bad(Problem),
}

/// The address of the context's mapping in the text of `/proc/PID/maps`, and the lines that were read.
pub fn find_context(mut maps: impl BufRead) -> (Option<u64>, u64) {
    let (mut line, mut count) = (Vec::new(), 0);
    while maps.read_until(b'\n', &mut line).is_ok_and(|length| length > 0) {
        count += 1;
        let name = line.splitn(6, |&byte| byte == b' ').nth(5).unwrap_or_default().trim_ascii_start();
        if MAPPING_NAMES.iter().any(|known| name.starts_with(known.as_bytes())) {
            let start = line.split(|&byte| byte == b'-').next().and_then(|hex| str::from_utf8(hex).ok());
            return (start.and_then(|hex| u64::from_str_radix(hex, 16).ok()), count);
        }
        line.clear();
    }
    (None, count)
}

impl ProcessContext {
    /// `known` is the `published_at` of the last reading, or 0.
    pub fn read(memory: ProcessMemory, address: u64, known: u64) -> Reading {
        read(&memory, address, known)
    }
}

fn read(memory: &impl Memory, address: u64, known: u64) -> Reading {
    let read_header = || Header::read_from_bytes(&memory.bytes(address, size_of::<Header>() as u64)?).ok();
    let header = match read_header() {
        Some(Header { signature: [0, 0, 0, 0, 0, 0, 0, 0], .. })
        | Some(Header { signature: SIGNATURE, published_at: 0, .. }) => return Reading::Busy,
        Some(header @ Header { signature: SIGNATURE, .. }) => header,
        _ => return Reading::Gone,
    };
    if header.version != VERSION {
        return Reading::Bad(Problem::UnknownVersion(header.version));
    } else if header.published_at == known {
        return Reading::Unchanged;
    }
    let bytes = (header.payload_bytes <= MAX_PAYLOAD_BYTES)
        .then(|| memory.bytes(header.payload, header.payload_bytes.into()));
    if read_header() != Some(header) {
        return Reading::Busy;
    }
    let bad = |why| Reading::Bad(Problem::BadContext(why));
    match bytes.map(|bytes| bytes.map(|bytes| Payload::decode(&*bytes))) {
        None => bad("it is larger than 64 KiB"),
        Some(None) => bad("its payload cannot be read"),
        Some(Some(Err(_))) => bad("its payload is not a ProcessContext message"),
        Some(Some(Ok(payload))) => Reading::New(ProcessContext {
            published_at: header.published_at,
            label_keys: label_keys_in(&payload),
            attributes: texts(payload.resource.unwrap_or_default().attributes).collect(),
            schema: schema_in(payload.extras),
        }),
    }
}

fn texts(pairs: Vec<KeyValue>) -> impl Iterator<Item = (String, String)> {
    pairs.into_iter().filter_map(|pair| match pair.value?.value? {
        any_value::Value::StringValue(text) => Some((pair.key, text)),
        _ => None,
    })
}

/// Early SDKs put them among the resource's attributes.
fn label_keys_in(Payload { resource, extras }: &Payload) -> Vec<String> {
    let mut pairs = extras.iter().chain(resource.iter().flat_map(|resource| &resource.attributes));
    let map = pairs
        .find(|pair| pair.key == "threadlocal.attribute_key_map")
        .and_then(|pair| pair.value.as_ref()?.value.as_ref());
    let Some(any_value::Value::ArrayValue(map)) = map else { return Vec::new() };
    let key = |item: &AnyValue| match &item.value {
        Some(any_value::Value::StringValue(key)) => {
            key[..key.floor_char_boundary(MAX_LABEL_TEXT_BYTES as usize)].into()
        }
        _ => String::new(),
    };
    map.values.iter().take(1 << u8::BITS).map(key).collect()
}

fn schema_in(extras: Vec<KeyValue>) -> Schema {
    let name = texts(extras).find(|(key, _)| key == "threadlocal.schema_version").map(|(_, name)| name);
    match name.as_deref() {
        None => Schema::Unannounced,
        Some("tls_v1" | "tlsdesc_v1_dev") => Schema::ThreadLocal,
        Some("go_pprof_labels_v1") => Schema::GoLabels,
        Some(other) => Schema::Unknown(clean_text(&other.as_bytes()[..other.len().min(MAX_SCHEMA_BYTES)])),
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use opentelemetry_proto::tonic::common::v1::AnyValue;
    use proptest::prelude::*;

    use super::*;

    fn published(name: &str) -> Vec<u8> {
        let pair = |key: &str, text: &str| KeyValue {
            key: key.into(),
            value: Some(AnyValue { value: Some(any_value::Value::StringValue(text.into())) }),
            ..KeyValue::default()
        };
        let resource = Some(Resource { attributes: vec![pair("service.name", name)], ..Resource::default() });
        let payload = Payload { resource, extras: vec![pair("threadlocal.schema_version", "tls_v1")] };
        let payload_bytes = payload.encoded_len() as u32;
        let header = Header { signature: SIGNATURE, version: 2, payload_bytes, published_at: 7, payload: 32 };
        [header.as_bytes(), &payload.encode_to_vec()].concat()
    }

    /// Its writer publishes again between any two reads.
    struct Restless(Cell<u8>);

    impl Memory for Restless {
        fn read(&self, address: u64, out: &mut [u8]) -> usize {
            let mut memory = published("shop");
            memory[16] = self.0.replace(self.0.get() + 1);
            Memory::read(&memory, address, out)
        }
    }

    #[test]
    fn a_context_that_changes_under_the_reader_is_not_used() {
        assert_eq!(read(&Restless(1.into()), 0, 0), Reading::Busy);
    }

    #[test]
    fn the_mapping_is_known_by_the_start_of_its_name() {
        let other =
            "1000-2000 rw-p 00000000 00:01 5    /tmp/a /memfd:OTEL_CTX\n3000-4000 rw-p 00000000 00:00 0 \n";
        assert_eq!(find_context(other.as_bytes()), (None, 2));
        for name in ["/memfd:OTEL_CTX (deleted)", "[anon:OTEL_CTX]", "[anon_shmem:OTEL_CTX]"] {
            let maps = format!("{other}7f00-8f00 rw-p 00000000 00:01 9    {name}\n");
            assert_eq!(find_context(maps.as_bytes()), (Some(0x7f00), 3));
        }
    }

    #[test]
    fn fuzz_process_contexts() {
        stacktap_fuzz::run("process_contexts", &[published("shop")], |memory| {
            find_context(memory);
            matches!(read(&memory.to_vec(), 0, 0), Reading::New(_))
        });
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_name_is_read_once(name: String) {
            let attributes = vec![("service.name".into(), name.clone())];
            let context = ProcessContext { published_at: 7, attributes, schema: Schema::ThreadLocal, label_keys: Vec::new() };
            prop_assert_eq!(read(&published(&name), 0, 0), Reading::New(context));
            prop_assert_eq!(read(&published(&name), 0, 7), Reading::Unchanged);
        }

        #[test]
        fn a_damaged_signature_or_version_is_never_taken(position in 0..90usize, flip in 1..=255u8) {
            let mut memory = published("shop");
            memory[position] ^= flip;
            let reading = read(&memory, 0, 0);
            prop_assert!(position >= 12 || matches!(reading, Reading::Gone | Reading::Bad(Problem::UnknownVersion(_))));
        }
    }
}
