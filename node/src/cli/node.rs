//! `toklat node`

use std::io::{self, IsTerminal};

use toklat_cluster_config::ConfigFile;
use tracing_subscriber::EnvFilter;

use super::names;
use crate::failure::Failure;

/// Raft reports every absent peer several times a second, and a database's notices can quote rows.
const DEFAULT_FILTER: &str = "info,openraft=off,tokio_postgres=off";

#[derive(clap::Args)]
#[command(after_help = "\
Logs go to standard error. TOKLAT_LOG sets their level, which is info by default.

Examples:
  toklat node n1
  TOKLAT_LOG=debug toklat node n1 --config /etc/toklat/cluster.toml")]
pub struct Args {
    /// The name of a [[node]] in the configuration
    name: String,
}

pub fn run(args: Args, config: ConfigFile) -> Result<(), Failure> {
    names::node(&config.cluster, &args.name)?;
    let wanted = std::env::var("TOKLAT_LOG").unwrap_or_default();
    let filter =
        EnvFilter::builder().parse(format!("{DEFAULT_FILTER},{wanted}")).map_err(|error| {
            Failure::Usage(format!("TOKLAT_LOG: {error}; use error, warn, info, debug or trace"))
        })?;
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        // Reporting a closed standard error on standard error would panic.
        .log_internal_errors(false)
        .init();
    crate::daemon::run(config, &args.name)
}
