//! All that apply holds in memory about its site, and how that is rebuilt.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use toklat_protocol::{Clock, Origin, Stamp, Stored, Transaction, unpack_transaction};

use crate::backlog::Backlog;
use crate::binding::{Binder, Effect, Purpose};
use crate::fault::Interrupt;
use crate::history::{BaseWrites, TableHistory};
use crate::progress::StoredBase;
use crate::replay::Order;
use crate::{Fault, Parked, Progress, Snapshot, TableId, Trails};

/// Describes the site as long as its progress row has this `version`.
#[derive(Debug)]
pub(crate) struct Memory {
    pub site: Origin,
    pub version: u64,
    pub progress: Progress,
    pub parked: BTreeMap<Stamp, Parked>,
    pub backlog: Backlog,
    /// By `TableId`.
    pub history: Vec<TableHistory>,
    pub base_writes: BaseWrites,
    /// The last of the site's own changes that is in `history`.
    pub absorbed: Clock,
    /// How far the site's own trail has been read.
    read_through: Clock,
}

/// A trail does not yet reach as far as the site's progress: it is still being fetched.
#[derive(Debug)]
pub(crate) struct Missing(pub Origin);

impl Memory {
    pub fn rebuild(
        site: Origin,
        peers: &[Origin],
        snapshot: Snapshot,
        binder: &mut Binder,
        trails: &mut dyn Trails,
    ) -> Result<Result<Memory, Missing>, Interrupt> {
        let stored = snapshot.progress.as_deref().map(Progress::from_bytes);
        let progress = stored.transpose().map_err(Fault::from)?.unwrap_or_default();
        let mut parked = BTreeMap::new();
        for row in snapshot.parked {
            let transaction = Rc::new(unpack_transaction(&row.packed).map_err(Fault::from)?);
            parked.insert(row.stamp, Parked { transaction, error: row.error });
        }
        binder.use_tables(snapshot.tables);
        let mut memory = Memory {
            site,
            version: snapshot.version,
            parked,
            backlog: Backlog::new(peers, &progress),
            history: binder.tables().iter().cloned().map(TableHistory::new).collect(),
            // Every base that history does not claim below is left over, and goes.
            base_writes: snapshot.bases.iter().map(|(id, _)| (*id, None)).collect(),
            absorbed: progress.absorbed,
            read_through: progress.absorbed,
            progress,
        };
        let effects = match memory.read_effects(binder, trails)? {
            Ok(effects) => effects,
            Err(missing) => return Ok(Err(missing)),
        };
        memory.restore_history(effects, snapshot.bases.into_iter().collect(), binder)?;
        Ok(Ok(memory))
    }

    /// Everything above the watermark that the site's rows hold, as of its last commit.
    fn read_effects(
        &self,
        binder: &mut Binder,
        trails: &mut dyn Trails,
    ) -> Result<Result<Vec<(TableId, Effect)>, Missing>, Interrupt> {
        let progress = &self.progress;
        let parked = self.parked.values().flat_map(|parked| stamps(&parked.transaction));
        let unapplied: HashSet<Stamp> = parked.chain(progress.discarded.iter().copied()).collect();
        let mut effects = Vec::new();
        for (origin, end) in progress.last_changes.iter().chain([(self.site, progress.absorbed)]) {
            let reached = read_range(trails, origin, progress.watermark, end, |transaction| {
                for (index, lcr) in transaction.lcrs.iter().enumerate() {
                    if lcr.clock <= end && !unapplied.contains(&Stamp { clock: lcr.clock, origin })
                    {
                        let take = |table, effect| effects.push((table, effect));
                        binder.bind(transaction, index, Purpose::Remember, take)?;
                    }
                }
                Ok(())
            })?;
            if reached < end {
                return Ok(Err(Missing(origin)));
            }
        }
        Ok(Ok(effects))
    }

