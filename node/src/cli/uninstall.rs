//! `toklat uninstall`

use std::path::Path;
use std::sync::Arc;

use toklat_cluster_config::SiteUrl;
use toklat_converge::Fault;
use toklat_site::{Site, SiteName};

use super::confirm::Consent;
use super::output::{self, counted, say};
use super::{load, names};
use crate::failure::Failure;
use crate::sites;

#[derive(clap::Args)]
#[command(after_help = "\
Stop the site's node first. Your tables and their rows stay.

Examples:
  toklat uninstall east --dry-run
  toklat uninstall postgres://toklat@db.east/shop --yes")]
pub struct Args {
    /// A site's name, or a database's URL, which needs no configuration
    #[arg(value_name = "SITE|URL")]
    database: String,
    /// Print the statements, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
}

pub async fn run(args: Args, config_path: &Path) -> Result<(), Failure> {
    let (title, database) = open(&args.database, config_path)?;
    let failed = |fault: Fault| Failure::Failed(format!("cannot uninstall from {title}: {fault}"));
    let removal = database.plan_uninstall().await.map_err(failed)?;
    if removal.statements.is_empty() {
        say!("Toklat has nothing in {title}.");
        return Ok(());
    }
    let consequences = format!(
        "This removes Toklat from {title}, whose node must be stopped.\n\
         Your tables and their rows stay. Lost for good:\n  \
         - its changes that are not sent yet: the other sites never get them\n  \
         - {} in its error queue\n  \
         - its conflict log",
        counted(removal.parked, "parked transaction")
    );
    if args.dry_run {
        say!(
            "{consequences}\n\n{}\n\nNothing was changed.",
            output::statements(&removal.statements)
        );
        return Ok(());
    }
    args.consent.obtain(&consequences)?;
    database.uninstall().await.map_err(failed)?;
    say!("Removed. Before you set this site up again, remove the nodes' data directories.");
    Ok(())
}

/// The database, and what to call it.
fn open(site_or_url: &str, config_path: &Path) -> Result<(String, Arc<dyn Site>), Failure> {
    // Whatever has a password in it has one of these, and must not be echoed as an unknown name.
    let (title, database) = if site_or_url.contains([':', '$', '=']) {
        let url = site_or_url.parse::<SiteUrl>().map_err(|e| Failure::Usage(e.to_string()))?;
        let nameless = SiteName { cluster: String::new(), site: String::new() };
        (url.to_string(), sites::open(nameless, &url, Path::new(".")))
    } else {
        let config = load(config_path)?;
        let site = names::site(&config.cluster, site_or_url)?;
        let name = SiteName { cluster: config.cluster.name.clone(), site: site.name.clone() };
        (format!("site {}", site.name), sites::open(name, &site.url, &config.dir))
    };
    let database = database.map_err(|fault| Failure::Usage(format!("{title}: {fault}")))?;
    Ok((title, database))
}
