//! Operators' requests. Any node takes them, and passes on those for a site that it does not run.

pub mod api;
pub mod client;
pub mod cluster_requests;
mod error_queue;
mod reconfigure;
pub mod server;
mod site_requests;
pub mod status;
mod transitions;
pub mod view;

pub use site_requests::{await_captured, in_database, interruption};
