//! `cluster.toml`: its types, how it is read and checked, and the file that `toklat init` writes.
//!
//! A [`Cluster`] means the same on every node: URLs keep their `${VAR}` and paths stay as written
//! until the node that uses them resolves them.

mod address;
mod changes;
mod cluster;
mod error;
mod file;
mod links;
mod parse;
mod pattern;
mod quantity;
mod schema;
mod secrets;
mod tables;
mod template;
mod url;
mod write;

pub use changes::Difference;
pub use cluster::{Cluster, Node, Site};
pub use error::ConfigError;
pub use file::ConfigFile;
pub use pattern::{PatternError, TablePattern};
pub use schema::json_schema;
pub use tables::{ConflictRule, OnDelete, Resolve, TableEntry, TableSettings};
pub use template::{template, template_for_tables};
pub use url::{Engine, Location, SiteUrl, UrlError};
