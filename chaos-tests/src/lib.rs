//! A harness for real `toklat` processes on real databases, all on loopback. Whatever goes wrong
//! here panics, with the cause.

pub mod caller;
pub mod chaos;
mod cluster;
mod command;
mod network;
mod node;
mod pool;
mod session;
mod site;
mod waiting;

pub use cluster::Cluster;
pub use command::{Outcome, toklat};
pub use network::Network;
pub use node::Node;
pub use session::{Session, SessionError};
pub use site::{Engine, Site};
pub use waiting::{PATIENCE, eventually, within};
