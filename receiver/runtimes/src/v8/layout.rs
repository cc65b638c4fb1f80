//! V8's structs, from the constants that it exports for debuggers.

use stacktap_binary::Executable;
use stacktap_ebpf::abi::V8Offsets;

pub const WORD: u32 = 8;
/// How much of a function's shared part, and of a script, the kernel side copies.
const HEAD_BYTES: u32 = 72;

#[derive(Clone)]
pub struct Layout {
    pub offsets: V8Offsets,
    pub shared_name: u32,
    pub scope_type: u32,
    pub scope_local_count: u32,
    pub scope_locals: u32,
    pub script_source: u32,
    pub script_name: u32,
    pub array_length: u32,
    pub array_items: u32,
    pub byte_array_type: u32,
    pub code_type: u32,
    pub code_data: u32,
    pub code_positions: u32,
    pub code_start: u32,
    pub code_flags: u32,
    pub code_bytes: u32,
    pub code_kind_mask: u32,
    pub baseline_kind: u32,
    pub stream_header_bytes: u32,
    pub data_literals: u32,
    pub data_inlinings: u32,
    pub data_function: u32,
    pub string_length: u32,
    pub string_first: u32,
    pub first_other_type: u32,
    /// The low bits of a step in a table of positions that are flags.
    pub step_flag_bits: u32,
    /// The kind of Maglev's code, where its positions are missing or wrong in peeled loops.
    pub kind_without_positions: Option<u32>,
    /// Else a scope has the start of its function after its names, not before.
    pub has_early_start: bool,
    /// Code of a higher kind than this, and a lower one than the interpreter's, passes calls to or from WebAssembly.
    pub regular_expression_kind: u32,
    /// In the C++ object for a piece of WebAssembly's code, which no constant describes.
    pub wasm_code_bytes: u32,
    pub wasm_code_index: u32,
}

impl Layout {
    /// `None` if a constant is missing, or if pointers are compressed.
    pub fn new(executable: &Executable, major: u32) -> Option<Self> {
        let symbols = executable.exported_with_prefix("v8dbg_");
        // A field's name ends in its C++ type, which changes often.
        let get = |wanted: &str| {
            let matches = |name: &str| {
                name.strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || rest.starts_with("__"))
            };
            let (_, symbol) = symbols.iter().find(|(name, _)| matches(name))?;
            // A 0 takes no room in the file.
            Some(
                executable
                    .bytes_at(symbol.address, 4)
                    .and_then(|bytes| bytes.try_into().ok())
                    .map_or(0, u32::from_le_bytes),
            )
        };
        Self::from_constants(get, major)
    }

    pub fn from_constants(get: impl Fn(&str) -> Option<u32>, major: u32) -> Option<Self> {
        let field = |name: &str| get(&format!("class_{name}")).filter(|&offset| offset < 1024);
        let slot = |name: &str| get(&format!("off_fp_{name}")).map(|offset| offset as i32);
        let index = |name: &str| get(&format!("DeoptimizationData{name}Index")).filter(|&index| index < 64);
        // 0 in a build without WebAssembly.
        let mark = |name: &str| get(&format!("frametype_{name}Frame")).map_or(0, |kind| kind << 1);
        if get("TaggedSize")? != WORD {
            return None;
        }

        let array_items = field("FixedArray__data")?;
        // What has no constant is next to something that has.
        let offsets = V8Offsets {
            frame_context: slot("context")?,
            frame_function: slot("function")?,
            frame_bytecode: slot("bytecode_array")?,
            frame_position: slot("bytecode_offset")?,
            function_shared: field("JSFunction__shared")?,
            shared_script: field("SharedFunctionInfo__script")
                .or(field("SharedFunctionInfo__script_or_debug_info"))?,
            shared_number: field("SharedFunctionInfo__flags")? + 4,
            script_id: field("Script__line_ends")? + WORD,
            map_type: field("Map__instance_type")?,
            bytecode_data: field("BytecodeArray__data").filter(|&offset| offset > 0)?,
            bytecode_positions: field("BytecodeArray__wrapper")
                .map_or(array_items + 2 * WORD, |before| before + WORD),
            shared_type: get("type_SharedFunctionInfo")?,
            script_type: get("type_Script")?,
            bytecode_type: get("type_BytecodeArray")?,
            wasm_mark: mark("Wasm"),
            wasm_exit_mark: mark("WasmToJs"),
        };
        let code_data = field("Code__deoptimization_data")
            .or(field("Code__wrapper").and_then(|next| next.checked_sub(2 * WORD)))?;
        let code_start = field("Code__instruction_start").unwrap_or(code_data + 3 * WORD);
        let fits = offsets.shared_script + WORD <= offsets.shared_number
            && [offsets.shared_number, offsets.script_id]
                .iter()
                .all(|offset| offset + WORD <= HEAD_BYTES + 4);
        fits.then_some(Self {
            offsets,
            shared_name: field("SharedFunctionInfo__name_or_scope_info")?,
            scope_type: get("type_ScopeInfo")?,
            scope_local_count: WORD + WORD * get("scopeinfo_idx_ncontextlocals")?.min(64),
            scope_locals: WORD + WORD * get("scopeinfo_idx_first_vars")?.min(64),
            script_source: field("Script__source")?,
            script_name: field("Script__name")?,
            array_length: field("FixedArrayBase__length")?,
            array_items,
            byte_array_type: get("type_TrustedByteArray").or(get("type_ByteArray"))?,
            code_type: get("type_Code")?,
            code_data,
            code_positions: code_data + WORD,
            code_start,
            code_flags: field("Code__flags").unwrap_or(code_start + WORD),
            code_bytes: field("Code__instruction_size").unwrap_or(code_start + 2 * WORD),
            code_kind_mask: get("CodeKindFieldMask")?,
            baseline_kind: get("CodeKindBaseline")?,
            stream_header_bytes: field("InstructionStream__instruction_start")?,
            data_literals: index("LiteralArray")?,
            data_inlinings: index("InliningPositions")?,
            data_function: index("WrappedSharedFunctionInfo").or(index("SharedFunctionInfo"))?,
            string_length: field("String__length")?,
            string_first: field("SeqOneByteString__chars")?,
            first_other_type: get("FirstNonstringType")?,
            step_flag_bits: if major >= 14 { 2 } else { 1 },
            kind_without_positions: get("CodeKindBaseline")?.checked_add(1).filter(|_| major >= 13),
            has_early_start: major >= 13,
            regular_expression_kind: if major >= 14 { 4 } else { 3 },
            wasm_code_bytes: if major >= 13 { 32 } else { 24 },
            wasm_code_index: if major >= 13 { 56 } else { 44 },
        })
    }
}
