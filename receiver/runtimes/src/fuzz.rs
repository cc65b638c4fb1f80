//! What the fuzz targets of all runtimes share.

use stacktap_ebpf::shared::{REG_STACK, Recipe, Registers, SampleHeader, ThreadPath};
use stacktap_ebpf::{Description, StackCopy, walk_script};
use stacktap_fuzz::Reads;
use zerocopy::IntoBytes;

use crate::ScriptCode;
use crate::memory::Memory;

impl Memory for Reads<'_> {
    fn read(&self, _address: u64, out: &mut [u8]) -> usize {
        self.read(out)
    }
}

/// Runs the kernel side's walk, as the agent does for a blocked thread.
pub(crate) fn walk(language: u32, layout: &[u8], memory: &Reads<'_>) -> Vec<Description> {
    let mut recipe = Recipe { language, ..Recipe::default() };
    recipe.paths[0] = ThreadPath { length: 1, ..ThreadPath::default() };
    recipe.layout.as_mut_bytes()[..layout.len()].copy_from_slice(layout);
    let mut header = SampleHeader { thread_pointer: Reads::POINTER, ..SampleHeader::default() };
    let mut registers = Registers::default();
    registers.value[REG_STACK as usize] = Reads::POINTER + 0x100;
    walk_script(&recipe, &mut header, (&registers, &StackCopy::default()), &|_, out| memory.read(out))
        .descriptions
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
