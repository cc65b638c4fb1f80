//! Who holds how much memory, and the samples that say so.

use std::hash::{Hash, Hasher};
use std::rc::Rc;

use hashbrown::HashMap;
use stacktap_ebpf::EventSource;
use stacktap_model::Sample;
use stacktap_runtimes::memory::Objects;

use crate::Options;
use crate::aggregate::{Interval, RawThread, Site};
use crate::processes::Identity;

#[derive(Clone)]
pub struct Holder {
    pub event: u32,
    pub identity: Rc<Identity>,
    pub thread: Option<RawThread>,
    pub site: Site,
}

#[derive(Clone)]
pub struct Holding {
    pub holder: Holder,
    pub objects: Objects,
}

/// Holdings, with those of one holder added up.
#[derive(Clone, Default)]
pub struct Sums(pub HashMap<Holder, Objects>);

/// The indices of the memory events that are on.
#[derive(Clone, Copy)]
pub struct Events {
    pub alloc: Option<u32>,
    pub heap: Option<u32>,
    pub resident: Option<u32>,
    alloc_objects: Option<u32>,
    heap_objects: Option<u32>,
}

impl Holder {
    fn key(&self) -> impl Hash + Eq + use<> {
        (self.event, Rc::as_ptr(&self.identity), self.thread, self.site)
    }
}

impl PartialEq for Holder {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Holder {}

impl Hash for Holder {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.key().hash(hasher);
    }
}

impl Extend<Holding> for Sums {
    fn extend<I: IntoIterator<Item = Holding>>(&mut self, holdings: I) {
        for Holding { holder, objects } in holdings {
            let sum = self.0.entry(holder).or_default();
            (sum.count, sum.bytes) =
                (sum.count.saturating_add(objects.count), sum.bytes.saturating_add(objects.bytes));
        }
    }
}

impl Events {
    pub fn of(options: &Options) -> Self {
        let all = options.profile_events();
        let [alloc, heap, resident] = [EventSource::Alloc, EventSource::Heap, EventSource::Resident]
            .map(|source| options.kernel.index_of(&source));
        let [alloc_objects, heap_objects] = [alloc, heap].map(|bytes| {
            let objects = all[bytes?].objects()?;
            all.iter().position(|event| *event == objects)
        });
        let [alloc, heap, resident, alloc_objects, heap_objects] =
            [alloc, heap, resident, alloc_objects, heap_objects].map(|index| Some(index? as u32));
        Self { alloc, heap, resident, alloc_objects, heap_objects }
    }

    pub fn is_level(&self, event: u32) -> bool {
        [self.heap, self.resident].contains(&Some(event))
    }

    /// Adds the sample of the bytes, and then that of the objects if they are known.
    pub fn add(&self, Holding { holder, objects }: &Holding, unix_nanos: u64, interval: &mut Interval) {
        let blank = Sample {
            stack: holder.site.stack,
            ..interval.blank_sample(&holder.identity, holder.thread, unix_nanos)
        };
        let of_objects =
            if Some(holder.event) == self.alloc { self.alloc_objects } else { self.heap_objects };
        let of_objects = of_objects
            .filter(|_| Some(holder.event) != self.resident && (objects.count > 0 || objects.bytes == 0));
        for (event, value) in
            [(holder.event, objects.bytes)].into_iter().chain(of_objects.zip(Some(objects.count)))
        {
            let sample = Sample { event, value, ..blank };
            if self.is_level(holder.event) {
                interval.batch.readings.push((holder.site, sample));
            } else {
                interval.batch.samples.push(sample);
            }
        }
    }
}

/// Rounds up or down by `chance`, so that sums are not biased.
pub fn objects_in(bytes: u64, object_bytes: u64, chance: u64) -> u64 {
    let object_bytes = object_bytes.max(1);
    bytes.saturating_add((chance.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16) % object_bytes) / object_bytes
}
