//! OTLP profiles in a form that is easy to make assertions about.

use std::collections::BTreeMap;
use std::rc::Rc;

use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceRequest as Request;
use opentelemetry_proto::tonic::common::v1::AnyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::profiles::v1development::{Location, ProfilesDictionary};
use prost::Message;

type Attributes = BTreeMap<String, String>;

#[derive(Clone, Debug, Default)]
pub struct Frame {
    pub name: String,
    pub system_name: String,
    pub file: String,
    pub line: i64,
    /// The function's first.
    pub start_line: i64,
    /// Into the frame before it.
    pub is_inlined: bool,
    pub mapping: String,
    /// In the file's own numbering.
    pub address: u64,
    /// The location's and the mapping's.
    pub attributes: Attributes,
}

/// One tick.
#[derive(Clone, Debug)]
pub struct Sample {
    /// The resource's and the sample's, and its link as `trace_id` and `span_id`.
    pub attributes: Rc<Attributes>,
    /// Root first.
    pub frames: Rc<[Rc<Frame>]>,
    pub unix_nanos: u64,
    pub period_nanos: u64,
    /// The duration of its profile.
    pub interval_nanos: u64,
    /// The profile's period type: `cpu`, `off_cpu`, `perf_page_faults`.
    pub event: Rc<str>,
    pub value: u64,
}

#[derive(Clone, Default)]
pub struct Samples(pub Vec<Sample>);

impl Frame {
    pub fn kind(&self) -> &str {
        &self.attributes["profile.frame.type"]
    }

    pub fn is_script(&self) -> bool {
        const KINDS: [&str; 8] = ["cpython", "ruby", "jvm", "v8js", "php", "dotnet", "perl", "beam"];
        KINDS.contains(&self.kind()) && !self.name.starts_with('[')
    }
}

impl Sample {
    pub fn attribute(&self, key: &str) -> &str {
        self.attributes.get(key).map_or("", |value| value)
    }

    /// An empty value stands for an attribute that must be absent.
    #[track_caller]
    pub fn assert_attributes(&self, expected: &[(&str, &str)]) {
        for &(key, value) in expected {
            assert_eq!(self.attribute(key), value, "{key} in {:?}", self.attributes);
        }
    }

    pub fn is_whole(&self) -> bool {
        self.frames.first().is_none_or(|root| root.kind() != "abort-marker")
    }

    pub fn frame(&self, name: &str) -> Option<&Frame> {
        self.frames.iter().map(|frame| &**frame).find(|frame| frame.name == name)
    }

    pub fn has_scripts(&self) -> bool {
        self.frames.iter().any(|frame| frame.is_script())
    }

    /// Whether frames whose names contain these parts come in this order, with any between them.
    pub fn passes_through(&self, parts: &[&str]) -> bool {
        let mut frames = self.frames.iter();
        parts.iter().all(|part| frames.any(|frame| frame.name.contains(part)))
    }

    /// The user frames that were not inlined, root first, as `;a;b;c;`.
    pub fn path(&self) -> String {
        let frames = self.frames.iter().filter(|frame| !frame.is_inlined && frame.kind() != "kernel");
        frames.fold(";".into(), |path, frame| path + &frame.name + ";")
    }
}

impl Samples {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Sample> {
        self.0.iter()
    }

    pub fn filter(&self, keep: impl Fn(&Sample) -> bool) -> Self {
        Self(self.iter().filter(|sample| keep(sample)).cloned().collect())
    }

    pub fn with(&self, key: &str, value: &str) -> Self {
        self.filter(|sample| sample.attribute(key) == value)
    }

    pub fn of(&self, executable: &str) -> Self {
        self.with("process.executable.name", executable)
    }

    /// Those with this function on the stack.
    pub fn within(&self, function: &str) -> Self {
        self.filter(|sample| sample.frame(function).is_some())
    }

    pub fn of_event(&self, prefix: &str) -> Self {
        self.filter(|sample| sample.event.starts_with(prefix))
    }

    pub fn total(&self) -> u64 {
        self.iter().map(|sample| sample.value).sum()
    }

