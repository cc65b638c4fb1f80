//! Names for the kernel and its modules.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::sync::Arc;

use stacktap_host::Host;
use stacktap_model::{BuildIds, Frame, FrameKind, Line, Mapping, clean_text};

use super::Demangle;
use crate::identity;

/// Each name is stored as its difference from the one before. Every block of this many starts with a whole
/// name.
const NAMES_PER_BLOCK: usize = 32;

pub struct KernelSymbols {
    host: Host,
    demangle: Demangle,
    /// `/proc/modules`, when the symbols were read. `None` until they first are.
    modules: Option<Vec<(String, Range<u64>)>>,
    images: Vec<Image>,
}

/// The kernel proper, or one module.
struct Image {
    owner: String,
    addresses: Range<u64>,
    mapping: Option<Arc<Mapping>>,
    /// Ascending offsets from the start.
    starts: Vec<u32>,
    /// For each name: the length shared with the one before, the length of the rest, the rest.
    names: Vec<u8>,
    blocks: Vec<u32>,
}

impl KernelSymbols {
    pub fn new(host: Host, demangle: Demangle) -> Self {
        Self { host, demangle, modules: None, images: Vec::new() }
    }

    /// Whether `/proc/kallsyms` shows real addresses to this process.
    pub fn are_visible(host: Host) -> bool {
        let Ok(file) = host.open_text("/proc/kallsyms") else { return false };
        let mut lines = BufReader::new(file).split(b'\n').map_while(Result::ok);
        lines.find_map(|line| parse_line(&line).map(|(address, ..)| address != 0)).unwrap_or(false)
    }

    /// One frame for each run-time address. Frames hold offsets only, which keeps KASLR secret.
    pub fn frames(&mut self, addresses: &[u64]) -> Vec<Frame> {
        let in_core = |address| {
            self.images.first().is_some_and(|core| core.owner.is_empty() && core.addresses.contains(address))
        };
        if !addresses.iter().all(in_core) {
            let modules = loaded_modules(self.host);
            if self.modules.as_ref() != Some(&modules) {
                self.load(modules);
            }
        }
        let mut last: Option<(Range<u64>, Frame)> = None;
        let frame = |&address: &u64| match &last {
            Some((code, frame)) if code.contains(&address) => {
                let offset = self.image_of(address).map_or(0, |image| address - image.addresses.start);
                Frame { address: offset, ..frame.clone() }
            }
            _ => last.insert(self.function_at(address)).1.clone(),
        };
        addresses.iter().map(frame).collect()
    }

    fn image_of(&self, address: u64) -> Option<&Image> {
        self.images.iter().find(|image| image.addresses.contains(&address))
    }

    fn function_at(&self, address: u64) -> (Range<u64>, Frame) {
        let frame = |name: &[u8], mapping, address| {
            let lines = Line::only(Arc::new(self.demangle.function(name, "").0));
            Frame { kind: FrameKind::Kernel, mapping, address, lines }
        };
        match self.image_of(address).and_then(|image| Some((image, image.find(address)?))) {
            Some((image, (code, name))) => {
                (code, frame(&name, image.mapping.clone(), address - image.addresses.start))
            }
            None => (address..address, frame(b"[kernel]", None, 0)),
        }
    }

    fn load(&mut self, modules: Vec<(String, Range<u64>)>) {
        let is_first_load = self.modules.is_none();
        let lines =
            self.host.open_text("/proc/kallsyms").map(|file| BufReader::with_capacity(64 << 10, file));
        self.images.clear();
        if let Ok(lines) = lines {
            self.read_symbols(lines, &modules);
        }
        if self.images.is_empty() && is_first_load {
            tracing::warn!(
                "kernel addresses are hidden, so kernel frames have no names: grant CAP_SYSLOG, with kernel.kptr_restrict below 2"
            );
        }
        self.modules = Some(modules);
    }

