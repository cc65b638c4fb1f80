//! The heap profile that Go's runtime keeps: a list of buckets, one for each stack and size that it has sampled.

use stacktap_binary::Executable;
use stacktap_ebpf::abi::{BUCKET_HEAD_WORDS, GoHeap};
use stacktap_host::ProcessMemory;

use crate::common::memory::{Cached, Memory};

const DEFAULT_RATE: u64 = 512 << 10;
const HEAP_BUCKET: u64 = 1;
const HEAD_WORDS: usize = BUCKET_HEAD_WORDS as usize;
/// `GODEBUG` can raise the depth to this.
const MAX_FRAMES: u64 = 1024;
/// The first has been through a whole collection. The others wait for one, in no fixed order.
const CYCLES: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct GoHeapLayout {
    pub variables: GoHeap,
    /// A cycle starts with its counts of allocations and of frees.
    cycle_words: usize,
    /// The runtime cuts a stack off there.
    max_depth: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Bucket {
    pub address: u64,
    /// Leaf first, with one for each inlined call too.
    pub return_addresses: Vec<u64>,
    pub is_cut: bool,
    /// How many of its objects have been sampled since the program began.
    pub sampled: u64,
    /// How many of those are live.
    pub live: f64,
    object_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Objects {
    pub count: u64,
    pub bytes: u64,
}

impl GoHeapLayout {
    /// In the file's own addresses. The variables are found from the code that uses them, which stripping leaves.
    pub fn of(program: &Executable) -> Option<Self> {
        let release = program.go_release()?;
        let (cycle_words, max_depth) = match release {
            18..=22 => (4, 32),
            23..=26 => (4, 128),
            27 => (2, 128),
            _ => return None,
        };
        let [flush, next_sample, sample] =
            program.go_functions(["runtime.mProf_FlushLocked", "runtime.nextSample", "runtime.profilealloc"]);
        let zeroed = program.initialised_data().map(|data| data.end).max()?;
        let buckets = program.data_used_by(&flush?).into_iter().rfind(|&address| address >= zeroed)?;
        let used: Vec<_> = [next_sample, sample]
            .into_iter()
            .flatten()
            .flat_map(|code| program.data_used_by(&code))
            .collect();
        let has_default = |&address: &u64| {
            program.bytes_at(address, 8).is_some_and(|bytes| bytes == DEFAULT_RATE.to_le_bytes())
        };
        // Older releases set it as they start.
        let set_later = || used.iter().copied().rfind(|&address| release <= 20 && address >= zeroed);
        let rate = used.iter().copied().find(has_default).or_else(set_later)?;
        Some(Self { variables: GoHeap { buckets, rate }, cycle_words, max_depth })
    }

    /// `bias` leads from the process's addresses to the file's own, wrapping.
    pub fn in_process(self, bias: u64) -> Self {
        let [buckets, rate] =
            [self.variables.buckets, self.variables.rate].map(|address| address.wrapping_sub(bias));
        Self { variables: GoHeap { buckets, rate }, ..self }
    }

    /// The bytes between two samples, which is 0 if the profile is off, the newest buckets, and whether those are all.
    pub fn read(
        &self,
        process: ProcessMemory,
        max_buckets: usize,
        max_frames: usize,
    ) -> Option<(u64, Vec<Bucket>, bool)> {
        self.read_from(&Cached::by_pages(&process), max_buckets, max_frames)
    }

    fn read_from(
        &self,
        memory: &impl Memory,
        max_buckets: usize,
        max_frames: usize,
    ) -> Option<(u64, Vec<Bucket>, bool)> {
        let (mut address, mut buckets, mut frames) = (memory.word(self.variables.buckets, 0)?, Vec::new(), 0);
        while address != 0 && buckets.len() < max_buckets && frames < max_frames {
            let &[_, next, _, _, _, depth] = &memory.words(address, HEAD_WORDS)[..] else { return None };
            let words = memory
                .words(address, HEAD_WORDS + depth.min(MAX_FRAMES) as usize + CYCLES * self.cycle_words);
            buckets.push(self.bucket(std::mem::replace(&mut address, next), &words)?);
            frames += depth as usize;
        }
        Some((memory.word(self.variables.rate, 0)?, buckets, address == 0))
    }

    pub fn bucket(&self, address: u64, words: &[u64]) -> Option<Bucket> {
        let (&[_, _, HEAP_BUCKET, _, object_bytes, depth], rest) = words.split_first_chunk()? else {
            return None;
        };
        let (stack, counters) = rest.split_at_checked(depth.try_into().ok()?)?;
        let mut cycles = counters
            .get(..CYCLES * self.cycle_words)?
            .chunks(self.cycle_words)
            .map(|cycle| (cycle[0], cycle[1]));
        let (allocated, freed) = cycles.next()?;
        let (new, newly_freed) = cycles
            .fold((0u64, 0u64), |sum, cycle| (sum.0.saturating_add(cycle.0), sum.1.saturating_add(cycle.1)));
        let sampled = allocated.saturating_add(new);
        let (settled, not_freed) = (
            allocated.saturating_sub(freed) as f64,
            sampled.saturating_sub(freed.saturating_add(newly_freed)) as f64,
        );
        // Go's own profile lags by two collections, which may be most of a leak. All that is not freed would
        // count garbage. So the new objects are taken to survive as often as the earlier ones have.
        let expected =
            if allocated == 0 { not_freed } else { settled + new as f64 * settled / allocated as f64 };
        let (return_addresses, is_cut) = (stack.to_vec(), stack.len() == self.max_depth);
        Some(Bucket {
            address,
            return_addresses,
            is_cut,
            sampled,
            live: expected.min(not_freed),
            object_bytes,
        })
    }
}

impl Bucket {
    /// What so many of its samples stand for. The distances between samples are exponential, with the mean `rate`.
    pub fn scale(&self, samples: f64, rate: u64) -> Objects {
        let bytes = self.object_bytes.max(1) as f64;
        let count = if rate > 1 { samples / -(-bytes / rate as f64).exp_m1() } else { samples };
        // A process can write any numbers there, and sums of them must not overflow.
        let whole = |amount: f64| (amount.round() as u64).min(1 << 46);
        Objects { count: whole(count), bytes: whole(count * bytes) }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    const LAYOUT: GoHeapLayout =
        GoHeapLayout { variables: GoHeap { buckets: 0, rate: 8 }, cycle_words: 2, max_depth: 2 };

    fn words(next: u64, cycles: [u64; 8]) -> Vec<u64> {
        [&[0, next, HEAP_BUCKET, 0, 1024, 1, 0x40_1000][..], &cycles].concat()
    }

    #[test]
    fn new_objects_survive_as_often_as_the_earlier_ones() {
        let live = |cycles| LAYOUT.bucket(8, &words(0, cycles)).unwrap().live;
        assert_eq!(live([10, 0, 0, 0, 20, 0, 5, 0]), 35.0, "a leak");
        assert_eq!(live([100, 100, 30, 30, 40, 0, 0, 0]), 0.0, "garbage");
        assert_eq!(live([0, 0, 7, 2, 0, 0, 0, 0]), 5.0, "no collection has ended");
        assert_eq!(live([10, 0, 0, 10, 0, 0, 0, 0]), 0.0, "a cache that was dropped");
    }

    #[test]
    fn samples_are_scaled_as_the_runtime_does() {
        let bucket = LAYOUT.bucket(8, &words(0, [0; 8])).unwrap();
        assert_eq!(bucket.scale(2.0, DEFAULT_RATE), Objects { count: 1025, bytes: 1_049_600 });
        assert_eq!(bucket.scale(2.0, 1), Objects { count: 2, bytes: 2048 });
    }

    #[test]
    fn fuzz_go_heap() {
        let memory = |next| {
            [&[16, DEFAULT_RATE][..], &words(next, [3, 1, 0, 0, 1, 0, 0, 0])].concat().as_bytes().to_vec()
        };
        let in_circle = |buckets, frames| LAYOUT.read_from(&memory(16), buckets, frames).unwrap().1.len();
        assert_eq!([in_circle(9, 99), in_circle(99, 5)], [9, 5]);
        stacktap_fuzz::run("go_heap", &[memory(0)], |bytes| {
            LAYOUT.read_from(&bytes.to_vec(), 64, 4096).is_some_and(|(rate, buckets, _)| {
                buckets.iter().any(|bucket| bucket.scale(bucket.live, rate).bytes > 0)
            })
        });
    }
}
