//! Makes apply's memory again, from what the site stores and the trails.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::rc::Rc;

use toklat_protocol::{Clock, Origin, Stamp, TrailPosition, Transaction, unpack_transaction};

use crate::binding::{Binder, Effect, Purpose, Table};
use crate::fault::Interrupt;
use crate::history::base_id;
use crate::key::Key;
use crate::memory::{Memory, stamps};
use crate::progress::StoredBase;
use crate::replay::{Change, Image};
use crate::roster::{ADMITTED, up_to_end};
use crate::table_history::TableHistory;
use crate::{BaseId, Budget, Fault, Parked, Progress, Roster, Snapshot, Trails};

/// A trail does not yet reach as far as the site's progress: it is still being fetched.
#[derive(Debug)]
pub(crate) struct Missing(pub Origin);

pub(crate) fn rebuild(
    site: Origin,
    roster: &Roster,
    budget: &Budget,
    snapshot: Snapshot,
    binder: &mut Binder,
    trails: &mut dyn Trails,
) -> Result<Result<Memory, Missing>, Interrupt> {
    let progress = Progress::of(&snapshot).map_err(Fault::from)?;
    let mut sources = Vec::new();
    let last_changes = progress.changes().map(|last| up_to_end(&roster.ends, last));
    for (origin, end) in last_changes.chain([(site, progress.absorbed)]) {
        if end > progress.watermark.max(ADMITTED) {
            let is_known = roster.sites.contains_key(&origin);
            if !is_known || trails.read(origin, end.previous().into())?.is_empty() {
                return Ok(Err(Missing(origin)));
            }
            let (read, transactions, index) = (progress.watermark.into(), VecDeque::new(), 0);
            sources.push(Source { origin, end, read, transactions, index });
        }
    }
    let mut parked = BTreeMap::new();
    for row in snapshot.parked {
        let mut transaction = unpack_transaction(&row.packed).map_err(Fault::from)?;
        transaction.part.is_cut = row.changes > transaction.lcrs.len() as u64;
        let (transaction, changes) = (Rc::new(transaction), row.changes);
        parked.insert(row.stamp, Parked { transaction, changes, error: row.error });
    }
    binder.use_tables(snapshot.tables);
    let peers = roster.peers(site, &progress);
    let mut memory = Memory::new(site, &peers, budget, snapshot.version, progress, binder);
    memory.parked = parked;
    // Every base that history does not write again is left over, and goes.
    memory.base_writes = snapshot.bases.iter().map(|(id, _)| (*id, None)).collect();
    replay(&mut memory, sources, &snapshot.bases.into_iter().collect(), binder, trails)?;
    Ok(Ok(memory))
}

/// One origin's changes above the watermark that the site's rows hold, as of its last commit.
struct Source {
    origin: Origin,
    end: Clock,
    read: TrailPosition,
    transactions: VecDeque<Transaction>,
    /// Of the next LCR in the first transaction.
    index: usize,
}

impl Source {
    /// The stamp of the next LCR.
    fn peek(&mut self, trails: &mut dyn Trails) -> Result<Option<Stamp>, Fault> {
        loop {
            if let Some(first) = self.transactions.front() {
                if let Some(lcr) = first.lcrs.get(self.index) {
                    let stamp = Stamp { clock: lcr.clock, origin: self.origin };
                    return Ok((lcr.clock <= self.end).then_some(stamp));
                }
                self.transactions.pop_front();
                self.index = 0;
            } else if self.read >= self.end.into() {
                return Ok(None);
            } else {
                self.transactions = trails.read(self.origin, self.read)?.into();
                self.read = self.transactions.back().ok_or_else(Fault::trail_shrank)?.end();
            }
        }
    }
}

/// Takes all sources' changes into history, in stamp order.
fn replay(
    memory: &mut Memory,
    mut sources: Vec<Source>,
    bases: &HashMap<BaseId, Vec<u8>>,
    binder: &mut Binder,
    trails: &mut dyn Trails,
) -> Result<(), Interrupt> {
    let parked = memory.parked.values().flat_map(|parked| stamps(&parked.transaction));
    let unapplied: HashSet<Stamp> = parked.chain(memory.progress.discarded.clone()).collect();
    let mut effects = Vec::new();
    for count in 0_usize.. {
        let mut next: Option<(Stamp, &mut Source)> = None;
        for source in &mut sources {
            let stamp = source.peek(trails)?;
            if let Some(stamp) = stamp.filter(|s| next.as_ref().is_none_or(|(least, _)| s < least))
            {
                next = Some((stamp, source));
            }
        }
        let Some((stamp, source)) = next else { break };
        let is_folded = memory.progress.birth.as_ref().is_some_and(|it| it.has_folded(stamp));
        if !unapplied.contains(&stamp) && !is_folded {
            let take = |table, effect| effects.push((table, effect));
            binder.bind(&source.transactions[0], source.index, Purpose::Remember, take)?;
        }
        source.index += 1;
        for (id, effect) in effects.drain(..) {
            let history = &mut memory.history[id];
            match effect {
                Effect::Keyed(key, change) if history.key(&key).is_none() => {
                    let base = base_of(&binder.tables()[id], history, bases, &key, &change)?;
                    history.record(key, &base, &[change], &mut memory.base_writes);
                }
                effect => history.remember(effect, &mut memory.base_writes),
            }
        }
        // Looking costs a visit to every table.
        if count.is_multiple_of(memory.history.len().max(1)) {
            memory.keep_to_budget()?;
        }
    }
    Ok(())
}

/// The row before a change whose key has no history in memory.
fn base_of(
    table: &Table,
    history: &TableHistory,
    bases: &HashMap<BaseId, Vec<u8>>,
    key: &Key,
    change: &Change,
) -> Result<Image, Fault> {
    if let Some(row) = history.last_spilled_row(key)? {
        return Ok(row);
    }
    let stored = (!bases.is_empty()).then(|| bases.get(&base_id(change)));
    let Some(body) = stored.flatten() else { return Ok(change.old.clone()) };
    let StoredBase { columns, row } = StoredBase::decode(body)?;
    let fit = |row| table.projection(&columns).map(|fitted| fitted.of(&row));
    row.map(fit).transpose().map_err(Fault::Stopped)
}
