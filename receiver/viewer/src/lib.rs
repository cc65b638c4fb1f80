//! The flame graph page and its server.
//!
//! The page gets packed profiles, and does its sums in the browser. So one page serves as a file and as the
//! live view. What the server must work out itself runs on a few [`workers`] of low priority.

mod access;
mod live;
mod page;
mod routes;
mod server;
mod window;
mod workers;

pub use live::{Directory, LiveOptions, LiveViewer};
pub use page::Page;
pub use server::{Server, ServerOptions, StartError};
