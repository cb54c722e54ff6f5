//! A cluster as the keys and values of a file.

use std::time::Duration;

use toml::Value;

use crate::quantity::{BYTES, MILLISECONDS};
use crate::{Cluster, ConflictRule, Node, OnDelete, Resolve, Site, TableEntry};

/// Every key of one kind of entry, in a fixed order, with its value in TOML unless it is left out.
pub(crate) type Settings = Vec<(&'static str, Option<String>)>;

impl Cluster {
    /// A file that parses back to this cluster. It holds any literal passwords.
    pub fn to_toml(&self) -> String {
        let nodes = self.nodes.iter().map(|node| ("\n[[node]]\n", node.settings()));
        let sites = self.sites.iter().map(|site| ("\n[[site]]\n", site.settings()));
        let tables = self.tables.iter().map(|table| ("\n[[table]]\n", table.settings()));
        let entries = [("", self.settings())].into_iter().chain(nodes).chain(sites).chain(tables);
        entries.map(|(head, settings)| format!("{head}{}\n", joined(&settings, "\n"))).collect()
    }

    /// As [`Cluster::to_toml`], with `***` for each literal password.
    pub fn to_toml_without_secrets(&self) -> String {
        self.without_secrets().to_toml()
    }

    pub(crate) fn settings(&self) -> Settings {
        vec![
            ("name", text(&self.name)),
            ("trail_copies", Some(self.trail_copies.to_string())),
            ("trail_retention", duration(self.trail_retention)),
            ("trail_limit", text(&BYTES.format(self.trail_limit))),
            ("memory_budget", text(&BYTES.format(self.memory_budget))),
            ("verify_every", self.verify_every.and_then(duration)),
            ("verify_rate", self.verify_rate.map(|rate| rate.to_string())),
        ]
    }
}

impl Node {
    pub(crate) fn settings(&self) -> Settings {
        vec![
            ("name", text(&self.name)),
            ("peer", text(&self.peer)),
            ("listen", self.listen.as_deref().and_then(text)),
            ("http", self.http.as_deref().and_then(text)),
            ("data_dir", text(&self.data_dir.to_string_lossy())),
            ("links", self.links.as_deref().map(list)),
        ]
    }
}

impl Site {
    pub(crate) fn settings(&self) -> Settings {
        let replaced: Vec<_> = self.replace_rows.iter().map(ToString::to_string).collect();
        vec![
            ("name", text(&self.name)),
            ("url", text(self.url.written())),
            ("node", text(&self.node)),
            ("capture_on", (!self.capture_on.is_empty()).then(|| list(&self.capture_on))),
            ("capture_url", self.capture_url.as_ref().and_then(|url| text(url.written()))),
            ("copy_from", self.copy_from.as_deref().and_then(text)),
            ("replace_rows", (!replaced.is_empty()).then(|| list(&replaced))),
        ]
    }
}

impl TableEntry {
    pub(crate) fn settings(&self) -> Settings {
        let rules: Vec<_> = self.conflict.iter().map(inline).collect();
        let on_delete = self.on_delete.map(|on_delete| match on_delete {
            OnDelete::Wins => "wins",
            OnDelete::Latest => "latest",
        });
        vec![
            ("name", text(&self.name.to_string())),
            ("exclude", self.exclude.map(|exclude| exclude.to_string())),
            ("on_delete", on_delete.and_then(text)),
            ("conflict", (!rules.is_empty()).then(|| format!("[{}]", rules.join(", ")))),
        ]
    }
}

fn inline(rule: &ConflictRule) -> String {
    let (resolve, order, site) = match &rule.resolve {
        Resolve::Latest => ("latest", None, None),
        Resolve::Earliest => ("earliest", None, None),
        Resolve::Maximum { .. } => ("maximum", None, None),
        Resolve::Minimum { .. } => ("minimum", None, None),
        Resolve::Delta => ("delta", None, None),
        Resolve::Priority { order, .. } => ("priority", Some(list(order)), None),
        Resolve::Home { site } => ("home", None, text(site)),
    };
    let settings = [
        ("columns", rule.columns.as_deref().map(list)),
        ("resolve", text(resolve)),
        ("by", rule.resolve.by().and_then(text)),
        ("order", order),
        ("site", site),
    ];
    format!("{{ {} }}", joined(&settings, ", "))
}

pub(crate) fn joined(settings: &[(&str, Option<String>)], separator: &str) -> String {
    let given =
        settings.iter().filter_map(|(key, value)| Some(format!("{key} = {}", value.as_ref()?)));
    given.collect::<Vec<_>>().join(separator)
}

fn text(text: &str) -> Option<String> {
    Some(Value::from(text).to_string())
}

fn duration(duration: Duration) -> Option<String> {
    text(&MILLISECONDS.format(u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)))
}

fn list(items: &[String]) -> String {
    Value::from(items.to_vec()).to_string()
}
