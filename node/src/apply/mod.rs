//! The apply role: drives the [`Applier`], and supplies what it leaves out, which is time.

pub mod as_of;
mod retries;
mod spill;
mod trail_reader;
mod watermark;

use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::counter;
use tokio::sync::oneshot;
use toklat_converge::{Applier, Budget, Fault, Report, Step};
use toklat_protocol::Stamp;

use as_of::holder::Served;
use retries::Retries;
use spill::SpillDir;
pub use trail_reader::TrailReader;
use watermark::DurableWatermark;

use crate::admin::api::{RoleState, RoleStatus};
use crate::daemon::role::Role;
use crate::daemon::rush::Rush;
use crate::daemon::{Applied, HeldSite, Node, roster};

/// After losing a lock, so that whoever queued behind us gets through.
const PAUSE_AFTER_CONTENTION: Duration = Duration::from_millis(10);
/// While the application fights for the same rows, fewer and larger batches cost it less.
const PAUSE_BETWEEN_CONTENDED_BATCHES: Duration = Duration::from_millis(50);
const PAUSE_IN_A_RUSH: Duration = Duration::from_millis(15);
const CONTENTION_MEMORY: Duration = Duration::from_secs(1);
const SMALL_BATCH_CHANGES: u64 = 2000;
/// After this long without a commit, `status` says why.
const CONTENTION_WORTH_REPORTING: Duration = Duration::from_secs(3);

/// An operator's order about parked transactions.
pub struct Errand {
    pub stamps: Vec<Stamp>,
    pub is_discard: bool,
    /// Gets those that are still parked afterwards, with their errors.
    pub done: oneshot::Sender<Vec<(Stamp, String)>>,
}

pub async fn run(node: &Arc<Node>, site: &HeldSite) -> Infallible {
    Role::Apply.supervise(node, site, async || apply(node, site).await).await
}

