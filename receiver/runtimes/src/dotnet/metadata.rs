//! The tables and heaps of ECMA-335, which assemblies and portable PDBs share. They are read in place.

use self::Column::{Blob, Coded, Guid, Long, Row, Short, Text};
use super::image::METADATA_SIGNATURE;
use crate::common::memory::Memory;

pub const TYPE: usize = 0x02;
pub const METHOD_POINTER: usize = 0x05;
pub const METHOD: usize = 0x06;
pub const NESTED_CLASS: usize = 0x29;
pub const DOCUMENT: usize = 0x30;
pub const METHOD_DEBUG: usize = 0x31;
const TABLES: usize = 64;

const MAX_STREAMS: u16 = 8;
const MAX_STREAM_NAME_BYTES: usize = 32;
const MAX_NAME_BYTES: usize = 1024;
/// Most names are shorter, and so lie within one block of a cached memory.
const USUAL_NAME_BYTES: usize = 64;
const MAX_ROWS: u32 = 1 << 24;
/// Only emitted code has tables that are not sorted.
const MAX_SCANNED_ROWS: u32 = 1 << 14;
const HAS_EXTRA_DATA: u8 = 0x40;

#[derive(Clone, Copy)]
enum Column {
    Short,
    Long,
    Text,
    Guid,
    Blob,
    Row(usize),
    /// A row of one of these tables, after a tag of so many bits.
    Coded(u32, &'static [usize]),
}

const ANY_TYPE: Column = Coded(2, &[0x02, 0x01, 0x1b]);
const ANY_METHOD: Column = Coded(1, &[0x06, 0x0a]);
const IMPLEMENTATION: Column = Coded(2, &[0x26, 0x23, 0x27]);
const HAS_ATTRIBUTE: Column = Coded(
    5,
    &[
        6, 4, 1, 2, 8, 9, 0x0a, 0, 0x0e, 0x17, 0x14, 0x11, 0x1a, 0x1b, 0x20, 0x23, 0x26, 0x27, 0x28, 0x2a,
        0x2c, 0x2b,
    ],
);

/// Of the tables that are read, and of all that can come before those.
fn columns(table: usize) -> &'static [Column] {
    match table {
        0x00 => &[Short, Text, Guid, Guid, Guid],
        0x01 => &[Coded(2, &[0x00, 0x1a, 0x23, 0x01]), Text, Text],
        TYPE => &[Long, Text, Text, ANY_TYPE, Row(0x04), Row(METHOD)],
        0x03 => &[Row(0x04)],
        0x04 => &[Short, Text, Blob],
        METHOD_POINTER => &[Row(METHOD)],
        METHOD => &[Long, Short, Short, Text, Blob, Row(0x08)],
        0x07 => &[Row(0x08)],
        0x08 => &[Short, Short, Text],
        0x09 => &[Row(TYPE), ANY_TYPE],
        0x0a => &[Coded(3, &[0x02, 0x01, 0x1a, 0x06, 0x1b]), Text, Blob],
        0x0b => &[Short, Coded(2, &[0x04, 0x08, 0x17]), Blob],
        0x0c => &[HAS_ATTRIBUTE, Coded(3, &[0x06, 0x0a]), Blob],
        0x0d => &[Coded(1, &[0x04, 0x08]), Blob],
        0x0e => &[Short, Coded(2, &[0x02, 0x06, 0x20]), Blob],
        0x0f => &[Short, Long, Row(TYPE)],
        0x10 | 0x1d => &[Long, Row(0x04)],
        0x11 | 0x1b => &[Blob],
        0x12 => &[Row(TYPE), Row(0x14)],
        0x13 => &[Row(0x14)],
        0x14 => &[Short, Text, ANY_TYPE],
        0x15 => &[Row(TYPE), Row(0x17)],
        0x16 => &[Row(0x17)],
        0x17 => &[Short, Text, Blob],
        0x18 => &[Short, Row(METHOD), Coded(1, &[0x14, 0x17])],
        0x19 => &[Row(TYPE), ANY_METHOD, ANY_METHOD],
        0x1a => &[Text],
        0x1c => &[Short, Coded(1, &[0x04, 0x06]), Text, Row(0x1a)],
        0x1e => &[Long, Long],
        0x1f | 0x21 => &[Long],
        0x20 => &[Long, Long, Long, Long, Blob, Text, Text],
        0x22 => &[Long, Long, Long],
        0x23 => &[Long, Long, Long, Blob, Text, Text, Blob],
        0x24 => &[Long, Row(0x23)],
        0x25 => &[Long, Long, Long, Row(0x23)],
        0x26 => &[Long, Text, Blob],
        0x27 => &[Long, Long, Text, Text, IMPLEMENTATION],
        0x28 => &[Long, Long, Text, IMPLEMENTATION],
        NESTED_CLASS => &[Row(TYPE), Row(TYPE)],
        DOCUMENT => &[Blob, Guid, Blob, Guid],
        METHOD_DEBUG => &[Row(DOCUMENT), Blob],
        _ => &[],
    }
}

pub struct Metadata<'a, M> {
    memory: &'a M,
    texts: u64,
    blobs: u64,
    /// Where a PDB has its id.
    pub pdb_stream: Option<u64>,
    wide_heaps: u8,
    sorted: u64,
    pub rows: [u32; TABLES],
    starts: [u64; TABLES],
}

