//! How much of a batch one request may hold.
//!
//! Pyroscope turns each Profile of a request into a pprof, which shares no table with the others and
//! spells out each sample's stack, labels and mappings. Those are many times the size of the request,
//! and together they must fit its burst of 2 MiB.

use std::sync::Arc;

use hashbrown::HashMap;
use stacktap_model::{Attribute, Frame, Mapping, Profile, Sample};

use crate::backend::pyroscope::MAX_SAMPLES;
use crate::backend::texts;
use stacktap_formats::otlp::{is_one_entry, stands_alone};

const MAX_BYTES: usize = 2_000_000;

// The largest encoded size of each part of a pprof, without its strings.
const PROFILE_BYTES: usize = 256;
const SAMPLE_BYTES: usize = 20;
const LABEL_BYTES: usize = 10;
/// A repeated label's strings are among the first in the pprof, so their indices are short.
const REPEATED_LABEL_BYTES: usize = 6;
const MAPPING_BYTES: usize = 40;
const LOCATION_BYTES: usize = 22;
const LINE_BYTES: usize = 12;
const FUNCTION_BYTES: usize = 24;
const TEXT_BYTES: usize = 4;
/// Two labels, with ids in hexadecimal.
const LINK_BYTES: usize = 2 * (LABEL_BYTES + TEXT_BYTES) + 48;
/// Pyroscope refuses labels that are larger than this in total. Counting more would only put each sample into
/// a request of its own.
const MAX_RESOURCE_BYTES: usize = 96 << 10;

/// Equal only for samples that share a Profile.
fn profile_key(profile: &Profile, sample: &Sample) -> (u32, u32, bool) {
    (sample.event, sample.resource, stands_alone(profile, sample))
}

/// What a request's samples come to in Pyroscope.
#[derive(Clone, Copy, Default)]
pub struct Load {
    bytes: usize,
    samples: usize,
}

impl Load {
    /// `None` if one request cannot hold both.
    pub fn with(self, other: Self) -> Option<Self> {
        let both = Self { bytes: self.bytes + other.bytes, samples: self.samples + other.samples };
        (both.bytes <= MAX_BYTES && both.samples <= MAX_SAMPLES).then_some(both)
    }
}

pub struct Gauge<'a> {
    profile: &'a Profile,
    repeated: &'a [Vec<&'a Attribute>],
    /// The number of the pprof that is being measured, from 1.
    pprof: u32,
    /// The number of locations in that pprof so far.
    locations: u64,
    /// For each frame, the number of the last pprof that held it.
    frames: Vec<u32>,
    /// The same for functions and mappings, by their address.
    shared: HashMap<usize, u32>,
    /// The mappings of one stack. It is a field so that its buffer is reused.
    mappings: Vec<Option<*const Mapping>>,
}

impl<'a> Gauge<'a> {
    /// `repeated` has the attributes that the samples of each resource repeat.
    pub fn new(profile: &'a Profile, repeated: &'a [Vec<&'a Attribute>]) -> Self {
        let frames = vec![0; profile.frames.len()];
        Self {
            profile,
            repeated,
            pprof: 0,
            locations: 0,
            frames,
            shared: HashMap::new(),
            mappings: Vec::new(),
        }
    }

    /// Returns how many of the first samples fit into one request, which is at least one, and their load. The
    /// samples of each Profile must be neighbours.
    pub fn measure(&mut self, samples: &[Sample]) -> (usize, Load) {
        let (profile, mut last_key, mut load, mut count) = (self.profile, None, Load::default(), 0);
        for equal in samples.chunk_by(|a, b| is_one_entry(profile, a, b)) {
            let key = profile_key(profile, &equal[0]);
            let mut bytes = if last_key.replace(key) == Some(key) { 0 } else { self.begin_pprof(&equal[0]) };
            bytes += self.label_bytes(&equal[0]) + self.stack_bytes(equal[0].stack);
            let own = Load { bytes, samples: 1 };
            match load.with(own) {
                Some(both) => (load, count) = (both, count + equal.len()),
                None if count == 0 => return (equal.len(), own),
                None => break,
            }
        }
        (count, load)
    }

    fn begin_pprof(&mut self, sample: &Sample) -> usize {
        (self.pprof, self.locations) = (self.pprof + 1, 0);
        let attributes = texts(&self.profile.resources[sample.resource as usize]);
        let bytes: usize = attributes.map(|(key, text)| key.len() + text.len() + 2 * TEXT_BYTES).sum();
        // The attributes count twice: as the labels of the pprof, and in its string table.
        PROFILE_BYTES + 2 * bytes.min(MAX_RESOURCE_BYTES)
    }

    fn label_bytes(&self, sample: &Sample) -> usize {
        let thread = sample.thread.map(|thread| &self.profile.threads[thread as usize]);
        let digits = u32::MAX.ilog10() as usize + 1;
        REPEATED_LABEL_BYTES * self.repeated[sample.resource as usize].len()
            + thread.map_or(0, |thread| 2 * (LABEL_BYTES + TEXT_BYTES) + digits + thread.name.len())
            + if sample.link == 0 { 0 } else { LINK_BYTES }
    }

    fn stack_bytes(&mut self, stack: u32) -> usize {
        let (profile, mut bytes) = (self.profile, SAMPLE_BYTES);
        self.mappings.clear();
        for &index in profile.stacks.get(stack) {
            let frame = &profile.frames[index as usize];
            let mapping = frame.mapping.as_ref().map(Arc::as_ptr);
            if !self.mappings.contains(&mapping) {
                self.mappings.push(mapping);
            }
            if std::mem::replace(&mut self.frames[index as usize], self.pprof) != self.pprof {
                self.locations += 1;
                bytes += self.new_frame_bytes(frame);
            }
        }
        let ids = profile.stacks.get(stack).len() * prost::encoding::encoded_len_varint(self.locations);
        bytes + ids + MAPPING_BYTES * self.mappings.len()
    }

    fn new_frame_bytes(&mut self, frame: &Frame) -> usize {
        let mut bytes = LOCATION_BYTES + LINE_BYTES * frame.lines.len();
        for function in frame.lines.iter().map(|line| &line.function).filter(|function| self.is_new(function))
        {
            let texts = [&function.name, &function.system_name, &function.file];
            bytes += FUNCTION_BYTES + texts.iter().map(|text| TEXT_BYTES + text.len()).sum::<usize>();
        }
        if let Some(mapping) = frame.mapping.as_ref().filter(|mapping| self.is_new(mapping)) {
            bytes += 2 * TEXT_BYTES
                + mapping.file_name.len()
                + mapping.build_ids.gnu.as_ref().map_or(0, String::len);
        }
        bytes
    }

    fn is_new<T>(&mut self, entry: &Arc<T>) -> bool {
        self.shared.insert(Arc::as_ptr(entry).addr(), self.pprof) != Some(self.pprof)
    }
}
