//! What memory profiles need to know of allocators, and of Go's own heap profile.

mod allocators;
mod go_heap;

pub use allocators::{has_refills, is_allocator_frame, malloc_probes, may_hold_malloc, refill_probes};
pub use go_heap::{Bucket, GoHeapLayout, Objects};
