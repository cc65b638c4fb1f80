//! Where a JVM says how to find the frames that a virtual thread has left on the heap.

use stacktap_binary::Executable;
use stacktap_ebpf::abi::ContinuationVariables;

use super::tables::Tables;

const FIRST_RELEASE: u32 = 21;
/// The tables for debuggers leave these out.
const SYMBOLS: [&str; 8] = [
    "_ZN12StubRoutines19_cont_returnBarrierE",
    "_ZN17ContinuationEntry10_return_pcE",
    "_ZN28jdk_internal_vm_Continuation12_tail_offsetE",
    "_ZN26jdk_internal_vm_StackChunk14_parent_offsetE",
    "_ZN26jdk_internal_vm_StackChunk10_sp_offsetE",
    "_ZN26jdk_internal_vm_StackChunk14_bottom_offsetE",
    "_ZN23InstanceStackChunkKlass16_offset_of_stackE",
    "heapOopSize",
];

/// `None` for a JVM that has no virtual threads, or is stripped.
pub fn variables(
    tables: &Tables,
    executable: &Executable,
    bias: u64,
    major: u32,
) -> Option<ContinuationVariables> {
    let symbols = (major >= FIRST_RELEASE).then(|| executable.symbols(SYMBOLS))?;
    let [barrier, entry, tail, parent, top, bottom, stack, reference] =
        symbols.map(|symbol| Some(symbol?.address.wrapping_sub(bias)));
    let of_heap = |field: &str| {
        tables
            .get(&format!("CompressedOops::{field}"))
            .or(tables.get(&format!("CompressedOops::_narrow_oop.{field}")))
    };
    Some(ContinuationVariables {
        return_barrier: barrier?,
        entry_return: entry?,
        tail_offset: tail?,
        parent_offset: parent?,
        top_offset: top?,
        bottom_offset: bottom?,
        stack_offset: stack?,
        reference_bytes: reference?,
        heap_base: of_heap("_base")?,
        heap_shift: of_heap("_shift")?,
    })
}
