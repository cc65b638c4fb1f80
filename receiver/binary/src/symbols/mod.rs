//! Names for addresses.

mod cache;
mod debuginfod;
mod demangle;
mod downloads;
mod dwarf;
mod kernel;
mod known;
mod lookup;
mod plt;
mod probe_points;
mod symbolizer;
mod table;

pub(crate) use cache::TableKey;
pub use debuginfod::{DebuginfodOptions, http_options};
pub use demangle::Demangle;
pub use downloads::Downloads;
pub use kernel::KernelSymbols;
pub use probe_points::{FunctionEntry, StaticProbe};
pub use symbolizer::{Symbolizer, SymbolizerOptions};
