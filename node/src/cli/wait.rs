//! `toklat wait`

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};
use toklat_cluster_config::{ConfigFile, Site};
use toklat_control::Life;

use super::durations;
use super::output::{counted, say};
use super::remote::with_client;
use crate::admin::api::{AdminError, Request, SiteRequest, Transition, TransitionStep};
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
    let (sites, deadline) = (&config.cluster.sites, Instant::now() + args.timeout);
    let waiting = async |client: &mut Client| {
        let lives = settled_lives(client, sites, deadline).await?;
        until_spread(client, &lives, deadline).await
    };
    let parked = with_client(config, waiting).await?;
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

/// Waits until what `sites` have committed so far has reached each of them.
pub async fn until_applied(
    client: &mut Client,
    sites: &[Site],
    timeout: Duration,
) -> Result<(), Failure> {
    let deadline = Instant::now() + timeout;
    let mut lives = settled_lives(client, sites, deadline).await?;
    lives.retain(|life| sites.iter().any(|site| site.name == life.site));
    until_spread(client, &lives, deadline).await.map(drop)
}

/// All lives, once no site is joining or leaving. The cluster must have heard of `sites`.
async fn settled_lives(
    client: &mut Client,
    sites: &[Site],
    deadline: Instant,
) -> Result<Vec<Life>, Failure> {
    let ask = async || {
        let transitions: Vec<Transition> = client.call(&Request::Transitions).await?;
        match transitions.into_iter().find(|it| it.step != TransitionStep::Uninstalling) {
            Some(unfinished) => Err(AdminError::Unavailable(unfinished.detail)),
            None => client.call::<Vec<Life>>(&Request::Lives).await,
        }
    };
    let lives = persist("the cluster", deadline, ask).await?;
    match sites.iter().find(|site| lives.iter().all(|life| life.site != site.name)) {
        Some(Site { name, .. }) => Err(Failure::Usage(format!(
            "the cluster has no site \"{name}\"; add it with `toklat config apply`"
        ))),
        None => Ok(lives),
    }
}

/// Returns how many transactions are parked.
async fn until_spread(
    client: &mut Client,
    lives: &[Life],
    deadline: Instant,
) -> Result<u64, Failure> {
    let mut changes = Vec::new();
    for life in lives.iter().filter(|life| life.has_trail()) {
        let captured = async || client.at_site(&life.site, SiteRequest::AwaitCaptured).await;
        let last_change = match life.end() {
            Some(end) => end,
            None => persist(&format!("capture at site {}", life.site), deadline, captured).await?,
        };
        changes.push((life.origin(), last_change));
    }
    let mut parked = 0;
    for Life { site, .. } in lives.iter().filter(|life| life.is_present()) {
        let request = SiteRequest::AwaitApplied { changes: changes.clone() };
        let applied = async || client.at_site::<u64>(site, request.clone()).await;
        parked += persist(&format!("apply at site {site}"), deadline, applied).await?;
    }
    Ok(parked)
}

async fn persist<T>(
    awaited: &str,
    deadline: Instant,
    mut ask: impl AsyncFnMut() -> Result<T, AdminError>,
) -> Result<T, Failure> {
    let mut obstacle = "no answer yet; see `toklat status`".to_owned();
    let attempts = async {
        loop {
            match ask().await {
                Err(AdminError::Unavailable(reason)) => obstacle = reason,
                answer => return answer,
            }
            sleep(RETRY_PAUSE).await;
        }
    };
    match timeout_at(deadline, attempts).await {
        Ok(answer) => Ok(answer?),
        Err(_) => Err(Failure::Failed(format!("timed out waiting for {awaited}: {obstacle}"))),
    }
}
