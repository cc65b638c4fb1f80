//! Finds the separate debug file that holds an executable's symbols.

use std::ffi::OsStr;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use stacktap_host::{OpenFile, Root};
use stacktap_model::BuildIds;

use crate::elf::Elf;
use crate::identity;

const DEBUG_FOLDER: &str = "/usr/lib/debug";
/// Without a build id, a debug file is matched by a checksum of all of it.
const MAX_CHECKSUMMED_BYTES: u64 = 512 << 20;
/// A debug file that may be stale has its checksum verified even though its build id matches, up to this
/// size.
const MAX_DOUBTED_BYTES: u64 = 64 << 20;

/// A file that holds part of what an executable knows.
pub(crate) struct DebugFile {
    pub elf: Elf,
    path: PathBuf,
}

impl DebugFile {
    /// Opens the file again. Returns whether one of the roots still has it.
    pub fn reopen(&self, roots: &[&Root]) -> bool {
        let Some(version) = self.elf.data.file() else { return true };
        open_each(std::slice::from_ref(&self.path), roots).any(|(file, _)| version.reopen(file))
    }
}

pub(crate) fn open_each<'a>(
    paths: &'a [PathBuf],
    roots: &'a [&Root],
) -> impl Iterator<Item = (OpenFile, &'a PathBuf)> {
    // A mount that hangs is seldom deeper than this.
    let group = |path: &Path| {
        let top: Vec<_> = path.parent().into_iter().flat_map(Path::components).take(4).collect();
        BuildHasherDefault::<DefaultHasher>::new().hash_one(top)
    };
    roots.iter().flat_map(move |root| {
        paths.iter().filter_map(move |path| Some((root.open_file(path, group(path)).ok()?, path)))
    })
}

/// Looks where gdb does, in each root in turn. `modified` is the executable's time, in Unix nanoseconds.
pub(crate) fn find(
    elf: &Elf,
    path: &Path,
    gnu_id: Option<&str>,
    roots: &[&Root],
    modified: i128,
) -> Option<DebugFile> {
    let link = debug_link(elf);
    let mut candidates = Vec::new();
    if let Some(id) = gnu_id {
        candidates.push(by_build_id(id));
    }
    if let (Some((name, _)), Some(folder)) = (&link, path.parent()) {
        let mirrored = Path::new(DEBUG_FOLDER).join(folder.strip_prefix("/").unwrap_or(folder));
        candidates.extend([folder.join(name), folder.join(".debug").join(name), mirrored.join(name)]);
    }
    candidates.retain(|candidate| candidate != path);

    open_each(&candidates, roots).find_map(|(file, path)| {
        let checksum = link.as_ref().map(|&(_, checksum)| checksum);
        let stamp = file.stamp();
        let debug = match gnu_id {
            // A build id stays the same across a rebuild that only renames functions, and across any rebuild
            // if the build fixes it.
            Some(id) => with_build_id(file, id).filter(|debug| {
                let may_be_stale = stamp.modified_unix_nanos < modified && stamp.size <= MAX_DOUBTED_BYTES;
                has_layout_of(debug, elf)
                    && (!may_be_stale || checksum.is_none_or(|sum| has_checksum(debug, sum)))
            }),
            None => checksum.and_then(|sum| {
                Elf::parse_with_sections(file.into()).ok().filter(|debug| has_checksum(debug, sum))
            }),
        };
        Some(DebugFile { elf: debug?, path: path.clone() })
    })
}

/// The file that `.gnu_debugaltlink` names by its path and its build id.
pub(crate) fn supplement(elf: &Elf, path: &Path, roots: &[&Root]) -> Option<DebugFile> {
    let link = elf.load_section(elf.section(".gnu_debugaltlink")?, 4096).ok()?;
    let (name, id) = link.split_at(link.iter().position(|&byte| byte == 0)?);
    let id = Some(hex::encode(&id[1..])).filter(|id| id.len() > 2)?;
    let candidates = [by_build_id(&id), path.with_file_name(OsStr::from_bytes(name))];
    open_each(&candidates, roots)
        .find_map(|(file, path)| Some(DebugFile { elf: with_build_id(file, &id)?, path: path.clone() }))
}

/// A debug file keeps the place and size of the code, though not its bytes.
pub(crate) fn has_layout_of(debug: &Elf, elf: &Elf) -> bool {
    debug.text.is_none() || elf.text.is_none() || debug.text == elf.text
}

fn by_build_id(id: &str) -> PathBuf {
    format!("{DEBUG_FOLDER}/.build-id/{}/{}.debug", &id[..2], &id[2..]).into()
}

pub(crate) fn with_build_id(file: OpenFile, gnu_id: &str) -> Option<Elf> {
    let elf = Elf::parse_with_sections(file.into()).ok()?;
    let mut ids = BuildIds::default();
    let _ = identity::read_notes(&elf, &mut ids);
    (ids.gnu.as_deref() == Some(gnu_id)).then_some(elf)
}

fn has_checksum(elf: &Elf, expected: u32) -> bool {
    let mut checksum = flate2::Crc::new();
    elf.data.len() <= MAX_CHECKSUMMED_BYTES
        && elf.data.for_each_block(1, |block| checksum.update(block)).is_ok()
        && checksum.sum() == expected
}

/// The file name and the checksum in `.gnu_debuglink`.
fn debug_link(elf: &Elf) -> Option<(PathBuf, u32)> {
    let link = elf.load_section(elf.section(".gnu_debuglink")?, 4096).ok()?;
    let (name, checksum) = link.split_last_chunk()?;
    let name = Path::new(OsStr::from_bytes(name.split(|&byte| byte == 0).next()?)).file_name()?;
    Some((name.into(), u32::from_le_bytes(*checksum)))
}
