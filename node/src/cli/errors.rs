//! `toklat errors`

use toklat_cluster_config::{Cluster, ConfigFile, Site};

use super::confirm::Consent;
use super::output::{self, counted, escaped, say, table, to_the_second};
use super::remote::{ask_each, with_client};
use super::{names, trail, unless_any};
use crate::admin::api::{ErrorDetail, ErrorEntry, ErrorId, Retried, SiteRequest};
use crate::admin::client::Client;
use crate::failure::Failure;

#[derive(clap::Args)]
#[command(after_help = "\
A transaction that a database refuses is parked whole in that site's error queue.

Examples:
  toklat errors list
  toklat errors show west/east/1893456000000000
  toklat errors retry --all")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the parked transactions
    List {
        /// Only this site's queue
        #[arg(long, value_name = "NAME")]
        site: Option<String>,
        /// Print one JSON array
        #[arg(long)]
        json: bool,
    },
    /// Show a parked transaction's changes, and why they were refused
    Show {
        /// SITE/ORIGIN/CLOCK, from `errors list`
        id: ErrorId,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Apply parked transactions again, once the cause is mended
    Retry {
        /// SITE/ORIGIN/CLOCK, from `errors list`
        #[arg(required_unless_present = "all")]
        id: Option<ErrorId>,
        /// All of them, at every site
        #[arg(long, conflicts_with = "id")]
        all: bool,
    },
    /// Reverse a parked transaction at its origin, so that no site keeps it
    Undo(Removal),
    /// Drop a parked transaction, leaving its site different for good
    Discard(Removal),
}

#[derive(clap::Args)]
struct Removal {
    /// SITE/ORIGIN/CLOCK, from `errors list`
    id: ErrorId,
    #[command(flatten)]
    consent: Consent,
}

pub async fn run(args: Args, config: &ConfigFile) -> Result<(), Failure> {
    let cluster = &config.cluster;
    with_client(config, async |client| match args.action {
        Action::List { site, json } => {
            list(client, names::site_or_all(cluster, site.as_deref())?, json).await
        }
        Action::Show { id, json } => fetch(client, cluster, &id).await.map(|d| show(&d, json)),
        Action::Retry { id, .. } => retry(client, cluster, id).await,
        Action::Undo(args) => undo(client, cluster, args).await,
        Action::Discard(args) => discard(client, cluster, args).await,
    })
    .await
}

async fn list(client: &mut Client, sites: &[Site], json: bool) -> Result<(), Failure> {
    let (answers, completeness) =
        ask_each::<Vec<ErrorEntry>>(client, sites, SiteRequest::Errors).await;
    let entries: Vec<_> = answers.into_iter().flat_map(|(_, entries)| entries).collect();
    if json {
        output::json(&entries);
    } else if !entries.is_empty() {
        let rows =
            entries.into_iter().map(|ErrorEntry { id, parked_at, changes, error, .. }| {
                vec![id.to_string(), to_the_second(&parked_at), changes.to_string(), error]
            });
        say!("{}", table(&["ID", "PARKED", "CHANGES", "ERROR"], rows));
    } else if completeness.is_ok() {
        say!("Nothing is parked.");
    }
    completeness
}

async fn fetch(
    client: &mut Client,
    cluster: &Cluster,
    id: &ErrorId,
) -> Result<ErrorDetail, Failure> {
    let site = names::site(cluster, &id.site)?;
    Ok(client.at_site(&site.name, SiteRequest::Error { id: id.clone() }).await?)
}

fn show(detail: &ErrorDetail, json: bool) {
    if json {
        return output::json(detail);
    }
    let ErrorEntry { id, site, origin, stamped_at, parked_at, changes, error } = &detail.entry;
    say!("Transaction {id}, with {}", counted(*changes, "change"));
    say!("Made:   at {origin}, {stamped_at}");
    say!("Parked: at {site}, {parked_at}");
    say!("Error:  {}\n", escaped(error));
    for lcr in &detail.lcrs {
        say!("  {}", trail::change(lcr));
    }
    if let more @ 1.. = changes.saturating_sub(detail.lcrs.len() as u64) {
        say!("  and {more} more; see `toklat trail dump {origin}`");
    }
    say!("\nMend the cause and run `toklat errors retry {id}`,\nor see `toklat errors --help`.");
}

async fn retry(client: &mut Client, cluster: &Cluster, id: Option<ErrorId>) -> Result<(), Failure> {
    let sites = names::site_or_all(cluster, id.as_ref().map(|id| &*id.site))?;
    let (answers, completeness) =
        ask_each::<Retried>(client, sites, SiteRequest::Retry { id }).await;
    let applied = answers.iter().map(|(_, retried)| retried.applied).sum();
    let mut problems: Vec<_> = answers.iter().flat_map(|(_, retried)| refusals(retried)).collect();
    problems.extend(completeness.err().map(|failure| failure.to_string()));
    if applied > 0 {
        say!("Applied {}.", counted(applied, "transaction"));
    } else if problems.is_empty() {
        say!("Nothing is parked.");
    }
    unless_any(problems)
}

fn refusals(retried: &Retried) -> Vec<String> {
    let refusal = |(id, reason): &(_, String)| format!("{id} stays parked: {}", escaped(reason));
    retried.still_parked.iter().map(refusal).collect()
}

async fn undo(client: &mut Client, cluster: &Cluster, args: Removal) -> Result<(), Failure> {
    let Removal { id, consent } = args;
    let ErrorEntry { site, origin, changes, .. } = fetch(client, cluster, &id).await?.entry;
    consent.obtain(&format!(
        "This reverses {} that an application committed at {origin}.\n\
         The reversal replicates, so no site keeps what was written.",
        counted(changes, "change")
    ))?;
    let retried = client.at_site(&site, SiteRequest::Undo { id: id.clone() }).await?;
    say!("Reversed {id} at {origin}.");
    unless_any(refusals(&retried))
}

async fn discard(client: &mut Client, cluster: &Cluster, args: Removal) -> Result<(), Failure> {
    let Removal { id, consent } = args;
    let ErrorEntry { site, origin, changes, .. } = fetch(client, cluster, &id).await?.entry;
    consent.obtain(&format!(
        "This drops {} from {origin} at {site} only, so {site} stays different\n\
         from the other sites for good. `toklat errors undo` keeps them equal.",
        counted(changes, "change")
    ))?;
    client.at_site::<()>(&site, SiteRequest::Discard { id: id.clone() }).await?;
    say!("Discarded {id}.");
    Ok(())
}
