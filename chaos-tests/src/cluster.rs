//! A folder with cluster.toml and certificates, its sites, and its nodes.

use std::fs;
use std::path::Path;

use serde_json::Value as Json;
use tempfile::TempDir;

use crate::{Node, Outcome, PATIENCE, Site, eventually, toklat};

const LOG_LINES_SHOWN: usize = 40;

/// Each site has a node of the same name. If a test fails, the nodes' logs are printed.
#[derive(Debug)]
pub struct Cluster {
    pub nodes: Vec<Node>,
    pub sites: Vec<Site>,
    folder: TempDir,
}

impl Cluster {
    /// Replicates every table. `rules` are further `[[table]]` entries. No node is started.
    pub fn new(sites: Vec<Site>, rules: &str) -> Cluster {
        let folder = tempfile::tempdir().expect("a temporary directory");
        let nodes: Vec<_> = sites.iter().map(|site| Node::new(&site.name, folder.path())).collect();
        let mut config = String::from("name = 'test'\n");
        for Node { name, peer, http, .. } in &nodes {
            config += &format!("[[node]]\nname = '{name}'\npeer = '{peer}'\nhttp = '{http}'\n");
        }
        for Site { name, url, .. } in &sites {
            config += &format!("[[site]]\nname = '{name}'\nurl = '{url}'\nnode = '{name}'\n");
        }
        config += &format!("[[table]]\nname = '*'\n{rules}\n");
        fs::write(folder.path().join("cluster.toml"), config).expect("the folder is writable");
        let cluster = Cluster { nodes, sites, folder };
        cluster.run("certs").exits(0);
        cluster
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    #[track_caller]
    pub fn site(&self, name: &str) -> &Site {
        self.sites.iter().find(|site| site.name == name).expect("a site of this cluster")
    }

    #[track_caller]
    pub fn node(&self, name: &str) -> &Node {
        self.nodes.iter().find(|node| node.name == name).expect("a node of this cluster")
    }

    /// Starts the nodes that are down.
    pub fn start(&self) {
        self.nodes.iter().for_each(Node::start);
    }

    /// `kill -9` for every node. The databases stay up.
    pub fn kill(&self) {
        self.nodes.iter().for_each(Node::kill);
    }

    /// Runs `toklat` with these space-separated arguments.
    pub fn run(&self, arguments: &str) -> Outcome {
        Outcome::of(toklat(self.folder()).args(arguments.split_whitespace()))
    }

    /// The entries that a listing command prints.
    #[track_caller]
    pub fn list(&self, arguments: &str) -> Vec<Json> {
        let listing = self.run(&format!("{arguments} --json")).exits(0).json();
        serde_json::from_value(listing).expect("a listing is an array")
    }

    /// Waits until all that is committed has been applied or parked everywhere.
    #[track_caller]
    pub fn wait(&self) -> Outcome {
        self.run_wait("").exits(0)
    }

    /// As [`Self::wait`], but nothing may be parked.
    #[track_caller]
    pub fn sync(&self) {
        let Outcome { code, stderr, .. } = self.run_wait("--strict");
        assert_eq!(code, Some(0), "{stderr}{}", self.run("errors list").stdout);
    }

    fn run_wait(&self, options: &str) -> Outcome {
        self.run(&format!("wait --timeout {} {options}", PATIENCE.as_secs()))
    }

    /// Waits until a command exits with `code` and prints `text`.
    #[track_caller]
    pub fn await_answer(&self, arguments: &str, code: i32, text: &str) {
        let is_it = |outcome: &Outcome| outcome.code == Some(code) && outcome.mentions(text);
        eventually(&format!("exit {code} and {text:?}"), || self.run(arguments), is_it);
    }

    /// A site's entry in `status --json`, or null if no node answers.
    pub fn status_of(&self, site: &str) -> Json {
        let status: Json =
            serde_json::from_str(&self.run("status --json").stdout).unwrap_or_default();
        let mut sites = status["sites"].as_array().into_iter().flatten();
        sites.find(|entry| entry["name"] == site).cloned().unwrap_or_default()
    }

    /// Waits until `status` shows a site's "capture" or "apply" in this state. Returns its detail.
    #[track_caller]
    pub fn await_role(&self, site: &str, role: &str, state: &str) -> String {
        let what = format!("{role} at site {site} to be {state}");
        let seen = eventually(&what, || self.status_of(site), |seen| seen[role]["state"] == state);
        seen[role]["detail"].as_str().unwrap_or_default().to_owned()
    }

    /// The rows of a query, which must be the same at every site.
    #[track_caller]
    pub fn agreed_rows(&self, query: &str) -> Vec<String> {
        let (first, others) = self.sites.split_first().expect("a cluster has a site");
        let rows = first.rows(query);
        for other in others {
            let theirs = other.rows(query);
            let mut indexes = 0..rows.len().max(theirs.len());
            if let Some(index) = indexes.find(|&index| rows.get(index) != theirs.get(index)) {
                let [ours, theirs] = [(first, &rows), (other, &theirs)]
                    .map(|(site, rows)| format!("{} has {:?}", site.name, rows.get(index)));
                panic!("sites differ in row {index} of `{query}`: {ours:.300}, {theirs:.300}");
            }
        }
        rows
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.kill();
        for node in self.nodes.iter().filter(|_| std::thread::panicking()) {
            let log = node.log();
            let skipped = log.lines().count().saturating_sub(LOG_LINES_SHOWN);
            eprintln!("---- the log of node {}, from line {} ----", node.name, skipped + 1);
            log.lines().skip(skipped).for_each(|line| eprintln!("{line:.500}"));
        }
    }
}
