//! Replication from end to end: real nodes, real databases, and only what a user can see.

#[macro_use]
mod story;

mod bad_databases;
mod bad_peers;
mod conflict_log;
mod conflicts;
mod error_queue;
mod flow;
mod gaps;
mod handlers;
mod memory;
mod monitoring;
mod pgbench;
mod rows;
mod soak;
mod trails;
mod verify;
