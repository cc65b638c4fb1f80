//! The real binary against the real kernel, Collector and programs. Run with `make test`.

mod accuracy;
mod commands;
mod docker;
mod export;
mod files;
mod guests;
mod kubernetes;
mod lifecycle;
mod names;
mod real_programs;
mod scale;
mod services;
mod targets;
mod unwinding;