async fn apply(node: &Node, site: &HeldSite) -> Result<Infallible, Fault> {
    let mut writer = site.database()?.writer().await?;
    let scratch = Rc::new(SpillDir::emptied(node.data_dir.join("spill").join(&site.name))?);
    let budget = Budget { bytes: memory_share(node), scratch };
    let mut applier = Applier::new(site.origin, roster(&node.control.plan()), budget);
    let mut trails = TrailReader::new(node, site);
    let mut inbox = site.errand_inbox.lock().await;
    let (mut growth, mut plans) = (node.trails.watch_growth(), node.control.watch());
    let (mut retries, mut watermark) = (Retries::new(), DurableWatermark::default());
    let mut rush = Rush::new(Instant::now());
    let (mut last_contention, mut contended_since) = (None::<Instant>, None);
    loop {
        growth.mark_unchanged();
        let plan = plans.borrow_and_update().clone();
        applier.set_roster(roster(&plan));
        applier.set_memory(memory_share(node));
        applier.hold(site.as_of.holds().first().copied());
        trails.obeys_pauses = applier.progress().is_some();
        let step = applier.step(&mut *writer, &mut trails).await?;
        publish(site, &applier);
        if let Some(progress) = applier.progress() {
            let captured = site.settled.borrow().mark;
            let durable = watermark.follow(progress.watermark, captured, writer.flush()).await?;
            let kept_from = crate::rejoin::kept_from(&plan, site.origin).unwrap_or(durable);
            node.trails.learn_watermarks([(site.origin, durable.min(kept_from))]);
        }
        while let Ok(errand) = inbox.try_recv() {
            retries.take(errand, &mut applier);
        }
        retries.tend(&mut applier, Instant::now());
        let served =
            site.as_of.serve((node, site), &mut applier, &mut *writer, &mut trails).await?;
        if served == Served::Contended {
            tokio::time::sleep(PAUSE_AFTER_CONTENTION).await;
        }
        match step {
            Step::Again => tokio::task::yield_now().await,
            Step::Committed(report) => {
                Role::Apply.report(site, RoleStatus::running());
                contended_since = None;
                let changes = count(node, site, &report);
                let transactions = report.applied.values().map(|(count, _)| count).sum();
                let is_contended = last_contention.is_some_and(|t| t.elapsed() < CONTENTION_MEMORY);
                if is_contended && changes < SMALL_BATCH_CHANGES {
                    tokio::time::sleep(PAUSE_BETWEEN_CONTENDED_BATCHES).await;
                } else if rush.calls_for_a_pause(transactions, changes, Instant::now()) {
                    tokio::time::sleep(PAUSE_IN_A_RUSH).await;
                }
                tokio::task::yield_now().await;
            }
            Step::Contended => {
                counter!("toklat_apply_contentions_total", "site" => site.name.clone())
                    .increment(1);
                last_contention = Some(Instant::now());
                let since = *contended_since.get_or_insert_with(Instant::now);
                if since.elapsed() > CONTENTION_WORTH_REPORTING {
                    let detail = "another transaction holds locks on rows that are to be changed";
                    Role::Apply.report(site, RoleStatus::new(RoleState::Waiting, detail));
                }
                // Beside a transaction that stays open, trying less often spares everyone else.
                let longer = (since.elapsed() / 4).min(Duration::from_secs(1));
                tokio::time::sleep(PAUSE_AFTER_CONTENTION.max(longer)).await;
            }
            Step::Idle | Step::WaitingFor(_) if applier.has_errands() && trails.obeys_pauses => {}
            Step::Idle | Step::WaitingFor(_) if served != Served::Nobody => {
                tokio::task::yield_now().await;
            }
            Step::Idle | Step::WaitingFor(_) => {
                let status = match step {
                    Step::WaitingFor(origin) => {
                        let name = plan.name_of(origin);
                        let detail = format!("for changes of site {name} that others build on");
                        RoleStatus::new(RoleState::Waiting, detail)
                    }
                    _ => RoleStatus::running(),
                };
                Role::Apply.report(site, status);
                tokio::select! {
                    _ = growth.changed() => {}
                    _ = plans.changed() => {}
                    () = site.as_of.bell.notified() => {}
                    Some(errand) = inbox.recv() => retries.take(errand, &mut applier),
                    () = tokio::time::sleep(Duration::from_millis(500)) => {}
                }
            }
        }
    }
}

fn memory_share(node: &Node) -> usize {
    let plan = node.control.plan();
    plan.cluster.memory_budget as usize / plan.sites_on(&node.name).count().max(1)
}

fn publish(site: &HeldSite, applier: &Applier) {
    let (Some(progress), Some(parked)) = (applier.progress(), applier.parked()) else { return };
    let applied = Some(Applied {
        frontiers: progress.frontiers.clone(),
        parked: parked.len() as u64,
        history_keys: applier.history_size() as u64,
        spilled_bytes: applier.spilled_bytes(),
    });
    if *site.applied.borrow() != applied {
        site.applied.send_replace(applied);
    }
}

/// Updates the metrics, and returns the number of LCRs applied.
fn count(node: &Node, site: &HeldSite, report: &Report) -> u64 {
    let name = || site.name.clone();
    counter!("toklat_apply_commits_total", "site" => name()).increment(1);
    for (origin, (transactions, changes)) in &report.applied {
        let origin = node.control.plan().name_of(*origin);
        let labels = [("origin", origin), ("site", name())];
        counter!("toklat_applied_transactions_total", &labels).increment(*transactions);
        counter!("toklat_applied_changes_total", &labels).increment(*changes);
    }
    for ((table, kind), conflicts) in &report.conflicts {
        let labels = [("site", name()), ("table", table.clone()), ("kind", kind.name().to_owned())];
        counter!("toklat_conflicts_total", &labels).increment(*conflicts);
    }
    for (table, merges) in &report.merges {
        counter!("toklat_merges_total", "site" => name(), "table" => table.clone())
            .increment(*merges);
    }
    if report.parked > 0 {
        tracing::warn!(
            site = site.name,
            "the database refused a transaction; see `toklat errors list`"
        );
    }
    report.applied.values().map(|(_, changes)| changes).sum()
}
