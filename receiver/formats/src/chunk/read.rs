use std::sync::Arc;

use prost::Message;
use stacktap_model::*;

use super::{Columns, INTEGER, LIST, NANOS_PER_MILLI, TEXT, VERSION};
use crate::ReadError;
use crate::reading::{Builder, Decoded, Problem, entry};

const FORMAT: &str = "a chunk of history that this stacktap can read";
/// Decoded, a byte of it takes up to twelve.
const MAX_PLAIN_BYTES: usize = 64 << 20;
/// A part ends when its stacks or its samples take this much.
const PART_BYTES: usize = 2 << 20;
/// The frames of all stacks together. A deep tree would otherwise take hours to spell out.
const MAX_STEPS: usize = 1 << 30;

/// Gives a chunk's samples in parts, since their stacks take far more room spelt out than in the tree.
pub struct ChunkReader {
    columns: Columns,
    part: Profile,
    /// The frames of the present node, root first.
    path: Vec<u32>,
    next_node: usize,
    next_sample: usize,
    /// How many of the samples that come next are the present node's. `None` at the end.
    own_samples: Option<usize>,
    steps: usize,
}

/// The whole chunk, which had better be small.
pub fn decode(bytes: &[u8]) -> Result<Profile, ReadError> {
    let mut reader = ChunkReader::open(bytes)?;
    reader.fill(usize::MAX, &mut |_, _, _| true).map_err(|problem| problem.in_format(FORMAT))?;
    Ok(reader.part)
}

impl ChunkReader {
    pub fn open(bytes: &[u8]) -> Result<Self, ReadError> {
        let plain = |bytes: &[u8]| -> Decoded<_> {
            let Some((&VERSION, compressed)) = bytes.split_first() else {
                return Err(format!("it is not of version {VERSION}").into());
            };
            let size =
                zstd::zstd_safe::get_frame_content_size(compressed).ok().flatten().ok_or("it is damaged")?;
            if size > MAX_PLAIN_BYTES as u64 {
                return Err(Problem::TooComplex);
            }
            Ok(zstd::bulk::decompress(compressed, size as usize)?)
        };
        plain(bytes).and_then(|plain| Self::of_plain(&plain)).map_err(|problem| problem.in_format(FORMAT))
    }

    pub(super) fn of_plain(bytes: &[u8]) -> Decoded<Self> {
        let mut columns = Columns::decode(bytes)?;
        for text in columns.texts.iter_mut().filter(|text| text.contains(char::is_control)) {
            *text = clean_text(text.as_bytes());
        }
        let part = Tables { columns: &columns, budget: Builder::default() }.profile()?;
        let in_nodes = columns.node_samples.iter().map(|&count| count as usize).sum();
        let own_samples = columns.sample_value.len().checked_sub(in_nodes).ok_or("it lacks samples")?;
        Ok(Self {
            columns,
            part,
            path: Vec::new(),
            next_node: 0,
            next_sample: 0,
            own_samples: Some(own_samples),
            steps: 0,
        })
    }

    /// The next part, with the samples that `keeps` accepts; their stacks are not yet set when it sees them.
    /// There is at least one part. The caller may change its samples, stacks and span, and add frames and
    /// events. The next part has none of that.
    pub fn next_part(
        &mut self,
        mut keeps: impl FnMut(&Event, &Resource, &mut Sample) -> bool,
    ) -> Result<Option<&mut Profile>, ReadError> {
        if self.own_samples.is_none() {
            return Ok(None);
        }
        self.fill(PART_BYTES, &mut keeps).map_err(|problem| problem.in_format(FORMAT))?;
        Ok(Some(&mut self.part))
    }

    fn fill(
        &mut self,
        max_bytes: usize,
        keeps: &mut impl FnMut(&Event, &Resource, &mut Sample) -> bool,
    ) -> Decoded {
        let nanos = |millis: u64| millis.saturating_mul(NANOS_PER_MILLI).min(i64::MAX as u64);
        let (columns, part) = (&self.columns, &mut self.part);
        (part.start_unix_nanos, part.duration_nanos) =
            (nanos(columns.start_millis), nanos(columns.duration_millis));
        part.samples.clear();
        part.stacks.clear();
        part.events.truncate(columns.event_name.len());
        part.frames.truncate(columns.frame_kind.len());
        while let Some(count) = self.own_samples
            && part.stacks.size_bytes().max(size_of_val(&*part.samples)) < max_bytes
        {
            let (mut clock, mut stack) = (columns.start_millis, None);
            for index in self.next_sample..self.next_sample + count {
                clock = clock.saturating_add(*entry(&columns.sample_millis, index, "a time")?);
                let index_in = |column: &[u32], count: usize| -> Decoded<u32> {
                    let found = column.get(index).filter(|&&found| (found as usize) < count);
                    Ok(*found.ok_or("a sample refers to an entry that it does not have")?)
                };
                let mut sample = Sample {
                    event: index_in(&columns.sample_event, part.events.len())?,
                    resource: index_in(&columns.sample_resource, part.resources.len())?,
                    thread: index_in(&columns.sample_thread, part.threads.len() + 1)?.checked_sub(1),
                    link: index_in(&columns.sample_link, part.links.len() + 1)?,
                    stack: 0,
                    unix_nanos: nanos(clock),
                    value: columns.sample_value[index],
                };
                if keeps(
                    &part.events[sample.event as usize],
                    &part.resources[sample.resource as usize],
                    &mut sample,
                ) {
                    sample.stack =
                        *stack.get_or_insert_with(|| part.stacks.push(self.path.iter().rev().copied()));
                    part.samples.push(sample);
                }
            }
            self.next_sample += count;
            self.steps += stack.map_or(0, |_| self.path.len());
            if self.steps > MAX_STEPS {
                return Err(Problem::TooComplex);
            }

            self.own_samples = columns.node_samples.get(self.next_node).map(|&count| count as usize);
            if self.own_samples.is_some() {
                let returns = *entry(&columns.node_returns, self.next_node, "a node")?;
                let frame = *entry(&columns.node_frame, self.next_node, "a node")?;
                entry(&columns.frame_kind, frame, "a frame")?;
                self.path.truncate(self.path.len().saturating_sub(returns as usize));
                self.path.push(frame);
                self.next_node += 1;
            }
        }
        Ok(())
    }
}

