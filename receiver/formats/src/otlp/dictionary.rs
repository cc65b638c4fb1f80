//! Finds a profile's entries in the tables that a request's samples point into.

use std::mem::replace;
use std::sync::Arc;

use hashbrown::HashMap;
use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue, any_value};
use opentelemetry_proto::tonic::profiles::v1development as proto;
use stacktap_model::{BuildIds, Frame, FrameKind, Function, Mapping, Profile, Sample, Value};

use super::MAPPING_KEYS;
use super::table::Tables;

/// A value that owns nothing.
pub enum Any<'a> {
    Text(&'a str),
    Integer(i64),
    List(&'a [String]),
}

impl<'a> From<&'a Value> for Any<'a> {
    fn from(value: &'a Value) -> Self {
        match value {
            Value::Text(text) => Self::Text(text),
            Value::Integer(number) => Self::Integer(*number),
            Value::List(texts) => Self::List(texts),
        }
    }
}

impl From<Any<'_>> for AnyValue {
    fn from(any: Any<'_>) -> Self {
        let value = match any {
            Any::Text(text) => any_value::Value::StringValue(text.into()),
            Any::Integer(number) => any_value::Value::IntValue(number),
            Any::List(texts) => {
                let values = texts.iter().map(|text| Any::Text(text).into()).collect();
                any_value::Value::ArrayValue(ArrayValue { values })
            }
        };
        Self { value: Some(value) }
    }
}

pub struct Dictionary<'a> {
    profile: &'a Profile,
    has_paths: bool,
    tables: &'a mut Tables,
    // By the profile's own indices; 0 until first needed.
    location_of_frame: Vec<i32>,
    index_of_stack: Vec<i32>,
    attributes_of_thread: Vec<[i32; 2]>,
    index_of_mapping: HashMap<*const Mapping, i32>,
    index_of_function: HashMap<*const Function, i32>,
    attribute_of_kind: HashMap<FrameKind, i32>,
    // Kept for their buffers.
    location: proto::Location,
    stack: proto::Stack,
}

impl<'a> Dictionary<'a> {
    /// Adds the frames of these samples to the tables.
    pub fn new(tables: &'a mut Tables, profile: &'a Profile, samples: &[Sample], has_paths: bool) -> Self {
        let (mut has_stack, mut has_frame) =
            (vec![false; profile.stacks.len()], vec![false; profile.frames.len()]);
        for sample in samples.iter().filter(|sample| !replace(&mut has_stack[sample.stack as usize], true)) {
            profile.stacks.get(sample.stack).iter().for_each(|&frame| has_frame[frame as usize] = true);
        }
        let [stacks, frames] =
            [&has_stack, &has_frame].map(|marks| marks.iter().filter(|&&mark| mark).count());
        tables.stacks.expect(stacks);
        tables.locations.expect(frames);
        tables.functions.expect(frames / 2);
        tables.strings.expect(frames / 2);
        let mut dictionary = Self {
            profile,
            has_paths,
            tables,
            location_of_frame: vec![0; profile.frames.len()],
            index_of_stack: vec![0; profile.stacks.len()],
            attributes_of_thread: vec![[0; 2]; profile.threads.len()],
            index_of_mapping: HashMap::new(),
            index_of_function: HashMap::new(),
            attribute_of_kind: HashMap::new(),
            location: proto::Location::default(),
            stack: proto::Stack::default(),
        };
        // A profile has each file's frames together and by address, and in that order they compress best.
        for (index, frame) in profile.frames.iter().enumerate().filter(|&(index, _)| has_frame[index]) {
            dictionary.location_of_frame[index] = dictionary.location(frame);
        }
        dictionary
    }

    pub fn value_type(&mut self, name: &str, unit: &str) -> proto::ValueType {
        let [type_strindex, unit_strindex] = [name, unit].map(|text| self.tables.strings.index_of_text(text));
        proto::ValueType { type_strindex, unit_strindex }
    }

