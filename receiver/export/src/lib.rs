//! Encoders and transports for profiles.

pub mod encode;
mod exporter;
mod grpc;
mod summary;

pub use exporter::{Delivery, Exporter, ExporterOptions};
pub use grpc::{Compression, GrpcOptions, SetupError, TlsOptions};
pub use summary::Summary;
