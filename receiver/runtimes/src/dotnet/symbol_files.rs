//! Finds the portable PDB of an assembly: embedded in it, or beside it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use stacktap_host::{OpenFile, ProcessMemory, Root};

use super::image::Image;
use super::pdb::{self, PdbId, SequencePoints};
use crate::common::lock;
use crate::common::memory::{Cached, Memory, Snapshot};

const CODE_VIEW: u32 = 2;
const EMBEDDED_PDB: u32 = 17;
/// Before the id, and before the compressed PDB.
const CODE_VIEW_HEADER_BYTES: u64 = 4;
const EMBEDDED_HEADER_BYTES: u64 = 8;
/// Of all embedded PDBs that are kept. A larger one is not read.
const MAX_INFLATED_BYTES: usize = 8 << 20;
const MAX_ASSEMBLIES: usize = 1024;
const MAX_MAPS_BYTES: u64 = 16 << 20;

/// Keeps the embedded PDBs of all processes until the next sweep.
#[derive(Default)]
pub struct Inflated(Mutex<Vec<Arc<Vec<u8>>>>);

/// Where the PDBs of one process are. No file stays open.
pub struct SymbolFiles {
    places: Mutex<HashMap<PdbId, Place>>,
    inflated: Arc<Inflated>,
}

#[derive(Clone)]
enum Place {
    Nowhere,
    Embedded(Weak<Vec<u8>>),
    Beside(PathBuf),
}

impl Inflated {
    pub fn sweep(&self) {
        lock(&self.0).clear();
    }

    fn keep(&self, pdb: &Arc<Vec<u8>>) {
        let mut kept = lock(&self.0);
        if kept.len() == MAX_ASSEMBLIES
            || kept.iter().chain([pdb]).map(|pdb| pdb.len()).sum::<usize>() > MAX_INFLATED_BYTES
        {
            kept.clear();
        }
        kept.push(Arc::clone(pdb));
    }
}

impl SymbolFiles {
    pub fn new(inflated: Arc<Inflated>) -> Self {
        Self { places: Mutex::default(), inflated }
    }

    /// `memory` is that of `process`.
    pub fn points(
        &self,
        (process, memory): (ProcessMemory, &impl Memory),
        image: &Image,
        method: u32,
    ) -> Option<SequencePoints> {
        let id = memory.bytes(image.debug_entry(memory, CODE_VIEW)?.start + CODE_VIEW_HEADER_BYTES, 16)?;
        let id = PdbId::try_from(id).ok()?;
        let known = lock(&self.places).get(&id).cloned();
        let place = match known {
            Some(Place::Embedded(pdb)) if pdb.strong_count() == 0 => self.seek((process, memory), image, id),
            None => self.seek((process, memory), image, id),
            Some(place) => place,
        };
        match place {
            Place::Nowhere => None,
            Place::Embedded(pdb) => {
                SequencePoints::read(&pdb::open(&Snapshot { start: 0, bytes: &pdb.upgrade()? }, &id)?, method)
            }
            Place::Beside(path) => {
                SequencePoints::read(&pdb::open(&Cached::by_pages(&open(process, &path)?), &id)?, method)
            }
        }
    }

    fn seek(&self, (process, memory): (ProcessMemory, &impl Memory), image: &Image, id: PdbId) -> Place {
        let place = match image.debug_entry(memory, EMBEDDED_PDB) {
            Some(entry) => inflate(memory, entry).map(Arc::new).map(|pdb| {
                self.inflated.keep(&pdb);
                Place::Embedded(Arc::downgrade(&pdb))
            }),
            None => path_at(process, image.base)
                .map(|path| path.with_extension("pdb"))
                .filter(|path| open(process, path).is_some())
                .map(Place::Beside),
        };
        let (place, mut places) = (place.unwrap_or(Place::Nowhere), lock(&self.places));
        if places.len() == MAX_ASSEMBLIES {
            places.clear();
        }
        places.insert(id, place.clone());
        place
    }
}

pub(super) fn inflate(memory: &impl Memory, entry: Range<u64>) -> Option<Vec<u8>> {
    let length =
        Some(memory.half(entry.start, 4)? as usize).filter(|&length| length <= MAX_INFLATED_BYTES)?;
    let start = entry.start + EMBEDDED_HEADER_BYTES;
    let mut deflated = vec![0; entry.end.checked_sub(start)?.min(MAX_INFLATED_BYTES as u64) as usize];
    let (count, mut pdb) = (memory.read(start, &mut deflated), vec![0; length]);
    flate2::bufread::DeflateDecoder::new(&deflated[..count]).read_exact(&mut pdb).ok().map(|()| pdb)
}

/// Of the file that the process has mapped at this address.
fn path_at(process: ProcessMemory, address: u64) -> Option<PathBuf> {
    let maps = process.host.open_text(&format!("/proc/{}/maps", process.pid)).ok()?;
    let mut lines = BufReader::new(maps.take(MAX_MAPS_BYTES)).split(b'\n').map_while(Result::ok);
    let start = format!("{address:08x}-");
    let line = lines.find(|line| line.starts_with(start.as_bytes()))?;
    Some(OsStr::from_bytes(&line[line.iter().position(|&byte| byte == b'/')?..]).into())
}

fn open(process: ProcessMemory, path: &Path) -> Option<SymbolFile> {
    Root::of_task(process.host, process.pid, None)?.open_file(path, 0).ok().map(SymbolFile)
}

/// It reads as zeros beyond its end, so that its last block can be cached whole.
struct SymbolFile(OpenFile);

impl Memory for SymbolFile {
    fn read(&self, offset: u64, out: &mut [u8]) -> usize {
        let length = self.0.stamp().size.saturating_sub(offset).min(out.len() as u64) as usize;
        out[length..].fill(0);
        if length != 0 && self.0.read_at(offset, &mut out[..length]).is_ok() { out.len() } else { 0 }
    }
}
