//! From what an event names to places in a file.

use std::path::{Path, PathBuf};

use stacktap_binary::{Demangle, Executable, FunctionEntry, IS_ARM64, StaticProbe};
use stacktap_discovery::{Decision, Discovery, Membership, Subject};
use stacktap_ebpf::abi::SITE_CODE_OFFSET;
use stacktap_ebpf::{EventSource, Handler, Nearest};
use stacktap_host::{OpenFile, Root, process_lane};
use stacktap_runtimes::CallProbes;
use stacktap_runtimes::memory::{has_refills, malloc_probes, may_hold_malloc, refill_probes};

use crate::Options;

/// Where a FILE without a slash is sought, after the current folder.
const FOLDERS: [&str; 10] = [
    "/usr/local/bin",
    "/usr/bin",
    "/bin",
    "/usr/sbin",
    "/sbin",
    "/usr/local/lib",
    if IS_ARM64 { "/usr/lib/aarch64-linux-gnu" } else { "/usr/lib/x86_64-linux-gnu" },
    if IS_ARM64 { "/lib/aarch64-linux-gnu" } else { "/lib/x86_64-linux-gnu" },
    "/usr/lib64",
    "/usr/lib",
];

pub struct Wanted {
    /// For messages.
    pub name: String,
    /// `None` for an allocator, which is sought in the files that each process maps.
    pub file: Option<PathBuf>,
    what: What,
}

enum What {
    Function { event: usize, symbol: String },
    Static { event: usize, provider: String, name: String },
    Calls(&'static CallProbes),
    Malloc { events: Vec<usize> },
    Refills { event: usize },
}

pub struct Site {
    pub handler: Handler,
    pub file_offset: u64,
    pub semaphore: u32,
    pub arguments: String,
    pub code_after: u64,
}

impl Site {
    fn at(handler: Handler, file_offset: u64) -> Self {
        Self { handler, file_offset, semaphore: 0, arguments: String::new(), code_after: 0 }
    }
}

impl Wanted {
    pub fn all(options: &Options) -> Vec<Self> {
        let events = options.kernel.events.iter().enumerate().filter_map(|(event, options)| {
            let (file, what) = match options.source.clone() {
                EventSource::Uprobe { file, symbol } => (file, What::Function { event, symbol }),
                EventSource::Usdt { file, provider, name } => (file, What::Static { event, provider, name }),
                _ => return None,
            };
            Some(Self { name: options.source.to_string(), file: Some(file), what })
        });
        let of_calls = |file: &PathBuf| {
            let language = options.runtimes.probed?;
            let name = format!("{}'s calls in {}", language.name, file.display());
            Some(Self { name, file: Some(file.clone()), what: What::Calls(language.call_probes.as_ref()?) })
        };
        let (events_of_malloc, refilled) =
            (options.malloc_events(), options.kernel.index_of(&EventSource::Alloc));
        let of_malloc =
            events_of_malloc.first().map(|&first| (first, What::Malloc { events: events_of_malloc.clone() }));
        let allocators = of_malloc.into_iter().chain(refilled.map(|event| (event, What::Refills { event })));
        let allocators = allocators.map(|(event, what)| Self {
            name: options.kernel.events[event].source.to_string(),
            file: None,
            what,
        });
        options.probes.call_files.iter().filter_map(of_calls).chain(events).chain(allocators).collect()
    }

    /// Those whose own rules can ask for it. Call probes have none.
    fn events(&self) -> &[usize] {
        match &self.what {
            What::Function { event, .. } | What::Static { event, .. } | What::Refills { event } => {
                std::slice::from_ref(event)
            }
            What::Malloc { events } => events,
            What::Calls(_) => &[],
        }
    }

    /// By the rules of its events alone.
    pub fn decide(
        &self,
        discovery: &Discovery,
        membership: &Membership,
        subject: Option<&Subject>,
    ) -> Decision {
        let decisions =
            self.events().iter().map(|&event| discovery.decide_for_event(event, membership, subject));
        decisions
            .max_by_key(|&decision| (decision == Decision::Included, decision == Decision::Undecided))
            .unwrap_or(Decision::Included)
    }

    /// A process may map such a file at any time, and a program only as it starts.
    pub fn is_library(&self) -> bool {
        let name = self.file.as_deref().and_then(Path::file_name);
        self.is_malloc()
            || name.is_some_and(|name| name.to_string_lossy().split('.').skip(1).any(|part| part == "so"))
    }

    pub fn is_of_calls(&self) -> bool {
        matches!(self.what, What::Calls(_))
    }

    pub fn is_allocator(&self) -> bool {
        matches!(self.what, What::Malloc { .. } | What::Refills { .. })
    }

    pub fn is_malloc(&self) -> bool {
        matches!(self.what, What::Malloc { .. })
    }

    /// A runtime that tells of refills does not go on in a fork.
    pub fn is_inherited(&self) -> bool {
        !matches!(self.what, What::Refills { .. })
    }

    /// Whether a mapped file is worth a search for its allocator.
    pub fn may_be_in(&self, path: &[u8], is_program: bool) -> bool {
        match self.what {
            What::Malloc { .. } => is_program || may_hold_malloc(path),
            What::Refills { .. } => has_refills(path),
            _ => false,
        }
    }

