//! A checked cluster: its nodes, sites and table entries.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{SiteUrl, TableEntry};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cluster {
    pub name: String,
    /// How many nodes hold a change before its database may forget it: 1 to the number of nodes.
    pub trail_copies: usize,
    pub nodes: Vec<Node>,
    pub sites: Vec<Site>,
    /// In the order of the file, which matters: see [`Cluster::table_settings`].
    pub tables: Vec<TableEntry>,
}

impl Cluster {
    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().find(|node| node.name == name)
    }

    pub fn site(&self, name: &str) -> Option<&Site> {
        self.sites.iter().find(|site| site.name == name)
    }
}

/// One Toklat process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    /// `host:port`, where the host may be a name.
    pub peer: String,
    pub http: Option<String>,
    /// As written: join it to [`ConfigFile::dir`](crate::ConfigFile::dir).
    pub data_dir: PathBuf,
}

/// One replicated database.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Site {
    pub name: String,
    pub url: SiteUrl,
    pub node: String,
}

pub(crate) const MAX_NAME_CHARS: usize = 40;

/// Names end up in file names, certificates and database identifiers, so they are kept plain.
pub(crate) fn is_valid_name(name: &str) -> bool {
    name.len() <= MAX_NAME_CHARS
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_'))
}
