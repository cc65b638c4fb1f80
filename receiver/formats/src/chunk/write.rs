use std::ops::Range;

use prost::Message;
use stacktap_model::{Frame, Function, Interned, Mapping, Measure, Merger, Profile, Sample, Value};
use zstd::zstd_safe::CParameter;

use super::{Columns, INTEGER, KEPT, LIST, NANOS_PER_MILLI, TEXT, VERSION};

pub struct Chunk {
    /// In nanoseconds since 1970.
    pub span: Range<u64>,
    pub samples: u64,
    pub bytes: Vec<u8>,
}

/// zstd's level.
#[derive(Clone, Copy)]
pub enum Effort {
    Quick = 1,
    Thorough = 7,
}

impl Chunk {
    pub fn of(profile: &Profile) -> Self {
        let mut merger = Merger::new(KEPT);
        merger.add(profile);
        Self::of_merged(merger, Effort::Quick)
    }

    pub fn of_merged(merger: Merger, effort: Effort) -> Self {
        let (mut profile, nodes) = merger.into_tree();
        let millis = profile.span().start / NANOS_PER_MILLI..profile.span().end.div_ceil(NANOS_PER_MILLI);
        let mut columns = Columns {
            start_millis: millis.start,
            duration_millis: millis.end - millis.start,
            ..Columns::default()
        };
        let samples = std::mem::take(&mut profile.samples);
        columns.put_tree(nodes, samples);
        columns.put_tables(&profile);
        let (samples, plain) = (columns.sample_value.len() as u64, columns.encode_to_vec());
        drop((profile, columns));

        let compressed = zstd::bulk::Compressor::new(effort as i32).and_then(|mut compressor| {
            compressor.set_parameter(CParameter::ChecksumFlag(true))?;
            compressor.compress(&plain)
        });
        let bytes = [&[VERSION], &*compressed.expect("zstd takes any bytes")].concat();
        Self {
            span: millis.start * NANOS_PER_MILLI..millis.end.saturating_mul(NANOS_PER_MILLI),
            samples,
            bytes,
        }
    }
}

#[derive(Default)]
struct Texts<'a>(Interned<&'a str>);

impl<'a> Texts<'a> {
    fn of(&mut self, text: &'a str) -> u32 {
        self.0.insert_full(text).0 as u32
    }
}

impl Columns {
    /// Children are in the order of their frames, so that like subtrees give like bytes.
    fn put_tree(&mut self, nodes: Vec<(u32, u32)>, mut samples: Vec<Sample>) {
        let mut children: Vec<_> = nodes.into_iter().zip(1u32..).collect();
        children.sort_unstable();
        samples.sort_unstable_by_key(|sample| (sample.stack, sample.unix_nanos));
        let first_children = first_of_each(children.iter().map(|child| child.0.0), children.len());
        let first_samples = first_of_each(samples.iter().map(|sample| sample.stack), children.len());
        let part =
            |firsts: &[u32], node: u32| firsts[node as usize] as usize..firsts[node as usize + 1] as usize;

        self.put_samples(&samples[part(&first_samples, 0)]);
        let (mut path, mut returns) = (vec![part(&first_children, 0)], 0);
        while let Some(siblings) = path.last_mut() {
            let Some(((_, frame), node)) = siblings.next().map(|index| children[index]) else {
                path.pop();
                returns += 1;
                continue;
            };
            let own = &samples[part(&first_samples, node)];
            self.node_returns.push(std::mem::take(&mut returns));
            self.node_frame.push(frame);
            self.node_samples.push(own.len() as u32);
            self.put_samples(own);
            path.push(part(&first_children, node));
        }
    }

    fn put_samples(&mut self, samples: &[Sample]) {
        let mut clock = self.start_millis;
        for sample in samples {
            let millis = sample.unix_nanos / NANOS_PER_MILLI;
            self.sample_event.push(sample.event);
            self.sample_resource.push(sample.resource);
            self.sample_thread.push(sample.thread.map_or(0, |thread| thread + 1));
            self.sample_link.push(sample.link);
            self.sample_millis.push(millis - std::mem::replace(&mut clock, millis));
            self.sample_value.push(sample.value);
        }
    }

    fn put_tables(&mut self, profile: &Profile) {
        let mut texts = Texts::default();
        for event in &profile.events {
            self.event_name.push(texts.of(&event.name));
            self.event_unit.push(texts.of(event.measure.unit()));
            self.event_period.push(if let Measure::Ticks { period_nanos } = event.measure {
                period_nanos
            } else {
                0
            });
        }
        for resource in &profile.resources {
            self.resource_name.push(texts.of(&resource.name));
            self.resource_attributes.push(resource.attributes.len() as u32);
            for attribute in &resource.attributes {
                self.labels.extend(attribute.is_label.then_some(self.attribute_key.len() as u32));
                self.attribute_key.push(texts.of(&attribute.key));
                self.put_value(&attribute.value, &mut texts);
            }
        }
        for thread in &profile.threads {
            self.thread_id.push(thread.id);
            self.thread_name.push(texts.of(&thread.name));
        }
        self.links =
            profile.links.iter().flat_map(|link| link.trace_id.into_iter().chain(link.span_id)).collect();
        self.put_frames(&profile.frames, &mut texts);
        self.texts = texts.0.into_iter().map(String::from).collect();
    }

    fn put_value<'a>(&mut self, value: &'a Value, texts: &mut Texts<'a>) {
        let (form, list) = match value {
            Value::Text(text) => (TEXT, std::slice::from_ref(text)),
            Value::List(list) => (LIST + list.len() as u32, &list[..]),
            Value::Integer(number) => {
                self.values.push(*number);
                (INTEGER, &[][..])
            }
        };
        self.attribute_form.push(form);
        self.values.extend(list.iter().map(|text| i64::from(texts.of(text))));
    }

    fn put_frames<'a>(&mut self, frames: &'a [Frame], texts: &mut Texts<'a>) {
        let (mut mappings, mut functions) =
            (Interned::<&Mapping>::default(), Interned::<&Function>::default());
        for frame in frames {
            self.frame_kind.push(texts.of(frame.kind.as_str()));
            let mapping = frame.mapping.as_deref().map(|mapping| mappings.insert_full(mapping).0);
            self.frame_mapping.push(mapping.map_or(0, |index| index as u32 + 1));
            self.frame_lines.push(frame.lines.len() as u32);
            for line in &frame.lines {
                self.line_function.push(functions.insert_full(&line.function).0 as u32);
                self.line_number.push(line.number);
            }
        }
        for mapping in mappings {
            self.mapping_name.push(texts.of(&mapping.file_name));
            self.mapping_path.push(texts.of(&mapping.path));
            self.mapping_build_id.push(texts.of(mapping.build_ids.gnu.as_deref().unwrap_or_default()));
        }
        for function in functions {
            self.function_name.push(texts.of(&function.name));
            self.function_system_name.push(texts.of(&function.system_name));
            self.function_file.push(texts.of(&function.file));
            self.function_start_line.push(function.start_line);
        }
    }
}

/// For each node from 0 to `last`, and for one more: how many of the nodes that are given are smaller.
fn first_of_each(nodes: impl Iterator<Item = u32>, last: usize) -> Vec<u32> {
    let mut firsts = vec![0; last + 2];
    nodes.for_each(|node| firsts[node as usize + 1] += 1);
    (1..firsts.len()).for_each(|node| firsts[node] += firsts[node - 1]);
    firsts
}
