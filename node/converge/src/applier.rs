//! Decides what apply does next: which batch, and what to make of a refusal or a lost lock.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use toklat_protocol::{Clock, Origin, Stamp, Transaction};

use crate::as_of::Tries;
use crate::attempt::{Attempt, Manner, Work};
use crate::backlog::{Backlog, lacking};
use crate::binding::Binder;
use crate::fault::Interrupt;
use crate::memory::Memory;
use crate::parts::{count_lcrs, lengthen, run_in_parts};
use crate::rebuild::{Missing, rebuild};
use crate::roster::{Bounds, Ended};
use crate::table_history::TableHistory;
use crate::{Budget, Commit, Fault, Mark, Parked, Progress, Report, Roster, Trails, Writer};

/// A site without peers moves its watermark only so that its trail can be purged, and so only when
/// it is this many microseconds behind.
const LONE_WATERMARK_LAG: u64 = 1_000_000;

/// How one call of [`Applier::step`] ended, and so when to make the next.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    Committed(Report),
    /// Nothing committed, but there is more to try at once.
    Again,
    /// The application held locks. Leave it some room first.
    Contended,
    /// Nothing to do until a trail grows.
    Idle,
    /// Nothing can be done until more of this origin's trail arrives.
    WaitingFor(Origin),
}

#[derive(Debug, Clone)]
enum Errand {
    Retry(Vec<Stamp>),
    Discard(Stamp),
}

/// Applies all other sites' transactions to one site: whole, exactly once, and in causal order.
///
/// It may be dropped at any point, and several may run against one site: what counts is in the
/// site, under a version that each commit raises.
#[derive(Debug)]
pub struct Applier {
    site: Origin,
    roster: Roster,
    hold: Option<Clock>,
    budget: Budget,
    pub(crate) binder: Binder,
    pub(crate) memory: Option<Memory>,
    /// The version of the site for which this step's work was chosen.
    planned_at: u64,
    errands: VecDeque<Errand>,
    /// Errands and new transactions take turns, so that neither starves.
    errand_is_next: bool,
    /// Halves when a batch is refused, to close in on the transaction at fault.
    most_transactions: usize,
    contentions: u32,
    /// A barrier that capture must pass before locks are taken again.
    pub(crate) awaited: Option<Mark>,
    pub(crate) tries: Tries,
}

impl Applier {
    /// `site` is among the lives of the `roster`.
    pub fn new(site: Origin, roster: Roster, budget: Budget) -> Applier {
        Applier {
            site,
            roster,
            hold: None,
            budget,
            binder: Binder::default(),
            memory: None,
            planned_at: 0,
            errands: VecDeque::new(),
            errand_is_next: false,
            most_transactions: usize::MAX,
            contentions: 0,
            awaited: None,
            tries: Tries::default(),
        }
    }

    /// Takes effect with the next batch.
    pub fn set_memory(&mut self, bytes: usize) {
        self.budget.bytes = bytes;
        self.memory.iter_mut().for_each(|memory| memory.budget.bytes = bytes);
    }

    /// Takes effect with the next step, which admits the origins that are new.
    pub fn set_roster(&mut self, roster: Roster) {
        if let Some(memory) = self.memory.as_mut().filter(|_| roster != self.roster) {
            let peers = roster.peers(self.site, &memory.progress);
            memory.backlog = Backlog::new(&peers, &memory.progress);
        }
        self.roster = roster;
    }

    /// Has the watermark go up to this clock as soon as it can, and no further. One that is above
    /// it already stays where it is.
    pub fn hold(&mut self, clock: Option<Clock>) {
        self.hold = clock;
    }

    fn bound_watermark(&mut self, trails: &dyn Trails) {
        if let Some(memory) = &mut self.memory {
            let (ends, own) = (self.roster.ends.clone(), trails.settled().clock);
            memory.bounds = Bounds { ends, hold: self.hold, own };
        }
    }

    /// Makes at most one commit. Never fails with `Refused` or `Contention`.
    pub async fn step(
        &mut self,
        writer: &mut dyn Writer,
        trails: &mut dyn Trails,
    ) -> Result<Step, Fault> {
        let trails = &mut Ended { trails, ends: self.roster.ends.clone() };
        self.try_step(writer, trails).await.or_else(|interrupt| self.recover(interrupt))
    }

