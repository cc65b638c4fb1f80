//! Reads an executable file's identity, unwind rows and symbols.
//!
//! Every file is untrusted. Nothing is mapped into memory, so a file that shrinks gives an error and not a
//! signal. Only the bytes that an answer needs are read.

pub mod arm64;
mod debug_file;
mod elf;
mod error;
mod executable;
mod flow;
#[cfg(test)]
mod fuzz;
mod go;
mod identity;
mod io;
mod lookup;
mod machine;
mod symbols;
#[cfg(test)]
mod testing;
mod thread_local;
pub mod unwind;
mod x86;

pub use elf::code_offset;
pub use error::{Error, Faults};
pub use executable::{Executable, FileId, Hold};
pub use flow::Exit;
pub use lookup::Symbol;
pub use machine::IS_ARM64;
pub use symbols::{
    DebuginfodOptions, Demangle, Downloads, FunctionEntry, KernelSymbols, StaticProbe, Symbolizer,
    SymbolizerOptions, http_options,
};
pub use thread_local::{Relocation, ThreadBlock, ThreadVariable};