    fn read_symbols(&mut self, mut lines: impl BufRead, modules: &[(String, Range<u64>)]) {
        let mut core = ImageBuilder::default();
        // A module's symbols come together, but in no order.
        let mut module_symbols = BTreeMap::<String, Vec<(u64, Vec<u8>)>>::new();
        let mut line = Vec::new();
        while lines.read_until(b'\n', &mut line).is_ok_and(|count| count > 0) {
            match parse_line(&line) {
                None | Some((0, ..)) => {}
                Some((address, name, "")) => core.push(address, name),
                Some((address, name, owner)) if modules.iter().any(|(module, _)| module == owner) => {
                    module_symbols.entry(owner.into()).or_default().push((address, name.into()));
                }
                // This is generated code, whose size `/proc/kallsyms` does not give.
                Some(_) => {}
            }
            line.clear();
        }
        let notes = |path: &str| self.host.read_text(path).unwrap_or_default();
        self.images.extend(core.finish("", None, &notes("/sys/kernel/notes")));
        for (module, addresses) in modules {
            let mut symbols = module_symbols.remove(module).unwrap_or_default();
            symbols.sort();
            let mut builder = ImageBuilder::default();
            symbols
                .iter()
                .filter(|(address, _)| addresses.contains(address))
                .for_each(|(address, name)| builder.push(*address, name));
            // A module's size counts its data too, which may lie elsewhere; other code may follow its own.
            let limit =
                symbols.last().map(|(last, _)| addresses.end.min((last + 1).next_multiple_of(4096) + 4096));
            self.images.extend(builder.finish(
                module,
                limit,
                &notes(&format!("/sys/module/{module}/notes/.note.gnu.build-id")),
            ));
        }
    }
}

/// A function's address, name and owner, from a line such as `ffffffffc0a01000 t ext4_sync\t[ext4]`.
fn parse_line(line: &[u8]) -> Option<(u64, &[u8], &str)> {
    let mut fields = line.trim_ascii_end().split(|byte| b" \t".contains(byte));
    let (address, kind, name) = (fields.next()?, fields.next()?, fields.next()?);
    // The padding before each function has a symbol of its own, as has the start of code in an arm64 module.
    if !matches!(kind, b"t" | b"T" | b"w" | b"W")
        || name.starts_with(b"__pfx_")
        || name.starts_with(b"__cfi_")
        || name.starts_with(b"$")
    {
        return None;
    }
    let owner = str::from_utf8(fields.next().unwrap_or_default()).ok()?.trim_matches(['[', ']']);
    Some((u64::from_str_radix(str::from_utf8(address).ok()?, 16).ok()?, name, owner))
}

fn loaded_modules(host: Host) -> Vec<(String, Range<u64>)> {
    let module = |line: &str| {
        let fields: Vec<_> = line.split(' ').collect();
        let start = u64::from_str_radix(fields.get(5)?.strip_prefix("0x")?, 16).ok()?;
        Some((fields[0].to_owned(), start..start.checked_add(fields[1].parse().ok()?)?))
    };
    String::from_utf8_lossy(&host.read_text("/proc/modules").unwrap_or_default())
        .lines()
        .filter_map(module)
        .collect()
}

#[derive(Default)]
struct ImageBuilder {
    base: u64,
    starts: Vec<u32>,
    names: Vec<u8>,
    blocks: Vec<u32>,
    previous: Vec<u8>,
    /// The last symbol, held back until its aliases have been seen.
    pending: Option<(u64, Vec<u8>)>,
    end: Option<u64>,
}

impl ImageBuilder {
    /// Addresses must ascend.
    fn push(&mut self, address: u64, name: &[u8]) {
        // Markers such as `__entry_text_start` share their address with a function.
        let is_marker =
            |name: &[u8]| name.ends_with(b"text") || name.ends_with(b"_start") || name.ends_with(b"_end");
        let is_system_call = name.starts_with(b"__x64_sys_") || name.starts_with(b"__arm64_sys_");
        match &mut self.pending {
            _ if self.end.is_some() => {}
            // The symbols after this one are of start-up code, which the kernel has freed.
            _ if name == b"_etext" => self.end = Some(address),
            Some((pending, _)) if address < *pending => {}
            Some((pending, alias)) if address == *pending => {
                if is_marker(alias) || alias.starts_with(b"__pi_") || is_system_call {
                    *alias = name.into();
                }
            }
            _ => {
                self.flush();
                self.pending = Some((address, name.into()));
            }
        }
    }