    pub(crate) fn recover(&mut self, interrupt: Interrupt) -> Result<Step, Fault> {
        match interrupt {
            Interrupt::Replan => Ok(Step::Again),
            Interrupt::Stale => {
                self.memory = None;
                Ok(Step::Again)
            }
            Interrupt::CaptureBehind(mark) => {
                self.awaited = Some(mark);
                Ok(Step::Again)
            }
            Interrupt::Fault(Fault::Contention) => {
                self.contentions += 1;
                Ok(Step::Contended)
            }
            Interrupt::Fault(fault) => {
                (self.memory, self.awaited) = (None, None);
                Err(match fault {
                    Fault::Refused(error) => {
                        Fault::Stopped(format!("the site refuses Toklat's own records: {error}"))
                    }
                    fault => fault,
                })
            }
        }
    }

    async fn try_step(
        &mut self,
        writer: &mut dyn Writer,
        trails: &mut dyn Trails,
    ) -> Result<Step, Interrupt> {
        if let Some(mark) = self.awaited {
            self.awaited = (!trails.wait_until_settled(mark).await?).then_some(mark);
            return Ok(Step::Again);
        }
        self.bound_watermark(trails);
        let Some(memory) = &mut self.memory else { return self.load(writer, trails).await };
        self.planned_at = memory.version;
        let admit = self.roster.strangers(self.site, &memory.progress);
        if !admit.is_empty() {
            let work = Work { admit, ..Work::default() };
            return self.commit(writer, trails, work, Manner::Netted).await;
        }
        memory.backlog.refill(trails, self.budget.batch())?;
        let frontiers = &memory.progress.frontiers;
        let batch = memory.backlog.choose(self.site, frontiers, self.most_transactions);
        let has_batch = is_worth_a_commit(&batch, memory, trails);
        let awaited = memory.backlog.heads().find_map(|head| lacking(head, self.site, frontiers));
        self.errand_is_next = !self.errand_is_next;
        match self.errands.front().filter(|_| self.errand_is_next || !has_batch).cloned() {
            Some(errand) => self.run_errand(writer, trails, errand).await,
            None if has_batch => self.apply(writer, trails, batch).await,
            None => Ok(awaited.map_or(Step::Idle, Step::WaitingFor)),
        }
    }

    async fn load(
        &mut self,
        writer: &mut dyn Writer,
        trails: &mut dyn Trails,
    ) -> Result<Step, Interrupt> {
        let snapshot = writer.load().await?;
        match rebuild(self.site, &self.roster, &self.budget, snapshot, &mut self.binder, trails)? {
            Ok(memory) => self.memory = Some(memory),
            Err(Missing(origin)) => return Ok(Step::WaitingFor(origin)),
        }
        self.bound_watermark(trails);
        Ok(Step::Again)
    }

    async fn apply(
        &mut self,
        writer: &mut dyn Writer,
        trails: &mut dyn Trails,
        batch: Vec<Rc<Transaction>>,
    ) -> Result<Step, Interrupt> {
        let apply: Vec<_> = batch.iter().filter(|t| !t.lcrs.is_empty()).cloned().collect();
        let work = Work { apply, pass: batch, ..Work::default() };
        let step = match (self.commit_somehow(writer, trails, &work).await, &work.apply[..]) {
            (Err(Interrupt::Fault(Fault::Refused(error))), [transaction]) => {
                let changes = count_lcrs(trails, transaction)?;
                let park = vec![Parked { transaction: transaction.clone(), changes, error }];
                let work = Work { pass: work.pass, park, ..Work::default() };
                self.commit(writer, trails, work, Manner::Netted).await?
            }
            (Err(Interrupt::Fault(Fault::Refused(_))), several @ [_, _, ..]) => {
                self.most_transactions = several.len() / 2;
                return Ok(Step::Again);
            }
            (result, _) => result?,
        };
        self.most_transactions = self.most_transactions.saturating_mul(2);
        Ok(step)
    }

