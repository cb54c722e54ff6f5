//! Operators' requests. Any node takes them, and passes on those for a site that it does not run.

pub mod api;
pub mod client;
mod cluster_requests;
mod error_queue;
pub mod server;
mod site_requests;
pub mod status;
pub mod view;