struct Tables<'a> {
    columns: &'a Columns,
    /// One text may be copied many times.
    budget: Builder,
}

/// The rows of a table.
fn rows<const N: usize>(columns: [&Vec<u32>; N]) -> Decoded<impl Iterator<Item = [u32; N]>> {
    let count = columns[0].len();
    if columns.iter().any(|column| column.len() != count) {
        return Err("the columns of a table differ in length".into());
    }
    Ok((0..count).map(move |index| columns.map(|column| column[index])))
}

impl<'a> Tables<'a> {
    fn text(&mut self, index: impl TryInto<usize>) -> Decoded<&'a str> {
        let text = entry(&self.columns.texts, index, "a text")?;
        self.budget.charge(text.len())?;
        Ok(text)
    }

    fn profile(mut self) -> Decoded<Profile> {
        let columns = self.columns;
        let mut profile =
            Profile { resources: self.resources()?, frames: self.frames()?, ..Profile::default() };
        for ([name, unit], &period_nanos) in
            rows([&columns.event_name, &columns.event_unit])?.zip(&columns.event_period)
        {
            let unit = self.text(unit)?;
            let measures = [Measure::Blocked, Measure::Bytes, Measure::Millionths];
            let measure = match period_nanos {
                0 => measures.into_iter().find(|measure| measure.unit() == unit).unwrap_or(Measure::Count),
                _ => Measure::Ticks { period_nanos },
            };
            profile.events.push(Event { name: self.text(name)?.into(), measure });
        }
        for [id, name] in rows([&columns.thread_id, &columns.thread_name])? {
            profile.threads.push(Thread { id, name: self.text(name)?.into() });
        }
        let links = columns.links.chunks_exact(24).map(|ids| Link::new(&ids[..16], &ids[16..]));
        profile.links = links.map(Option::unwrap_or_default).collect();
        Ok(profile)
    }

    fn resources(&mut self) -> Decoded<Vec<Resource>> {
        let columns = self.columns;
        let (mut attributes, mut values) =
            (rows([&columns.attribute_key, &columns.attribute_form])?.zip(0..), columns.values.iter());
        let mut resources = Vec::new();
        for [name, count] in rows([&columns.resource_name, &columns.resource_attributes])? {
            let mut resource = Resource { name: self.text(name)?.into(), attributes: Vec::new() };
            for ([key, form], row) in attributes.by_ref().take(count as usize) {
                let mut next = || values.next().copied().ok_or("it lacks an attribute's value");
                let value = match form {
                    TEXT => Value::Text(self.text(next()?)?.into()),
                    INTEGER => Value::Integer(next()?),
                    _ => Value::List(
                        (LIST..form).map(|_| Ok(self.text(next()?)?.into())).collect::<Decoded<_>>()?,
                    ),
                };
                let is_label = columns.labels.binary_search(&row).is_ok();
                resource.attributes.push(Attribute { key: self.text(key)?.into(), value, is_label });
            }
            resources.push(resource);
        }
        Ok(resources)
    }

    fn frames(&mut self) -> Decoded<Vec<Frame>> {
        let columns = self.columns;
        let (mut mappings, mut functions, mut frames) = (vec![None], Vec::new(), Vec::new());
        for [name, path, id] in
            rows([&columns.mapping_name, &columns.mapping_path, &columns.mapping_build_id])?
        {
            let gnu = Some(self.text(id)?).filter(|id| !id.is_empty()).map(String::from);
            let (file_name, path) = (self.text(name)?.into(), self.text(path)?.into());
            let build_ids = BuildIds { gnu, ..BuildIds::default() };
            mappings.push(Some(Arc::new(Mapping { file_name, path, build_ids, ..Mapping::default() })));
        }
        let Columns { function_name, function_system_name, function_file, function_start_line, .. } = columns;
        for [name, system_name, file, start_line] in
            rows([function_name, function_system_name, function_file, function_start_line])?
        {
            let (name, system_name, file) =
                (self.text(name)?.into(), self.text(system_name)?.into(), self.text(file)?.into());
            functions.push(Arc::new(Function { name, system_name, file, start_line }));
        }
        let mut all_lines = rows([&columns.line_function, &columns.line_number])?;
        for [kind, mapping, count] in
            rows([&columns.frame_kind, &columns.frame_mapping, &columns.frame_lines])?
        {
            let lines = all_lines.by_ref().take(count as usize);
            let lines = lines.map(|[function, number]| {
                Ok(Line { function: entry(&functions, function, "a function")?.clone(), number })
            });
            let lines = Some(lines.collect::<Decoded<Lines>>()?).filter(|lines| !lines.is_empty());
            frames.push(Frame {
                kind: FrameKind::named(self.text(kind)?).unwrap_or(FrameKind::Native),
                mapping: entry(&mappings, mapping, "a mapping")?.clone(),
                address: 0,
                lines: lines.ok_or("a frame has no name")?,
            });
        }
        Ok(frames)
    }
}
