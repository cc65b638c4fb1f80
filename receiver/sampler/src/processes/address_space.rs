//! The executable mappings of one process.

use std::cell::RefCell;
use std::rc::Rc;

use stacktap_ebpf::Mmap;
use stacktap_host::Root;
use stacktap_runtimes::holds_generated_code;

use crate::files::{MappedFile, VDSO};

const MAX_REGIONS: usize = 4096;
/// Anonymous code this close together counts as one region, which keeps a JIT's list short.
const ANONYMOUS_GAP: u64 = 1 << 20;
/// The kernel backs shared anonymous memory with a file of this name.
const SHARED_MEMORY: &[u8] = b"/dev/zero (deleted)";

/// Sorted and disjoint. perf reports no `munmap`, so a region stays until another takes its place.
/// A child shares its parent's list until one of them changes it.
#[derive(Clone, Default)]
pub struct AddressSpace(Rc<Vec<Region>>);

#[derive(Clone)]
pub struct Region {
    pub start: u64,
    pub end: u64,
    /// When this region took the place of code that the kernel side may have known; else 0.
    pub replaced_at: u64,
    /// `None` for anonymous code.
    pub file: Option<Rc<MappedFile>>,
    /// Whether it is anonymous code that forks share.
    pub is_shared: bool,
}

impl Region {
    pub fn new(mmap: Mmap, mapped_at: Option<u64>, root: Option<&Root>) -> Self {
        let root = root.map(Root::downgrade).unwrap_or_default();
        let (start, end) = (mmap.start, mmap.end);
        let is_shared = &*mmap.path == SHARED_MEMORY;
        let is_anonymous = mmap.file.inode == 0 || is_shared || holds_generated_code(&mmap.path);
        let has_file = !is_anonymous || &*mmap.path == VDSO;
        let file =
            has_file.then(|| Rc::new(MappedFile { mmap, mapped_at, root, opened: RefCell::default() }));
        Self { start, end, replaced_at: 0, file, is_shared }
    }

    fn is_unopened(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.opened.borrow().is_none())
    }

    /// Whether a look at /proc that found `self` tells nothing that `known` does not.
    fn repeats(&self, known: &Self) -> bool {
        let placement = |region: &Self| {
            let mmap = &region.file.as_ref()?.mmap;
            Some((mmap.file.inode, mmap.start.wrapping_sub(mmap.file_offset)))
        };
        (known.start <= self.start && self.end <= known.end)
            && (placement(self), self.is_shared) == (placement(known), known.is_shared)
    }
}

impl AddressSpace {
    pub fn regions(&self) -> &[Region] {
        &self.0
    }

    /// Its part of a list that may be shared, with paths of a usual length.
    pub fn size_bytes(&self) -> usize {
        let files = self.0.len() * (size_of::<MappedFile>() + 96);
        (self.0.capacity() * size_of::<Region>() + files) / Rc::strong_count(&self.0)
    }

    pub fn find(&self, address: u64) -> Option<&Region> {
        self.0
            .get(self.0.partition_point(|region| region.end <= address))
            .filter(|region| region.start <= address)
    }

    /// Adds what /proc shows, unless it is known already. When the list is full, only the region
    /// with the address that is sought gets in. Returns what [`Self::insert`] does.
    pub fn merge(&mut self, region: Region, sought: u64, now: u64) -> bool {
        if self.find(region.start).is_some_and(|known| region.repeats(known)) {
            return false;
        }
        if self.0.len() >= MAX_REGIONS
            && (region.start..region.end).contains(&sought)
            && let Some(spare) = self.0.iter().position(|other| other.file.is_none() || other.is_unopened())
        {
            Rc::make_mut(&mut self.0).remove(spare);
        }
        self.insert(region, now)
    }

