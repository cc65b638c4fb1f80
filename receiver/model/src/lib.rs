//! What a profile is. Samples refer to shared tables by index, as they do on the wire.

mod event;
mod frame;
mod levels;
mod link;
mod merger;
mod profile;
mod resource;
mod stacks;
mod wait;

pub use event::{Event, Measure, common_divisor, event_name, type_name};
pub use frame::{BuildIds, Frame, FrameKind, Function, Line, Lines, Mapping, ScriptKind};
pub use levels::{Moments, OOM_KILLED};
pub use link::Link;
pub use merger::{Kept, Merger};
pub use profile::{Profile, Sample};
pub use resource::{Attribute, Resource, Thread, Value, clean_text, is_reserved_key};
pub use stacks::{Stack, Stacks};
pub use wait::Wait;

/// Numbers distinct values in the order in which they are first inserted.
pub type Interned<T> = indexmap::IndexSet<T, hashbrown::DefaultHashBuilder>;