impl<'a, M: Memory> Metadata<'a, M> {
    pub fn read(memory: &'a M, root: u64) -> Option<Self> {
        (memory.half(root, 0)? == METADATA_SIGNATURE && root >> 56 == 0).then_some(())?;
        let (mut tables, mut texts, mut blobs, mut pdb_stream) = (None, 0, 0, None);
        let mut header = root + 20 + u64::from(memory.half(root, 12)?);
        for _ in 0..memory.short(header - 2, 0)?.min(MAX_STREAMS) {
            let (start, name) = (
                root + u64::from(memory.half(header, 0)?),
                memory.c_string(header + 8, MAX_STREAM_NAME_BYTES)?,
            );
            match &name[..] {
                b"#~" | b"#-" => tables = Some(start),
                b"#Strings" => texts = start,
                b"#Blob" => blobs = start,
                b"#Pdb" => pdb_stream = Some(start),
                _ => {}
            }
            header += 8 + (name.len() as u64 + 1).next_multiple_of(4);
        }

        let tables = tables?;
        let (wide_heaps, present) = (memory.short(tables, 6)? as u8, memory.word(tables, 8)?);
        let (mut rows, mut next) = ([0; TABLES], tables + 24);
        for table in (0..TABLES).filter(|table| present >> table & 1 != 0) {
            rows[table] = memory.half(next, 0).filter(|&rows| rows < MAX_ROWS)?;
            next += 4;
        }
        next += if wide_heaps & HAS_EXTRA_DATA != 0 { 4 } else { 0 };
        let (sorted, starts) = (memory.word(tables, 16)?, [0; TABLES]);
        let mut metadata = Self { memory, texts, blobs, pdb_stream, wide_heaps, sorted, rows, starts };
        for (table, rows) in rows.into_iter().enumerate().filter(|&(_, rows)| rows != 0) {
            metadata.starts[table] = next;
            next += u64::from(rows) * u64::from(metadata.width(columns(table)));
        }
        Some(metadata)
    }

    fn width(&self, columns: &[Column]) -> u32 {
        let is_wide = |column: &Column| match *column {
            Short => false,
            Long => true,
            Text => self.wide_heaps & 1 != 0,
            Guid => self.wide_heaps & 2 != 0,
            Blob => self.wide_heaps & 4 != 0,
            Row(table) => self.rows[table] >> 16 != 0,
            Coded(bits, tables) => tables.iter().any(|&table| self.rows[table] >> (16 - bits) != 0),
        };
        columns.iter().map(|column| if is_wide(column) { 4 } else { 2 }).sum()
    }

    /// Rows count from 1, and columns from 0.
    pub fn cell(&self, table: usize, row: u32, column: usize) -> Option<u32> {
        let (columns, index) = (columns(table), (1..=self.rows[table]).contains(&row).then(|| row - 1)?);
        let offset = index * self.width(columns) + self.width(&columns[..column]);
        match self.width(&columns[column..=column]) {
            2 => self.memory.short(self.starts[table], offset).map(u32::from),
            _ => self.memory.half(self.starts[table], offset),
        }
    }

    /// In a column that ascends, the last row with at most this value. 0 if there is none.
    pub fn last_up_to(&self, table: usize, column: usize, value: u32) -> Option<u32> {
        let (mut low, mut high) = (0, self.rows[table]);
        while low < high {
            let middle = (low + high).div_ceil(2);
            (low, high) =
                if self.cell(table, middle, column)? <= value { (middle, high) } else { (low, middle - 1) };
        }
        Some(low)
    }

    /// The row with this value in its first column.
    pub fn find(&self, table: usize, value: u32) -> Option<u32> {
        let has_it = |&row: &u32| self.cell(table, row, 0) == Some(value);
        match self.sorted >> table & 1 {
            0 => (1..=self.rows[table].min(MAX_SCANNED_ROWS)).find(has_it),
            _ => self.last_up_to(table, 0, value).filter(has_it),
        }
    }

    pub fn text(&self, table: usize, row: u32, column: usize) -> Option<Vec<u8>> {
        let address = self.texts + u64::from(self.cell(table, row, column)?);
        [USUAL_NAME_BYTES, MAX_NAME_BYTES].into_iter().find_map(|limit| self.memory.c_string(address, limit))
    }

    pub fn blob(&self, index: u32) -> Option<Vec<u8>> {
        let (address, mut head) = (self.blobs + u64::from(index), [0; 4]);
        let count = self.memory.read(address, &mut head);
        let mut rest = Compressed(&head[..count]);
        let length = rest.unsigned()?;
        self.memory.bytes(address + (count - rest.0.len()) as u64, length.into())
    }
}

/// The integers of a blob, each of 1, 2 or 4 bytes.
pub struct Compressed<'a>(pub &'a [u8]);

impl Compressed<'_> {
    /// Also gives how many bits it has.
    fn take(&mut self) -> Option<(u32, u32)> {
        let (length, bits) = *[(1, 7), (2, 14), (4, 29)].get(self.0.first()?.leading_ones() as usize)?;
        let value = self.0.split_off(..length)?.iter().fold(0, |value, &byte| value << 8 | u32::from(byte));
        Some((value % (1 << bits), bits))
    }

    pub fn unsigned(&mut self) -> Option<u32> {
        self.take().map(|(value, _)| value)
    }

    /// Its sign is its lowest bit.
    pub fn signed(&mut self) -> Option<i32> {
        self.take().map(|(value, bits)| (value >> 1) as i32 - ((value & 1) << (bits - 1)) as i32)
    }
}
