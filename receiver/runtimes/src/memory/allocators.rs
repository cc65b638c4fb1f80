//! The functions of glibc, musl, jemalloc, tcmalloc and mimalloc, and the places to probe in them.

use stacktap_binary::{Executable, Exit, FunctionEntry};
use stacktap_ebpf::AllocatorProbe;
use stacktap_model::{Frame, FrameKind};

use crate::registry::library_name;
use crate::{LANGUAGES, Language, OwnHeap, may_hold_runtime};

/// With which an allocator is built when it is not to replace the C library's. The last is that of Rust's crate.
const PREFIXES: [&[u8]; 4] = [b"je_", b"mi_", b"tc_", b"_rjem_"];

/// They return their first argument, so an allocator may end by jumping to one.
const FILLERS: [&str; 3] = ["memset", "memcpy", "memmove"];

/// Each with its offset in the file.
type Probes = Vec<(AllocatorProbe, u64)>;

fn probe_for(symbol: &[u8]) -> Option<AllocatorProbe> {
    let own = PREFIXES.iter().find_map(|prefix| symbol.strip_prefix(*prefix));
    Some(match own.unwrap_or(symbol) {
        b"exit" if own.is_none() => AllocatorProbe::Shutdown,
        b"malloc" | b"valloc" | b"pvalloc" | b"mallocx" => AllocatorProbe::Malloc,
        b"calloc" => AllocatorProbe::Calloc,
        b"realloc" | b"rallocx" => AllocatorProbe::Realloc,
        b"reallocarray" => AllocatorProbe::ReallocArray,
        b"memalign" | b"aligned_alloc" => AllocatorProbe::Memalign,
        b"posix_memalign" => AllocatorProbe::PosixMemalign,
        b"free" | b"cfree" | b"dallocx" | b"sdallocx" | b"free_sized" | b"free_aligned_sized" => {
            AllocatorProbe::Free
        }
        // `operator new` and `operator delete`, without those that are given their place.
        [b'_', b'Z', b'n', b'w' | b'a', b'm', rest @ ..] if is_usual_operator(rest) => AllocatorProbe::Malloc,
        [b'_', b'Z', b'd', b'l' | b'a', b'P', b'v', rest @ ..] if is_usual_operator(rest) => {
            AllocatorProbe::Free
        }
        _ if own.is_none() => return None,
        b"zalloc" | b"malloc_aligned" | b"zalloc_aligned" | b"malloc_small" | b"new" | b"newarray" => {
            AllocatorProbe::Malloc
        }
        b"mallocn" | b"calloc_aligned" => AllocatorProbe::Calloc,
        b"rezalloc" | b"realloc_aligned" | b"rezalloc_aligned" => AllocatorProbe::Realloc,
        b"free_size" | b"free_aligned" | b"free_size_aligned" | b"delete" | b"deletearray" => {
            AllocatorProbe::Free
        }
        _ => return None,
    })
}

/// By its further parameters: a size, an alignment and `nothrow`.
fn is_usual_operator(parameters: &[u8]) -> bool {
    let usual = [&b"m"[..], b"St11align_val_t", b"RKSt9nothrow_t"];
    usual.into_iter().fold(parameters, |rest, known| rest.strip_prefix(known).unwrap_or(rest)).is_empty()
}

fn own_heaps() -> impl Iterator<Item = (&'static Language, &'static OwnHeap)> {
    LANGUAGES.iter().filter_map(|&language| Some((language, language.own_heap.as_ref()?)))
}

/// Whether a library's path suggests an allocator, or a runtime that has a shutdown.
pub fn may_hold_malloc(path: &[u8]) -> bool {
    let name = library_name(path);
    [&b"c."[..], b"c-", b"ld-musl"].iter().any(|start| name.starts_with(start))
        || name.windows(6).any(|word| word == b"malloc")
        || may_hold_runtime(path)
}

/// Whether a file's path suggests a runtime that tells of its refills.
pub fn has_refills(path: &[u8]) -> bool {
    own_heaps()
        .any(|(language, heap)| !heap.refills.is_empty() && (language.is_likely_name)(library_name(path)))
}

