//! OTLP profiles, protocol version 1.10: an `ExportProfilesServiceRequest`, or a `ProfilesData`,
//! which is the same on the wire.

mod dictionary;
mod read;
mod table;
#[cfg(test)]
mod tests;
mod write;

pub(crate) use read::{has_lengths, read};
pub use write::{ForServer, encode, encode_samples, is_one_entry, stands_alone};
