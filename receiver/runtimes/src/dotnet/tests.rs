//! A made-up process with one assembly, as the seed of a fuzz target, and tests of the encodings.

use proptest::prelude::*;
use stacktap_ebpf::abi::{self, DotnetLayout, Mapping, REG_STACK, Registers, SampleHeader, WALKER_DOTNET};
use stacktap_ebpf::{StackCopy, StoppedThread};
use zerocopy::IntoBytes;

use super::bounds::{self, Source};
use super::layout::Layout;
use super::metadata::Compressed;
use super::pdb::{self, SequencePoints};
use super::{methods, names, symbol_files};
use crate::common::config::new_config;
use crate::common::fuzz;
use crate::common::memory::{Memory, Snapshot};
use crate::{Named, seeded};

const MEMORY_BYTES: usize = 0x1000;
const RANGE_MAP: u64 = 0x8;
const IMAGE: u64 = 0x400;
const COMPILED: u64 = 0x320;
const PRECOMPILED: u64 = IMAGE + 0x380;
const PDB: u64 = 0x800;

fn layout(major: u32) -> Layout {
    let walk = DotnetLayout {
        range_map: RANGE_MAP,
        module_allocator: 8,
        module_ready_to_run: 16,
        method_name: 16,
        has_nibble_pointers: (major >= 10).into(),
        ..DotnetLayout::default()
    };
    let (module_image, module_metadata) = (vec![0], vec![24]);
    Layout {
        major,
        walk,
        image_composite: 16,
        image_entry_points: 24,
        module_image,
        module_metadata,
        metadata_data: 0,
    }
}

/// The streams follow one another, and each table has columns of two bytes.
fn metadata(tables: &[(u32, u32, &[u16])], heaps: &[(&str, &[u8])]) -> Vec<u8> {
    let present = tables.iter().map(|(table, ..)| 1u64 << table).sum();
    let mut all = [0, present, present].as_bytes().to_vec();
    all.extend(tables.iter().flat_map(|(_, rows, _)| rows.to_le_bytes()));
    all.extend(tables.iter().flat_map(|(.., cells)| cells.as_bytes()));
    let (mut root, mut streams) =
        ([&b"BSJB"[..], &[0; 14], &[1 + heaps.len() as u8, 0]].concat(), Vec::<u8>::new());
    for (name, bytes) in [("#~", &all[..])].iter().chain(heaps) {
        root.extend([[80 + streams.len() as u32, 0].as_bytes(), name.as_bytes(), &[0]].concat());
        root.resize(root.len().next_multiple_of(4), 0);
        streams.extend(*bytes);
    }
    root.resize(80, 0);
    [root, streams].concat()
}

