use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use opentelemetry_proto::tonic::common::v1::{AnyValue, any_value};
use opentelemetry_proto::tonic::profiles::v1development as proto;
use opentelemetry_proto::tonic::resource::v1::Resource;
use stacktap_model::{Attribute, BuildIds, FrameKind, Line, Lines, Link, Mapping, Value};

use super::MAPPING_KEYS;
use crate::reading::wire::{self, each, fields};
use crate::reading::{Builder, Column, Decoded, entry};

/// Field numbers, from the request inwards.
mod field {
    pub const RESOURCE_PROFILES: u32 = 1;
    pub const RESOURCE: u32 = 1;
    pub const SCOPE_PROFILES: u32 = 2;
    pub const PROFILES: u32 = 2;
    pub const SAMPLES: u32 = 2;
    pub const ORIGINAL_PAYLOAD: u32 = 10;

    pub const DICTIONARY: u32 = 2;
    pub const MAPPINGS: u32 = 1;
    pub const LOCATIONS: u32 = 2;
    pub const FUNCTIONS: u32 = 3;
    pub const LINKS: u32 = 4;
    pub const STRINGS: u32 = 5;
    pub const ATTRIBUTES: u32 = 6;
    pub const STACKS: u32 = 7;
}

#[derive(Default)]
struct Dictionary {
    strings: Vec<String>,
    attributes: Vec<Option<Attribute>>,
    /// The builder's index of each.
    stacks: Vec<u32>,
    links: Vec<u32>,
}

/// A `file` exporter writes each request after its length. No field begins with so low a byte.
pub fn has_lengths(bytes: &[u8]) -> bool {
    bytes.first().is_some_and(|&first| first < 8)
}

pub fn read(mut bytes: &[u8], builder: &mut Builder) -> Decoded {
    if !has_lengths(bytes) {
        return request(bytes, builder);
    }
    while !bytes.is_empty() {
        let next = bytes
            .split_first_chunk()
            .and_then(|(length, rest)| rest.split_at_checked(u32::from_be_bytes(*length) as usize));
        let (one, rest) = next.ok_or("it is truncated")?;
        request(one, builder)?;
        bytes = rest;
    }
    Ok(())
}

fn request(bytes: &[u8], builder: &mut Builder) -> Decoded {
    let mut dictionaries = Vec::new();
    each(bytes, field::DICTIONARY, |dictionary| {
        dictionaries.push(dictionary.bytes);
        if dictionaries.len() > 1 {
            Err("it has several dictionaries; expected one request".into())
        } else {
            Ok(())
        }
    })?;
    let dictionary = Dictionary::read(dictionaries.first().ok_or("it has no dictionary")?, builder)?;
    each(bytes, field::RESOURCE_PROFILES, |group| {
        let mut resource = Vec::new();
        each(group.bytes, field::RESOURCE, |entry| {
            for pair in entry.message::<Resource>()?.attributes {
                let key = if pair.key.is_empty() { dictionary.string(pair.key_strindex)? } else { &pair.key };
                resource.extend(dictionary.attribute(key, pair.value, builder)?);
            }
            Ok(())
        })?;
        each(group.bytes, field::SCOPE_PROFILES, |scope| {
            each(scope.bytes, field::PROFILES, |profile| {
                dictionary.profile(profile.bytes, &resource, builder)
            })
        })
    })
}

impl Dictionary {
    fn read(bytes: &[u8], builder: &mut Builder) -> Decoded<Self> {
        let mut this = Self::default();
        each(bytes, field::STRINGS, |text| builder.text(text.bytes).map(|text| this.strings.push(text)))?;
        each(bytes, field::ATTRIBUTES, |entry| {
            let pair: proto::KeyValueAndUnit = entry.message()?;
            this.attributes.push(this.attribute(this.string(pair.key_strindex)?, pair.value, builder)?);
            Ok(())
        })?;
        each(bytes, field::LINKS, |entry| {
            let proto::Link { trace_id, span_id } = entry.message()?;
            this.links.push(builder.link(Link::new(&trace_id, &span_id))?);
            builder.charge(0)
        })?;
        let frames = this.frames(bytes, builder)?;
        each(bytes, field::STACKS, |stack| {
            let locations = stack.message::<proto::Stack>()?.location_indices;
            let stack = locations.iter().map(|&index| entry(&frames, index, "a location").copied());
            this.stacks.push(builder.stack(&stack.collect::<Decoded<Vec<_>>>()?)?);
            Ok(())
        })?;
        Ok(this)
    }