    fn restore_history(
        &mut self,
        mut effects: Vec<(TableId, Effect)>,
        mut bases: HashMap<crate::BaseId, Vec<u8>>,
        binder: &Binder,
    ) -> Result<(), Fault> {
        // Truncations go first, so that a stored base meets only the changes that it was made for.
        effects.sort_by_key(|(_, effect)| (!matches!(effect, Effect::Truncate(_)), order(effect)));
        for (id, effect) in effects {
            let (table, history) = (&binder.tables()[id], &mut self.history[id]);
            if Some(order(&effect)) < history.truncated() {
                continue;
            }
            match effect {
                Effect::Keyed(key, change) if !bases.is_empty() => {
                    let base_id = table.identify(key.as_bytes());
                    let Some(body) = bases.remove(&base_id) else {
                        history.remember(Effect::Keyed(key, change), &mut self.base_writes);
                        continue;
                    };
                    let StoredBase { columns, row } = StoredBase::decode(&body)?;
                    let fit = |row| table.projection(&columns).map(|fitted| fitted.of(&row));
                    let base = row.map(fit).transpose().map_err(Fault::Stopped)?;
                    self.base_writes.remove(&base_id);
                    history.restore(key, base, change, &mut self.base_writes);
                }
                effect => history.remember(effect, &mut self.base_writes),
            }
        }
        Ok(())
    }

    /// The lowest frontier, but below every parked transaction, which must still find its place.
    pub fn watermark(&self, progress: &Progress, sites: &BTreeMap<Origin, String>) -> Clock {
        let peers = sites.keys().filter(|origin| **origin != self.site);
        let frontiers = peers.map(|origin| progress.frontiers.get(*origin));
        let below_parked = self.parked.keys().next().map(|stamp| stamp.clock.previous());
        frontiers.chain(below_parked).min().unwrap_or_default().max(progress.watermark)
    }

    /// Takes the site's own settled commits into history.
    ///
    /// This is put off until a peer's change needs it. Commits that the watermark passes before
    /// that are never read: they follow all that was applied here, so they form a plain chain.
    pub fn absorb(
        &mut self,
        binder: &mut Binder,
        trails: &mut dyn Trails,
    ) -> Result<(), Interrupt> {
        let start = self.read_through.max(self.progress.watermark);
        let end = trails.settled().last_change;
        let reached = read_range(trails, self.site, start, end, |transaction| {
            for index in 0..transaction.lcrs.partition_point(|lcr| lcr.clock <= end) {
                binder.bind(transaction, index, Purpose::Remember, |table, effect| {
                    self.history[table].remember(effect, &mut self.base_writes);
                })?;
                self.absorbed = transaction.lcrs[index].clock;
            }
            Ok(())
        })?;
        if reached < end {
            let problem = "the site's own trail ends before what capture has read";
            return Err(Fault::Unavailable(problem.to_owned()).into());
        }
        self.read_through = start.max(end);
        Ok(())
    }
}

/// The stamps of a transaction's LCRs, each once.
pub(crate) fn stamps(transaction: &Transaction) -> impl Iterator<Item = Stamp> + '_ {
    let runs = transaction.lcrs.chunk_by(|a, b| a.clock == b.clock);
    runs.map(|run| Stamp { clock: run[0].clock, origin: transaction.origin })
}

fn order(effect: &Effect) -> Order {
    match effect {
        Effect::Keyed(_, change) | Effect::Keyless(change) => change.order,
        Effect::Truncate(order) => *order,
    }
}

/// Visits a trail from `start` until it has passed `end` or runs out. Returns how far it came.
fn read_range(
    trails: &mut dyn Trails,
    origin: Origin,
    start: Clock,
    end: Clock,
    mut visit: impl FnMut(&Transaction) -> Result<(), Interrupt>,
) -> Result<Clock, Interrupt> {
    let mut reached = start;
    while reached < end {
        let transactions = trails.read(origin, reached)?;
        let Some(last) = transactions.last() else { break };
        reached = last.clock;
        transactions.iter().try_for_each(&mut visit)?;
    }
    Ok(reached)
}
