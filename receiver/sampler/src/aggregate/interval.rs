//! One interval's samples, with equal stacks and frames stored once, before any name is looked up.

use std::hash::{BuildHasher, Hash};
use std::ops::Deref;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use hashbrown::{DefaultHashBuilder, HashMap, HashTable};
use stacktap_ebpf::abi::SampleHeader;
use stacktap_memory::Share;
use stacktap_model::{FrameKind, Link, Sample, Thread, clean_text};
use stacktap_runtimes::ScriptCode;

use super::{Batch, LossReason, RawThread, Site, Tags};
use crate::SECOND;
use crate::files::{Code, Held, ScriptAddress, Source};
use crate::processes::Identity;
use crate::traces::Request;
use crate::unwind::Stack;

/// An interval ends early at this size, or with this many files.
const MAX_BYTES: usize = 16 << 20;
const MAX_SOURCES: usize = 2048;
/// One is being filled, four may wait, and the others are being named, handed on and encoded.
const BATCHES_AT_ONCE: usize = 8;
/// Each set of tags gets a copy of its process's attributes.
const RESOURCE_BYTES: usize = 1024;

#[derive(Default)]
pub struct Interval {
    pub batch: Batch,
    hasher: DefaultHashBuilder,
    /// By the address of its code, which the weak reference keeps unique. A strong one would keep a file open.
    source_index: HashMap<usize, (u32, Weak<Code>)>,
    /// How many of the locations the naming thread has been told of.
    told_locations: usize,
    /// By when it is to be told of the others.
    naming_deadline: Option<u64>,
    /// The stack for each reason.
    loss_stacks: HashMap<LossReason, u32>,
    /// By resource, event and stack: the latest sample that stands for a loss.
    loss_samples: HashMap<(u32, u32, u32), usize>,
    /// The samples that user space has made by itself, such as those for losses, since this was last taken.
    pub made_count: u64,
    resources: Vec<(Rc<Identity>, Tags)>,
    /// By the address of the identity.
    resource_index: HashMap<(usize, Tags), u32>,
    /// The sums of waits, each under its sample with no value.
    pub(super) waits: HashMap<(Site, Sample), u64>,
    scripts: Shared<Arc<ScriptCode>>,
    /// Of script code, command lines and waits, which are kept until the interval ends.
    pub pinned_bytes: usize,
    location_index: HashTable<u32>,
    stack_index: HashTable<u32>,
    link_index: HashTable<u32>,
    thread_index: HashMap<RawThread, u32>,
    /// For the sample at hand: its locations, and the index of each piece of its script code.
    stack: Vec<u32>,
    script_indices: Vec<u32>,
}

/// Numbers shared values by their address, which holding them keeps unique.
struct Shared<T> {
    values: Vec<T>,
    index: HashMap<usize, u32>,
}

impl<T> Default for Shared<T> {
    fn default() -> Self {
        Self { values: Vec::new(), index: HashMap::new() }
    }
}

impl<T: Clone + Deref<Target: Sized>> Shared<T> {
    fn index_of(&mut self, value: &T) -> u32 {
        *self.index.entry(std::ptr::from_ref(&**value).addr()).or_insert_with(|| {
            self.values.push(value.clone());
            self.values.len() as u32 - 1
        })
    }
}

fn max_bytes() -> usize {
    MAX_BYTES.min(Share::Batches.bytes() / BATCHES_AT_ONCE)
}

/// Finds `wanted` among the values that `get` gives. If it is new, it gets the index `next`.
fn intern<'a, T: Hash + Eq + ?Sized + 'a>(
    index: &mut HashTable<u32>,
    hasher: &DefaultHashBuilder,
    wanted: &T,
    next: u32,
    get: impl Fn(u32) -> &'a T,
) -> u32 {
    *index
        .entry(hasher.hash_one(wanted), |&known| get(known) == wanted, |&known| hasher.hash_one(get(known)))
        .or_insert(next)
        .get()
}

impl Interval {
    fn script_index(&mut self, code: &Arc<ScriptCode>) -> u32 {
        let (next, index) = (self.scripts.values.len(), self.scripts.index_of(code));
        self.pinned_bytes += if index as usize == next { code.size_bytes() } else { 0 };
        index
    }

