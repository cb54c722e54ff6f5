//! Does what the plan says about each site: runs its roles here, or follows its trail.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;
use toklat_cluster_config::SiteUrl;

use super::{HeldSite, HeldTrail, Node, host, preparation, role, trail_dir};
use crate::failure::Failure;
use crate::{apply, capture, propagation};

/// Roles start afresh when any of this changes.
#[derive(PartialEq)]
struct Tenure {
    epoch: u64,
    url: SiteUrl,
    /// The URL in this node's file, if that is where the password comes from.
    secret: Option<SiteUrl>,
}

/// Ends after `stop`, when all roles have.
pub async fn run(node: Arc<Node>, stop: CancellationToken) -> Result<(), Failure> {
    let mut plans = node.control.watch();
    let formed = async { plans.wait_for(|plan| plan.config_version > 0).await.map(|p| p.clone()) };
    let Some(Ok(plan)) = stop.run_until_cancelled(formed).await else { return Ok(()) };
    let sites =
        plan.cluster.sites.iter().map(|s| (s.name.clone(), trail_dir(&node.data_dir, &s.name)));
    block_in_place(|| node.trails.open(&node.name, sites.collect(), plan.cluster.trail_limit))?;
    let tasks = node.trails.all().into_iter().map(|trail| {
        tokio::spawn(trail.clone().keep_synced());
        tokio::spawn(place(node.clone(), trail, stop.clone()))
    });
    join_all(tasks).await;
    Ok(())
}

async fn place(node: Arc<Node>, trail: Arc<HeldTrail>, stop: CancellationToken) {
    while !stop.is_cancelled() {
        let tenure = tenure(&node, &trail.site);
        let ended = stop.run_until_cancelled(changed(&node, &trail.site, &tenure));
        match &tenure {
            Some(Tenure { epoch, .. }) => hold(&node, &trail, *epoch, ended).await,
            None => tokio::select! {
                _ = ended => {}
                never = propagation::follow(&node, &trail) => match never {},
            },
        }
    }
}

fn tenure(node: &Node, site: &str) -> Option<Tenure> {
    let plan = node.control.plan();
    let assignment =
        plan.assignments.get(site).filter(|assignment| assignment.node == node.name)?;
    let own_url = node.file.borrow().cluster.site(site).map(|own| own.url.clone());
    let secret = own_url.filter(SiteUrl::has_literal_password);
    Some(Tenure { epoch: assignment.epoch, url: plan.cluster.site(site)?.url.clone(), secret })
}

async fn changed(node: &Node, site: &str, current: &Option<Tenure>) {
    let (mut plans, mut files) = (node.control.watch(), node.file.subscribe());
    while tenure(node, site) == *current {
        tokio::select! {
            _ = plans.changed() => {}
            _ = files.changed() => {}
        }
    }
}

async fn hold(node: &Arc<Node>, trail: &Arc<HeldTrail>, epoch: u64, ended: impl Future) {
    tracing::info!(site = trail.site, epoch, "running the site's roles");
    let database = host::open_site(node, &node.control.plan(), &trail.site, Some(epoch));
    let site = Arc::new(HeldSite::new(database, trail.clone(), epoch));
    let sites = || node.sites.lock().expect("no holder panics");
    sites().insert(site.name.clone(), site.clone());
    let roles = [
        role::spawn("prepare", node, &site, preparation::keep_prepared),
        role::spawn("capture", node, &site, capture::run),
        role::spawn("heartbeat", node, &site, capture::keep_beating),
        role::spawn("apply", node, &site, apply::run),
    ];
    ended.await;
    sites().remove(&site.name);
    site.given_up.cancel();
    join_all(roles).await;
    tracing::info!(site = trail.site, epoch, "no longer running the site's roles");
}
