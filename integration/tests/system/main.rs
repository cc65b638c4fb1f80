//! The real binary against the real kernel, Collector and programs. Run with `make test`.

mod accuracy;
mod commands;
mod docker;
mod export;
mod files;
mod guests;
mod interpreters;
mod kubernetes;
mod lifecycle;
mod names;
mod python;
mod real_programs;
mod ruby;
mod scale;
mod services;
mod targets;
mod unwinding;
mod viewer;
mod viewer_server;