    /// Only an allocator may have none.
    pub fn sites(&self, executable: &Executable) -> Result<Vec<Site>, String> {
        match &self.what {
            What::Function { event, symbol } => {
                let site = |file_offset| Site::at(Handler::Sample(*event), file_offset);
                Ok(function_offsets(executable, symbol)?.into_iter().map(site).collect())
            }
            What::Static { event, provider, name } => {
                static_sites(executable, provider, name, Handler::Sample(*event))
            }
            What::Calls(probes) => {
                let mut sites = static_sites(executable, probes.provider, probes.entry, Handler::CallEntry)?;
                sites.extend(static_sites(executable, probes.provider, probes.exit, Handler::CallReturn)?);
                sites.extend(guard_site(probes, executable));
                Ok(sites)
            }
            What::Malloc { .. } | What::Refills { .. } => {
                let probes =
                    if self.is_malloc() { malloc_probes(executable) } else { refill_probes(executable) }?;
                Ok(probes
                    .into_iter()
                    .map(|(probe, file_offset)| Site::at(Handler::Allocator(probe), file_offset))
                    .collect())
            }
        }
    }
}

/// Raises the semaphore of the probe that guards the others, without a trap at that probe's own place.
fn guard_site(probes: &CallProbes, executable: &Executable) -> Option<Site> {
    let (guard, idle_function) = (probes.guard)(executable)?;
    let site = static_sites(executable, probes.provider, guard, Handler::Nothing).ok()?.pop()?;
    Some(Site { file_offset: *function_offsets(executable, idle_function).ok()?.first()?, ..site })
}

pub fn open_in(file: &Path, root: &Root, pid: u32) -> Option<(PathBuf, OpenFile)> {
    let is_bare = !file.as_os_str().as_encoded_bytes().contains(&b'/');
    let usual = FOLDERS.iter().filter(|_| is_bare).map(|folder| Path::new(folder).join(file));
    let mut paths = std::path::absolute(file).into_iter().chain(usual);
    paths.find_map(|path| root.open_file(&path, process_lane(pid)).ok().map(|file| (path, file)))
}

/// A name without its parameters stands for every overload and instance.
fn function_offsets(executable: &Executable, wanted: &str) -> Result<Vec<u64>, String> {
    // Mangling keeps identifiers as they are, so most symbols need no demangling to be ruled out.
    let before_parameters = wanted.split(['(', '<', '[']).next().unwrap_or_default();
    let word = before_parameters
        .rsplit("::")
        .next()
        .filter(|word| !word.starts_with("operator"))
        .unwrap_or_default()
        .trim_start_matches('~');
    let is_wanted = |entry: &FunctionEntry<'_>| {
        let symbol = String::from_utf8_lossy(entry.symbol);
        let is_copy = symbol
            .strip_prefix(wanted)
            .is_some_and(|rest| [".isra.", ".constprop."].iter().any(|kind| rest.starts_with(kind)));
        symbol == wanted
            || is_copy
            || (symbol.contains(word)
                && [Demangle::Full, Demangle::Simplified]
                    .into_iter()
                    .any(|form| *entry.name(form) == *wanted))
    };
    let (mut offsets, mut is_indirect) = (Vec::new(), false);
    let failure = |error| format!("{}: {error}", executable.path());
    let visit = |entry: FunctionEntry<'_>| match is_wanted(&entry) {
        true if entry.is_indirect => is_indirect = true,
        is_wanted => offsets.extend(is_wanted.then_some(entry.file_offset)),
    };
    executable.for_each_function(visit).map_err(failure)?;
    if is_indirect {
        return Err(
            "it is an indirect function, whose code is chosen at run time: probe one of its implementations"
                .into(),
        );
    }
    if offsets.is_empty() {
        let mut nearest = Nearest::to(wanted);
        executable
            .for_each_function(|entry| nearest.consider(&entry.name(Demangle::Simplified)))
            .map_err(failure)?;
        return Err(format!("{} has no such function: {nearest}", executable.path()));
    }
    offsets.sort_unstable();
    offsets.dedup();
    Ok(offsets)
}

fn static_sites(
    executable: &Executable,
    provider: &str,
    name: &str,
    handler: Handler,
) -> Result<Vec<Site>, String> {
    let probes = executable.static_probes().map_err(|error| format!("{}: {error}", executable.path()))?;
    // DTrace writes `function-entry` for what the note has as `function__entry`.
    let is_wanted = |probe: &StaticProbe| {
        probe.provider == provider && (probe.name == name || probe.name == name.replace('-', "__"))
    };
    let (mut wanted, others): (Vec<_>, Vec<_>) = probes.into_iter().partition(is_wanted);
    if wanted.is_empty() {
        let full_name = format!("{provider}:{name}");
        let mut nearest = Nearest::to(&full_name);
        others.iter().for_each(|probe| nearest.consider(&format!("{}:{}", probe.provider, probe.name)));
        return Err(format!("{} has no probe {full_name}: {nearest}", executable.path()));
    }
    wanted.sort_by_key(|probe| probe.file_offset);
    wanted.dedup_by_key(|probe| probe.file_offset);
    let site = |StaticProbe { address, file_offset, semaphore, arguments, .. }| {
        let code = executable
            .bytes_at(address + u64::from(SITE_CODE_OFFSET), 8)
            .and_then(|bytes| bytes.try_into().ok());
        Site { handler, file_offset, semaphore, arguments, code_after: code.map_or(0, u64::from_le_bytes) }
    };
    Ok(wanted.into_iter().map(site).collect())
}