    pub fn seconds(&self) -> f64 {
        self.iter().map(|sample| (sample.period_nanos.max(1) * sample.value) as f64 / 1e9).sum()
    }

    pub fn share(&self, matches: impl Fn(&Sample) -> bool) -> f64 {
        self.iter().filter(|sample| matches(sample)).count() as f64 / self.len() as f64
    }

    /// Fails, showing the commonest offenders, unless there are samples and `share` of them match.
    #[track_caller]
    pub fn assert_share(&self, share: f64, what: &str, matches: impl Fn(&Sample) -> bool) {
        assert!(self.len() >= 10, "{what}: only {} samples", self.len());
        let mut offenders = BTreeMap::<String, usize>::new();
        self.iter()
            .filter(|sample| !matches(sample))
            .for_each(|sample| *offenders.entry(sample.path()).or_default() += 1);
        let mut offenders: Vec<_> =
            offenders.into_iter().map(|(path, count)| format!("{count:6} {path:.600}")).collect();
        offenders.sort_by(|a, b| b.cmp(a));
        offenders.truncate(10);
        let found = self.share(matches);
        assert!(
            found >= share,
            "{what}: {found:.4} of {} samples, not {share}; the others: {offenders:#?}",
            self.len()
        );
    }

    /// For a workload that spends nearly all its time under `calls`, such as `main;a;b;c`: that
    /// time is there, and every stack that reaches the last function is whole and passes through all.
    #[track_caller]
    pub fn assert_calls(&self, calls: &str) {
        let leaf = calls.rsplit(';').next().unwrap();
        self.assert_share(0.8, &format!("in {leaf}"), |sample| sample.frame(leaf).is_some());
        let expected = format!(";_start;__libc_start_main;__libc_start_call_main;{calls};");
        // A page of the stack cannot be read while the kernel is moving or copying it.
        let is_unlucky = |sample: &Sample| sample.frame("[truncated: unreadable stack]").is_some();
        let samples = self.within(leaf);
        assert!(
            samples.filter(is_unlucky).len() <= 1 + samples.len() / 1000,
            "unreadable stacks under {leaf}"
        );
        samples.assert_share(1.0, &expected, |sample| {
            sample.path().starts_with(&expected) || is_unlucky(sample)
        });
    }
}