    fn flush(&mut self) {
        let Some((address, mut name)) = self.pending.take() else { return };
        if self.starts.is_empty() {
            self.base = address;
        }
        let Ok(start) = u32::try_from(address - self.base) else { return };
        if self.starts.len().is_multiple_of(NAMES_PER_BLOCK) {
            self.blocks.push(self.names.len() as u32);
            self.previous.clear();
        }
        name.truncate(u8::MAX.into());
        let shared = name.iter().zip(&self.previous).take_while(|(a, b)| a == b).count();
        self.names.extend([shared as u8, (name.len() - shared) as u8]);
        self.names.extend_from_slice(&name[shared..]);
        self.starts.push(start);
        self.previous = name;
    }

    fn finish(mut self, owner: &str, limit: Option<u64>, notes: &[u8]) -> Option<Image> {
        self.flush();
        let last = self.base + u64::from(*self.starts.last()?);
        let addresses = self.base..self.end.or(limit).unwrap_or(last).max(last + 1);
        let mut build_ids = BuildIds::default();
        let _ = identity::parse_notes(notes, 4, &mut build_ids);
        let file_name = if owner.is_empty() { "vmlinux".into() } else { clean_text(owner.as_bytes()) };
        let mapping =
            Mapping { file_name, limit: addresses.end - addresses.start, build_ids, ..Mapping::default() };
        self.starts.shrink_to_fit();
        self.names.shrink_to_fit();
        Some(Image {
            owner: owner.into(),
            addresses,
            // OpenTelemetry allows no mapping without a build id.
            mapping: mapping.build_ids.gnu.is_some().then(|| Arc::new(mapping)),
            starts: self.starts,
            names: self.names,
            blocks: self.blocks,
        })
    }
}

impl Image {
    fn find(&self, address: u64) -> Option<(Range<u64>, Vec<u8>)> {
        let base = self.addresses.start;
        let index =
            self.starts.partition_point(|&start| base + u64::from(start) <= address).checked_sub(1)?;
        let mut rest = &self.names[self.blocks[index / NAMES_PER_BLOCK] as usize..];
        let mut name = Vec::new();
        for _ in 0..=index % NAMES_PER_BLOCK {
            let (own, later) = rest[2..].split_at(rest[1].into());
            name.truncate(rest[0].into());
            name.extend_from_slice(own);
            rest = later;
        }
        let end = self.starts.get(index + 1).map_or(self.addresses.end, |&next| base + u64::from(next));
        Some((base + u64::from(self.starts[index])..end, name))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn symbols(kallsyms: &str, modules: &[(String, Range<u64>)]) -> KernelSymbols {
        let mut symbols = KernelSymbols::new(stacktap_host::live(), Demangle::Full);
        symbols.read_symbols(kallsyms.as_bytes(), modules);
        symbols
    }

    fn name(symbols: &KernelSymbols, address: u64) -> String {
        symbols.function_at(address).1.lines[0].function.name.to_string()
    }

    #[test]
    fn core_modules_and_generated_code_are_told_apart() {
        let kallsyms = "1000 T _stext\n1000 T startup\n10f0 t __pfx_work\n1100 t work\n1200 D data\n2000 T _etext\n\
                        3000 t freed_init\n9100 t second\t[ext4]\n9000 t first\t[ext4]\n20000 t bpf_prog_old\t[bpf]\n";
        let symbols = symbols(kallsyms, &[("ext4".into(), 0x9000..0xa000)]);
        let names = [0x1010, 0x1fff, 0x3001, 0x9050, 0x9150, 0x2_0010].map(|address| name(&symbols, address));
        assert_eq!(names, ["startup", "work", "[kernel]", "first", "second", "[kernel]"]);
    }

    #[test]
    fn hidden_addresses_name_nothing() {
        assert_eq!(
            name(&symbols("0000000000000000 T startup\n0000000000000000 T work\n", &[]), 0x1000),
            "[kernel]"
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(32))]

        #[test]
        fn packed_names_come_back(names in prop::collection::vec("[ab]{1,12}", 1..200)) {
            let lines = names.iter().zip(1..).map(|(name, index)| format!("{:x} T {name}\n", index * 16));
            let symbols = symbols(&lines.collect::<String>(), &[]);
            for (expected, index) in names.iter().zip(1..) {
                prop_assert_eq!(&name(&symbols, index * 16), expected);
            }
        }
    }
}
