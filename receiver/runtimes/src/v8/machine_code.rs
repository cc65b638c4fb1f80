//! Finds the code that V8 has compiled from an address in it, and reads what it says of its source.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use stacktap_binary::Executable;
use stacktap_ebpf::abi::CODE_CHECK_BYTES;

use super::V8;
use super::functions::{Reader, identity};
use super::heap::Object;
use super::layout::WORD;
use super::optimised::{Inliner, outermost};
use super::positions::bytecode_offsets;
use super::wasm;
use crate::common::memory::{Cached, Memory, PAGE_BYTES, Snapshot};
use crate::{Compiled, Lines, ScriptCode};

const ALIGNMENT: u64 = 32;
const MAX_CODE_BYTES: u64 = 1 << 20;
const CHECK_BYTES: usize = CODE_CHECK_BYTES as usize;
const COMPARED_BYTES: usize = 512;

pub enum CodeKind {
    /// By Maglev or Turbofan.
    Optimised(Compiled),
    /// From offsets into the code to those into the bytecode, plus one.
    Baseline(Lines),
    /// Also the copies of the interpreter that a flag asks for.
    RegularExpression,
    WebAssembly(Arc<ScriptCode>),
    /// It only passes a call on, to or from WebAssembly.
    Wrapper,
    /// A copy of the builtins, and what leads from there to the file's addresses, wrapping.
    Builtins(u64),
    /// Code that is gone, or WebAssembly in a stripped build.
    Unknown,
}

pub struct MachineCode {
    pub addresses: Range<u64>,
    pub kind: CodeKind,
    pub identity: u64,
    checks: Box<[u8]>,
}

