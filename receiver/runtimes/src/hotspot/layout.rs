//! What is needed of HotSpot's structs, and where one JVM has its code.

use stacktap_binary::IS_ARM64;
use stacktap_ebpf::abi::{CODE_HEAPS, CodeHeap, HotspotOffsets};

use crate::common::memory::Memory;

/// How much of a blob, and of a method's constant part, the kernel side copies.
const BLOB_HEAD_BYTES: u16 = 192;
const CONSTANT_HEAD_BYTES: u16 = 64;

/// Where an nmethod has its debug information.
pub enum DebugParts {
    /// In the blob, after the code. JDK 8 has an offset for its scopes, and later ones an address.
    Inside { metadata: u16, scopes: u16, has_scopes_offset: bool, places: u16, places_end: u16 },
    /// In two allocations: one that never changes, and one that starts with relocations.
    Outside {
        fixed: u16,
        fixed_bytes: u16,
        places: u16,
        scopes: u16,
        changing: u16,
        changing_bytes: u16,
        relocation_bytes: u16,
    },
}

pub struct Layout {
    /// With no addresses.
    pub offsets: HotspotOffsets,
    pub debug_parts: DebugParts,
    pub nmethod_method: u16,
    pub block_is_used: u16,
    pub constant_flags: u16,
    pub place_bytes: u16,
    pub place_offset: u16,
    pub place_scope: u16,
    /// From JDK 20 no byte of a compressed number is 0.
    pub excluded_bytes: u8,
    heaps: Heaps,
}

/// The way to a JVM's code. Static fields are in the file's own numbering.
struct Heaps {
    list: u64,
    interpreter: u64,
    /// Where the list has its length and its items. `None` for JDK 8, whose variable points to its only heap.
    list_fields: Option<[u16; 2]>,
    memory: u16,
    segment_map: u16,
    segment_shift: u16,
    low_bound: u16,
    high_bound: u16,
    queue_buffer: u16,
    queue_bytes: u16,
}

