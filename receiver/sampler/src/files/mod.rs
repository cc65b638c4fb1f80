//! The files that code comes from: opening them, keeping them open, and their unwind rows.

mod chunks;
mod code;
mod go_programs;
mod held;
mod mapped;
mod open_files;
mod opening;

pub use chunks::{end_rule, pack_rule};
pub use code::{Code, KEEP_OPEN, NAMING_DELAY, RawFrame, ScriptAddress, Source};
pub use go_programs::GoPrograms;
pub use held::{Held, Loan};
pub use mapped::{MappedFile, Opened, VDSO};
pub use open_files::{Files, Mapper};
pub use opening::{CLOCK_SLACK, open_mapped, refresh_root};
