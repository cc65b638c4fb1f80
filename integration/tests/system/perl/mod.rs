//! Perl, against its own stack traces.
