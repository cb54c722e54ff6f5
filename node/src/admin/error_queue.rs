//! What operators do with parked transactions.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use toklat_converge::Fault;
use toklat_protocol::{Clock, Stamp, Transaction, decode_record, unpack_transaction};
use toklat_site::QueuedError;

use super::api::{AdminError, ErrorDetail, ErrorEntry, ErrorId, Retried, SiteRequest};
use super::server::ask_site;
use super::site_requests::{in_database, in_session, interruption};
use super::view;
use crate::apply::Errand;
use crate::daemon::role::Role;
use crate::daemon::{HeldSite, Node, trail_fault};

const MOST_LCRS_SHOWN: usize = 1000;
const UNDO_TIMEOUT: Duration = Duration::from_secs(30);

fn entry(site: &HeldSite, QueuedError { parked_at, row }: QueuedError) -> ErrorEntry {
    let (site, origin) = (site.name.clone(), row.origin_name);
    ErrorEntry {
        id: ErrorId { site: site.clone(), origin: origin.clone(), clock: row.stamp.clock },
        site,
        origin,
        stamped_at: row.stamp.clock.to_string(),
        parked_at: parked_at.to_string(),
        changes: row.changes,
        error: row.error,
    }
}

pub async fn list(site: &Arc<HeldSite>) -> Result<Vec<ErrorEntry>, AdminError> {
    let queue = in_session(site, async |session| session.errors().await).await?;
    Ok(queue.into_iter().map(|queued| entry(site, queued)).collect())
}

/// An id names its origin's site, which may have had several lives.
async fn load(
    node: &Node,
    site: &Arc<HeldSite>,
    id: &ErrorId,
) -> Result<(Stamp, ErrorEntry, Transaction), AdminError> {
    let plan = node.control.plan();
    let stamps =
        plan.lives_of(&id.origin).map(|life| Stamp { clock: id.clock, origin: life.origin() });
    let stamps: Vec<Stamp> = stamps.collect();
    let found = in_session(site, async move |session| {
        for stamp in stamps {
            if let Some(queued) = session.error(stamp).await? {
                return Ok(Some((unpack_transaction(&queued.row.packed)?, queued)));
            }
        }
        Ok(None)
    });
    let (transaction, queued) = found.await?.ok_or_else(|| {
        AdminError::Failed(format!("{id} is not in the error queue; a retry may have applied it"))
    })?;
    Ok((queued.row.stamp, entry(site, queued), transaction))
}

pub async fn show(
    node: &Node,
    site: &Arc<HeldSite>,
    id: &ErrorId,
) -> Result<ErrorDetail, AdminError> {
    let (_, entry, transaction) = load(node, site, id).await?;
    let lcrs = view::lcrs(&id.origin, &transaction).take(MOST_LCRS_SHOWN).collect();
    Ok(ErrorDetail { entry, lcrs })
}

/// Returns those that are still parked afterwards.
async fn send_errand(
    site: &HeldSite,
    stamps: Vec<Stamp>,
    is_discard: bool,
) -> Result<Vec<(Stamp, String)>, AdminError> {
    let (done, outcome) = oneshot::channel();
    let errand = async {
        site.errands.send(Errand { stamps, is_discard, done }).await.ok()?;
        outcome.await.ok()
    };
    tokio::select! {
        biased;
        problem = interruption(site, Role::Apply) => Err(problem),
        left = errand => left.ok_or_else(|| {
            AdminError::Unavailable(format!("apply at site {} was interrupted; try again", site.name))
        }),
    }
}

async fn retry_stamps(
    node: &Node,
    site: &HeldSite,
    stamps: Vec<Stamp>,
) -> Result<Retried, AdminError> {
    let tried = stamps.len();
    let left = if tried == 0 { Vec::new() } else { send_errand(site, stamps, false).await? };
    let identify = |(Stamp { clock, origin }, error)| {
        let origin = node.control.plan().name_of(origin);
        (ErrorId { site: site.name.clone(), origin, clock }, error)
    };
    let applied = (tried - left.len()) as u64;
    Ok(Retried { applied, still_parked: left.into_iter().map(identify).collect() })
}