    async fn run_errand(
        &mut self,
        writer: &mut dyn Writer,
        trails: &mut dyn Trails,
        errand: Errand,
    ) -> Result<Step, Interrupt> {
        let (stamps, is_retry) = match errand {
            Errand::Retry(stamps) => (stamps, true),
            Errand::Discard(stamp) => (vec![stamp], false),
        };
        let queue = self.memory.as_ref().map(|memory| &memory.parked);
        let mut parked: Vec<Parked> =
            stamps.iter().filter_map(|s| queue?.get(s).cloned()).collect();
        // Only whole ones can be netted with each other, or rewritten.
        for long in parked.iter_mut().filter(|parked| is_retry && parked.transaction.part.is_cut) {
            lengthen(
                trails,
                Rc::make_mut(&mut long.transaction),
                self.budget.retry() / stamps.len(),
            )?;
        }
        if is_retry && parked.len() > 1 && parked.iter().any(|p| p.transaction.part.is_cut) {
            return Ok(self.halve_errand(&stamps));
        }
        let work = Work {
            apply: parked.iter().filter(|_| is_retry).map(|p| p.transaction.clone()).collect(),
            unpark: parked.iter().map(|parked| parked.transaction.stamp()).collect(),
            ..Work::default()
        };
        let result = match parked.is_empty() {
            true => Ok(Step::Again),
            false => self.commit_somehow(writer, trails, &work).await,
        };
        let may_form_a_cycle =
            work.apply.iter().flat_map(|t| &t.lcrs).nth(1).is_some() && !work.is_unfinished();
        let result = match result {
            Err(Interrupt::Fault(Fault::Refused(_))) if may_form_a_cycle => {
                self.rewrite(writer, trails, &work).await
            }
            result => result,
        };
        let step = match (result, &parked[..]) {
            (Err(Interrupt::Fault(Fault::Refused(error))), [only]) if is_retry => {
                if error == only.error {
                    Step::Again
                } else {
                    let park = vec![Parked { error, ..only.clone() }];
                    let work = Work { park, ..Work::default() };
                    self.commit(writer, trails, work, Manner::Netted).await?
                }
            }
            (Err(Interrupt::Fault(Fault::Refused(_))), [_, _, ..]) => {
                return Ok(self.halve_errand(&work.unpark));
            }
            (result, _) => result?,
        };
        self.errands.pop_front();
        Ok(step)
    }

    fn halve_errand(&mut self, stamps: &[Stamp]) -> Step {
        let (first, second) = stamps.split_at(stamps.len() / 2);
        self.errands[0] = Errand::Retry(second.to_vec());
        self.errands.push_front(Errand::Retry(first.to_vec()));
        Step::Again
    }

    /// A lone transaction that is refused when netted gets a second chance, in slices.
    async fn commit_somehow(
        &mut self,
        writer: &mut dyn Writer,
        trails: &mut dyn Trails,
        work: &Work,
    ) -> Result<Step, Interrupt> {
        let can_be_sliced =
            matches!(&work.apply[..], [only] if only.lcrs.len() > 1 && !only.part.is_cut);
        match self.commit(writer, trails, work.clone(), Manner::Netted).await {
            Err(Interrupt::Fault(Fault::Refused(_))) if can_be_sliced => {
                self.commit(writer, trails, work.clone(), Manner::Sliced).await
            }
            result => result,
        }
    }

    /// The last resort for parked transactions: later changes to their rows can leave unique values
    /// in a cycle, which no order of updates resolves.
    async fn rewrite(
        &mut self,
        writer: &mut dyn Writer,
        trails: &mut dyn Trails,
        work: &Work,
    ) -> Result<Step, Interrupt> {
        let manner = |is_trial| Manner::Rewritten { is_trial };
        match self.commit(writer, trails, work.clone(), manner(true)).await {
            Err(Interrupt::Replan) => {
                self.commit(writer, trails, work.clone(), manner(false)).await
            }
            result => result,
        }
    }

    async fn commit(
        &mut self,
        writer: &mut dyn Writer,
        trails: &mut dyn Trails,
        work: Work,
        manner: Manner,
    ) -> Result<Step, Interrupt> {
        if self.memory.is_none() {
            // A transaction in parts was refused half-way, and its memory went with it.
            self.load(writer, trails).await?;
            self.memory.take_if(|memory| memory.version != self.planned_at);
        }
        let mut attempt = self.attempt(writer, trails, calls_for_table_locks(self.contentions))?;
        let mut is_spoilt = false;
        let written = match work.is_unfinished() {
            true => run_in_parts(&mut attempt, work, &mut is_spoilt).await,
            false => attempt.run(work, manner).await,
        };
        self.memory.take_if(|_| is_spoilt && written.is_err());
        self.end_transaction(writer, written).await.map(Step::Committed)
    }

