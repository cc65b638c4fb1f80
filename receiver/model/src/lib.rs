//! What a profile is. Samples refer to shared tables by index, as they do on the wire.

mod event;
mod frame;
mod link;
mod profile;
mod resource;
mod stacks;

pub use event::{Event, Measure};
pub use frame::{BuildIds, Frame, FrameKind, Function, Line, Lines, Mapping, ScriptKind};
pub use link::Link;
pub use profile::{Profile, Sample};
pub use resource::{Attribute, Resource, Thread, Value, clean_text};
pub use stacks::{Stack, Stacks};
