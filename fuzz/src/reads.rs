//! The memory of a process that answers each read as it likes.

use std::cell::Cell;

/// Takes the answers from the input in turn, whatever the address. So no mutation has to keep a graph of
/// objects intact, and memory may change between two reads, as a real process's does.
pub struct Reads<'a>(Cell<&'a [u8]>);

impl<'a> Reads<'a> {
    /// The first of the few addresses that most pointers have, so that two are often equal.
    pub const POINTER: u64 = 0x10_0000;

    pub fn new(input: &'a [u8]) -> Self {
        Self(Cell::new(input))
    }

    /// Inputs to start from.
    pub fn seeds() -> Vec<Vec<u8>> {
        let mut random = fastrand::Rng::with_seed(1);
        (0..256).map(|_| std::iter::repeat_with(|| random.u8(..)).take(256).collect()).collect()
    }

    /// The input that has [`Self::read`] give these bytes.
    pub fn answer(bytes: &[u8]) -> Vec<u8> {
        let word = |part: &[u8]| [&[0xff], part, &[0; 8][part.len()..]].concat();
        match Self::is_text(bytes.len()) {
            true => [&word(&bytes.len().to_le_bytes()), bytes].concat(),
            false => bytes.chunks(8).flat_map(word).collect(),
        }
    }

    /// Structs come in whole words. The rest is taken for text or a table.
    fn is_text(length: usize) -> bool {
        length > 1024 || !length.is_multiple_of(4)
    }

    fn take(&self, length: usize) -> &'a [u8] {
        let (taken, rest) = self.0.get().split_at(length.min(self.0.get().len()));
        self.0.set(rest);
        taken
    }

    /// One byte gives a small number, a pointer, or the word that follows it.
    pub fn word(&self) -> Option<u64> {
        Some(match *self.take(1).first()? {
            small @ ..0x80 => small.into(),
            pointer @ ..0xe0 => Self::POINTER + u64::from(pointer % 4) * 0x100,
            _ => u64::from_le_bytes(self.take(8).try_into().ok()?),
        })
    }

    /// Returns how many bytes there were: all or none.
    pub fn read(&self, out: &mut [u8]) -> usize {
        // Larger tables would only make each run slow.
        if out.len() > 4096 {
            return 0;
        }
        if Self::is_text(out.len()) {
            let pattern = self.word().map_or(&[][..], |length| self.take(length as usize));
            pattern.iter().cycle().zip(&mut *out).for_each(|(byte, out)| *out = *byte);
            return if pattern.is_empty() { 0 } else { out.len() };
        }
        let fill =
            |part: &mut [u8]| self.word().map(|word| part.copy_from_slice(&word.to_le_bytes()[..part.len()]));
        out.chunks_mut(8).try_for_each(fill).map_or(0, |()| out.len())
    }
}