/// `code_check` in C is the same.
fn code_check(block: &[u8; CHECK_BYTES]) -> u8 {
    let [low, high]: [u64; 2] = zerocopy::transmute!(*block);
    (low.wrapping_mul(3).wrapping_add(high).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8
}

impl MachineCode {
    pub fn without_source(addresses: Range<u64>, kind: CodeKind) -> Self {
        Self { addresses, kind, identity: 0, checks: Box::default() }
    }

    /// Whether this is the code that the kernel side saw at `address`. Code without source passes unchecked.
    pub fn passes(&self, address: u64, check: u8) -> bool {
        self.checks
            .get((address - self.addresses.start) as usize / CHECK_BYTES)
            .is_none_or(|&own| own == check)
    }

    /// Whether it was compiled from the function with this identity.
    pub fn belongs_to(&self, function: u64) -> bool {
        match self.kind {
            CodeKind::Optimised(_) => function >> 32 == self.identity >> 32,
            CodeKind::Baseline(_) => function as u32 == self.identity as u32,
            _ => false,
        }
    }

    pub fn size_bytes(&self) -> usize {
        let tables = match &self.kind {
            CodeKind::Optimised(compiled) => compiled.size_bytes(),
            CodeKind::Baseline(offsets) => offsets.size_bytes(),
            CodeKind::WebAssembly(function) => function.size_bytes(),
            _ => 0,
        };
        2 * size_of::<Self>() + self.checks.len() + tables
    }
}

impl V8 {
    /// `lowest` is where the region of code begins. `bias` leads from the addresses of V8's variables to the file's.
    pub fn machine_code(
        &self,
        live: &impl Memory,
        executable: &Executable,
        address: u64,
        lowest: u64,
        bias: Option<u64>,
    ) -> MachineCode {
        let memory = &Cached::new(live);
        let mut reader = Reader::new(self, memory);
        let found = match self.find_code(&reader, live, address, lowest) {
            Some((code, addresses)) => self.read_code(&mut reader, live, code, addresses),
            None => (bias.and_then(|bias| self.read_wasm(memory, address, bias)))
                .or_else(|| self.copied_builtins(live, executable, address)),
        };
        let page = address / PAGE_BYTES * PAGE_BYTES;
        found.unwrap_or(MachineCode::without_source(page..page + PAGE_BYTES, CodeKind::Unknown))
    }

    /// Instructions follow a header that points to their description, which points back.
    fn find_code<M: Memory>(
        &self,
        reader: &Reader<'_, M>,
        live: &impl Memory,
        address: u64,
        lowest: u64,
    ) -> Option<(Object, Range<u64>)> {
        let (heap, layout) = (&reader.heap, &self.layout);
        let (lowest, mut start) =
            (lowest.max(address.saturating_sub(MAX_CODE_BYTES)), address / ALIGNMENT * ALIGNMENT);
        let (mut block_start, mut bytes) = (u64::MAX, Vec::new());
        loop {
            let header =
                start.checked_sub(layout.stream_header_bytes.into()).filter(|&header| header >= lowest)?;
            if header < block_start {
                block_start = (header / PAGE_BYTES * PAGE_BYTES).max(lowest);
                bytes = live.bytes(block_start, start - block_start)?;
            }
            let object =
                |offset| Object::tagged(Snapshot { start: block_start, bytes: &bytes }.word(header, offset)?);
            if let (Some(_), Some(code)) = (object(0), object(WORD))
                && heap.memory.word(code.0, layout.code_start) == Some(start)
                && heap.type_of(code) == Some(layout.code_type)
            {
                let addresses = start..start + u64::from(heap.memory.half(code.0, layout.code_bytes)?);
                return addresses.contains(&address).then_some((code, addresses));
            }
            start = start.checked_sub(ALIGNMENT)?;
        }
    }

    /// How its kind compares with baseline code, and what its function is known by.
    fn identify<M: Memory>(&self, reader: &Reader<'_, M>, code: Object) -> Option<(Ordering, u64)> {
        let (heap, layout) = (&reader.heap, &self.layout);
        let tier =
            (heap.memory.half(code.0, layout.code_flags)? & layout.code_kind_mask).cmp(&layout.baseline_kind);
        let data = || heap.object(code, layout.code_data);
        Some((
            tier,
            match tier {
                Ordering::Less => 0,
                Ordering::Equal => identity(0, heap.length(data()?)?),
                Ordering::Greater => identity(reader.owner(outermost(reader, data()?)?)?.1, 0),
            },
        ))
    }

    /// The [`MachineCode::identity`] of the code that now begins at `start`.
    pub fn identity_at(&self, live: &impl Memory, start: u64) -> Option<u64> {
        let memory = &Cached::new(live);
        let (reader, header) =
            (Reader::new(self, memory), start.checked_sub(self.layout.stream_header_bytes.into())?);
        Some(self.identify(&reader, self.find_code(&reader, live, start, header)?.0)?.1)
    }

    fn read_code<M: Memory>(
        &self,
        reader: &mut Reader<'_, M>,
        live: &impl Memory,
        code: Object,
        addresses: Range<u64>,
    ) -> Option<MachineCode> {
        let (heap, layout, length) = (&reader.heap, &self.layout, addresses.end - addresses.start);
        let (tier, identity) = self.identify(reader, code)?;
        let bytes = live.bytes(addresses.start, length.next_multiple_of(CHECK_BYTES as u64))?;
        let kind = match tier {
            Ordering::Less => match heap.memory.half(code.0, layout.code_flags)? & layout.code_kind_mask {
                kind if kind > layout.regular_expression_kind => CodeKind::Wrapper,
                _ => CodeKind::RegularExpression,
            },
            Ordering::Equal => {
                let bytecode = heap.typed(code, layout.code_data, layout.offsets.bytecode_type)?;
                let bytecode = live.bytes(
                    bytecode.0 + u64::from(layout.offsets.bytecode_data),
                    heap.length(bytecode)?.into(),
                )?;
                let table = heap.byte_array(heap.object(code, layout.code_positions)?)?;
                CodeKind::Baseline(bytecode_offsets(&table, &bytecode, &self.bytecode_sizes))
            }
            Ordering::Greater => {
                CodeKind::Optimised(Inliner::read(reader, code, addresses.start, &bytes[..length as usize])?)
            }
        };
        Some(MachineCode {
            addresses,
            kind,
            identity,
            checks: bytes.as_chunks().0.iter().map(code_check).collect(),
        })
    }

    fn read_wasm(&self, memory: &impl Memory, address: u64, bias: u64) -> Option<MachineCode> {
        let (addresses, function) =
            wasm::function_at(memory, &self.layout, self.wasm_state?.wrapping_sub(bias), address)?;
        let Some(function) = function else {
            return Some(MachineCode::without_source(addresses, CodeKind::Wrapper));
        };
        let length = (addresses.end - addresses.start).next_multiple_of(CHECK_BYTES as u64);
        let checks = memory.bytes(addresses.start, length)?.as_chunks().0.iter().map(code_check).collect();
        Some(MachineCode {
            checks,
            ..MachineCode::without_source(addresses, CodeKind::WebAssembly(function.into()))
        })
    }

    /// V8 wants its builtins near its code. Where it cannot map them there, it copies them, page for page.
    fn copied_builtins(
        &self,
        live: &impl Memory,
        executable: &Executable,
        address: u64,
    ) -> Option<MachineCode> {
        let (start, builtins) = (address & !(COMPARED_BYTES as u64 - 1), &self.builtins);
        let bytes = live.bytes(start, COMPARED_BYTES as u64)?;
        let places = (builtins.start / PAGE_BYTES * PAGE_BYTES + start % PAGE_BYTES..builtins.end)
            .step_by(PAGE_BYTES as usize);
        let mut equal = places
            .filter(|&place| executable.bytes_at(place, COMPARED_BYTES).is_some_and(|own| own == bytes));
        let bias = equal.next().filter(|_| equal.next().is_none())?.wrapping_sub(start);
        let addresses = builtins.start.wrapping_sub(bias)..builtins.end.wrapping_sub(bias);
        addresses.contains(&address).then(|| MachineCode::without_source(addresses, CodeKind::Builtins(bias)))
    }
}