/// In the order in which they are to be attached. The error says why a program's allocator cannot be seen.
pub fn malloc_probes(file: &Executable) -> Result<Probes, String> {
    let (mut found, shutdowns) =
        (Vec::new(), Vec::from_iter(own_heaps().filter_map(|(_, heap)| heap.shutdown)));
    let visit = |FunctionEntry { symbol, address, is_indirect, .. }: FunctionEntry<'_>| {
        if shutdowns.iter().any(|name| name.as_bytes() == symbol) {
            found.push((AllocatorProbe::Shutdown, file.behind_wrapper(address)));
        }
        found.extend(probe_for(symbol).filter(|_| !is_indirect).map(|probe| (probe, address)));
    };
    file.for_each_function(visit).map_err(|error| format!("{}: {error}", file.path()))?;
    let is_whole_program = !file.has_interpreter() && !may_hold_malloc(file.path().as_bytes());
    if found.is_empty() && is_whole_program && !file.has_all_symbols() && !file.is_go() {
        return Err(format!(
            "{} is static and stripped, so its `malloc` cannot be found: `resident` can see it",
            file.path()
        ));
    }
    let allocating: Vec<_> = found
        .iter()
        .filter(|(probe, _)| *probe > AllocatorProbe::Return)
        .map(|&(_, address)| address)
        .collect();
    let exits = if allocating.is_empty() { Vec::new() } else { file.exits_of(allocating, &FILLERS) };
    found.extend(exits.into_iter().map(|exit| match exit {
        Exit::Return(address) => (AllocatorProbe::Return, address),
        Exit::TailCall(address) => (AllocatorProbe::Filling, address),
    }));
    Ok(in_order(file, found))
}

pub fn refill_probes(file: &Executable) -> Result<Probes, String> {
    let names: Vec<_> = own_heaps().flat_map(|(_, heap)| heap.refills).copied().collect();
    let found = file.symbols_among(&names).into_iter().flatten();
    let probes = in_order(file, found.map(|symbol| (AllocatorProbe::Refill, symbol.address)).collect());
    if probes.is_empty() {
        return Err(format!("{} lacks the symbols of its allocator: `resident` can see it", file.path()));
    }
    Ok(probes)
}

/// One function may have many names.
fn in_order(file: &Executable, mut found: Vec<(AllocatorProbe, u64)>) -> Probes {
    found.sort_unstable();
    found.dedup();
    found.into_iter().filter_map(|(probe, address)| Some((probe, file.offset_of_code(address)?))).collect()
}

/// Whether a frame only passes a request for memory on.
pub fn is_allocator_frame(frame: &Frame) -> bool {
    let starts: &[&str] = match frame.kind {
        FrameKind::Go => &["runtime.", "internal/runtime/"],
        FrameKind::Native | FrameKind::Rust => {
            &["operator new", "_Znw", "_Zna", "__rust_", "__rdl_", "__rustc::"]
        }
        // A stub of a runtime's has its name in brackets.
        kind if kind.is_script() => &["["],
        _ => &[],
    };
    frame.lines.last().is_some_and(|line| starts.iter().any(|start| line.function.name.starts_with(start)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_functions_with_known_arguments_are_probed() {
        let probes = |names: &str| Vec::from_iter(names.split(' ').map(|name| probe_for(name.as_bytes())));
        let allocating = "malloc _rjem_mallocx mi_zalloc _Znwm _ZnamSt11align_val_tRKSt9nothrow_t";
        assert_eq!(probes(allocating), [Some(AllocatorProbe::Malloc); 5]);
        assert_eq!(probes("free tc_delete _ZdlPvm _ZdaPvmSt11align_val_t"), [Some(AllocatorProbe::Free); 4]);
        assert_eq!(probes("_ZnwmPv _ZdlPvS_ new zalloc xmalloc mi_heap_malloc tc_exit"), [None; 7]);
    }
}
