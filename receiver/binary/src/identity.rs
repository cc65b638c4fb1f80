//! Build ids and content hashes.

use std::hash::{Hash, Hasher};
use std::io::{self, BufWriter};

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::NoteIterator;
use sha2::{Digest as _, Sha256};
use stacktap_model::{BuildIds, clean_text};

use crate::elf::Elf;
use crate::error::{Error, Result};
use crate::io::Region;

const MAX_NOTE_BYTES: u64 = 1 << 20;
const ID_BYTES: std::ops::RangeInclusive<usize> = 4..=128;
const NT_GO_BUILD_ID: u32 = 4;

/// Adds the ids in a block of notes to `ids`.
pub(crate) fn parse_notes(notes: &[u8], align: u64, ids: &mut BuildIds) -> Result<()> {
    const BAD: Error = Error::Malformed("notes");
    let mut notes = NoteIterator::<FileHeader64<LE>>::new(LE, align, notes).or(Err(BAD))?;
    while let Some(note) = notes.next().or(Err(BAD))? {
        match (note.name(), note.n_type(LE)) {
            _ if !ID_BYTES.contains(&note.desc().len()) => {}
            (elf::ELF_NOTE_GNU, elf::NT_GNU_BUILD_ID) if note.desc().iter().any(|&byte| byte != 0) => {
                ids.gnu = Some(hex::encode(note.desc()));
            }
            (elf::ELF_NOTE_GO, NT_GO_BUILD_ID) => ids.go = Some(clean_text(note.desc())),
            _ => {}
        }
    }
    Ok(())
}

/// Adds what can be read, even when it returns an error.
pub(crate) fn read_notes(elf: &Elf, ids: &mut BuildIds) -> Result<()> {
    // Go's linker leaves one note out of the segments, and a debug file's segments are stale.
    let sections =
        elf.sections().filter(|section| [".note.gnu.build-id", ".note.go.buildid"].contains(&&*section.name));
    let mut blocks: Vec<_> = sections.map(|section| (elf.raw_data(section), 4)).collect();
    if blocks.is_empty() {
        let segments = elf.segments.iter().filter(|segment| segment.kind == elf::PT_NOTE).take(8);
        blocks.extend(segments.map(|segment| (elf.segment_data(segment), segment.align)));
    }
    let parse = |(block, align): (Result<Region>, u64)| {
        parse_notes(&block?.read_all(MAX_NOTE_BYTES, "notes")?, align, ids)
    };
    blocks.into_iter().map(parse).fold(Ok(()), Result::and)
}

/// OpenTelemetry's `htlhash`: the first page, the last page and the length.
pub(crate) fn head_tail_hash(file: &Region) -> Result<String> {
    let mut page = vec![0; file.len().min(4096) as usize];
    let mut hash = Sha256::new();
    for offset in [0, file.len() - page.len() as u64] {
        file.read_at(offset, &mut page)?;
        hash.update(&page);
    }
    hash.update(file.len().to_be_bytes());
    Ok(hex::encode(&hash.finalize()[..16]))
}

/// The key under which tables are cached. It hashes the bytes that a table is built from, so a file cannot
/// choose its key.
pub(crate) type Digest = [u8; 32];

pub(crate) fn digest(value: &impl Hash) -> Digest {
    struct Feeder(BufWriter<Sha256>);

    impl Hasher for Feeder {
        fn write(&mut self, bytes: &[u8]) {
            let _ = io::Write::write_all(&mut self.0, bytes);
        }

        fn finish(&self) -> u64 {
            unreachable!("the digest is taken whole")
        }
    }

    let mut feeder = Feeder(BufWriter::new(Sha256::new()));
    value.hash(&mut feeder);
    feeder.0.into_inner().expect("writing to a hash cannot fail").finalize().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_file_is_hashed_twice_over() {
        // printf 'abcabc\0\0\0\0\0\0\0\3' | sha256sum
        assert_eq!(head_tail_hash(&b"abc".to_vec().into()).unwrap(), "a7e79e8a85da69bad5c3fea209342ac9");
    }
}
