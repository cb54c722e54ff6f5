//! `toklat import`

mod discovery;
mod notes;

use std::collections::BTreeSet;
use std::path::Path;

use toklat_cluster_config::{Cluster, ConfigError, SiteUrl, template_for_tables};

use self::discovery::Topology;
use super::output::{counted, escaped, say};
use super::{DEFAULT_CONFIG, files};
use crate::failure::Failure;

#[derive(clap::Args)]
#[command(after_help = "\
Changes no database. A subscriber leads to its publishers, but not the other way round.
docs/import.md has the steps of the move.

Examples:
  toklat import postgres://postgres@db.west/shop
  toklat import 'postgres://toklat:${EAST}@db.east/shop' 'postgres://toklat:${WEST}@db.west/shop'")]
pub struct Args {
    /// The subscribers, and any publisher that they do not lead to
    #[arg(required = true, value_name = "URL")]
    urls: Vec<String>,
}

pub async fn run(args: Args, path: &Path) -> Result<(), Failure> {
    files::refuse_existing_config(path)?;
    let topology = Topology::discover(&args.urls).await?;
    let (urls, variables): (Vec<String>, Vec<Option<String>>) = (1..)
        .zip(&topology.databases)
        .map(|(number, database)| without_password(number, &database.url))
        .unzip();
    let refused = |error: ConfigError| Failure::Failed(error.to_string());
    let text = template_for_tables(&urls, &patterns(&topology)).map_err(refused)?;
    let cluster = Cluster::parse(&text, DEFAULT_CONFIG).map_err(refused)?;
    files::create(path, &text, files::readers_of(&cluster))?;

    let subscriptions = counted(topology.links.len() as u64, "subscription");
    say!("Wrote {} from {subscriptions}. No database was changed.\n", path.display());
    for (site, variable) in cluster.sites.iter().zip(variables) {
        let advice =
            variable.map(|name| format!("  (set {name} to its password)")).unwrap_or_default();
        say!("  {}: {}{advice}", site.name, site.url);
    }
    let names: Vec<&str> = cluster.sites.iter().map(|site| site.name.as_str()).collect();
    say!("\nWhat will be different:");
    for note in notes::differences(&topology, &names) {
        say!("  - {}", escaped(&note));
    }
    say!("\nFollow docs/import.md before you start a node. In its step 4, run:");
    for (site, statement) in notes::removals(&topology) {
        say!("  at {}: {}", names[site], escaped(&statement));
    }
    Ok(())
}

/// The URL with a variable for its password, and that variable's name.
fn without_password(number: usize, url: &SiteUrl) -> (String, Option<String>) {
    let variable = url.has_literal_password().then(|| format!("TOKLAT_PASSWORD_{number}"));
    let masked = url.to_string();
    (
        variable
            .as_ref()
            .map_or(masked.clone(), |name| masked.replace("***", &format!("${{{name}}}"))),
        variable,
    )
}

/// The names of `[[table]]` entries for all that is subscribed to.
fn patterns(topology: &Topology) -> Vec<String> {
    let part = |name: &str| match name.chars().all(|c| c.is_alphanumeric() || c == '_') {
        true => name.to_owned(),
        false => quoted(name),
    };
    let mut patterns = BTreeSet::new();
    for (_, publication) in topology.publications() {
        if publication.has_all_tables {
            return vec!["*".to_owned()];
        }
        patterns.extend(publication.schemas.iter().map(|schema| format!("{}.*", part(schema))));
        patterns.extend(publication.listed.iter().map(|table| match &table.name.schema {
            Some(schema) => format!("{}.{}", part(schema), part(&table.name.name)),
            None => part(&table.name.name),
        }));
    }
    patterns.into_iter().collect()
}

/// The same in SQL and in a table's pattern.
fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