    /// An empty one that comes after this.
    pub fn successor(&self) -> Self {
        Self {
            batch: Batch { number: self.batch.number.wrapping_add(1), ..Batch::default() },
            ..Self::default()
        }
    }

    /// `time` is that of its sample.
    pub fn add_stack(&mut self, Stack { frames, script_code, .. }: &Stack, time: u64) -> Site {
        self.script_indices.clear();
        for code in script_code {
            let index = self.script_index(code);
            self.script_indices.push(index);
        }
        let Batch { sources, languages, locations, stacks, .. } = &mut self.batch;
        self.stack.clear();
        for run in frames.chunk_by(|a, b| Rc::ptr_eq(&a.0, &b.0)) {
            let code = &run[0].0;
            let &mut (source, _) = self.source_index.entry(Rc::as_ptr(code).addr()).or_insert_with(|| {
                sources.push(code.source.clone());
                languages.push(code.runtimes.iter().map(|runtime| runtime.language).collect());
                (sources.len() as u32 - 1, Rc::downgrade(code))
            });
            let known_locations = locations.len();
            for &(_, address) in run {
                let address = match code.source {
                    Source::Script(_) => {
                        let ScriptAddress { name_of, file_of, line } = ScriptAddress::unpack(address);
                        let [name_of, file_of] =
                            [name_of, file_of].map(|index| self.script_indices[index as usize]);
                        ScriptAddress { name_of, file_of, line }.pack()
                    }
                    _ => address,
                };
                let next = locations.len() as u32;
                let index =
                    intern(&mut self.location_index, &self.hasher, &(source, address), next, |index| {
                        &locations[index as usize]
                    });
                locations.extend((index == next).then_some((source, address)));
                self.stack.push(index);
            }
            if locations.len() > known_locations {
                let deadline = code.naming_deadline(time);
                self.naming_deadline = Some(deadline.min(self.naming_deadline.unwrap_or(deadline)));
            }
        }
        let next = stacks.len() as u32;
        let stack =
            intern(&mut self.stack_index, &self.hasher, &*self.stack, next, |index| stacks.get(index));
        if stack == next {
            stacks.push(self.stack.iter().copied());
        }
        Site { interval: self.batch.number, stack }
    }

    /// One of this owner, for the caller to fill in.
    pub fn blank_sample(
        &mut self,
        identity: &Rc<Identity>,
        thread: Option<RawThread>,
        unix_nanos: u64,
    ) -> Sample {
        self.tagged_sample(identity, Tags::default(), thread, unix_nanos)
    }

    pub(super) fn tagged_sample(
        &mut self,
        identity: &Rc<Identity>,
        tags: Tags,
        thread: Option<RawThread>,
        unix_nanos: u64,
    ) -> Sample {
        let (resource, threads) = (self.resource_of(identity, tags), &mut self.batch.threads);
        let thread = thread.map(|(id, name)| {
            *self.thread_index.entry((id, name)).or_insert_with(|| {
                threads.push(Thread {
                    id,
                    name: clean_text(name.split(|&byte| byte == 0).next().unwrap_or_default()),
                });
                threads.len() as u32 - 1
            })
        });
        Sample { event: 0, resource, thread, stack: 0, link: 0, unix_nanos, value: 0 }
    }

    pub fn add(
        &mut self,
        header: &SampleHeader,
        unix_nanos: u64,
        identity: &Rc<Identity>,
        with_thread: bool,
        stack: &Stack,
    ) {
        let stack = self.add_stack(stack, header.time).stack;
        let sample =
            self.blank_sample(identity, with_thread.then_some((header.tid, header.thread_name)), unix_nanos);
        self.batch.samples.push(Sample { event: header.event, value: header.value, stack, ..sample });
    }

    /// The stack whose only frame names the reason.
    pub fn site_of_loss(&mut self, reason: LossReason) -> Site {
        let Batch { sources, languages, locations, stacks, number, .. } = &mut self.batch;
        let stack = *self.loss_stacks.entry(reason).or_insert_with(|| {
            locations.push((sources.len() as u32, 0));
            sources.push(Source::Label(FrameKind::Truncated, reason.frame_name().into()));
            languages.push(Vec::new());
            stacks.push([locations.len() as u32 - 1])
        });
        Site { interval: *number, stack }
    }

