//! What a gap has cost a site, and so whose rows are to win where it differs from the others.

use std::sync::Arc;

use toklat_control::{Life, LifeState, Plan, Winner};
use toklat_converge::{Fault, Gap, Loss, Progress};
use toklat_protocol::{Clock, TableName};
use toklat_site::Site;

use super::{
    Assessment, Proposal, RejoinRequest, call_for_a_choice, out_of_reach, progress_in,
    trails_start, winner_of,
};
use crate::admin::api::{AdminError, RoleState, SiteRequest};
use crate::admin::server::ask_site;
use crate::admin::{await_captured, in_database};
use crate::daemon::{HeldSite, Node, open_site};
use crate::sites;

pub async fn assess(
    node: &Arc<Node>,
    site: &Arc<HeldSite>,
    prefer: Option<String>,
) -> Result<Assessment, AdminError> {
    let plan = node.control.plan();
    let (name, so_far) = (&site.name, winner_of(&plan, site.origin));
    if let Some(unknown) = prefer.as_ref().filter(|preferred| plan.life(preferred).is_none()) {
        return Err(AdminError::Invalid(format!("the cluster has no site \"{unknown}\"")));
    } else if so_far.is_none() && plan.live_sites().all(|life| life.origin() != site.origin) {
        let problem = format!("site {name} is joining or leaving, so it cannot rejoin");
        return Err(AdminError::Failed(problem));
    }
    let gap = {
        let health = site.health.borrow();
        health.gap.clone().filter(|_| health.capture.state == RoleState::Stopped)
    };
    let gap = match (gap, so_far) {
        (Some(gap), _) => gap,
        (None, None) => return await_captured(site).await.map(|_| Assessment::NoGap),
        (None, Some(winner))
            if prefer.iter().all(|it| *winner == Winner::Preferred(it.clone())) =>
        {
            return Ok(Assessment::UnderWay);
        }
        (None, Some(_)) => {
            Gap { loss: Loss::Log, cause: "it is rejoining, and begins again".to_owned() }
        }
    };
    let database = reopen(node, site);
    let progress =
        in_database(site, async move |site| progress_in(&*database?, site).await).await?;
    let others = || plan.present_lives().filter(|life| life.site != *name);
    let donor = others().find(|life| life.state == LifeState::Live).or(others().next());
    let from = prefer.clone().filter(|preferred| preferred != name);
    let from = from.unwrap_or_else(|| donor.map_or(name, |life| &life.site).clone());
    let winner = match (prefer, so_far) {
        (Some(preferred), _) => Winner::Preferred(preferred),
        (None, Some(winner @ Winner::Preferred(_))) => winner.clone(),
        (None, _) if donor.is_none() => Winner::Preferred(name.clone()),
        (None, _) => {
            let life = plan.life_of(site.origin).expect("it is live or rejoining");
            deduce(&plan, life, gap.loss, progress.as_ref(), trails_start(node, &plan))
                .map_err(|reason| AdminError::Invalid(call_for_a_choice(name, &from, &reason)))?
        }
    };
    let lacking = match winner {
        Winner::Preferred(_) => Vec::new(),
        _ => lacking(node, site, &from).await?,
    };
    let (life, cause) = (site.origin, gap.cause);
    Ok(Assessment::Proposed(Proposal { life, cause, from, winner, lacking }))
}

/// The site's own handle refuses a file that was replaced under it.
fn reopen(node: &Node, site: &HeldSite) -> Result<Arc<dyn Site>, Fault> {
    open_site(node, &node.control.plan(), &site.name, None)
}

pub async fn filled(node: &Node, site: &Arc<HeldSite>) -> Result<Vec<TableName>, AdminError> {
    let (database, plan) = (reopen(node, site), node.control.plan());
    in_database(site, async move |_: &HeldSite| {
        let database = database?;
        let (_, catalog) = sites::examine(&*database, &plan.cluster).await?;
        let (destination, mut filled) = (database.destination().await?, Vec::new());
        for table in catalog.tables.into_keys() {
            if destination.holds_rows(&table).await? {
                filled.push(table);
            }
        }
        Ok(filled)
    })
    .await
}

/// Such a table may never have been copied to the site. Emptying one can be done again, so it is
/// not taken for an unsent write.
async fn lacking(
    node: &Arc<Node>,
    site: &Arc<HeldSite>,
    from: &str,
) -> Result<Vec<TableName>, AdminError> {
    let ours = filled(node, site).await?;
    let mut lacking: Vec<TableName> =
        ask_site(node, from, SiteRequest::Rejoin(RejoinRequest::Filled)).await?;
    lacking.retain(|table| !ours.contains(table));
    // A rejoin that is cut short may have filled a part of one.
    let plan = node.control.plan();
    if let Some(LifeState::Rejoining { lacking: before, .. }) =
        plan.life_of(site.origin).map(|life| &life.state)
    {
        lacking.retain(|table| !before.contains(table));
        lacking.extend(before.iter().cloned());
    }
    Ok(lacking)
}

/// Fails with the reason why only an operator can tell.
fn deduce(
    plan: &Plan,
    life: &Life,
    loss: Loss,
    progress: Option<&Progress>,
    trails_start: Clock,
) -> Result<Winner, String> {
    let rejoining = |life: &Life| winner_of(plan, life.origin());
    if let Some(other) = plan.present_lives().find(|it| *it != life && rejoining(it).is_some()) {
        return Err(format!("site {} has a gap too", other.site));
    }
    let progress = progress.ok_or("Toklat's records are not in the database")?;
    out_of_reach(progress, trails_start).map_or(Ok(()), Err)?;
    // A rejoin that a second gap cuts short has not brought back what the first one lost.
    let so_far = rejoining(life).cloned().unwrap_or(Winner::Itself);
    if loss == Loss::Log {
        return Ok(so_far);
    }
    // What a rejoin has mended is in no trail.
    let is_unknown = |other: &&Life| *other != life && !progress.knows(other.origin());
    let mut unknown = plan.lives.iter().filter(is_unknown);
    if let Some(other) = unknown.find(|other| other.number > 0 || other.site == life.site) {
        return Err(format!("the database went back to before site {} rejoined", other.site));
    }
    let after = progress.watermark.max(progress.absorbed);
    Ok(Winner::UnlessLost { after: so_far.lost_after().map_or(after, |it| it.min(after)) })
}