pub async fn retry(
    node: &Node,
    site: &Arc<HeldSite>,
    id: Option<&ErrorId>,
) -> Result<Retried, AdminError> {
    let stamps = match id {
        Some(id) => vec![load(node, site, id).await?.0],
        None => {
            let queue = in_session(site, async |session| session.errors().await).await?;
            queue.iter().map(|queued| queued.row.stamp).collect()
        }
    };
    retry_stamps(node, site, stamps).await
}

pub async fn discard(node: &Node, site: &Arc<HeldSite>, id: &ErrorId) -> Result<(), AdminError> {
    let (stamp, ..) = load(node, site, id).await?;
    send_errand(site, vec![stamp], true).await?;
    tracing::warn!("an operator discarded the parked transaction {id}");
    Ok(())
}

pub async fn undo(
    node: &Arc<Node>,
    site: &Arc<HeldSite>,
    id: &ErrorId,
) -> Result<Retried, AdminError> {
    let (stamp, _, transaction) = load(node, site, id).await?;
    if node.control.plan().origin(&id.origin) != Some(stamp.origin) {
        return Err(AdminError::Failed(format!(
            "it cannot be undone at its origin, since site {} has been removed or has rejoined; \
             mend the rows so that it fits and run `toklat errors retry {id}`, or discard it",
            id.origin
        )));
    }
    let mut clocks: Vec<Clock> = transaction.lcrs.iter().map(|lcr| lcr.clock).collect();
    clocks.dedup();
    ask_site::<()>(node, &id.origin, SiteRequest::Reverse { clocks }).await?;
    let arrival = async {
        let clock = ask_site(node, &id.origin, SiteRequest::AwaitCaptured).await?;
        let arrived = SiteRequest::AwaitApplied { changes: vec![(stamp.origin, clock)] };
        let deadline = Instant::now() + UNDO_TIMEOUT;
        loop {
            match ask_site::<u64>(node, &site.name, arrived.clone()).await {
                Err(_) if Instant::now() < deadline => {}
                result => break result,
            }
        }
    };
    arrival.await.map_err(|problem| {
        AdminError::Failed(format!(
            "it is undone at {}, and will leave the queue once that arrives, but {problem}",
            id.origin
        ))
    })?;
    retry_stamps(node, site, vec![stamp]).await
}

/// The LCRs come from the site's own trail, so a request can name them but not make them up.
pub async fn reverse(site: &Arc<HeldSite>, clocks: Vec<Clock>) -> Result<(), AdminError> {
    in_database(site, async move |site| {
        let transaction = own_lcrs(site, &clocks.into_iter().collect())?;
        let tag = format!("undo {}", transaction.stamp().clock.0);
        let mut writer = site.database()?.writer().await?;
        let deadline = Instant::now() + UNDO_TIMEOUT;
        loop {
            match toklat_converge::undo(&mut *writer, &transaction, &tag).await {
                Err(Fault::Contention) if Instant::now() < deadline => {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
                Err(Fault::Refused(why)) => {
                    return Err(Fault::Refused(format!("it cannot be undone: {why}")));
                }
                result => return result.map(drop),
            }
        }
    })
    .await
}

fn own_lcrs(site: &HeldSite, clocks: &BTreeSet<Clock>) -> Result<Transaction, Fault> {
    let missing = || Fault::Stopped("its trail does not hold that transaction".to_owned());
    let (first, last) = clocks.first().zip(clocks.last()).ok_or_else(missing)?;
    let mut reader = site.trail.trail.reader(first.previous());
    let mut found: Option<Transaction> = None;
    while let after = reader.position()
        && after < *last
    {
        let record = reader.next_record().map_err(trail_fault)?.ok_or_else(missing)?;
        for mut transaction in decode_record(&record, after)? {
            transaction.lcrs.retain(|lcr| clocks.contains(&lcr.clock));
            match &mut found {
                Some(found) => found.lcrs.append(&mut transaction.lcrs),
                None => found = Some(transaction),
            }
        }
    }
    found.filter(|found| !found.lcrs.is_empty()).ok_or_else(missing)
}
