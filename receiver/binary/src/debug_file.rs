//! Finds the file that holds an executable's symbols, where they were split off.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use stacktap_model::BuildIds;

use crate::elf::Elf;
use crate::identity;
use crate::io::{OpenFile, Root};

const DEBUG_FOLDER: &str = "/usr/lib/debug";
/// Without a build id, a debug file is matched by a checksum of all of it.
const MAX_CHECKSUMMED_BYTES: u64 = 512 << 20;

/// Looks where gdb does, in each root in turn. `device` is the executable's.
pub(crate) fn find(
    elf: &Elf,
    path: &Path,
    gnu_id: Option<&str>,
    roots: &[&Root],
    device: u64,
) -> Option<Elf> {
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

    let files = roots
        .iter()
        .flat_map(|root| candidates.iter().flat_map(|candidate| root.open_file(candidate, device)));
    files.into_iter().find_map(|file| match gnu_id {
        Some(id) => with_build_id(file, id),
        None => with_checksum(file, link.as_ref()?.1),
    })
}

/// The file that `.gnu_debugaltlink` names by its path and its build id.
pub(crate) fn supplement(elf: &Elf, path: &Path, roots: &[&Root], device: u64) -> Option<Elf> {
    let link = elf.load_section(elf.section(".gnu_debugaltlink")?, 4096).ok()?;
    let (name, id) = link.split_at(link.iter().position(|&byte| byte == 0)?);
    let id = Some(identity::hex(&id[1..])).filter(|id| id.len() > 2)?;
    let candidates = [by_build_id(&id), path.with_file_name(OsStr::from_bytes(name))];
    let mut files = roots
        .iter()
        .flat_map(|root| candidates.iter().flat_map(|candidate| root.open_file(candidate, device)));
    files.find_map(|file| with_build_id(file, &id))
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

fn with_checksum(file: OpenFile, expected: u32) -> Option<Elf> {
    let elf =
        Elf::parse_with_sections(file.into()).ok().filter(|elf| elf.data.len() <= MAX_CHECKSUMMED_BYTES)?;
    let mut checksum = flate2::Crc::new();
    elf.data.for_each_block(1, |block| checksum.update(block)).ok()?;
    (checksum.sum() == expected).then_some(elf)
}

/// The file name and the checksum in `.gnu_debuglink`.
fn debug_link(elf: &Elf) -> Option<(PathBuf, u32)> {
    let link = elf.load_section(elf.section(".gnu_debuglink")?, 4096).ok()?;
    let (name, checksum) = link.split_last_chunk()?;
    let name = Path::new(OsStr::from_bytes(name.split(|&byte| byte == 0).next()?)).file_name()?;
    Some((name.into(), u32::from_le_bytes(*checksum)))
}
