//! Names, files and lines of Go code, inlined calls included.

use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;
use stacktap_model::{self as model, Line, Lines, clean_text};

use super::{BAD, Function, GoReader, GoTable, Layout, field};
use crate::error::{Error, Result};
use crate::io::Reader;

/// The runtime's `PCDATA_InlTreeIndex` and `FUNCDATA_InlTree`.
const INLINE_INDEX_TABLE: u32 = 2;
const INLINE_TREE_DATA: u8 = 3;
const MAX_INLINE_DEPTH: usize = 64;

pub(crate) struct GoLines<'a> {
    reader: GoReader<'a>,
    units: Reader<'a>,
    files: Reader<'a>,
    function_data: Option<Reader<'a>>,
    functions: &'a mut GoFunctions,
}

/// By the declaration and the offset of the file's name.
pub(crate) type GoFunctions = HashMap<(Declaration, Option<u32>), Arc<model::Function>>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Declaration {
    /// An offset among the names.
    name: u32,
    /// 0 before Go 1.20.
    line: u32,
}

impl<'a> GoLines<'a> {
    pub fn new(table: &'a GoTable, functions: &'a mut GoFunctions) -> Self {
        Self {
            reader: GoReader::new(table),
            units: Reader::new(&table.units),
            files: Reader::new(&table.files),
            function_data: table.function_data.as_ref().map(Reader::new),
            functions,
        }
    }

    /// Also gives the addresses of the function. `None` for code that is not Go's.
    pub fn lines(&mut self, address: u64) -> Result<Option<(Lines, Range<u64>)>> {
        let position = self.reader.position_of(address)?;
        let Some(function) =
            self.reader.function(position)?.filter(|function| function.code.contains(&address))
        else {
            return Ok(None);
        };
        let name = self.reader.field(&function, field::NAME)?;
        let line = match self.reader.table.layout {
            Layout::Go118 => 0,
            Layout::Go120 => self.reader.field(&function, field::START_LINE)?,
        };
        let outer = Declaration { name, line };
        match self.inlined_lines(&function, outer, address) {
            Ok(lines) => Ok(Some((lines, function.code))),
            Err(Error::Stalled) => Err(Error::Stalled),
            // Without the tree of inlined calls, the line may belong to another function.
            Err(_) => Ok(Some((Line::only(self.function(outer, None)?), function.code))),
        }
    }

    fn inlined_lines(&mut self, function: &Function, outer: Declaration, mut address: u64) -> Result<Lines> {
        let layout = self.reader.table.layout;
        let tables = layout.flags_offset() + 4;
        let table_count = self.reader.field(function, field::TABLE_COUNT)?;
        let index_table = match table_count > INLINE_INDEX_TABLE {
            true => self.reader.field(function, tables + 4 * u64::from(INLINE_INDEX_TABLE))?,
            false => 0,
        };

        let mut lines = Lines::new();
        while let Some(index) = self.reader.value_at(function, index_table, address)? {
            let [.., data_count] = self.reader.field(function, layout.flags_offset())?.to_le_bytes();
            if data_count <= INLINE_TREE_DATA || lines.len() >= MAX_INLINE_DEPTH {
                return Err(BAD);
            }
            let tree = self
                .reader
                .field(function, tables + 4 * (u64::from(table_count) + u64::from(INLINE_TREE_DATA)))?;
            // The runtime's `inlinedCall` has the callee's name, the offset of the call, and from Go 1.20 the
            // callee's first line.
            let (size, name_at) = if layout == Layout::Go118 { (20, 12) } else { (16, 4) };
            let call = u64::from(tree) + u64::from(index) * size + name_at;
            let data = self.function_data.as_mut().ok_or(BAD)?;
            let (name, call_site) =
                (data.u32(call)?, function.code.start.wrapping_add(data.u32(call + 4)?.into()));
            let line = if layout == Layout::Go118 { 0 } else { data.u32(call + 8)? };
            // A later Go may store the tree elsewhere, so the entry is checked for plausibility.
            if !function.code.contains(&call_site)
                || (name > 0 && self.reader.names.bytes(u64::from(name) - 1, 1)? != [0])
            {
                return Err(BAD);
            }
            lines.push(self.line(function, Declaration { name, line }, address)?);
            address = call_site;
        }
        lines.push(self.line(function, outer, address)?);
        Ok(lines)
    }

    fn line(&mut self, function: &Function, declaration: Declaration, address: u64) -> Result<Line> {
        let mut value = |offset| {
            let table = self.reader.field(function, offset)?;
            self.reader.value_at(function, table, address)
        };
        let (file, number) = (value(field::FILES)?, value(field::LINES)?);
        let unit = u64::from(self.reader.field(function, field::UNIT)?);
        let file = file.map(|file| self.units.u32((unit + u64::from(file)) * 4)).transpose()?;
        Ok(Line { function: self.function(declaration, file)?, number: number.unwrap_or(0) })
    }

    fn function(&mut self, declaration: Declaration, file: Option<u32>) -> Result<Arc<model::Function>> {
        if let Some(function) = self.functions.get(&(declaration, file)) {
            return Ok(Arc::clone(function));
        }
        let function = Arc::new(model::Function {
            name: as_go_prints(clean_text(self.reader.names.string(declaration.name.into())?)).into(),
            system_name: Box::default(),
            file: file
                .map(|file| self.files.string(file.into()))
                .transpose()?
                .map(clean_text)
                .unwrap_or_default()
                .into(),
            start_line: declaration.line,
        });
        self.functions.insert((declaration, file), Arc::clone(&function));
        Ok(function)
    }
}

/// Go prints the type arguments of a generic function as `[...]`.
fn as_go_prints(mut name: String) -> String {
    if let (Some(open), Some(close)) = (name.find('['), name.rfind(']'))
        && open < close
    {
        name.replace_range(open + 1..close, "...");
    }
    name
}
