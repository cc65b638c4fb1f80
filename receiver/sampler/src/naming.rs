//! Turns a batch of raw stacks into a profile.

use hashbrown::HashMap;
use stacktap_binary::{KernelSymbols, Symbolizer};
use stacktap_model::{Frame, FrameKind, Profile};

use crate::attribution::Unattributed;
use crate::code::{Side, Source};
use crate::interval::Batch;

pub struct Namer {
    pub symbolizer: Symbolizer,
    pub kernel: KernelSymbols,
    pub period_nanos: u64,
}

impl Namer {
    pub fn profile(&mut self, mut batch: Batch) -> Unattributed {
        // Code that was freed during the interval keeps its name until the interval is named.
        let last_changes: HashMap<_, _> =
            batch.kernel_symbols.iter().map(|symbol| (symbol.address, symbol.name.is_none())).collect();
        for symbol in batch.kernel_symbols.drain(..).filter(|symbol| symbol.name.is_some()) {
            self.kernel.update_generated(symbol.address, symbol.length.into(), symbol.name);
        }
        let (frames, frame_of_location) = self.frames(&batch.sources, &batch.locations);
        for (address, _) in last_changes.into_iter().filter(|&(_, is_freed)| is_freed) {
            self.kernel.update_generated(address, 0, None);
        }
        self.symbolizer.evict();
        batch.stacks.renumber(|location| frame_of_location[location as usize]);

        let profile = Profile {
            start_unix_nanos: batch.unix_nanos.start,
            duration_nanos: batch.unix_nanos.end - batch.unix_nanos.start,
            period_nanos: self.period_nanos,
            resources: Vec::new(),
            threads: batch.threads,
            frames,
            stacks: batch.stacks,
            samples: batch.samples,
        };
        Unattributed { profile, owners: batch.owners }
    }

    /// Names each file's addresses together and in order. Also gives each location's frame.
    fn frames(&mut self, sources: &[Source], locations: &[(u32, u64)]) -> (Vec<Frame>, Vec<u32>) {
        let mut order: Vec<_> = (0..locations.len() as u32).collect();
        order.sort_unstable_by_key(|&index| locations[index as usize]);
        let source_of = |index: u32| &sources[locations[index as usize].0 as usize];
        let mut groups: Vec<_> = order.chunk_by(|&a, &b| std::ptr::eq(source_of(a), source_of(b))).collect();
        groups.sort_by_cached_key(|group| match source_of(group[0]) {
            Source::Executable(executable) => Some(Symbolizer::priority(executable)),
            _ => None,
        });

        let (mut frames, mut frame_of_location) =
            (Vec::with_capacity(locations.len()), vec![0; locations.len()]);
        for group in groups {
            for (&location, frame) in group.iter().zip(frames.len() as u32..) {
                frame_of_location[location as usize] = frame;
            }
            let addresses: Vec<_> = group.iter().map(|&index| locations[index as usize].1).collect();
            match source_of(group[0]) {
                Source::Kernel => frames.extend(self.kernel.frames(&addresses)),
                Source::Executable(executable) => {
                    frames.extend(self.symbolizer.frames(executable, &addresses))
                }
                Source::Opaque(name) => frames.extend(addresses.iter().map(|&address| Frame {
                    address,
                    ..Frame::named(FrameKind::Native, format!("{name}+{address:#x}"))
                })),
                Source::Omitted(Side::Kernel) => frames.push(Frame::named(FrameKind::Kernel, "[kernel]")),
                Source::Omitted(Side::User) => frames.push(Frame::named(FrameKind::Native, "[user]")),
                Source::Cut(cut) => frames.push(Frame::truncated(cut.reason())),
            }
        }
        (frames, frame_of_location)
    }
}
