//! How Pyroscope v2.2.1 turns OTLP into pprof, which is what its limits measure. The rules are those
//! of pkg/ingester/otlp: `ingest_handler.go` for resources and scopes, `convert.go` for the rest.

use std::collections::{BTreeMap, HashMap};

use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceRequest as Request;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};
use opentelemetry_proto::tonic::profiles::v1development as otlp;
use prost::Message;

use super::{Labels, Refusal, require};
use crate::mock::pprof;

/// A pprof for each Profile and each service that its samples name.
pub fn convert(body: &[u8]) -> Result<Vec<(Labels, pprof::Profile)>, Refusal> {
    let request = pprof::gunzip(body).and_then(|bytes| Request::decode(&*bytes).ok()).unwrap_or_default();
    require(request.dictionary.is_some() && !request.resource_profiles.is_empty(), "an empty request")?;
    let (tables, mut converted) = (request.dictionary.as_ref().unwrap(), Vec::new());
    for resource in &request.resource_profiles {
        let own = inline_labels(resource.resource.as_ref().map_or(&[], |resource| &resource.attributes));
        let program = own.get("process.executable.name").map_or(String::new(), |name| format!(":{name}"));
        let usual_service = own.get("service.name").cloned().unwrap_or(format!("unknown_service{program}"));
        for scope in &resource.scope_profiles {
            let mut shared = inline_labels(scope.scope.as_ref().map_or(&[], |scope| &scope.attributes));
            shared.extend(own.clone());
            for profile in &scope.profiles {
                let mut builders = BTreeMap::new();
                for sample in &profile.samples {
                    let service = attribute(tables, &sample.attribute_indices, "service.name");
                    builders.entry(service).or_insert_with(|| Builder::new(tables, profile)).add(sample)?;
                }
                for (service, builder) in builders {
                    let added = [
                        ("__delta__", "false"),
                        ("__otel__", "true"),
                        ("__name__", builder.name),
                        ("service_name", service.as_ref().unwrap_or(&usual_service)),
                    ];
                    let added = added.map(|(name, value)| (name.into(), value.into()));
                    converted.push((shared.clone().into_iter().chain(added).collect(), builder.out));
                }
            }
        }
    }
    Ok(converted)
}

/// A key or a value that is given by its index is not looked up. Such a key is empty, and such a value makes no label.
fn inline_labels(attributes: &[KeyValue]) -> Labels {
    let pairs =
        attributes.iter().rev().filter_map(|pair| Some((pair.key.clone(), text(pair.value.as_ref()?)?)));
    pairs.collect()
}

fn text(value: &AnyValue) -> Option<String> {
    match value.value.as_ref()? {
        Value::StringValue(text) if !text.is_empty() => Some(text.clone()),
        Value::IntValue(number) => Some(number.to_string()),
        Value::ArrayValue(list) if list.values.len() == 1 => text(&list.values[0]),
        _ => None,
    }
}

fn attribute(tables: &otlp::ProfilesDictionary, indices: &[i32], key: &str) -> Option<String> {
    let mut entries = indices.iter().map(|&index| &tables.attribute_table[index as usize]);
    text(entries.find(|entry| tables.string_table[entry.key_strindex as usize] == key)?.value.as_ref()?)
}

struct Builder<'a> {
    tables: &'a otlp::ProfilesDictionary,
    name: &'a str,
    out: pprof::Profile,
    strings: HashMap<String, u64>,
    locations: HashMap<i32, u64>,
    functions: HashMap<i32, u64>,
}

impl<'a> Builder<'a> {
    fn new(tables: &'a otlp::ProfilesDictionary, profile: &otlp::Profile) -> Self {
        let texts = |kind: Option<otlp::ValueType>| {
            let kind = kind.unwrap_or_default();
            [kind.type_strindex, kind.unit_strindex].map(|index| &*tables.string_table[index as usize])
        };
        let period_type = texts(profile.period_type);
        let (name, sample_type) = match (texts(profile.sample_type), period_type, profile.period) {
            (["samples", "count"], ["cpu", "nanoseconds"], 1..) => ("process_cpu", period_type),
            (kind @ ["off_cpu", "nanoseconds"], _, 0) => ("off_cpu", kind),
            (kind, _, 0) => ("", kind),
            (kind, [name, _], _) => (name, kind),
        };
        let (out, strings, locations, functions) = Default::default();
        let mut this = Self { tables, name, out, strings, locations, functions };
        this.string("");
        let [sample_type, period_type] = [sample_type, period_type]
            .map(|[name, unit]| pprof::ValueType { name: this.string(name), unit: this.string(unit) });
        (this.out.sample_types, this.out.period_type) = (vec![sample_type], Some(period_type));
        (this.out.time_nanos, this.out.duration_nanos) = (profile.time_unix_nano, profile.duration_nano);
        this.out.period = profile.period;
        this
    }

