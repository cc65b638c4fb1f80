//! The file and the lines of a method, from a portable PDB.

use stacktap_model::clean_text;

use super::bounds::Source;
use super::metadata::{Compressed, DOCUMENT, METHOD_DEBUG, Metadata};
use crate::Lines;
use crate::common::memory::{MAX_TEXT_BYTES, Memory};

/// What an assembly knows its PDB by.
pub type PdbId = [u8; 16];

const MAX_PATH_PARTS: usize = 256;

pub struct SequencePoints {
    pub file: String,
    /// From each offset in IL to the next, the line. It is 0 for a line of another file.
    points: Vec<(u32, u32)>,
}

/// `None` for the PDB of another build.
pub fn open<'a, M: Memory>(pdb: &'a M, id: &PdbId) -> Option<Metadata<'a, M>> {
    Metadata::read(pdb, 0).filter(|metadata| {
        metadata.pdb_stream.and_then(|stream| pdb.bytes(stream, id.len() as u64)).is_some_and(|own| own == id)
    })
}

impl SequencePoints {
    pub fn read(pdb: &Metadata<'_, impl Memory>, method: u32) -> Option<Self> {
        let blob = pdb.blob(pdb.cell(METHOD_DEBUG, method, 1)?)?;
        let mut numbers = Compressed(&blob);
        let _signature_of_locals = numbers.unsigned()?;
        let own = Some(pdb.cell(METHOD_DEBUG, method, 0)?).filter(|&own| own != 0);
        let first = own.or_else(|| numbers.unsigned())?;
        let (mut points, mut document, mut offset, mut line) = (Vec::new(), first, None, None::<u32>);
        while let Some(distance) = numbers.unsigned() {
            if distance == 0 && offset.is_some() {
                document = numbers.unsigned()?;
                continue;
            }
            let at = *offset.insert(distance.checked_add(offset.unwrap_or(0))?);
            // A point that spans no lines and no columns is hidden.
            if (numbers.unsigned()?, numbers.unsigned()?) == (0, 0) {
                continue;
            }
            let start = match line {
                Some(last) => last.checked_add_signed(numbers.signed()?)?,
                None => numbers.unsigned()?,
            };
            let _column = numbers.unsigned()?;
            line = Some(start);
            points.push((at, if document == first { start } else { 0 }));
        }
        Some(Self { file: path(pdb, first)?, points })
    }

    /// By the offsets in the machine code that has these bounds.
    pub fn lines(&self, bounds: &[(u32, Source)]) -> Lines {
        let line = |start, source| match source {
            // That of a funclet, for which the optimiser may have recorded nothing else.
            Source::Prologue if start != 0 => None,
            // .NET's own stack traces do the same.
            Source::Prologue | Source::Nothing => self.points.first(),
            Source::Epilogue => self.points.last(),
            Source::Il(offset) => {
                self.points.get(self.points.partition_point(|&(start, _)| start <= offset).saturating_sub(1))
            }
        };
        let ends = bounds.iter().skip(1).map(|&(start, _)| start).chain([u32::MAX]);
        let spans = bounds.iter().zip(ends);
        Lines::new(
            spans.map(|(&(start, source), end)| {
                (start..end, line(start, source).map_or(0, |point| point.1.into()))
            }),
            0,
        )
    }
}

/// It is stored as a separator, and a blob for each part.
fn path(pdb: &Metadata<'_, impl Memory>, document: u32) -> Option<String> {
    let blob = pdb.blob(pdb.cell(DOCUMENT, document, 0)?)?;
    let (&separator, parts) = blob.split_first()?;
    let (mut parts, mut path) = (Compressed(parts), Vec::new());
    for (index, part) in std::iter::from_fn(|| parts.unsigned()).take(MAX_PATH_PARTS).enumerate() {
        path.extend((index != 0 && separator != 0).then_some(separator));
        path.extend(pdb.blob(part)?);
        (path.len() as u64 <= MAX_TEXT_BYTES).then_some(())?;
    }
    Some(clean_text(&path))
}
