//! Processors, queues and transports for profiles.
//!
//! An [`Exporter`] has a `backend` turn each profile into requests, holds those in a `queue`, and
//! has a `sender` task take them to a `transport` or a file.

mod backend;
mod budget;
mod delivery;
mod exporter;
mod file;
pub mod metrics;
mod processor;
mod queue;
#[cfg(test)]
mod released_tests;
mod retry;
mod sender;
mod summary;
mod transport;

pub use backend::Backend;
pub use budget::Budget;
pub use delivery::{Delivery, DropReason};
pub use exporter::{Exporter, ExporterOptions, Prepared};
pub use file::{FileFormat, FileOptions};
pub use processor::{Action, Filter, Processor, Rule};
pub use queue::{QueueOptions, StorageOptions};
pub use retry::RetryOptions;
pub use summary::Summary;
pub use transport::{ClientOptions, Compression, Pem, Protocol, SetupError, TlsOptions, TlsVersion};
