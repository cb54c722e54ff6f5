//! `toklat pause` and `toklat resume`

use toklat_cluster_config::ConfigFile;

use super::names;
use super::output::say;
use super::remote::with_client;
use crate::admin::api::{Pausable, Request};
use crate::failure::Failure;

#[derive(clap::Args)]
#[command(after_help = "\
Nothing is lost during a pause: changes wait in the database's log or in the trails.

Examples:
  toklat pause apply west
  toklat pause link east west
  toklat resume link east west")]
pub struct Args {
    #[command(subcommand)]
    target: Target,
}

#[derive(clap::Subcommand)]
enum Target {
    /// The reading of a site's log, and with it the site's apply
    Capture { site: String },
    /// The writing of other sites' changes into a site
    Apply { site: String },
    /// One site's changes, on their way to another site
    Link { from: String, to: String },
}

pub async fn run(args: Args, paused: bool, config: &ConfigFile) -> Result<(), Failure> {
    let known = |name: &str| names::site(&config.cluster, name).map(|site| site.name.clone());
    let (what, target) = match &args.target {
        Target::Capture { site } => {
            (format!("Capture at {site}"), Pausable::Capture { site: known(site)? })
        }
        Target::Apply { site } => {
            (format!("Apply at {site}"), Pausable::Apply { site: known(site)? })
        }
        Target::Link { from, to } if known(from)? == known(to)? => {
            return Err(Failure::Usage(format!("a link joins two sites; {to} is named twice")));
        }
        Target::Link { from, to } => {
            let link = Pausable::Link { from: from.clone(), to: to.clone() };
            (format!("The link from {from} to {to}"), link)
        }
    };
    let request = Request::SetPaused { target, paused };
    let changed = with_client(config, async |client| Ok(client.call(&request).await?)).await?;
    match (paused, changed) {
        (true, true) => say!("{what} is paused."),
        (true, false) => say!("{what} is paused already."),
        (false, true) => say!("{what} is resumed."),
        (false, false) => say!("{what} is not paused."),
    }
    Ok(())
}