/// `Shop.Cart.Price` is async. Its code is there twice, and has line 7 and, from its byte 4 on, line 9.
fn process() -> Vec<u8> {
    let mut memory = vec![0; MEMORY_BYTES];
    let mut put =
        |address: u64, bytes: &[u8]| memory[address as usize..][..bytes.len()].copy_from_slice(bytes);
    let (heap, image, module, info, method, header) = (0x80, 0xb0, 0x120, 0x140, 0x1a8, 0x1c0);
    put(RANGE_MAP, [0x10u64, 0x18, 0x20, 0x28, 0x30].as_bytes());
    put(0x30, [0x50, IMAGE, PDB, image, 0, 0x300, IMAGE, heap].as_bytes());
    put(heap, [0x300u64, IMAGE, 3, 0, 0, 0xe0].as_bytes());
    put(image, [IMAGE, PDB, 0, 0, module].as_bytes());
    put(0x100, [0x300u64, 0x110, 0x0100_0000].as_bytes());
    put(module, [IMAGE, 0x160, info].as_bytes());
    put(info, [0x2e0, 1, info, 0x200].as_bytes());
    put(0x170 + 24, [module, 0x170, 0, 0, 1].as_bytes());
    put(header, [0x1f0, 0, 0, method, 0x20 << 32 | 1, 0x60 << 32 | 0x40].as_bytes());
    let bounds = [0x05, 0x02, 0x03, 0x64, 0x00, 0x00];
    put(0x1f1, &bounds);
    put(0x200, &[2]);
    put(0x240, [PRECOMPILED, 0, 0, 0, method >> 1].as_bytes());
    put(0x2e0, [0x380u32, 0x3a0, 0x3a0].as_bytes());
    put(COMPILED - 8, header.as_bytes());
    // `push rbp` and `sub rsp, 16`.
    for address in [0x360, IMAGE + 0x3a0] {
        put(address, &[1, 5, 2, 0, 5, 0x12, 1, 0x50]);
    }

    put(IMAGE + 60, b"\x40\0\0\0PE");
    put(IMAGE + 0x40 + 24 + 96 + 8 * 14, &[0x30, 1]);
    put(IMAGE + 0x138, &[0x80, 1]);
    put(IMAGE + 0x170, &[0x00, 3]);
    let types = [0, 0, 6, 1, 0, 1, 1, 3, 0, 11, 0, 0, 1, 1];
    let tables = [(0x02, 2, &types[..]), (0x06, 1, &[0, 0, 0, 0, 23, 0, 1]), (0x29, 1, &[2, 1])];
    put(IMAGE + 0x180, &metadata(&tables, &[("#Strings", b"\0Shop\0Cart\0<Price>d__3\0MoveNext\0")]));
    put(IMAGE + 0x30c, [1u32, 105, 0x320].as_bytes());
    put(IMAGE + 0x320, &[&[8, 1, 0, 0][..], &bounds].concat());
    let blobs = b"\0\x04a.cs\x03/\0\x01\x0b\0\0\0\x01\x07\x01\x03\0\x01\x04\0";
    put(
        PDB,
        &metadata(&[(0x30, 1, &[6, 0, 0, 0]), (0x31, 1, &[1, 10])], &[("#Pdb", &[7; 16]), ("#Blob", blobs)]),
    );
    memory
}

/// Runs the kernel side's step at this address, and names what that describes.
fn name_at(memory: &Vec<u8>, layout: &Layout, pc: u64, is_leaf: bool) -> Option<Named> {
    let config = new_config(WALKER_DOTNET, 0, &layout.walk);
    let stepper = (abi::STEPPER_RUNTIME + WALKER_DOTNET) as u16;
    let mapping = Mapping { start: 0, end: PDB, bias: 3, stepper, names_config: 1, ..Mapping::default() };
    let known = if is_leaf { (1 << abi::REGISTER_COUNT) - 1 } else { 1 << REG_STACK };
    let (header, stack) = (&SampleHeader::default(), &StackCopy::default());
    let thread = StoppedThread { header, stack, read: &|address, out| memory.read(address, out) };
    let (walk, ..) = thread.unwind_generated(
        (&mapping, Some(&config)),
        0,
        &mut Registers { pc, known, ..Registers::default() },
    );
    let header = &walk.descriptions.first()?.header;
    if methods::kind(header) == abi::DOTNET_DYNAMIC {
        return methods::read_dynamic(memory, header);
    }
    methods::read(memory, layout, header, |memory, image, row| {
        let embedded = image.debug_entry(memory, 17).and_then(|entry| symbol_files::inflate(memory, entry));
        let bytes = &embedded.or_else(|| memory.bytes(PDB, 0x400))?;
        SequencePoints::read(&pdb::open(&Snapshot { start: 0, bytes }, &[7; 16])?, row)
    })
}

#[test]
#[cfg(target_arch = "x86_64")]
fn compiled_and_precompiled_code_have_the_name_and_the_lines_of_their_source() {
    for start in [COMPILED, PRECOMPILED] {
        let Named { code, base, .. } = name_at(&process(), &layout(9), start + 6, false).unwrap();
        assert_eq!((&*code.name, &*code.file, base), ("Shop.Cart.Price", "/a.cs", start as u32));
        assert_eq!([3, 4].map(|offset| code.lines.at(offset)), [7, 9]);
    }
}

