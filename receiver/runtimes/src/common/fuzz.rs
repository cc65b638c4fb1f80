//! What the fuzz targets of all runtimes share.

use std::cell::RefCell;

use stacktap_ebpf::abi::{REG_STACK, Registers, SampleHeader, ThreadPath, WalkConfig};
use stacktap_ebpf::{Description, StackCopy, StoppedThread};
use stacktap_fuzz::Reads;

use crate::ScriptCode;
use crate::common::memory::Memory;

impl Memory for Reads<'_> {
    fn read(&self, _address: u64, out: &mut [u8]) -> usize {
        self.read(out)
    }
}

/// Runs the kernel side's walk, as the agent does for a blocked thread.
pub(crate) fn walk(mut config: WalkConfig, read: &dyn Fn(u64, &mut [u8]) -> usize) -> Vec<Description> {
    config.paths[0] = ThreadPath { length: 1, ..ThreadPath::default() };
    let header = SampleHeader { thread_pointer: Reads::POINTER, ..SampleHeader::default() };
    let mut registers = Registers::default();
    registers.value[REG_STACK as usize] = Reads::POINTER + 0x100;
    let thread = StoppedThread { header: &header, stack: &StackCopy::default(), read };
    thread.walk_scripts(&[config], &registers).descriptions
}

/// The address of one of the objects in [`seed_of_walk`].
pub(crate) const fn object(number: u64) -> u64 {
    Reads::POINTER + (number << 12)
}

/// The input on which [`walk`] finds memory that is zero but for these words, each at an offset in an object.
pub(crate) fn seed_of_walk(config: WalkConfig, words: &[(u64, u32, u64)]) -> Vec<u8> {
    let (mut memory, seed) = (vec![0; object(16) as usize], RefCell::new(Vec::new()));
    for &(object, offset, word) in words {
        let place = memory[(object + u64::from(offset)) as usize..].iter_mut();
        place.zip(word.to_le_bytes()).for_each(|(byte, new)| *byte |= new);
    }
    walk(config, &|address, out| {
        memory.read(address, out);
        seed.borrow_mut().extend(Reads::answer(out));
        out.len()
    });
    seed.take()
}

/// A small offset or constant for any name, which differs between names.
pub(crate) fn constant(name: &str) -> u32 {
    name.bytes().map(u32::from).sum::<u32>() % 6 + 1
}

/// Whether there is code. If so, it must be fit to export.
pub(crate) fn is_code(code: Option<ScriptCode>) -> bool {
    let check = |code: &ScriptCode| {
        assert!(![&code.name, &code.file].iter().any(|text| text.contains(char::is_control)));
        assert!(code.size_bytes() < 1 << 20);
    };
    code.inspect(check).is_some()
}