    pub(crate) fn attempt<'a>(
        &'a mut self,
        writer: &'a mut dyn Writer,
        trails: &'a mut dyn Trails,
        locks_tables: bool,
    ) -> Result<Attempt<'a>, Interrupt> {
        let memory = self.memory.as_mut().ok_or(Interrupt::Stale)?;
        let (binder, sites) = (&mut self.binder, &self.roster.sites);
        Ok(Attempt { writer, trails, binder, memory, sites, locks_tables, is_sequel: false })
    }

    /// Commits what has been written, or else rolls back.
    pub(crate) async fn end_transaction<T>(
        &mut self,
        writer: &mut dyn Writer,
        written: Result<(Commit, T), Interrupt>,
    ) -> Result<T, Interrupt> {
        let interrupt = match written {
            Ok((commit, report)) => {
                // Memory is ahead of the site, and stays lost unless the commit succeeds.
                let memory = self.memory.take();
                match writer.commit(commit).await {
                    Ok(()) => {
                        (self.memory, self.contentions) = (memory, 0);
                        return Ok(report);
                    }
                    Err(Fault::Refused(error)) => {
                        Fault::Stopped(format!("the site refuses apply's commit: {error}")).into()
                    }
                    Err(fault) => fault.into(),
                }
            }
            Err(interrupt) => interrupt,
        };
        let rolled_back = writer.rollback().await;
        match interrupt {
            // The first fault is the one that names the cause.
            Interrupt::Fault(Fault::Unavailable(_) | Fault::Stopped(_) | Fault::Gap(_)) => {
                Err(interrupt)
            }
            _ => Err(rolled_back.map_or_else(Interrupt::from, |()| interrupt)),
        }
    }

    /// Has these parked transactions tried again: together at first, since one may mend another.
    pub fn retry(&mut self, mut stamps: Vec<Stamp>) {
        stamps.sort_unstable();
        stamps.dedup();
        self.errands.push_back(Errand::Retry(stamps));
    }

    /// Has a parked transaction dropped, which leaves this site without it for good.
    pub fn discard(&mut self, stamp: Stamp) {
        self.errands.push_back(Errand::Discard(stamp));
    }

    /// Whether retries or discards are still to be done.
    pub fn has_errands(&self) -> bool {
        !self.errands.is_empty()
    }

    /// As committed in the site. `None` while that is not known.
    pub fn progress(&self) -> Option<&Progress> {
        self.memory.as_ref().map(|memory| &memory.progress)
    }

    /// The error queue, if it is known.
    pub fn parked(&self) -> Option<&BTreeMap<Stamp, Parked>> {
        self.memory.as_ref().map(|memory| &memory.parked)
    }

    /// The size of the history that is on disk.
    pub fn spilled_bytes(&self) -> u64 {
        self.memory.iter().flat_map(|memory| &memory.history).map(TableHistory::spilled_bytes).sum()
    }

    /// The number of keys and keyless rows in the history that is in memory.
    pub fn history_size(&self) -> usize {
        self.memory.iter().flat_map(|memory| &memory.history).map(TableHistory::len).sum()
    }
}

/// Every other time only: a table that cannot be locked must not block apply for good.
pub(crate) fn calls_for_table_locks(contentions: u32) -> bool {
    contentions >= 2 && contentions.is_multiple_of(2)
}

/// Heartbeats alone are committed only to let the watermark pass a change or reach its hold, or to
/// finish a life, so that an idle site is not written to.
fn is_worth_a_commit(batch: &[Rc<Transaction>], memory: &Memory, trails: &dyn Trails) -> bool {
    if batch.iter().any(|transaction| !transaction.lcrs.is_empty()) {
        return true;
    }
    let mut after = memory.progress.clone();
    for heartbeat in batch {
        after.frontiers.raise(heartbeat.origin, heartbeat.clock);
    }
    let (bounds, watermark) = (&memory.bounds, memory.watermark(&after));
    let peers = bounds.open_frontiers(&after).count();
    let is_due = peers > 0 || watermark.0 >= after.watermark.0 + LONE_WATERMARK_LAG;
    let own_change = if is_due { trails.settled().last_change } else { memory.absorbed };
    let goal = after.last_changes.highest().max(own_change).max(bounds.hold.unwrap_or_default());
    (after.watermark < goal && watermark > after.watermark)
        || peers < bounds.open_frontiers(&memory.progress).count()
}