    pub fn attribute(&mut self, key: &str, value: Any<'_>) -> i32 {
        self.tables.attributes.index_of(&proto::KeyValueAndUnit {
            key_strindex: self.tables.strings.index_of_text(key),
            value: Some(value.into()),
            unit_strindex: 0,
        })
    }

    pub fn thread(&mut self, index: u32) -> [i32; 2] {
        let (index, profile) = (index as usize, self.profile);
        if self.attributes_of_thread[index] == [0; 2] {
            let thread = &profile.threads[index];
            self.attributes_of_thread[index] = [
                self.attribute("thread.id", Any::Integer(thread.id.into())),
                self.attribute("thread.name", Any::Text(&thread.name)),
            ];
        }
        self.attributes_of_thread[index]
    }

    pub fn link(&mut self, sample: &Sample) -> i32 {
        self.profile.link(sample).map_or(0, |link| {
            self.tables
                .links
                .index_of(&proto::Link { trace_id: link.trace_id.into(), span_id: link.span_id.into() })
        })
    }

    fn mapping(&mut self, mapping: &Arc<Mapping>) -> i32 {
        if let Some(&index) = self.index_of_mapping.get(&Arc::as_ptr(mapping)) {
            return index;
        }
        let BuildIds { gnu, go, htlhash } = &mapping.build_ids;
        let path = Some(&mapping.path).filter(|path| self.has_paths && !path.is_empty());
        let attributes = MAPPING_KEYS.into_iter().zip([gnu.as_ref(), go.as_ref(), htlhash.as_ref(), path]);
        let entry = proto::Mapping {
            memory_start: mapping.start,
            memory_limit: mapping.limit,
            file_offset: mapping.file_offset,
            filename_strindex: self.tables.strings.index_of_text(&mapping.file_name),
            attribute_indices: attributes
                .filter_map(|(key, text)| Some(self.attribute(key, Any::Text(text?))))
                .collect(),
        };
        *self.index_of_mapping.entry(Arc::as_ptr(mapping)).or_insert(self.tables.mappings.index_of(&entry))
    }

    fn function(&mut self, function: &Arc<Function>) -> i32 {
        *self.index_of_function.entry(Arc::as_ptr(function)).or_insert_with(|| {
            self.tables.functions.index_of(&proto::Function {
                name_strindex: self.tables.strings.index_of_text(&function.name),
                system_name_strindex: self.tables.strings.index_of_text(&function.system_name),
                filename_strindex: self.tables.strings.index_of_text(&function.file),
                start_line: function.start_line.into(),
            })
        })
    }

    fn frame_type(&mut self, kind: FrameKind) -> i32 {
        if let Some(&index) = self.attribute_of_kind.get(&kind) {
            return index;
        }
        let index = self.attribute("profile.frame.type", Any::Text(kind.as_str()));
        *self.attribute_of_kind.entry(kind).or_insert(index)
    }

    fn location(&mut self, frame: &Frame) -> i32 {
        self.location.lines.clear();
        for line in &frame.lines {
            let function_index = self.function(&line.function);
            self.location.lines.push(proto::Line { function_index, line: line.number.into(), column: 0 });
        }
        self.location.mapping_index = frame.mapping.as_ref().map_or(0, |mapping| self.mapping(mapping));
        self.location.address = frame.address;
        let frame_type = self.frame_type(frame.kind);
        self.location.attribute_indices.clear();
        self.location.attribute_indices.push(frame_type);
        self.tables.locations.index_of(&self.location)
    }

    /// For the stack of one of the samples that the dictionary was made for.
    pub fn stack(&mut self, stack_index: u32) -> i32 {
        let index = stack_index as usize;
        if self.index_of_stack[index] == 0 {
            let frames = self.profile.stacks.get(stack_index).iter();
            self.stack.location_indices.clear();
            self.stack.location_indices.extend(frames.map(|&frame| self.location_of_frame[frame as usize]));
            self.index_of_stack[index] = self.tables.stacks.index_of(&self.stack);
        }
        self.index_of_stack[index]
    }
}
