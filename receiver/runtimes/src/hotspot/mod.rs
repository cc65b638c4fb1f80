//! The HotSpot JVM. Its layout comes from the tables that libjvm exports.

mod continuations;
mod instance;
mod layout;
mod methods;
mod nmethod;
mod tables;
mod waits;

use std::ops::RangeInclusive;
use std::sync::OnceLock;

use stacktap_binary::Executable;
use stacktap_ebpf::abi::{HotspotOffsets, JAVA_METHOD, JAVA_NMETHOD, JAVA_STUB};
use stacktap_model::{FrameKind, clean_text};

use self::layout::Layout;
use self::tables::Tables;
use crate::common::memory::{Cached, Described, Memory};
use crate::{Language, Named, OwnHeap, ScriptCode, Unsupported};

pub static LANGUAGE: Language = Language {
    key: "java",
    name: "Java",
    frame_kind: FrameKind::script("jvm"),
    marker: STRUCT_TABLE,
    is_likely_name: |name| name.starts_with(b"jvm.so"),
    is_internal,
    internal_modules: &[],
    reads_perf_maps: false,
    code_file: None,
    call_probes: None,
    own_heap: Some(OwnHeap { refills: &REFILLS, ..OwnHeap::of("objects") }),
    wait: waits::wait,
    start: |_| Box::new(instance::HotSpotRuntime),
};

/// `AllocTracer::send_allocation_in_new_tlab` and `_outside_tlab`, as 8u262, 11, 13 and 17 mangle them.
const REFILLS: [&str; 8] = [
    "_ZN11AllocTracer33send_allocation_in_new_tlab_eventE11KlassHandleP8HeapWordmmP6Thread",
    "_ZN11AllocTracer34send_allocation_outside_tlab_eventE11KlassHandleP8HeapWordmP6Thread",
    "_ZN11AllocTracer27send_allocation_in_new_tlabEP5KlassP8HeapWordmmP6Thread",
    "_ZN11AllocTracer28send_allocation_outside_tlabEP5KlassP8HeapWordmP6Thread",
    "_ZN11AllocTracer27send_allocation_in_new_tlabEP5KlassPP12HeapWordImplmmP6Thread",
    "_ZN11AllocTracer28send_allocation_outside_tlabEP5KlassPP12HeapWordImplmP6Thread",
    "_ZN11AllocTracer27send_allocation_in_new_tlabEP5KlassPP12HeapWordImplmmP10JavaThread",
    "_ZN11AllocTracer28send_allocation_outside_tlabEP5KlassPP12HeapWordImplmP10JavaThread",
];
const STRUCT_TABLE: &str = "gHotSpotVMStructs";
/// The tables say where fields are, but not how frames and debug information are encoded.
const RELEASES: [RangeInclusive<u32>; 2] = [8..=8, 11..=25];
/// Up to JDK 8, HotSpot had version numbers of its own.
const HOTSPOT_OF_JDK_8: u32 = 25;
const MAX_STUB_NAME_BYTES: usize = 64;

#[derive(Default)]
pub struct HotSpot {
    /// Of one JVM, once it has started far enough. Its tables are writable, so they speak for no other.
    layout: OnceLock<Layout>,
}

impl HotSpot {
    /// `Ok(None)` while the JVM is starting.
    pub fn locate(
        &self,
        live: &impl Memory,
        executable: &Executable,
        bias: u64,
    ) -> Result<Option<HotspotOffsets>, Unsupported> {
        if self.layout.get().is_none()
            && let Some(layout) = read_layout(&Cached::new(live), executable, bias)
        {
            let _ = self.layout.set(layout?);
        }
        Ok(self.layout.get().and_then(|layout| layout.locate(live, bias)))
    }

    pub fn name(&self, memory: &Described<'_>) -> Option<Named> {
        let (layout, header) = (self.layout.get()?, &memory.description.header);
        let code = match header.owner as u32 {
            JAVA_METHOD => {
                memory.read_consistently(header.code, &[layout.offsets.method_constant.into()], |memory| {
                    methods::read(memory, layout, header.code)
                })?
            }
            JAVA_STUB => {
                let name = match header.code {
                    0 => "interpreter".into(),
                    address => clean_text(&memory.c_string(address, MAX_STUB_NAME_BYTES)?),
                };
                ScriptCode { name: format!("[{name}]").into(), ..ScriptCode::default() }
            }
            JAVA_NMETHOD => {
                return nmethod::read(&memory.live?, layout, header.code, (header.owner >> 32) as u32);
            }
            _ => return None,
        };
        Some(Named { code, ..Named::default() })
    }
}

fn read_layout(
    memory: &impl Memory,
    executable: &Executable,
    bias: u64,
) -> Option<Result<Layout, Unsupported>> {
    let tables = Tables::read(memory, executable, bias)?;
    let number = |name| memory.half(tables.get(&format!("Abstract_VM_Version::_vm_{name}_version"))?, 0);
    let major = number("major").filter(|&major| major != 0)?;
    let major = match (tables.get("CodeCache::_heaps"), major) {
        (Some(_), _) => major,
        (None, HOTSPOT_OF_JDK_8) => 8,
        (None, _) => 7,
    };
    let version = if major == 7 { "7 or older".into() } else { major.to_string() };
    let unsupported = |problem| Unsupported { runtime: LANGUAGE.name, version: version.clone(), problem };
    if !RELEASES.iter().any(|releases| releases.contains(&major)) {
        return Some(Err(unsupported(Unsupported::UNKNOWN)));
    }
    let Some(mut layout) = Layout::new(|name| tables.get(name), bias, major) else {
        return Some(Err(unsupported(Unsupported::OTHER_LAYOUT)));
    };
    layout.offsets.continuations =
        continuations::variables(&tables, executable, bias, major).unwrap_or_default();
    Some(Ok(layout))
}

/// The C++ functions through which native code calls Java.
fn is_internal(function: &str) -> bool {
    ["JavaCalls::", "jni_invoke_", "os::os_exception_wrapper", "Reflection::invoke", "invoke("]
        .iter()
        .any(|prefix| function.starts_with(prefix))
}

#[cfg(test)]
mod tests {
    use stacktap_fuzz::Reads;

    use super::*;
    use crate::common::fuzz;

    #[test]
    fn fuzz_hotspot_memory() {
        // The answers to the reads of a method `A.f` that has no file and no lines.
        let (pointers, zero, symbol) = ([0x80; 3], [1, 0], |letter| [0x80, 2, 1, 0, 1, letter]);
        let method =
            [&[0, 2][..], &pointers, &symbol(b'A'), &zero, &symbol(b'f'), &zero, &zero, &[16], &zero]
                .concat();
        let seeds = [vec![method; 32], Reads::seeds()].concat();
        stacktap_fuzz::run("hotspot_memory", &seeds, |input| {
            let [release, part, input @ ..] = input else { return false };
            let tables = |name: &str| match name {
                "nmethod::_immutable_data" if release & 1 == 0 => None,
                "nmethod" => Some(64),
                _ => Some(fuzz::constant(name).into()),
            };
            let layout = Layout::new(tables, 0, (*release).into()).unwrap();
            let (memory, at) = (Reads::new(input), Reads::POINTER);
            match part % 3 {
                0 => layout.locate(&memory, 0).is_some(),
                1 => fuzz::is_code(nmethod::read(&memory, &layout, at, 0).map(|named| named.code)),
                _ => fuzz::is_code(methods::read(&memory, &layout, at)),
            }
        });
    }
}
