//! V8, as Node.js has it. Its layout comes from the constants that it exports.

mod code_cache;
mod frames;
mod functions;
mod heap;
mod instance;
mod layout;
mod machine_code;
mod optimised;
mod positions;
mod safepoints;
mod sources;
mod wasm;

use std::ops::Range;

use stacktap_binary::Executable;
use stacktap_model::FrameKind;

use self::functions::Reader;
use self::heap::Object;
use self::layout::Layout;
use self::sources::LineIndexes;
use crate::common::memory::{Cached, Described};
use crate::{Language, Named, OwnHeap, Unsupported};

pub static LANGUAGE: Language = Language {
    key: "javascript",
    name: "JavaScript",
    frame_kind: FrameKind::script("v8js"),
    marker: "v8dbg_SmiTag",
    is_likely_name: |name| name.starts_with(b"node.so") || matches!(name, b"node" | b"nodejs"),
    is_internal,
    internal_modules: &[],
    reads_perf_maps: false,
    code_file: None,
    call_probes: None,
    own_heap: Some(OwnHeap::of("objects")),
    wait: |waiting| waiting.is_runtime_at_rest().then_some(stacktap_model::Wait::Idle),
    start: instance::V8Runtime::start,
};

/// A warning gives V8's version, not the language's.
const NAME: &str = "V8";
/// Those of Node.js 20, 22, 24 and 26. The constants do not say how tables are encoded.
const RELEASES: [[u32; 2]; 4] = [[11, 3], [12, 4], [13, 6], [14, 6]];
const VERSION: [&str; 2] = ["_ZN2v88internal7Version6major_E", "_ZN2v88internal7Version6minor_E"];
const BYTECODE_SIZES: &str = "_ZN2v88internal11interpreter9Bytecodes14kBytecodeSizesE";
const WASM_STATE: [&str; 2] = [
    "_ZN2v88internal4wasm12_GLOBAL__N_117global_wasm_stateE",
    "_ZN2v88internal4wasm12_GLOBAL__N_1L17global_wasm_stateE",
];

pub struct V8 {
    pub version: String,
    pub layout: Layout,
    /// In the file's own numbering.
    pub builtins: Range<u64>,
    /// Empty in a stripped build, whose baseline code then has no lines.
    bytecode_sizes: Vec<u8>,
    /// The variable that leads to WebAssembly's code, in the file's own numbering. A stripped build has none.
    wasm_state: Option<u64>,
    line_indexes: LineIndexes,
    full_paths: bool,
}

impl V8 {
    pub fn new(executable: &Executable, full_paths: bool) -> Result<Self, Unsupported> {
        // Whatever the release, its native frames need this.
        let builtins = executable.trust_frame_pointers_in_widest_gap();
        let [major, minor, sizes, wasm_by_gcc, wasm_by_clang] =
            executable.symbols([VERSION[0], VERSION[1], BYTECODE_SIZES, WASM_STATE[0], WASM_STATE[1]]);
        let release = [major, minor].map(|symbol| {
            let bytes = symbol.and_then(|symbol| executable.bytes_at(symbol.address, 4)?.try_into().ok());
            bytes.map_or(0, u32::from_le_bytes)
        });
        let version = format!("{}.{}", release[0], release[1]);
        let unsupported = |problem| Unsupported { runtime: NAME, version: version.clone(), problem };
        if !RELEASES.contains(&release) {
            return Err(unsupported(Unsupported::UNKNOWN));
        }
        let layout =
            Layout::new(executable, release[0]).ok_or_else(|| unsupported(Unsupported::OTHER_LAYOUT))?;
        let builtins = builtins.ok_or_else(|| unsupported(Unsupported::OTHER_LAYOUT))?;
        let sizes =
            sizes.and_then(|symbol| executable.bytes_at(symbol.address, symbol.size.min(3 * 256) as usize));
        Ok(Self {
            version,
            full_paths,
            layout,
            builtins,
            bytecode_sizes: sizes.unwrap_or_default(),
            wasm_state: wasm_by_gcc.or(wasm_by_clang).map(|symbol| symbol.address),
            line_indexes: LineIndexes::default(),
        })
    }

    pub fn for_family(&self) -> Self {
        Self {
            version: self.version.clone(),
            layout: self.layout.clone(),
            builtins: self.builtins.clone(),
            bytecode_sizes: self.bytecode_sizes.clone(),
            wasm_state: self.wasm_state,
            line_indexes: self.line_indexes.for_family(),
            full_paths: self.full_paths,
        }
    }

    pub fn name(&self, memory: &Described<'_>) -> Option<Named> {
        let (live, header) = (memory.live?, &memory.description.header);
        let read =
            || Reader::new(self, &Cached::new(&live)).named(Object::tagged(header.code)?, header.owner);
        // The collector may have been moving a name.
        read().or_else(read)
    }
}

/// The builtins and C++ functions that only pass a call on.
fn is_internal(function: &str) -> bool {
    let entries = ["v8::internal::Execution::", "v8::internal::(anonymous namespace)::Invoke"];
    match function.strip_prefix("Builtins_") {
        Some(builtin) => {
            builtin.ends_with("Trampoline")
                || (builtin.contains("Wasm") && builtin.contains("Wrapper"))
                || ["JSEntry", "JSConstructEntry", "JSRunMicrotasksEntry", "CEntry_"]
                    .iter()
                    .any(|prefix| builtin.starts_with(prefix))
        }
        None => entries.iter().any(|prefix| function.starts_with(prefix)),
    }
}

#[cfg(test)]
mod tests {
    use stacktap_fuzz::Reads;

    use super::optimised::Inliner;
    use super::*;
    use crate::common::fuzz;

    #[test]
    fn fuzz_v8_memory() {
        let executable = Executable::vdso(stacktap_host::live(), &Default::default()).unwrap();
        stacktap_fuzz::run("v8_memory", &Reads::seeds(), |input| {
            let [release, part, input @ ..] = input else { return false };
            let constant = |name: &str| match name {
                "TaggedSize" => Some(8),
                "FirstNonstringType" => Some(128),
                _ if name.contains("SharedFunctionInfo__script") => Some(32),
                _ if name.contains("SharedFunctionInfo__flags") => Some(48),
                _ => Some(if name.starts_with("type_") { 1 } else { fuzz::constant(name) }),
            };
            let layout = Layout::from_constants(constant, 11 + u32::from(release % 4)).unwrap();
            let (version, builtins, bytecode_sizes, line_indexes) = Default::default();
            let v8 = V8 {
                version,
                layout,
                builtins,
                bytecode_sizes,
                wasm_state: None,
                line_indexes,
                full_paths: true,
            };
            let (memory, at) = (Reads::new(input), Object(Reads::POINTER));
            let mut reader = Reader::new(&v8, &memory);
            match part % 8 {
                0 => reader.heap.text(at).is_some(),
                1 => reader.function(at).is_some_and(|function| reader.lines(&function).1 > 0),
                2 => Inliner::read(&mut reader, at, Reads::POINTER, input).is_some(),
                3 => safepoints::frames(input, (*release).into()).is_some(),
                4 => v8.machine_code(&memory, &executable, at.0 + 0x100, at.0, None).identity != 0,
                5 => v8.identity_at(&memory, at.0 + 0x100).is_some(),
                6 => wasm::function_at(&memory, &v8.layout, at.0, at.0 + 0x100).is_some(),
                _ => {
                    positions::bytecode_offsets(input, input, input).at(100)
                        < positions::positions(input, 1).count() as u32
                }
            }
        });
    }
}
