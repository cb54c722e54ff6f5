//! How long trails are kept, and what happens when they outgrow `trail_limit`.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::block_in_place;
use toklat_protocol::Clock;

use super::{HeldSite, Node, now};

const INTERVAL: Duration = Duration::from_secs(1);
/// From this share of the limit on, a node warns, and no longer keeps what only retention keeps.
const WARNING_PERCENT: u64 = 50;

/// Drops what lies below every site's watermark, for no site will read it again.
pub async fn keep_purging(node: Arc<Node>) {
    let mut has_warned = false;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let (trails, watermarks) = (node.trails.all(), node.trails.watermarks());
        let retention = node.control.plan().cluster.trail_retention;
        let retained_from = match retention.is_zero() || percent_used(&node) >= WARNING_PERCENT {
            true => Clock(u64::MAX),
            false => Clock(now().0.saturating_sub(retention.as_micros() as u64)),
        };
        let lowest = trails.iter().map(|trail| watermarks.get(trail.origin)).min();
        for held in &trails {
            // A site without peers applies nothing, and so has no watermark.
            let needless = lowest.filter(|_| trails.len() > 1);
            let needless = needless.unwrap_or_else(|| held.trail.extent().durable_end());
            if let Err(error) = block_in_place(|| held.trail.purge(needless.min(retained_from))) {
                tracing::error!(site = held.site, "the trail cannot be purged: {error}");
            }
        }
        let warning = disk_warning(&node);
        if let Some(warning) = warning.as_ref().filter(|_| !has_warned) {
            tracing::warn!("{warning}");
        }
        has_warned = warning.is_some();
        for site in node.sites() {
            let is_full = percent_used(&node) >= 100 && !can_make_room(&node, &site);
            site.health.send_if_modified(|health| {
                std::mem::replace(&mut health.is_over_limit, is_full) != is_full
            });
        }
    }
}

fn percent_used(node: &Node) -> u64 {
    node.trails.bytes().saturating_mul(100) / node.control.plan().cluster.trail_limit
}

pub fn disk_warning(node: &Node) -> Option<String> {
    let percent = Some(percent_used(node)).filter(|percent| *percent >= WARNING_PERCENT)?;
    let watermarks = node.trails.watermarks();
    let slowest = node.trails.all().into_iter().min_by_key(|trail| watermarks.get(trail.origin))?;
    Some(format!(
        "trails take {percent}% of trail_limit, and capture stops at 100%. They are kept for site \
         {}, or for a site that it waits for: bring back what is down or paused, empty the error \
         queues, or raise the limit",
        slowest.site
    ))
}

/// Apply needs the site's capture, so capture must run past the limit while it is this site's own
/// apply that purging waits for.
fn can_make_room(node: &Node, site: &HeldSite) -> bool {
    let (trails, watermarks) = (node.trails.all(), node.trails.watermarks());
    let own = watermarks.get(site.origin);
    let others = || trails.iter().filter(|trail| trail.origin != site.origin);
    let has_parked = site.applied.borrow().as_ref().is_some_and(|applied| applied.parked > 0);
    let is_lowest = others().all(|other| watermarks.get(other.origin) >= own);
    let can_rise = others().all(|other| other.trail.extent().end() > own);
    is_lowest && can_rise && !has_parked
}
