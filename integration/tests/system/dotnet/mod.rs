//! .NET, against its own stack traces.
