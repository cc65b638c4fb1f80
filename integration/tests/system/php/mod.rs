//! PHP, against its own stack traces.
