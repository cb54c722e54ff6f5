//! `toklat wait`

use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout_at};
use toklat_cluster_config::{ConfigFile, Site};

use super::durations;
use super::output::{counted, say};
use super::remote::with_client;
use crate::admin::api::{AdminError, SiteRequest};
use crate::admin::client::Client;
use crate::failure::Failure;

const RETRY_PAUSE: Duration = Duration::from_millis(25);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  toklat wait
  toklat wait --timeout 5m --strict")]
pub struct Args {
    /// Give up after this long, such as 500ms, 30s or 2m
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = durations::parse)]
    timeout: Duration,
    /// Exit 1 if any transaction is parked in an error queue
    #[arg(long)]
    strict: bool,
}

pub async fn run(args: Args, config: &ConfigFile) -> Result<(), Failure> {
    let sites = &config.cluster.sites;
    let parked = with_client(config, async |c| until_applied(c, sites, args.timeout).await).await?;
    say!("All sites are up to date; {parked} parked.");
    let advice = "see `toklat errors list`";
    match parked {
        0 => {}
        _ if args.strict => {
            return Err(Failure::Failed(format!(
                "{} parked; {advice}",
                counted(parked, "transaction")
            )));
        }
        _ => say!("Sites differ by what is parked; {advice}."),
    }
    Ok(())
}

/// Waits until what `sites` have committed so far has reached each of them. Returns how many
/// transactions are parked there.
pub async fn until_applied(
    client: &mut Client,
    sites: &[Site],
    timeout: Duration,
) -> Result<u64, Failure> {
    let deadline = Instant::now() + timeout;
    let mut changes = Vec::new();
    for Site { name, .. } in sites {
        let clock = persist(client, name, SiteRequest::AwaitCaptured, "capture", deadline).await?;
        changes.push((name.clone(), clock));
    }
    let mut parked = 0;
    for Site { name, .. } in sites {
        let request = SiteRequest::AwaitApplied { changes: changes.clone() };
        parked += persist::<u64>(client, name, request, "apply", deadline).await?;
    }
    Ok(parked)
}

async fn persist<T: DeserializeOwned>(
    client: &mut Client,
    site: &str,
    request: SiteRequest,
    role: &str,
    deadline: Instant,
) -> Result<T, Failure> {
    let mut obstacle = "no answer yet; see `toklat status`".to_owned();
    let attempts = async {
        loop {
            match client.at_site(site, request.clone()).await {
                Err(AdminError::Unavailable(reason)) => obstacle = reason,
                answer => return answer,
            }
            sleep(RETRY_PAUSE).await;
        }
    };
    match timeout_at(deadline, attempts).await {
        Ok(answer) => Ok(answer?),
        Err(_) => {
            Err(Failure::Failed(format!("timed out waiting for {role} at site {site}: {obstacle}")))
        }
    }
}