#[test]
fn a_layout_that_misses_the_functions_of_an_image_is_refused() {
    let (mut memory, mut layout) = (process(), layout(9));
    memory[0x140..0x148].copy_from_slice(IMAGE.as_bytes());
    assert_eq!(layout.check(&memory, RANGE_MAP), Ok(()));
    layout.walk.image_functions += 8;
    assert!(layout.check(&memory, RANGE_MAP).is_err());
}

#[test]
#[cfg(target_arch = "x86_64")]
fn fuzz_dotnet_memory() {
    let seeds =
        Vec::from_iter((0..12).map(|choice| [&[choice], &process()[..PDB as usize + 0x100]].concat()));
    stacktap_fuzz::run("dotnet_memory", &seeds, |input| {
        let [choice, memory @ ..] = input else { return false };
        let (mut memory, layout) = (memory.to_vec(), layout(8 + u32::from(choice / 4 % 3)));
        memory.resize(MEMORY_BYTES, 0);
        let _ = layout.check(&memory, RANGE_MAP);
        let pc = if choice & 1 == 0 { COMPILED } else { PRECOMPILED } + 6;
        fuzz::is_code(name_at(&memory, &layout, pc, choice & 2 != 0).map(|named| named.code))
    });
}

#[test]
fn a_state_machine_is_named_after_its_method() {
    for (machine, method) in [
        ("<Price>d__3`1", Some("Price")),
        ("<<Main>b__0_0>d", Some("<Main>b__0_0")),
        ("<Shop-ICart-Items>d__1", Some("Shop.ICart.Items")),
        ("<>c__DisplayClass1_0", None),
        ("Enumerator", None),
    ] {
        assert_eq!(names::source_method(machine).as_deref(), method);
    }
}

fn nibbles(numbers: impl IntoIterator<Item = u32>) -> Vec<u8> {
    let of = |number: u32| {
        (0..=number.max(1).ilog(8))
            .rev()
            .map(move |place| (number >> (3 * place) & 7) as u8 | u8::from(place != 0) << 3)
    };
    let all: Vec<_> = numbers.into_iter().flat_map(of).collect();
    all.chunks(2).map(|pair| pair[0] | pair.get(1).unwrap_or(&0) << 4).collect()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn both_forms_of_bounds_are_read_back(entries in prop::collection::vec((0..512u32, 0..1000u32), 1..50)) {
        let offsets = entries.iter().scan(0, |sum, (distance, _)| { *sum += distance; Some(*sum) });
        let expected = Some(Vec::from_iter(offsets.zip(entries.iter().map(|&(_, il)| Source::Il(il)))));
        let count = entries.len() as u32;
        let plain = nibbles([count].into_iter().chain(entries.iter().flat_map(|&(distance, il)| [distance, il + 3, 0])));
        prop_assert_eq!(&bounds::decode(&plain, false), &expected);

        let words = entries.iter().map(|&(distance, il)| ((il + 3) << 9 | distance) << 2);
        let bits = Vec::from_iter(words.flat_map(|word| (0..21).map(move |bit| (word >> bit & 1) as u8)));
        let packed = bits.chunks(8).map(|bits| bits.iter().rfold(0, |byte, bit| byte << 1 | bit));
        prop_assert_eq!(&bounds::decode(&[nibbles([count, 8, 9]), packed.collect()].concat(), true), &expected);
    }

    #[test]
    fn compressed_integers_are_read_back(value in -(1i32 << 28)..1 << 28, shift in 0..28) {
        let value = value >> shift;
        let (bits, mark, length) = match value {
            -64..64 => (7, 0, 1),
            -8192..8192 => (14, 0x8000, 2),
            _ => (29, 0xc000_0000, 4),
        };
        let rotated = (value as u32).rotate_left(1) % (1 << bits);
        let bytes = &(rotated | mark).to_be_bytes()[4 - length..];
        prop_assert_eq!((Compressed(bytes).signed(), Compressed(bytes).unsigned()), (Some(value), Some(rotated)));
    }
}
