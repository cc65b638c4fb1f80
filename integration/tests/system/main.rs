//! The real binary against the real kernel, Collector and programs. Run with `make test`.

mod accuracy;
mod commands;
mod delivery;
mod docker;
mod events;
mod export;
mod exporters;
mod files;
mod guests;
mod health;
mod interpreters;
mod kubernetes;
mod lifecycle;
mod names;
mod off_cpu;
mod pipelines;
mod python;
mod python_probes;
mod real_programs;
mod ruby;
mod scale;
mod services;
mod targets;
mod unwinding;
mod viewer;
mod viewer_server;
