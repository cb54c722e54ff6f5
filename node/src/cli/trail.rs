//! `toklat trail`

use std::path::Path;

use toklat_cluster_config::{ConfigFile, Site};
use toklat_protocol::{Clock, Origin};
use toklat_trail::Trail;

use super::output::{self, escaped, say};
use super::remote::{reach, with_client};
use super::{durations, names, unless_any};
use crate::admin::api::{LcrView, Request, TrailPage};
use crate::admin::view::trail_page;
use crate::daemon::trail_dir;
use crate::failure::Failure;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Print the row changes that the trails hold, site by site, the oldest first
    Dump(Dump),
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  toklat trail dump east --table accounts --since 10m
  toklat trail dump --node n1 --json")]
pub struct Dump {
    /// The site where the changes were made [default: all]
    site: Option<String>,
    /// Only this table's changes
    #[arg(long, value_name = "NAME")]
    table: Option<String>,
    /// From a time such as 2030-01-31T09:00:00Z, or from how long ago, such as 10m
    #[arg(long, value_name = "TIME|DURATION", value_parser = durations::parse_moment)]
    since: Option<Clock>,
    /// Stop after this many changes
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// Read this node's data directory on this host; no node needs to run
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Print one JSON array
    #[arg(long)]
    json: bool,
}

pub async fn run(Action::Dump(args): Action, config: &ConfigFile) -> Result<(), Failure> {
    let sites = names::site_or_all(&config.cluster, args.site.as_deref())?;
    let Some(node) = &args.node else {
        return with_client(config, async |client| {
            reach(client).await?;
            let page = async |site: &str, after| {
                let request = Request::Trail { site: site.to_owned(), after };
                client.call(&request).await.map_err(|error| error.to_string())
            };
            dump(&args, sites, page).await
        })
        .await;
    };
    let data_dir = config.dir.join(&names::node(&config.cluster, node)?.data_dir);
    if !data_dir.is_dir() {
        let cause = format!("node {node} has not run on this host. Leave out --node");
        return Err(Failure::of_file("read", &data_dir, cause));
    }
    let mut open = None;
    dump(&args, sites, async |site: &str, after| local_page(&mut open, &data_dir, site, after))
        .await
}

/// `open` keeps a site's trail from page to page, because opening one reads its last segment.
fn local_page(
    open: &mut Option<(String, Trail)>,
    data_dir: &Path,
    site: &str,
    after: Clock,
) -> Result<TrailPage, String> {
    let trail = match open.take() {
        Some((name, trail)) if name == site => trail,
        _ => Trail::read_only(&trail_dir(data_dir, site), Origin::of_site(site))
            .map_err(|error| error.to_string())?,
    };
    trail_page(&open.insert((site.to_owned(), trail)).1, site, after)
}

async fn dump(
    args: &Dump,
    sites: &[Site],
    mut page_after: impl AsyncFnMut(&str, Clock) -> Result<TrailPage, String>,
) -> Result<(), Failure> {
    let limit = args.limit.unwrap_or(u64::MAX);
    let is_wanted = |lcr: &&LcrView| args.table.as_ref().is_none_or(|table| *table == lcr.table);
    let (mut printed, mut problems) = (0, Vec::new());
    for Site { name, .. } in sites {
        let mut next = Some(args.since.unwrap_or_default().previous());
        while let Some(after) = next.filter(|_| printed < limit && !output::is_closed()) {
            let page = page_after(name, after).await.unwrap_or_else(|error| {
                problems.push(format!("cannot read the trail of site {name}: {error}"));
                TrailPage { lcrs: Vec::new(), next: None }
            });
            for lcr in page.lcrs.iter().filter(is_wanted).take((limit - printed) as usize) {
                print(lcr, printed == 0, args.json);
                printed += 1;
            }
            next = page.next;
        }
    }
    match (args.json, printed) {
        (true, 0) => say!("[]"),
        (true, _) => say!("\n]"),
        (false, 0) if problems.is_empty() => output::tell("The trails hold no such changes.\n"),
        (false, _) => {}
    }
    unless_any(problems)
}

fn print(lcr: &LcrView, is_first: bool, json: bool) {
    if json {
        let opening = if is_first { '[' } else { ',' };
        output::write(&format!("{opening}\n  {}", serde_json::json!(lcr)));
    } else {
        let tag = lcr.tag.as_ref().map_or(String::new(), |tag| format!(" [{}]", escaped(tag)));
        say!("{} {} #{}{tag} {}", lcr.clock, lcr.origin, lcr.transaction_id, change(lcr));
    }
}

/// `update accounts id=1 balance=5 -> id=1 balance=7`
pub fn change(lcr: &LcrView) -> String {
    let rows = [&lcr.old, &lcr.new].into_iter().filter(|row| !row.is_null());
    let rows = rows.map(output::row).collect::<Vec<_>>().join(" -> ");
    format!("{} {} {rows}", lcr.operation, escaped(&lcr.table)).trim_end().to_owned()
}