    fn resource_of(&mut self, identity: &Rc<Identity>, tags: Tags) -> u32 {
        *self.resource_index.entry((Rc::as_ptr(identity).addr(), tags)).or_insert_with_key(|(_, tags)| {
            self.pinned_bytes += identity.command_line().map_or(0, |words| words.len());
            let texts = tags
                .labels
                .iter()
                .flat_map(|labels| labels.iter())
                .map(|(key, value)| key.len() + value.len());
            self.pinned_bytes +=
                texts.sum::<usize>() + if *tags == Tags::default() { 0 } else { RESOURCE_BYTES };
            self.resources.push((Rc::clone(identity), tags.clone()));
            self.resources.len() as u32 - 1
        })
    }

    /// The losses of one kind within a second share a sample.
    pub fn add_loss(
        &mut self,
        identity: &Rc<Identity>,
        event: u32,
        reason: LossReason,
        value: u64,
        unix_nanos: u64,
    ) {
        if value == 0 {
            return;
        }
        let (resource, stack) =
            (self.resource_of(identity, Tags::default()), self.site_of_loss(reason).stack);
        let samples = &mut self.batch.samples;
        let latest = self.loss_samples.entry((resource, event, stack)).or_insert(usize::MAX);
        match samples.get_mut(*latest).filter(|sample| sample.unix_nanos.abs_diff(unix_nanos) < SECOND) {
            Some(sample) => sample.value += value,
            None => {
                *latest = samples.len();
                samples.push(Sample { event, value, resource, thread: None, stack, link: 0, unix_nanos });
                self.made_count += 1;
            }
        }
    }

    /// Gives up all but the totals of each process. Returns how many samples that replaces.
    pub fn reduce_to_totals(&mut self, unix_nanos: u64) -> usize {
        let mut full = std::mem::replace(self, self.successor());
        full.made_count += full.waits.len() as u64;
        full.batch.samples.extend(full.waits.drain().map(|((_, sample), value)| Sample { value, ..sample }));
        self.made_count = full.made_count;
        let nobody = Identity::nobody();
        for sample in &full.batch.samples {
            let has_room = self.size_bytes() < max_bytes() / 2;
            let identity = &full.resources[sample.resource as usize].0;
            let is_kept =
                has_room || self.resource_index.contains_key(&(Rc::as_ptr(identity).addr(), Tags::default()));
            let identity = if is_kept { identity } else { &nobody };
            self.add_loss(identity, sample.event, LossReason::Backlog, sample.value, unix_nanos);
        }
        // No later reading has a process that was killed.
        for &(site, sample) in &full.batch.readings {
            let identity = &full.resources[sample.resource as usize].0;
            if identity.is_oom_killed && self.size_bytes() < max_bytes() / 4 * 3 {
                let resource = self.resource_of(identity, Tags::default());
                self.batch.readings.push((site, Sample { resource, thread: None, ..sample }));
            }
        }
        full.batch.samples.len()
    }

    /// For a new reading. A backend would add it to one that is still in the interval, since naming is behind.
    pub fn drop_readings(&mut self) {
        let is_kept =
            |(identity, tags): &(Rc<Identity>, Tags)| identity.is_oom_killed || tags.cause.is_some();
        self.batch.readings.retain(|(_, sample)| is_kept(&self.resources[sample.resource as usize]));
    }

    pub fn hasten_naming(&mut self) {
        self.naming_deadline = Some(0);
    }

    pub fn is_naming_due(&self, time: u64) -> bool {
        self.naming_deadline.is_some_and(|deadline| deadline <= time)
    }

    /// The addresses in executables that are new since the last call.
    pub fn take_new_addresses(&mut self) -> Vec<(Held, Vec<u64>)> {
        self.naming_deadline = None;
        let Batch { sources, locations, .. } = &self.batch;
        let mut new = locations[std::mem::replace(&mut self.told_locations, locations.len())..].to_vec();
        new.sort_unstable();
        let of_file = |run: &[(u32, u64)]| match &sources[run[0].0 as usize] {
            Source::Executable(executable) => {
                Some((Held::new(executable), run.iter().map(|&(_, address)| address).collect()))
            }
            _ => None,
        };
        new.chunk_by(|a, b| a.0 == b.0).filter_map(of_file).collect()
    }