    fn string(&mut self, text: &str) -> u64 {
        if let Some(&index) = self.strings.get(text) {
            return index;
        }
        self.out.strings.push(text.into());
        *self.strings.entry(text.into()).or_insert(self.out.strings.len() as u64 - 1)
    }

    fn string_at(&mut self, index: i32) -> u64 {
        self.string(&self.tables.string_table[index as usize])
    }

    /// The sample's times are only counted.
    fn add(&mut self, sample: &otlp::Sample) -> Result<(), Refusal> {
        let (tables, times) = (self.tables, sample.timestamps_unix_nano.len() as i64);
        let value = match (&sample.values[..], self.name) {
            ([], _) if times > 0 => times,
            (&[value], _) => value,
            (values @ [_, ..], "off_cpu") => values.iter().sum(),
            _ => return Err(Refusal::Invalid("a sample has no value, or several".into())),
        };
        let value = value * if self.name == "process_cpu" { self.out.period } else { 1 };

        let entries = sample.attribute_indices.iter().map(|&index| &tables.attribute_table[index as usize]);
        let pairs = entries.filter_map(|entry| {
            Some((&*tables.string_table[entry.key_strindex as usize], text(entry.value.as_ref()?)?))
        });
        let link = (sample.link_index != 0).then(|| &tables.link_table[sample.link_index as usize]);
        let hex = |id: &[u8]| id.iter().map(|byte| format!("{byte:02x}")).collect();
        let ids = link.map(|link| [("span_id", hex(&link.span_id)), ("trace_id", hex(&link.trace_id))]);
        let labels = pairs.filter(|(key, _)| *key != "service.name").chain(ids.into_iter().flatten());
        let labels =
            labels.map(|(key, text)| pprof::Label { key: self.string(key), text: self.string(&text) });
        let labels = labels.collect();

        // Each sample adds its mappings anew.
        let mut mappings = BTreeMap::new();
        let locations =
            tables.stack_table[sample.stack_index as usize].location_indices.iter().map(|&index| {
                let mapping = tables.location_table[index as usize].mapping_index;
                let mapping = *mappings.entry(mapping).or_insert_with(|| self.mapping(mapping));
                self.location(index, mapping)
            });
        let locations = locations.collect();
        self.out.samples.push(pprof::Sample { locations, values: vec![value], labels });
        Ok(())
    }

    /// With the flags that it has where every frame has a file and a line.
    fn mapping(&mut self, index: i32) -> u64 {
        let entry = &self.tables.mapping_table[index as usize];
        let build_id = attribute(self.tables, &entry.attribute_indices, "process.executable.build_id.gnu");
        let mapping = pprof::Mapping {
            id: self.out.mappings.len() as u64 + 1,
            start: entry.memory_start,
            limit: entry.memory_limit,
            file_offset: entry.file_offset,
            file: self.string_at(entry.filename_strindex),
            build_id: self.string(&build_id.unwrap_or_default()),
            has_functions: true,
            has_files: true,
            has_lines: true,
        };
        self.out.mappings.push(mapping);
        self.out.mappings.len() as u64
    }

    fn location(&mut self, index: i32, mapping: u64) -> u64 {
        if let Some(&id) = self.locations.get(&index) {
            return id;
        }
        let (entry, id) = (&self.tables.location_table[index as usize], self.out.locations.len() as u64 + 1);
        let line = |line: &otlp::Line| pprof::Line {
            function: self.function(line.function_index),
            number: line.line,
        };
        let lines = entry.lines.iter().map(line).collect();
        self.out.locations.push(pprof::Location { id, mapping, address: entry.address, lines });
        *self.locations.entry(index).or_insert(id)
    }

    fn function(&mut self, index: i32) -> u64 {
        if let Some(&id) = self.functions.get(&index) {
            return id;
        }
        let (entry, id) = (&self.tables.function_table[index as usize], self.out.functions.len() as u64 + 1);
        let [name, system_name, file] =
            [entry.name_strindex, entry.system_name_strindex, entry.filename_strindex]
                .map(|index| self.string_at(index));
        self.out.functions.push(pprof::Function {
            id,
            name,
            system_name,
            file,
            start_line: entry.start_line,
        });
        *self.functions.entry(index).or_insert(id)
    }
}
