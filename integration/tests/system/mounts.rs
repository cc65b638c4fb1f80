//! File systems that are unmounted, or that hang.
