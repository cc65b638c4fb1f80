//! Rules for code that no table describes, worked out from its instructions.
//!
//! Every process runs a little of it, such as the dynamic linker's entry. musl, BusyBox and most assembly
//! have no tables at all.

mod arm64;
pub(super) mod x86;

use std::ops::Range;

use super::Spans;
use crate::elf::Elf;
use crate::error::Result;
use crate::io::Reader;
use crate::machine::IS_ARM64;

pub(super) fn describe(elf: &Elf, gaps: &[Range<u64>], spans: &mut Spans) -> Result<()> {
    let lazy_plt = elf.section(".plt").map(|section| section.addresses.clone());
    for segment in elf.code_segments() {
        let data = elf.segment_data(segment)?;
        let mut reader = Reader::new(&data);
        for gap in gaps.iter().filter(|gap| segment.addresses.contains(&gap.start)) {
            let code = reader.bytes(gap.start - segment.addresses.start, gap.end - gap.start)?;
            describe_code(code, gap.start, elf.entry, lazy_plt.as_ref(), spans);
        }
    }
    Ok(())
}

pub(super) fn describe_code(
    code: &[u8],
    address: u64,
    entry: u64,
    plt: Option<&Range<u64>>,
    spans: &mut Spans,
) {
    match IS_ARM64 {
        true => arm64::describe(code, address, entry, spans),
        false => x86::Gap { code, address }.describe(entry, plt, spans),
    }
}