/// Also checks the rules that every request of ours must keep.
pub fn decode_request(bytes: &[u8]) -> Samples {
    let request = Request::decode(bytes).expect("a well-formed request");
    let tables = Tables(request.dictionary.expect("a dictionary"));
    let locations: Vec<_> = tables.0.location_table.iter().map(|location| tables.frames(location)).collect();
    let mut samples = Vec::new();
    for resource in &request.resource_profiles {
        let attributes = resource.resource.iter().flat_map(|resource| &resource.attributes);
        let shared: Attributes = attributes
            .map(|pair| (pair.key.clone() + &tables.string(pair.key_strindex), tables.value(&pair.value)))
            .collect();
        for profile in resource.scope_profiles.iter().flat_map(|scope| &scope.profiles) {
            let types = [profile.sample_type, profile.period_type].map(|kind| kind.expect("a type"));
            let types = types.map(|kind| {
                format!("{}/{}", tables.string(kind.type_strindex), tables.string(kind.unit_strindex))
            });
            // What Pyroscope takes: it names a profile after its period type, which needs a period.
            // Those of memory share a period type, so here they go by their sample types.
            let event: Rc<str> =
                types[usize::from(types[1] != "space/bytes")].split('/').next().unwrap().into();
            match &*event {
                "cpu" => assert_eq!(types, ["samples/count", "cpu/nanoseconds"]),
                "off_cpu" => assert_eq!((&*types[0], profile.period), ("off_cpu/nanoseconds", 0)),
                _ => assert!(
                    profile.period >= 1
                        && !event.contains(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_')
                ),
            }
            for sample in &profile.samples {
                let stack = tables.0.stack_table[sample.stack_index as usize].location_indices.iter().rev();
                let frames: Rc<[_]> =
                    stack.flat_map(|&index| locations[index as usize].iter().cloned()).collect();
                let attributes = Rc::new(
                    shared
                        .clone()
                        .into_iter()
                        .chain(tables.attributes(&sample.attribute_indices))
                        .chain(tables.link(sample.link_index))
                        .collect(),
                );
                let (values, times) = (&sample.values, &sample.timestamps_unix_nano);
                assert!(
                    !times.is_empty() && [0, times.len()].contains(&values.len()),
                    "a time for each value"
                );
                assert!(values.len() <= 1 || &*event == "off_cpu", "several values");
                for (index, &unix_nanos) in times.iter().enumerate() {
                    assert!(
                        (profile.time_unix_nano..=profile.time_unix_nano + profile.duration_nano)
                            .contains(&unix_nanos)
                    );
                    let (attributes, frames) = (Rc::clone(&attributes), Rc::clone(&frames));
                    samples.push(Sample {
                        attributes,
                        frames,
                        unix_nanos,
                        event: Rc::clone(&event),
                        value: values.get(index).map_or(1, |&value| value as u64),
                        period_nanos: profile.period as u64,
                        interval_nanos: profile.duration_nano,
                    });
                }
            }
        }
    }
    Samples(samples)
}

pub fn stack_count(request: &[u8]) -> usize {
    Request::decode(request).unwrap().dictionary.unwrap().stack_table.len()
}

struct Tables(ProfilesDictionary);

impl Tables {
    fn string(&self, index: i32) -> String {
        self.0.string_table[index as usize].clone()
    }

    fn value(&self, value: &Option<AnyValue>) -> String {
        match value.as_ref().and_then(|value| value.value.as_ref()) {
            Some(Value::StringValue(text)) => text.clone(),
            Some(Value::StringValueStrindex(index)) => self.string(*index),
            Some(Value::IntValue(number)) => number.to_string(),
            Some(Value::ArrayValue(array)) => format!(
                "[{}]",
                array
                    .values
                    .iter()
                    .map(|value| self.value(&Some(value.clone())))
                    .collect::<Vec<_>>()
                    .join(",")
            ),
            other => format!("{other:?}"),
        }
    }

    fn attributes(&self, indices: &[i32]) -> impl Iterator<Item = (String, String)> {
        let attributes = indices.iter().map(|&index| &self.0.attribute_table[index as usize]);
        attributes.map(|attribute| (self.string(attribute.key_strindex), self.value(&attribute.value)))
    }

    fn link(&self, index: i32) -> impl Iterator<Item = (String, String)> {
        let hex = |id: &[u8]| id.iter().map(|byte| format!("{byte:02x}")).collect();
        let link = (index != 0).then(|| &self.0.link_table[index as usize]);
        let ids = link
            .map(|link| [("trace_id".into(), hex(&link.trace_id)), ("span_id".into(), hex(&link.span_id))]);
        ids.into_iter().flatten()
    }

    /// Outermost first. The reference profiler's native locations have no lines.
    fn frames(&self, location: &Location) -> Vec<Rc<Frame>> {
        let mapping = &self.0.mapping_table[location.mapping_index as usize];
        let bare = Frame {
            mapping: self.string(mapping.filename_strindex),
            address: location.address,
            attributes: self
                .attributes(&location.attribute_indices)
                .chain(self.attributes(&mapping.attribute_indices))
                .collect(),
            ..Frame::default()
        };
        let frames = location.lines.iter().rev().enumerate().map(|(depth, line)| {
            let function = &self.0.function_table[line.function_index as usize];
            let [name, system_name, file] =
                [function.name_strindex, function.system_name_strindex, function.filename_strindex]
                    .map(|index| self.string(index));
            Rc::new(Frame {
                name,
                system_name,
                file,
                line: line.line,
                start_line: function.start_line,
                is_inlined: depth > 0,
                ..bare.clone()
            })
        });
        if location.lines.is_empty() { vec![Rc::new(bare.clone())] } else { frames.collect() }
    }
}
