//! Drives `SqliteSite` on real files, beside a connection that plays the application.

mod capture;
mod fixture;
mod gaps;
mod schema;
mod workload;
mod writer;
