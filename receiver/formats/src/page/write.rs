use std::borrow::Cow;
use std::hash::Hash;
use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use flate2::write::GzEncoder;
use prost::encoding::encode_varint;
use stacktap_model::{Event, Interned, Profile, Resource, Value};

use super::{DATA_ELEMENT, Header, Label, NUMBERED_KINDS, PROCESS, PackedEvent, PackedResource, VERSION};

/// The HTML element that holds a page's packed profiles. `mode` tells the page's script how to show them.
pub fn data_element(mode: &str, packs: &[Vec<u8>]) -> String {
    let data = packs.iter().map(|pack| BASE64.encode(pack)).collect::<Vec<_>>().join("\n");
    format!("{DATA_ELEMENT}{VERSION}\" data-mode=\"{mode}\">\n{data}\n</script>")
}

pub fn pack(profile: &Profile, title: &str) -> Vec<u8> {
    let mut places = Places::new(profile);
    let mut keys = Interned::default();
    let key_of_sample: Vec<_> = profile
        .samples
        .iter()
        .map(|sample| index_in(&mut keys, (places.of_resource[sample.resource as usize], sample.stack)))
        .collect();
    let mut stacks: Vec<_> =
        keys.iter().zip(0..).map(|(&(process, stack), key)| (places.stack(process, stack), key)).collect();
    stacks.sort_unstable();

    let mut body = Vec::new();
    put(&mut body, [places.table.len() as u64]);
    put(&mut body, places.table.iter().flatten().map(|&number| number.into()));
    let stack_of_key = put_stacks(&mut body, &stacks);
    put_samples(&mut body, profile, key_of_sample.iter().map(|&key| stack_of_key[key as usize]));

    let header = Header {
        title: title.into(),
        start_micros: profile.start_unix_nanos / 1000,
        duration_micros: profile.duration_nanos.div_ceil(1000) + 1,
        events: profile.events.iter().map(pack_event).collect(),
        resources: profile.resources.iter().map(pack_resource).collect(),
        threads: profile.threads.iter().map(|thread| (thread.id, Cow::from(&thread.name))).collect(),
        kinds: places.kinds.into_iter().skip(NUMBERED_KINDS.len()).map(Cow::from).collect(),
        texts: places.texts.into_iter().map(Cow::from).collect(),
    };
    let header = serde_json::to_vec(&header).expect("a header is only texts and numbers");
    let mut length = Vec::new();
    put(&mut length, [header.len() as u64]);
    let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::new(3));
    let written = [length, header, body].iter().try_for_each(|part| gzip.write_all(part));
    written.and_then(|()| gzip.finish()).expect("memory takes every write")
}

fn put(out: &mut Vec<u8>, numbers: impl IntoIterator<Item = u64>) {
    numbers.into_iter().for_each(|number| encode_varint(number, out));
}

/// Writes equal stacks once, and returns the index that each key's stack got.
fn put_stacks(out: &mut Vec<u8>, sorted: &[(Vec<u32>, usize)]) -> Vec<u32> {
    let distinct = || sorted.chunk_by(|a, b| a.0 == b.0);
    put(out, [distinct().count() as u64]);
    let (mut stack_of_key, mut previous) = (vec![0; sorted.len()], &[][..]);
    for (equal, index) in distinct().zip(0..) {
        let stack = &equal[0].0[..];
        let shared = stack.iter().zip(previous).take_while(|(a, b)| a == b).count();
        put(out, [shared as u64, (stack.len() - shared) as u64]);
        put(out, stack[shared..].iter().map(|&place| place.into()));
        equal.iter().for_each(|&(_, key)| stack_of_key[key] = index);
        previous = stack;
    }
    stack_of_key
}

fn put_samples(out: &mut Vec<u8>, profile: &Profile, stacks: impl Iterator<Item = u32>) {
    let mut samples: Vec<_> = profile.samples.iter().zip(stacks).collect();
    samples.sort_unstable_by_key(|&(sample, stack)| (sample.unix_nanos, stack));
    put(out, [samples.len() as u64]);
    let mut clock = profile.start_unix_nanos / 1000;
    for &(sample, stack) in &samples {
        let step = (sample.unix_nanos / 1000).saturating_sub(clock);
        clock += step;
        let thread = sample.thread.map_or(0, |thread| thread + 1);
        put(out, [sample.event, sample.resource, thread, stack].map(u64::from));
        put(out, [step, sample.value]);
    }
    if !profile.links.is_empty() {
        put(out, [profile.links.len() as u64]);
        out.extend(profile.links.iter().flat_map(|link| link.trace_id.into_iter().chain(link.span_id)));
        put(out, samples.iter().map(|(sample, _)| sample.link.into()));
    }
}

fn pack_event(Event { name, measure }: &Event) -> PackedEvent {
    PackedEvent { name: name.clone(), unit: measure.unit().into(), scale: measure.scale() }
}

fn pack_resource(resource: &Resource) -> PackedResource<'_> {
    let attributes = resource.attributes.iter().map(|attribute| {
        let label = match &attribute.value {
            Value::Text(text) => Label::Text(text.into()),
            Value::Integer(number) => Label::Integer(*number),
            list @ Value::List(_) => Label::Text(list.to_string().into()),
        };
        (Cow::from(&attribute.key), label)
    });
    PackedResource { name: Cow::from(&resource.name), attributes: attributes.collect() }
}

/// The lines of code that the samples pass through. The page has no use for addresses.
struct Places<'a> {
    profile: &'a Profile,
    /// The names of the kinds of frame, starting with [`NUMBERED_KINDS`].
    kinds: Interned<&'a str>,
    texts: Interned<&'a str>,
    table: Interned<[u32; 5]>,
    of_resource: Vec<Option<u32>>,
    /// Outermost first; empty until first needed.
    of_frame: Vec<Vec<u32>>,
}

impl<'a> Places<'a> {
    fn new(profile: &'a Profile) -> Self {
        let (mut texts, mut table) = (Interned::default(), Interned::default());
        let nothing = index_in(&mut texts, "");
        let names = profile.resources.iter().map(|resource| &*resource.name);
        let of_resource = names
            .map(|name| {
                (!name.is_empty())
                    .then(|| index_in(&mut table, [PROCESS, index_in(&mut texts, name), nothing, nothing, 0]))
            })
            .collect();
        let kinds = Interned::from_iter(NUMBERED_KINDS);
        Self { profile, kinds, texts, table, of_resource, of_frame: vec![Vec::new(); profile.frames.len()] }
    }

    fn stack(&mut self, process: Option<u32>, stack: u32) -> Vec<u32> {
        let frames = self.profile.stacks.get(stack);
        let mut places = Vec::with_capacity(frames.len() + 1);
        places.extend(process);
        for &index in frames.iter().rev() {
            let (frame, known) = (&self.profile.frames[index as usize], &mut self.of_frame[index as usize]);
            if known.is_empty() {
                let kind = 1 + index_in(&mut self.kinds, frame.kind.as_str());
                let module = index_in(&mut self.texts, frame.module());
                known.extend(frame.lines.iter().rev().map(|line| {
                    let [name, file] = [&line.function.name, &line.function.file]
                        .map(|text| index_in(&mut self.texts, text));
                    index_in(&mut self.table, [kind, name, file, module, line.number])
                }));
            }
            places.extend_from_slice(known);
        }
        places
    }
}

fn index_in<T: Hash + Eq>(table: &mut Interned<T>, value: T) -> u32 {
    table.insert_full(value).0 as u32
}