impl Layout {
    /// `None` if the tables lack something.
    pub fn new(tables: impl Fn(&str) -> Option<u64>, bias: u64, major: u32) -> Option<Self> {
        let get = |name: &str| u16::try_from(tables(name)?).ok();
        let either = |name, other| get(name).or(get(other));
        let count = either("Symbol::_refcount", "Symbol::_hash_and_refcount").filter(|&offset| offset < 8)?;
        let offsets = HotspotOffsets {
            symbol_mask: !(0xffff << (8 * count)),
            block_header_bytes: get("HeapBlock")?,
            blob_name: get("CodeBlob::_name")?,
            blob_header_bytes: get("CodeBlob::_header_size")?,
            blob_frame_words: get("CodeBlob::_frame_size")?,
            blob_frame_complete: get("CodeBlob::_frame_complete_offset")?,
            blob_code: either("CodeBlob::_code_offset", "CodeBlob::_code_begin")?,
            has_offsets: get("CodeBlob::_code_offset").is_some().into(),
            nmethod_bytes: get("nmethod")?,
            compile_id: get("nmethod::_compile_id")?,
            nmethod_stubs: get("nmethod::_stub_offset")?,
            deopt_handler: either("nmethod::_deopt_handler_offset", "CompiledMethod::_deopt_handler_begin")
                .or(get("nmethod::_deoptimize_offset"))?,
            deopt_handle_handler: either(
                "nmethod::_deopt_mh_handler_offset",
                "CompiledMethod::_deopt_mh_handler_begin",
            )
            .or(get("nmethod::_deoptimize_mh_offset"))?,
            original_pc: get("nmethod::_orig_pc_offset")?,
            method_constant: get("Method::_constMethod")?,
            constant_bytes: get("ConstMethod")?,
            constant_pool: get("ConstMethod::_constants")?,
            constant_words: get("ConstMethod::_constMethod_size")?,
            constant_code_bytes: get("ConstMethod::_code_size")?,
            constant_name: get("ConstMethod::_name_index")?,
            pool_bytes: get("ConstantPool")?,
            pool_holder: get("ConstantPool::_pool_holder")?,
            pool_file: get("ConstantPool::_source_file_name_index").unwrap_or(0),
            class_file: either(
                "InstanceKlass::_source_file_name_index",
                "ConstantPool::_source_file_name_index",
            )?,
            class_name: get("Klass::_name")?,
            symbol_length: get("Symbol::_length").filter(|&offset| offset < 8)?,
            symbol_text: get("Symbol::_body")?,
            // JDK 9 added a word to the interpreter's frames, and on arm64 one more to keep them aligned.
            bytecode_below_frame: if major == 8 {
                56
            } else if IS_ARM64 {
                72
            } else {
                64
            },
            is_sender_in_x19: (major >= 19).into(),
            ..HotspotOffsets::default()
        };
        let debug_parts = match get("nmethod::_immutable_data") {
            None => DebugParts::Inside {
                metadata: get("nmethod::_metadata_offset")?,
                scopes: either("CompiledMethod::_scopes_data_begin", "nmethod::_scopes_data_offset")?,
                has_scopes_offset: get("CompiledMethod::_scopes_data_begin").is_none(),
                places: get("nmethod::_scopes_pcs_offset")?,
                places_end: get("nmethod::_dependencies_offset")?,
            },
            Some(fixed) => DebugParts::Outside {
                fixed,
                fixed_bytes: get("nmethod::_immutable_data_size")?,
                places: get("nmethod::_scopes_pcs_offset")?,
                scopes: get("nmethod::_scopes_data_offset")?,
                changing: get("CodeBlob::_mutable_data")?,
                changing_bytes: get("CodeBlob::_mutable_data_size")?,
                relocation_bytes: get("CodeBlob::_relocation_size")?,
            },
        };
        let heaps = Heaps {
            list: tables("CodeCache::_heaps").or(tables("CodeCache::_heap"))?.wrapping_add(bias),
            interpreter: tables("AbstractInterpreter::_code")?.wrapping_add(bias),
            list_fields: match major {
                8 => None,
                _ => Some([
                    either("GrowableArrayBase::_len", "GenericGrowableArray::_len")?,
                    get("GrowableArray<int>::_data")?,
                ]),
            },
            memory: get("CodeHeap::_memory")?,
            segment_map: get("CodeHeap::_segmap")?,
            segment_shift: get("CodeHeap::_log2_segment_size")?,
            low_bound: get("VirtualSpace::_low_boundary")?,
            high_bound: get("VirtualSpace::_high_boundary")?,
            queue_buffer: get("StubQueue::_stub_buffer")?,
            queue_bytes: get("StubQueue::_buffer_limit")?,
        };
        let copied = [offsets.blob_name, offsets.deopt_handler, offsets.deopt_handle_handler];
        let fits = copied.iter().all(|&offset| offset <= BLOB_HEAD_BYTES - 8)
            && offsets.constant_bytes <= CONSTANT_HEAD_BYTES;
        fits.then_some(Self {
            offsets,
            debug_parts,
            nmethod_method: either("nmethod::_method", "CompiledMethod::_method")?,
            block_is_used: get("HeapBlock::Header::_used")?,
            constant_flags: either("ConstMethod::_flags._flags", "ConstMethod::_flags")?,
            place_bytes: get("PcDesc").filter(|&bytes| bytes > 0)?,
            place_offset: get("PcDesc::_pc_offset")?,
            place_scope: get("PcDesc::_scope_decode_offset")?,
            excluded_bytes: (major >= 20).into(),
            heaps,
        })
    }

    /// The offsets with the addresses of one JVM. `None` until that has made its interpreter.
    pub fn locate(&self, memory: &impl Memory, bias: u64) -> Option<HotspotOffsets> {
        let (mut offsets, way) = (self.offsets, &self.heaps);
        let word = |base: u64, offset: u16| memory.word(base, offset.into());
        let half = |base: u64, offset: u16| memory.half(base, offset.into());

        let queue = word(way.interpreter.wrapping_sub(bias), 0)?;
        offsets.interpreter_start = word(queue, way.queue_buffer)?;
        offsets.interpreter_bytes = half(queue, way.queue_bytes)?.into();

        let list = word(way.list.wrapping_sub(bias), 0)?;
        let heaps = match way.list_fields {
            None => vec![list],
            Some([length, items]) => {
                let count = half(list, length).filter(|count| (1..=CODE_HEAPS).contains(count))?;
                memory.words(word(list, items)?, count as usize)
            }
        };
        let count = heaps.len();
        for (found, heap) in offsets.heaps.iter_mut().zip(heaps) {
            let of_space = |space: u16, bound| word(heap.checked_add(space.into())?, bound);
            let start = of_space(way.memory, way.low_bound)?;
            let bytes = of_space(way.memory, way.high_bound)?.checked_sub(start)?;
            *found = CodeHeap { start, bytes, segment_map: of_space(way.segment_map, way.low_bound)? };
            offsets.segment_shift = half(heap, way.segment_shift).filter(|&shift| shift < 16)? as u16;
        }
        let heaps = || offsets.heaps[..count].iter();
        let (start, end) =
            (heaps().map(|heap| heap.start).min()?, heaps().map(|heap| heap.start + heap.bytes).max()?);
        (offsets.code_start, offsets.code_bytes) = (start, end - start);
        ((start..end).contains(&offsets.interpreter_start) && end - start <= 4 << 30).then_some(offsets)
    }
}
