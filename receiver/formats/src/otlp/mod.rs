//! OTLP profiles, protocol version 1.10: an `ExportProfilesServiceRequest`, or a `ProfilesData`,
//! which is the same on the wire.

mod dictionary;
mod read;
mod table;
#[cfg(test)]
mod tests;
mod write;

pub(crate) use read::{has_lengths, read};
pub use write::{ForServer, Request, encode, encode_samples, is_one_entry, stands_alone};

/// The attributes of a mapping.
const MAPPING_KEYS: [&str; 4] = [
    "process.executable.build_id.gnu",
    "process.executable.build_id.go",
    "process.executable.build_id.htlhash",
    "file.path",
];
