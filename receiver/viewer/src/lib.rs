//! The flame graph page, its server, and the comparison of two profiles.
//!
//! A profile is packed once, and all the rest happens in the browser. So one page serves as a file and
//! as the live view, and a client can make the agent do no more than copy bytes.

mod access;
mod comparison;
mod live;
mod page;
mod server;
mod window;

pub use comparison::{Comparison, NothingInCommon};
pub use live::{LiveOptions, LiveViewer};
pub use page::Page;
pub use server::{Server, ServerOptions, StartError};