    /// Returns whether code that the kernel side may know has been replaced.
    pub fn insert(&mut self, mut new: Region, now: u64) -> bool {
        let regions = Rc::make_mut(&mut self.0);
        let mut first = regions.partition_point(|region| region.end <= new.start);
        let mut last = regions.partition_point(|region| region.start < new.end);
        let displaced = &regions[first..last];
        let has_replaced =
            displaced.iter().any(|old| !old.is_unopened() && (old.file.is_some() || new.file.is_some()));
        new.replaced_at =
            if has_replaced { now } else { displaced.iter().map(|old| old.replaced_at).max().unwrap_or(0) };

        let mut before = displaced
            .first()
            .filter(|old| old.start < new.start)
            .map(|old| Region { end: new.start, ..old.clone() });
        let mut after = displaced
            .last()
            .filter(|old| old.end > new.end)
            .map(|old| Region { start: new.end, ..old.clone() });
        if new.file.is_none() {
            if before.is_none() && first > 0 {
                first -= 1;
                before = Some(regions[first].clone());
            }
            if after.is_none() && last < regions.len() {
                after = Some(regions[last].clone());
                last += 1;
            }
            for neighbour in [&mut before, &mut after] {
                let is_near = |other: &Region| {
                    other.start.max(new.start).saturating_sub(other.end.min(new.end)) <= ANONYMOUS_GAP
                };
                let is_alike = |other: &Region| other.file.is_none() && other.is_shared == new.is_shared;
                if let Some(other) = neighbour.take_if(|other| is_alike(other) && is_near(other)) {
                    (new.start, new.end) = (new.start.min(other.start), new.end.max(other.end));
                    new.replaced_at = new.replaced_at.max(other.replaced_at);
                }
            }
        }
        // What is forgotten here is sought in /proc if a sample ever hits it.
        let room = MAX_REGIONS - (regions.len() - (last - first));
        regions.splice(first..last, [before, Some(new), after].into_iter().flatten().take(room));
        has_replaced
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use stacktap_ebpf::InodeId;

    use super::*;

    fn region(start: u64, end: u64, inode: u64) -> Region {
        let file = InodeId { inode, ..InodeId::default() };
        Region::new(Mmap { start, end, file_offset: 0, file, path: Box::default() }, None, None)
    }

    fn inode_at(space: &AddressSpace, address: u64) -> Option<u64> {
        space.find(address).map(|region| region.file.as_ref().map_or(0, |file| file.mmap.file.inode))
    }

    #[test]
    fn the_list_is_bounded_but_admits_what_is_sought() {
        let mut space = AddressSpace::default();
        for index in 1..=10_000 {
            space.insert(region(index << 13, (index << 13) + 4096, index), 1);
        }
        assert_eq!((space.regions().len(), inode_at(&space, 9000 << 13)), (MAX_REGIONS, None));
        space.merge(region(9000 << 13, (9000 << 13) + 4096, 9000), 9000 << 13, 2);
        assert_eq!((space.regions().len(), inode_at(&space, 9000 << 13)), (MAX_REGIONS, Some(9000)));
    }

    #[test]
    fn shared_memory_is_anonymous_code_that_stays_apart_and_is_not_replaced_by_itself() {
        let file = InodeId { inode: 7, ..InodeId::default() };
        let mmap = Mmap { start: 100, end: 200, file_offset: 0, file, path: SHARED_MEMORY.into() };
        let mut space = AddressSpace::default();
        space.insert(region(0, 100, 0), 1);
        assert!(!(1..3).any(|now| space.insert(Region::new(mmap.clone(), None, None), now)));
        let kinds =
            space.regions().iter().map(|region| (region.start, region.is_shared, region.file.is_none()));
        assert_eq!(Vec::from_iter(kinds), [(0, false, true), (100, true, true)]);
    }

    #[test]
    fn a_child_keeps_what_it_inherited() {
        let mut parent = AddressSpace::default();
        parent.insert(region(0, 100, 1), 1);
        let child = parent.clone();
        parent.insert(region(0, 100, 2), 2);
        assert_eq!((inode_at(&parent, 50), inode_at(&child, 50)), (Some(2), Some(1)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_latest_mapping_of_an_address_wins(mappings in prop::collection::vec((0..90u64, 1..10u64, 0..4u64), 1..40)) {
            let (mut space, mut expected) = (AddressSpace::default(), [None; 100]);
            for (start, length, inode) in mappings {
                space.insert(region(start, start + length, inode), 1);
                expected[start as usize..(start + length) as usize].fill(Some(inode));
            }
            prop_assert!(space.regions().windows(2).all(|pair| pair[0].end <= pair[1].start));
            for (expected, address) in expected.into_iter().zip(0..) {
                let found = inode_at(&space, address);
                // Anonymous regions swallow the gaps between them.
                prop_assert!(found == expected || (expected, found) == (None, Some(0)));
            }
        }
    }
}
