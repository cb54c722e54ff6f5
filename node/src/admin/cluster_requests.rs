//! Requests that change the cluster's plan. Each commits the change, then waits a while to see it
//! carried out.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use toklat_cluster_config::{Engine, Site};
use toklat_control::{Command, ControlError, Plan};

use super::api::{AdminError, Config, Pausable, Settling, SiteRequest};
use super::server::{ask_site, holder_of};
use crate::daemon::Node;

const PAUSE_TIMEOUT: Duration = Duration::from_secs(10);
pub const SETTLING_TIMEOUT: Duration = Duration::from_secs(20);
pub const POLL: Duration = Duration::from_millis(50);

impl From<ControlError> for AdminError {
    fn from(error: ControlError) -> AdminError {
        match error {
            ControlError::NoQuorum(_) => AdminError::NoQuorum(error.to_string()),
            _ => AdminError::Failed(error.to_string()),
        }
    }
}

pub fn unformed(node: &Node) -> AdminError {
    let advice = "a majority of its nodes must be running".to_owned();
    let why = node.control.status().problem.unwrap_or(advice);
    AdminError::Unjoined(format!("node {} has not joined the cluster yet: {why}", node.name))
}

pub fn formed_plan(node: &Node) -> Result<Arc<Plan>, AdminError> {
    Some(node.control.plan()).filter(|plan| plan.config_version > 0).ok_or_else(|| unformed(node))
}

pub fn config(node: &Node) -> Result<Config, AdminError> {
    let plan = formed_plan(node)?;
    Ok(Config { version: plan.config_version, cluster: plan.wanted_cluster() })
}

pub async fn set_paused(
    node: &Arc<Node>,
    target: Pausable,
    paused: bool,
) -> Result<bool, AdminError> {
    let site = match &target {
        Pausable::Capture { site } | Pausable::Apply { site } => site,
        Pausable::Link { from, to } if from == to => {
            return Err(AdminError::Invalid("a link joins two different sites".to_owned()));
        }
        Pausable::Link { from, to } => holder_of(node, from).map(|_| to)?,
    };
    holder_of(node, site)?;
    let changed =
        node.control.submit(Command::SetPaused { target: target.clone(), paused }).await?;
    // A node that cannot be asked learns of the pause with the plan, as does whoever replaces it.
    let obeyed =
        ask_site::<()>(node, site, SiteRequest::AwaitPaused { target: target.clone(), paused });
    timeout(PAUSE_TIMEOUT, obeyed).await.map(|_| changed).map_err(|_| {
        AdminError::Failed(
            "it is recorded, but the role is still busy; see `toklat status`".to_owned(),
        )
    })
}

pub async fn drain(node: &Arc<Node>, name: String, drained: bool) -> Result<Settling, AdminError> {
    let before = node.control.plan();
    let changed = node.control.submit(Command::Drain { node: name.clone(), drained }).await?;
    let is_moved = |site: &Site| {
        site.url.engine() != Some(Engine::Sqlite) && before.holder(&site.name) == Some(&name)
    };
    let is_in_place = |plan: &Plan, site: &str| !drained || plan.holder(site) != Some(&name);
    Ok(settle(node, changed, is_moved, is_in_place).await)
}

pub async fn assign(
    node: &Arc<Node>,
    site: String,
    to: Option<String>,
) -> Result<Settling, AdminError> {
    holder_of(node, &site)?;
    let changed =
        node.control.submit(Command::Pin { site: site.clone(), node: to.clone() }).await?;
    let is_in_place =
        |plan: &Plan, site: &str| to.as_deref().is_none_or(|to| plan.holder(site) == Some(to));
    Ok(settle(node, changed, |it| it.name == site, is_in_place).await)
}

/// Waits until each site that is concerned runs where it should, under the newest configuration.
pub async fn settle(
    node: &Arc<Node>,
    changed: bool,
    is_concerned: impl Fn(&Site) -> bool,
    is_in_place: impl Fn(&Plan, &str) -> bool,
) -> Settling {
    let (plan, deadline) = (node.control.plan(), Instant::now() + SETTLING_TIMEOUT);
    let config_version = plan.config_version;
    let is_in_place = &is_in_place;
    let concerned = plan.cluster.sites.iter().filter(|site| is_concerned(site));
    let sites = concerned.map(|site| async move {
        let mut obstacle = format!("the roles of site {} have not moved yet", site.name);
        while Instant::now() < deadline {
            if is_in_place(&node.control.plan(), &site.name) {
                let ready =
                    ask_site::<()>(node, &site.name, SiteRequest::AwaitReady { config_version });
                match timeout_at(deadline, ready).await {
                    Ok(Ok(())) => return None,
                    Ok(Err(problem)) => obstacle = format!("site {}: {problem}", site.name),
                    Err(_) => break,
                }
            }
            sleep(POLL).await;
        }
        Some(obstacle)
    });
    let pending = join_all(sites).await.into_iter().flatten().collect();
    let plan = node.control.plan();
    let holders = plan.assignments.iter().map(|(site, held)| (site.clone(), held.node.clone()));
    Settling { changed, config_version, holders: holders.collect(), pending, remarks: Vec::new() }
}
