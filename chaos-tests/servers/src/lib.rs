//! Throw-away database servers for tests. Whatever goes wrong here panics, with the cause.

mod janitor;
mod port;
mod postgres;

pub use janitor::Janitor;
pub use port::free_port;
pub use postgres::Postgres;