    fn frames(&self, bytes: &[u8], builder: &mut Builder) -> Decoded<Vec<u32>> {
        let (mut mappings, mut functions, mut frames) = (Vec::new(), Vec::new(), Vec::new());
        each(bytes, field::MAPPINGS, |mapping| {
            let proto::Mapping {
                memory_start: start,
                memory_limit: limit,
                file_offset,
                filename_strindex,
                attribute_indices,
            } = mapping.message()?;
            let file_name = builder.text(self.string(filename_strindex)?.as_bytes())?;
            let [gnu, go, htlhash, path] = MAPPING_KEYS.map(|key| {
                self.text_of(key, &attribute_indices)?.map(|text| builder.text(text.as_bytes())).transpose()
            });
            let (path, build_ids) =
                (path?.unwrap_or_default(), BuildIds { gnu: gnu?, go: go?, htlhash: htlhash? });
            mappings.push(Arc::new(Mapping { file_name, path, start, limit, file_offset, build_ids }));
            Ok(())
        })?;
        each(bytes, field::FUNCTIONS, |function| {
            let function: proto::Function = function.message()?;
            let texts = [
                self.string(function.name_strindex)?,
                self.string(function.system_name_strindex)?,
                self.string(function.filename_strindex)?,
            ];
            functions.push(builder.function(texts, function.start_line.try_into().unwrap_or(0))?);
            Ok(())
        })?;
        each(bytes, field::LOCATIONS, |location| {
            let location: proto::Location = location.message()?;
            let lines = location.lines.iter().map(|line| {
                let function = entry(&functions, line.function_index, "a function")?.clone();
                Ok(Line { function, number: line.line.try_into().unwrap_or(0) })
            });
            let lines = lines.collect::<Decoded<Lines>>()?;
            let mapping =
                (location.mapping_index != 0).then(|| entry(&mappings, location.mapping_index, "a mapping"));
            let kind =
                self.text_of("profile.frame.type", &location.attribute_indices)?.and_then(FrameKind::named);
            frames.push(builder.frame(kind, mapping.transpose()?.cloned(), location.address, lines)?);
            Ok(())
        })?;
        Ok(frames)
    }

    fn profile(&self, bytes: &[u8], resource: &[Attribute], builder: &mut Builder) -> Decoded {
        let head = head_of(bytes)?;
        builder.cover(head.time_unix_nano, head.duration_nano);
        let (column, mut owners) = (self.column(&head, builder)?, HashMap::new());
        builder.charge(resource.len())?;
        let keys_of_resource: HashSet<_> = resource.iter().map(|attribute| &attribute.key).collect();
        each(bytes, field::SAMPLES, |sample| {
            let proto::Sample {
                stack_index,
                attribute_indices,
                link_index,
                values,
                timestamps_unix_nano: times,
            } = sample.large_message()?;
            let owner = match owners.get(&attribute_indices) {
                Some(&owner) => owner,
                None => {
                    builder.charge(size_of_val(&*attribute_indices))?;
                    let own = self.attributes(&attribute_indices)?.into_iter().map(|own| Attribute {
                        is_label: !keys_of_resource.contains(&own.key),
                        ..own.clone()
                    });
                    let owner = builder.owner(None, own.chain(resource.iter().cloned()))?;
                    *owners.entry(attribute_indices).or_insert(owner)
                }
            };
            let stack = *entry(&self.stacks, stack_index, "a stack")?;
            let link = if link_index == 0 { 0 } else { *entry(&self.links, link_index, "a link")? };
            if !values.is_empty() && !times.is_empty() && values.len() != times.len() {
                return Err(
                    format!("a sample has {} values for {} timestamps", values.len(), times.len()).into()
                );
            }
            (0..values.len().max(times.len())).try_for_each(|index| {
                let time = times.get(index).copied().unwrap_or(head.time_unix_nano);
                builder.sample(
                    column,
                    owner,
                    stack,
                    link,
                    time,
                    values.get(index).map_or(1, |&value| value as u64),
                )
            })
        })
    }

