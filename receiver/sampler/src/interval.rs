//! One interval's samples, with equal stacks and frames stored once, before any name is looked up.

use std::hash::{BuildHasher, Hash};
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use hashbrown::{DefaultHashBuilder, HashMap, HashTable};
use stacktap_ebpf::KernelSymbol;
use stacktap_ebpf::shared::SampleHeader;
use stacktap_memory::Share;
use stacktap_model::{Link, Sample, Stacks, Thread, clean_text};
use stacktap_runtimes::{Language, ScriptCode};

use crate::code::{Code, RawFrame, Source};
use crate::identity::{Identity, Owner};

/// An interval ends early at this size, or with this many files held open.
const MAX_BYTES: usize = 16 << 20;
const MAX_SOURCES: usize = 2048;
/// One is being filled, four may wait, and the others are being named, handed on and encoded.
const BATCHES_AT_ONCE: usize = 8;

/// A finished interval, on its way to be named.
#[derive(Default)]
pub struct Batch {
    pub unix_nanos: std::ops::Range<u64>,
    /// No more will follow.
    pub is_last: bool,
    pub sources: Vec<Source>,
    /// For each source, the language that it is the interpreter of.
    pub interpreters: Vec<Option<Language>>,
    /// What the addresses of script frames index.
    pub scripts: Vec<Arc<ScriptCode>>,
    /// An index into `sources`, and an address there.
    pub locations: Vec<(u32, u64)>,
    /// Of indices into `locations`.
    pub stacks: Stacks,
    /// What a sample's `resource` indexes.
    pub owners: Vec<Owner>,
    pub threads: Vec<Thread>,
    pub links: Vec<Link>,
    pub samples: Vec<Sample>,
    pub kernel_symbols: Vec<KernelSymbol>,
}

#[derive(Default)]
pub struct Interval {
    pub batch: Batch,
    hasher: DefaultHashBuilder,
    codes: Shared<Rc<Code>>,
    identities: Shared<Rc<Identity>>,
    scripts: Shared<Arc<ScriptCode>>,
    /// Of script code and command lines, which the interval keeps alive.
    pinned_bytes: usize,
    location_index: HashTable<u32>,
    stack_index: HashTable<u32>,
    link_index: HashTable<u32>,
    thread_index: HashMap<(u32, [u8; 16]), u32>,
    stack: Vec<u32>,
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
    pub fn script_index(&mut self, code: &Arc<ScriptCode>) -> u32 {
        let (next, index) = (self.scripts.values.len(), self.scripts.index_of(code));
        self.pinned_bytes += if index as usize == next { code.size_bytes() } else { 0 };
        index
    }

    pub fn add(
        &mut self,
        header: &SampleHeader,
        unix_nanos: u64,
        identity: &Rc<Identity>,
        with_thread: bool,
        frames: &[RawFrame],
    ) {
        let Batch { locations, stacks, threads, samples, .. } = &mut self.batch;
        self.stack.clear();
        for run in frames.chunk_by(|a, b| Rc::ptr_eq(&a.0, &b.0)) {
            let source = self.codes.index_of(&run[0].0);
            for &(_, address) in run {
                let next = locations.len() as u32;
                let index =
                    intern(&mut self.location_index, &self.hasher, &(source, address), next, |index| {
                        &locations[index as usize]
                    });
                locations.extend((index == next).then_some((source, address)));
                self.stack.push(index);
            }
        }
        let next = stacks.len() as u32;
        let stack =
            intern(&mut self.stack_index, &self.hasher, &*self.stack, next, |index| stacks.get(index));
        if stack == next {
            stacks.push(self.stack.iter().copied());
        }
        let thread = with_thread.then(|| {
            *self.thread_index.entry((header.tid, header.thread_name)).or_insert_with(|| {
                threads.push(Thread { id: header.tid, name: clean_text(header.name()) });
                threads.len() as u32 - 1
            })
        });
        let (next, resource) = (self.identities.values.len(), self.identities.index_of(identity));
        if resource as usize == next {
            self.pinned_bytes += identity.command_line().map_or(0, |words| words.len());
        }
        samples.push(Sample {
            event: header.event,
            value: header.value,
            resource,
            thread,
            stack,
            link: 0,
            unix_nanos,
        });
    }

    /// Says which span the latest sample was taken in.
    pub fn link_last(&mut self, link: Link) {
        let Batch { links, samples, .. } = &mut self.batch;
        let Some(sample) = samples.last_mut() else { return };
        let next = links.len() as u32;
        let index = intern(&mut self.link_index, &self.hasher, &link, next, |index| &links[index as usize]);
        links.extend((index == next).then_some(link));
        sample.link = index + 1;
    }

    pub fn is_full(&self) -> bool {
        self.size_bytes() > MAX_BYTES.min(Share::Batches.bytes() / BATCHES_AT_ONCE)
            || self.codes.values.len() > MAX_SOURCES
    }

    fn size_bytes(&self) -> usize {
        let Batch { locations, stacks, samples, threads, links, kernel_symbols, .. } = &self.batch;
        // Naming and encoding multiply what each of these takes.
        let records = locations.len()
            + links.len()
            + threads.len()
            + kernel_symbols.len()
            + self.identities.values.len();
        stacks.size_bytes() + size_of_val(&**samples) + records * 128 + self.pinned_bytes
    }

    pub fn finish(self, unix_nanos: std::ops::Range<u64>) -> Batch {
        if self.size_bytes() > Share::Batches.bytes() / BATCHES_AT_ONCE {
            Share::Batches.note_shedding();
        }
        Batch {
            unix_nanos,
            sources: self.codes.values.iter().map(|code| code.source.clone()).collect(),
            interpreters: self
                .codes
                .values
                .iter()
                .map(|code| Some(code.interpreter.as_ref()?.language()))
                .collect(),
            scripts: self.scripts.values,
            owners: self.identities.values.iter().map(|identity| identity.owner()).collect(),
            ..self.batch
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_spans_fill_an_interval_and_share_their_stack() {
        let (identity, frames) = (Identity::new(1, Box::default(), None), [(Code::new(Source::Kernel), 7)]);
        let mut interval = Interval::default();
        for span in (2..).map(|count: u64| count / 2) {
            interval.add(&SampleHeader::default(), 0, &identity, false, &frames);
            interval.link_last(Link { span_id: span.to_be_bytes(), ..Link::default() });
            if interval.is_full() {
                break;
            }
        }
        let Batch { links, samples, stacks, locations, .. } = interval.finish(0..1);
        assert_eq!((stacks.len(), locations.len(), links.len()), (1, 1, samples.len().div_ceil(2)));
        assert!(size_of_val(&*links) * 2 + size_of_val(&*samples) < MAX_BYTES);
    }
}
