//! Lets gimli read a section a page at a time.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::fmt;
use std::rc::Rc;

use gimli::{LittleEndian, Reader as _, ReaderOffsetId};

use crate::error::{Error, Result};
use crate::io::{Reader, Region};

/// The entries of a hostile file can all point at one long list. An honest one is never read this often.
const READS_OF_EACH_BYTE: u64 = 16;
const BYTES_PER_LOOK_UP: u64 = 1 << 20;
const MAX_TEXT_BYTES: usize = 8 << 10;

/// Bounds the work on some sections, and keeps the error that gimli has no room for.
#[derive(Default)]
pub(super) struct Meter {
    bytes_left: Cell<u64>,
    error: Cell<Option<Error>>,
}

struct Section {
    reader: RefCell<Reader<'static>>,
    meter: Rc<Meter>,
}

#[derive(Clone)]
pub(super) struct Bytes {
    section: Rc<Section>,
    start: usize,
    end: usize,
}

impl Meter {
    pub fn section(self: &Rc<Self>, region: Option<Region>) -> Bytes {
        let region = region.unwrap_or_else(|| Vec::new().into());
        self.grant(region.len().saturating_mul(READS_OF_EACH_BYTE));
        let end = region.len() as usize;
        let section = Section { reader: Reader::owning(region).into(), meter: Rc::clone(self) };
        Bytes { section: Rc::new(section), start: 0, end }
    }

    pub fn begin_look_up(&self) {
        self.error.take();
        self.grant(BYTES_PER_LOOK_UP);
    }

    fn grant(&self, bytes: u64) {
        self.bytes_left.set(self.bytes_left.get().saturating_add(bytes));
    }

    fn spend(&self, bytes: usize) -> Result<()> {
        let left = self.bytes_left.get().checked_sub(bytes as u64);
        left.map(|left| self.bytes_left.set(left)).ok_or(Error::Malformed("DWARF: it takes too long to read"))
    }

    pub fn cause_of(&self, error: Error) -> Error {
        self.error.take().unwrap_or(error)
    }
}

impl Bytes {
    /// Gives `visit` the bytes from `start` on that are at hand. It says how many of them it has used.
    fn visit(&self, start: usize, visit: impl FnOnce(&[u8]) -> usize) -> gimli::Result<usize> {
        self.check(start - self.start + 1)?;
        let Section { reader, meter } = &*self.section;
        let mut reader = reader.borrow_mut();
        let count = reader.some(start as u64).map(|bytes| visit(&bytes[..bytes.len().min(self.end - start)]));
        count.and_then(|count| meter.spend(count).map(|()| count)).map_err(|error| {
            meter.error.set(Some(error));
            gimli::Error::Io
        })
    }

    fn check(&self, len: usize) -> gimli::Result<()> {
        if len <= self.len() { Ok(()) } else { Err(gimli::Error::UnexpectedEof(self.offset_id())) }
    }

    /// A name or a path. A longer one is cut.
    pub fn text(mut self) -> Result<Vec<u8>> {
        self.truncate(self.len().min(MAX_TEXT_BYTES))?;
        Ok(self.to_slice()?.into_owned())
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.start..self.end).fmt(out)
    }
}

impl gimli::Reader for Bytes {
    type Endian = LittleEndian;
    type Offset = usize;

    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    fn len(&self) -> usize {
        self.end - self.start
    }

    fn empty(&mut self) {
        self.start = self.end;
    }

    fn truncate(&mut self, len: usize) -> gimli::Result<()> {
        self.check(len).map(|()| self.end = self.start + len)
    }

    fn offset_from(&self, base: &Self) -> usize {
        self.start - base.start
    }

    fn offset_id(&self) -> ReaderOffsetId {
        ReaderOffsetId(self.start as u64)
    }

    fn lookup_offset_id(&self, _: ReaderOffsetId) -> Option<usize> {
        None
    }

    fn find(&self, byte: u8) -> gimli::Result<usize> {
        let (mut at, mut is_found) = (self.start, false);
        while !is_found {
            at += self.visit(at, |bytes| {
                let position = bytes.iter().position(|&other| other == byte);
                is_found = position.is_some();
                position.unwrap_or(bytes.len())
            })?;
        }
        Ok(at - self.start)
    }

    fn skip(&mut self, len: usize) -> gimli::Result<()> {
        self.check(len).map(|()| self.start += len)
    }

    fn split(&mut self, len: usize) -> gimli::Result<Self> {
        let start = self.start;
        self.skip(len)?;
        Ok(Self { section: Rc::clone(&self.section), start, end: self.start })
    }

    fn to_slice(&self) -> gimli::Result<Cow<'_, [u8]>> {
        let mut bytes = vec![0; self.len()];
        self.clone().read_slice(&mut bytes).map(|()| bytes.into())
    }

    fn to_string(&self) -> gimli::Result<Cow<'_, str>> {
        String::from_utf8(self.to_slice()?.into_owned()).map(Cow::from).or(Err(gimli::Error::BadUtf8))
    }

    fn to_string_lossy(&self) -> gimli::Result<Cow<'_, str>> {
        Ok(String::from_utf8_lossy(&self.to_slice()?).into_owned().into())
    }

    #[inline]
    fn read_slice(&mut self, mut out: &mut [u8]) -> gimli::Result<()> {
        while !out.is_empty() {
            let count = self.visit(self.start, |bytes| {
                let count = bytes.len().min(out.len());
                out[..count].copy_from_slice(&bytes[..count]);
                count
            })?;
            (self.start, out) = (self.start + count, &mut out[count..]);
        }
        Ok(())
    }
}