    /// Says whom the samples from this index on were taken for. They are of one process.
    pub fn mark_from(&mut self, first: usize, Request { link, labels }: Request) {
        let Some(&Sample { mut resource, .. }) = self.batch.samples.get(first) else { return };
        if labels.is_some() {
            resource = self
                .resource_of(&Rc::clone(&self.resources[resource as usize].0), Tags { labels, cause: None });
        }
        let link = self.link_number(link);
        self.batch.samples[first..]
            .iter_mut()
            .for_each(|sample| (sample.resource, sample.link) = (resource, link));
    }

    pub(super) fn link_number(&mut self, link: Option<Link>) -> u32 {
        let (Some(link), links) = (link, &mut self.batch.links) else { return 0 };
        let next = links.len() as u32;
        let index = intern(&mut self.link_index, &self.hasher, &link, next, |index| &links[index as usize]);
        links.extend((index == next).then_some(link));
        index + 1
    }

    pub fn is_full(&self) -> bool {
        self.size_bytes() > max_bytes() || self.batch.sources.len() > MAX_SOURCES
    }

    fn size_bytes(&self) -> usize {
        let Batch { locations, stacks, samples, readings, threads, links, .. } = &self.batch;
        // Naming and encoding multiply what each of these takes.
        let records =
            locations.len() + links.len() + threads.len() + self.resources.len() + self.waits.len() / 2;
        stacks.size_bytes()
            + size_of_val(&**samples)
            + size_of_val(&**readings)
            + records * 128
            + self.pinned_bytes
    }

    pub fn finish(self, unix_nanos: std::ops::Range<u64>) -> Batch {
        if self.size_bytes() > Share::Batches.bytes() / BATCHES_AT_ONCE {
            Share::Batches.note_shedding();
        }
        Batch {
            unix_nanos,
            scripts: self.scripts.values,
            owners: self.resources.iter().map(|(identity, _)| identity.owner()).collect(),
            tags: self.resources.into_iter().map(|(_, tags)| tags).collect(),
            ..self.batch
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_interval_keeps_the_totals_of_its_processes() {
        let identities = [1, 2].map(|pid| Identity::new(pid, Box::default()));
        let (mut interval, kernel, mut count) = (Interval::default(), Code::new(Source::Kernel), 0);
        for _ in 0..2 {
            while !interval.is_full() {
                for (identity, value) in identities.iter().zip([1, 3]) {
                    let header = SampleHeader { value, ..SampleHeader::default() };
                    interval.add(
                        &header,
                        0,
                        identity,
                        false,
                        &Stack { frames: vec![(Rc::clone(&kernel), count)], ..Stack::default() },
                    );
                }
                count += 1;
            }
            interval.reduce_to_totals(5);
        }
        let Batch { samples, owners, sources, .. } = interval.finish(0..9);
        let totals =
            samples.iter().map(|sample| (owners[sample.resource as usize].subject.pid, sample.value));
        assert_eq!(totals.collect::<Vec<_>>(), [(1, count), (2, 3 * count)]);
        assert!(matches!(&sources[..], [Source::Label(_, name)] if &**name == "[lost: backlog]"));
    }

    #[test]
    fn new_spans_fill_an_interval_and_share_their_stack() {
        let (identity, frames) = (
            Identity::new(1, Box::default()),
            Stack { frames: vec![(Code::new(Source::Kernel), 7)], ..Stack::default() },
        );
        let mut interval = Interval::default();
        for span in (2..).map(|count: u64| count / 2) {
            interval.add(&SampleHeader::default(), 0, &identity, false, &frames);
            let link = Some(Link { span_id: span.to_be_bytes(), ..Link::default() });
            interval.mark_from(interval.batch.samples.len() - 1, Request { link, labels: None });
            if interval.is_full() {
                break;
            }
        }
        let Batch { links, samples, stacks, locations, .. } = interval.finish(0..1);
        assert_eq!((stacks.len(), locations.len(), links.len()), (1, 1, samples.len().div_ceil(2)));
        assert!(size_of_val(&*links) * 2 + size_of_val(&*samples) < MAX_BYTES);
    }
}