    fn column(&self, head: &proto::Profile, builder: &mut Builder) -> Decoded<Column> {
        let texts = |kind: Option<proto::ValueType>| -> Decoded<_> {
            let kind = kind.unwrap_or_default();
            Ok((self.string(kind.type_strindex)?, self.string(kind.unit_strindex)?))
        };
        let (sample_type, period_type) = (texts(head.sample_type)?, texts(head.period_type)?);
        let counts_periods =
            sample_type == ("samples", "count") && head.period > 0 && !period_type.0.is_empty();
        let ((name, unit), period) =
            if counts_periods { (period_type, head.period as u64) } else { (sample_type, 1) };
        builder.column(self.text_of("stacktap.event", &head.attribute_indices)?.unwrap_or(name), unit, period)
    }

    /// Index 0 is the empty string, also where there is no table.
    fn string(&self, index: i32) -> Decoded<&str> {
        if index == 0 { Ok("") } else { entry(&self.strings, index, "a string").map(|text| &**text) }
    }

    fn attributes(&self, indices: &[i32]) -> Decoded<Vec<&Attribute>> {
        let found =
            indices.iter().map(|&index| entry(&self.attributes, index, "an attribute").map(Option::as_ref));
        found.filter_map(Result::transpose).collect()
    }

    fn text_of(&self, key: &str, indices: &[i32]) -> Decoded<Option<&str>> {
        Ok(self.attributes(indices)?.into_iter().find_map(|attribute| match &attribute.value {
            Value::Text(text) if attribute.key == key => Some(&**text),
            _ => None,
        }))
    }

    /// `None` for a kind of value that the model has no form for.
    fn attribute(
        &self,
        key: &str,
        value: Option<AnyValue>,
        builder: &mut Builder,
    ) -> Decoded<Option<Attribute>> {
        let key = builder.text(key.as_bytes())?;
        let value = match value.and_then(|value| value.value) {
            Some(any_value::Value::IntValue(number)) => Some(Value::Integer(number)),
            Some(any_value::Value::ArrayValue(list)) => {
                let texts =
                    list.values.into_iter().filter_map(|item| self.as_text(item.value, builder).transpose());
                Some(Value::List(texts.collect::<Decoded<_>>()?))
            }
            other => self.as_text(other, builder)?.map(Value::Text),
        };
        Ok(value.map(|value| Attribute::new(key, value)))
    }

    fn as_text(&self, value: Option<any_value::Value>, builder: &mut Builder) -> Decoded<Option<String>> {
        let text = match value {
            Some(any_value::Value::StringValue(text)) => text,
            Some(any_value::Value::StringValueStrindex(index)) => self.string(index)?.into(),
            Some(any_value::Value::BoolValue(truth)) => truth.to_string(),
            Some(any_value::Value::DoubleValue(number)) => number.to_string(),
            _ => return Ok(None),
        };
        builder.text(text.as_bytes()).map(Some)
    }
}

/// A profile without its samples.
fn head_of(bytes: &[u8]) -> Decoded<proto::Profile> {
    let mut head = Vec::new();
    for field in fields(bytes) {
        let field = field?;
        if ![field::SAMPLES, field::ORIGINAL_PAYLOAD].contains(&field.number) {
            head.extend_from_slice(field.whole);
        }
    }
    wire::message(&head)
}
