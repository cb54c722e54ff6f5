//! What must hold after each commit of apply, and at the end of a run.

use std::collections::{BTreeMap, BTreeSet};

use toklat_converge::{Commit, Conflict, ConflictKind, ParkedRow};
use toklat_protocol::{Clock, Lcr, Transaction, unpack_transaction};

use crate::Event;
use crate::database::{TableLock, Write};
use crate::membership::Life;
use crate::oracle::{self, Change, Loss, Rebase};
use crate::scenario::{COLUMNS, Cells, ID, KEYLESS, SOURCE, TABLES, Workload};
use crate::world::{World, origin, site_name, site_of};

/// `Err` says what is wrong.
pub type Verdict = Result<(), String>;

fn require(holds: bool, problem: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(problem()) }
}

/// What the database saw one transaction of apply do.
pub struct Observed {
    pub writes: Vec<Write>,
    pub tables: [TableLock; 3],
    pub has_sliced: bool,
    pub rebase: Option<Rebase>,
}

/// Which changes one site's rows hold, by its own account.
struct Holdings {
    site: usize,
    frontiers: Vec<u64>,
    /// Parked or discarded, by site and clock.
    left_out: BTreeSet<(usize, u64)>,
    /// For each commit in its own log, whether it is visible.
    visible: Vec<bool>,
}

impl Holdings {
    fn of(world: &World, site: usize) -> Holdings {
        let database = world.sites[site].database.borrow();
        let frontiers = database.store.progress().frontiers;
        let mut left_out = world.sites[site].discarded.borrow().clone();
        left_out.extend(database.store.parked.values().flat_map(stamps));
        Holdings {
            site,
            frontiers: (0..world.sites.len()).map(|from| frontiers.get(origin(from)).0).collect(),
            left_out,
            visible: database.log.iter().map(|entry| entry.is_visible).collect(),
        }
    }

    fn has_passed(&self, change: &Change) -> bool {
        change.clock <= self.frontiers[change.site]
    }

    fn holds(&self, change: &Change) -> bool {
        match change.site == self.site {
            true => self.visible[change.entry],
            false => {
                self.has_passed(change) && !self.left_out.contains(&(change.site, change.clock))
            }
        }
    }
}

pub fn stamps(parked: &ParkedRow) -> Vec<(usize, u64)> {
    let transaction = unpack_transaction(&parked.packed).expect("it is whole");
    transaction.lcrs.iter().map(|lcr| (site_of(transaction.origin), lcr.clock.0)).collect()
}

/// Stores what commits with apply's rows, at the moment that those become visible, and checks them.
pub fn take_in_commit(world: &World, site: usize, commit: Commit, observed: &Observed) {
    let (here, before) = (&world.sites[site], Holdings::of(world, site));
    if matches!(here.life.get(), Life::Gone { .. }) {
        return here.database.borrow_mut().store.take_in(commit);
    }
    count_commit(world, site, &commit, observed);
    let touched_rows = observed.tables != [TableLock::None; 3];
    for stamp in commit.unpark.iter().filter(|_| here.life.get() == Life::Live) {
        if !touched_rows
            && commit.park.is_empty()
            && commit.unpark.len() == 1
            && here.discards_asked.borrow().contains(stamp)
        {
            let database = here.database.borrow();
            here.discarded
                .borrow_mut()
                .extend(database.store.parked.get(stamp).into_iter().flat_map(stamps));
            world.count(Event::Discarded);
        } else {
            world.count(Event::Retried);
        }
    }
    if let Some(drift) = commit.conflicts.iter().find(|c| c.kind == ConflictKind::Drift) {
        world.fail(format!("site {site} reports drift: {drift:?}"));
    }
    here.start.borrow_mut().rebases.extend(observed.rebase.clone());
    here.database.borrow_mut().store.take_in(commit);
    let (after, changes) = (Holdings::of(world, site), world.changes());
    for change in changes.iter().filter(|change| after.has_passed(change)) {
        here.passed.borrow_mut()[change.site] = change.clock;
    }
    world.trace(format_args!(
        "site {site} applied up to {:?} but for {:?}: {:?}",
        after.frontiers, after.left_out, observed.writes
    ));
    if is_rewind(&changes, &before, &after) {
        world.count(Event::Rewind);
    }
    world.report(rows_are_the_replay(world, &changes, &after).map(drop));
    world.report(whole_and_in_causal_order(world, &changes, &after));
}

fn count_commit(world: &World, site: usize, commit: &Commit, observed: &Observed) {
    let queue = &world.sites[site].database.borrow().store.parked;
    let parks = commit.park.iter().any(|row| !queue.contains_key(&row.stamp));
    let is_in_parts = |row: &toklat_converge::ParkedRow| {
        let first_part = toklat_protocol::unpack_transaction(&row.packed).expect("it is sound");
        row.changes > first_part.lcrs.len() as u64
    };
    let stores_a_base = commit.bases.iter().any(|(_, body)| body.is_some());
    let (mends, rewrites) = (observed.rebase.is_some(), recreated(observed).next().is_some());
    let events = [
        (Event::ApplyCommit, true),
        (Event::StoredBase, stores_a_base),
        (Event::RebaseUnderLoad, mends && world.is_stormy() && !observed.writes.is_empty()),
        (Event::RebaseWithBases, mends && stores_a_base),
        (Event::RebaseOfACycle, mends && rewrites),
        (Event::Parked, parks),
        (Event::ParkedInParts, commit.park.iter().any(is_in_parts)),
        (Event::SlicedCommit, observed.has_sliced && commit.park.is_empty()),
        (Event::PartlyParkedGroup, observed.has_sliced && parks),
        (Event::RewrittenCommit, !observed.has_sliced && !mends && rewrites),
    ];
    events.into_iter().filter(|(_, happened)| *happened).for_each(|(event, _)| world.count(event));
}

/// The locked tables in which a row was deleted and put back.
fn recreated(observed: &Observed) -> impl Iterator<Item = usize> {
    let writes = &observed.writes;
    writes.iter().enumerate().filter_map(|(index, write)| {
        let key = write.old.filter(|_| write.new.is_none() && write.table != KEYLESS)?[ID];
        let puts_back = |w: &Write| w.table == write.table && w.new.is_some_and(|r| r[ID] == key);
        let is_locked = observed.tables[write.table] == TableLock::Exclusive;
        (is_locked && writes[index..].iter().any(puts_back)).then_some(write.table)
    })
}

fn is_rewind(changes: &[Change], before: &Holdings, after: &Holdings) -> bool {
    let mut newly_changed = BTreeSet::new();
    changes.iter().filter(|change| after.holds(change)).any(|change| {
        let Write { table, old, new, .. } = change.write;
        let key = (table, old.or(new).map(|row| row[ID]));
        if !before.holds(change) {
            newly_changed.insert(key);
        }
        table != KEYLESS && before.holds(change) && newly_changed.contains(&key)
    })
}

/// This holds at every moment, so no transaction is ever half visible, or applied twice.
fn rows_are_the_replay(
    world: &World,
    changes: &[Change],
    holdings: &Holdings,
) -> Result<Vec<Loss>, String> {
    let start = world.sites[holdings.site].start.borrow();
    let expected =
        oracle::replay(&world.scenario, &start, changes, |change| holdings.holds(change));
    let (site, rows) = (holdings.site, world.sites[holdings.site].database.borrow().contents());
    require(rows == expected.rows, || {
        format!("wrong rows at site {site}: it has {rows:?}, and the oracle {:?}", expected.rows)
    })?;
    Ok(expected.losses)
}

fn whole_and_in_causal_order(world: &World, changes: &[Change], holdings: &Holdings) -> Verdict {
    let site = holdings.site;
    let mut passed_entries = BTreeMap::new();
    for change in changes.iter().filter(|change| change.site != site) {
        let has_passed = holdings.has_passed(change);
        let as_the_rest = *passed_entries.entry((change.site, change.entry)).or_insert(has_passed);
        require(has_passed == as_the_rest, || {
            format!("site {site} split the commit of {change:?}")
        })?;
        let log = &world.sites[change.site].database.borrow().log;
        let mut needed = log[change.entry].depends_on.iter().enumerate();
        let is_ready =
            needed.all(|(from, clock)| from == site || *clock <= holdings.frontiers[from]);
        require(is_ready || !has_passed, || {
            format!("causal order broken: site {site} applied {change:?} before what it depends on")
        })?;
    }
    Ok(())
}

/// What a finished run still waits for.
pub fn unfinished(world: &World) -> Option<String> {
    let (changes, live) = (world.changes(), world.live_sites());
    for &index in &live {
        // A site that is alone takes its time over its own changes.
        let last_change = changes.iter().rfind(|change| live.len() > 1 || change.site != index);
        let (last_change, site) = (last_change.map_or(0, |c| c.clock), &world.sites[index]);
        let database = site.database.borrow();
        let captured = site.trail.borrow().settled.mark.0 as usize;
        let leftovers = [
            ("parked transactions", !database.store.parked.is_empty()),
            ("changes above its watermark", database.store.progress().watermark.0 < last_change),
            ("drift", site.has_drift.get()),
            ("stored bases", !database.store.bases.is_empty()),
            ("open transactions", !database.open.is_empty()),
            ("log to capture", captured < database.log.len()),
        ];
        if let Some((what, _)) = leftovers.iter().find(|(_, is_left)| *is_left) {
            return Some(format!("site {index} still has {what}"));
        }
    }
    let mut nodes = world.nodes.iter();
    let node = nodes.position(|node| live.contains(&node.site) && node.history_size.get() > 0)?;
    Some(format!("node {node} still has history"))
}

pub fn at_the_end(world: &World) -> Verdict {
    let changes = world.changes();
    for site in world.live_sites() {
        let holdings = Holdings::of(world, site);
        let losses = rows_are_the_replay(world, &changes, &holdings)?;
        // A conflict that a site meets only on its new base is in the source's log.
        for loss in losses.into_iter().filter(|_| !world.scenario.has_drift || site == SOURCE) {
            world.count(Event::LossChecked);
            require(is_logged(world, site, &loss), || format!("site {site} did not log {loss:?}"))?;
        }
        let rows = |site: usize| world.sites[site].database.borrow().contents();
        let first = world.live_sites()[0];
        require(world.scenario.has_discards || rows(site) == rows(first), || {
            format!(
                "wrong rows: site {site} has {:?}, and site {first} {:?}",
                rows(site),
                rows(first)
            )
        })?;
        truncated_writes_are_logged(world, &changes, &holdings)?;
        trail_is_the_applications_writes(world, site, &changes)?;
        // A site that returns adds to rows that it never sent, and its repair takes them away.
        let has_returned = world.scenario.departure.is_some_and(|departure| departure.returns);
        if world.scenario.workload == Workload::Ledger && !has_returned {
            sums_are_conserved(world, site, &changes)?;
        }
    }
    changes.iter().for_each(|_| world.count(Event::Change));
    Ok(())
}

fn is_logged(world: &World, site: usize, Loss { change, key, row, columns }: &Loss) -> bool {
    let (time, change_origin) = (Clock(change.clock).to_string(), site_name(change.site));
    let tells_of_it = |conflict: &Conflict| {
        (conflict.change_time == time && conflict.change_origin == change_origin)
            && (conflict.table == TABLES[change.write.table] && conflict.key[COLUMNS[ID]] == *key)
            && columns.iter().all(|&c| conflict.row[COLUMNS[c]].as_i64() == row.map(|row| row[c]))
    };
    world.sites[site].database.borrow().store.conflicts.iter().any(tells_of_it)
}

/// The site of a TRUNCATE logs each earlier write that it had not seen.
fn truncated_writes_are_logged(world: &World, changes: &[Change], holdings: &Holdings) -> Verdict {
    let site = holdings.site;
    for (index, truncate) in changes.iter().enumerate() {
        let Write { table, old: None, new: None, .. } = truncate.write else { continue };
        if truncate.site != site || table == KEYLESS {
            continue;
        }
        let seen = &world.sites[site].database.borrow().log[truncate.entry].depends_on;
        let unseen = |c: &&Change| c.site != site && c.clock > seen[c.site] && holdings.holds(c);
        for &change in changes[..index].iter().filter(unseen).filter(|c| c.write.table == table) {
            let Some(new) = change.write.new else { continue };
            let loss = Loss { change, key: new[ID], row: None, columns: Vec::new() };
            world.count(Event::TruncatedWriteChecked);
            require(is_logged(world, site, &loss), || {
                format!("site {site} did not log that its TRUNCATE removed {change:?}")
            })?;
        }
    }
    Ok(())
}

fn decode(world: &World, site: usize, lcr: &Lcr) -> (usize, Option<Cells>, Option<Cells>) {
    let table = TABLES.iter().position(|name| *name == lcr.shape.table.name).expect("a table");
    let cells = |row| world.decode(site, row);
    (table, lcr.edit.before().map(cells), lcr.edit.after().map(cells))
}

/// Every record of every capture: so nothing that apply wrote travels back, and a capture that
/// resumes gives the same stamps.
fn trail_is_the_applications_writes(world: &World, site: usize, changes: &[Change]) -> Verdict {
    for record in &world.sites[site].trail.borrow().records {
        let transactions = record.decode(Clock::ZERO);
        let lcrs = transactions.iter().flat_map(|transaction| &transaction.lcrs);
        let sent = lcrs.map(|lcr| (lcr.clock.0, decode(world, site, lcr)));
        let written = changes
            .iter()
            .filter(|c| c.site == site && record.holds_what_follows(Clock(c.clock - 1)))
            .map(|c| (c.clock, (c.write.table, c.write.old, c.write.new)));
        require(sent.eq(written), || format!("site {site} sent {transactions:?}"))?;
    }
    Ok(())
}

fn sums_are_conserved(world: &World, site: usize, changes: &[Change]) -> Verdict {
    let amount = |row: Option<Cells>| row.map_or(0, |row| row[1] + row[2] + row[3]);
    let writes = changes.iter().map(|change| change.write).filter(|write| write.table != KEYLESS);
    let paid_in: i64 = writes.map(|write| amount(write.new) - amount(write.old)).sum();
    let rows = world.sites[site].database.borrow().contents();
    let held: i64 = rows.iter().filter(|row| row.0 != KEYLESS).map(|row| amount(Some(row.1))).sum();
    world.count(Event::SumChecked);
    require(held == paid_in, || format!("site {site} holds {held} of the {paid_in} paid in"))
}

/// Each row that an undo found as `transaction` had left it is as it was before that.
pub fn undo_restores(world: &World, transaction: &Transaction, undo: &[Write]) -> Verdict {
    let site = site_of(transaction.origin);
    let done = net(transaction.lcrs.iter().map(|lcr| decode(world, site, lcr)));
    let undone = net(undo.iter().map(|write| (write.table, write.old, write.new)));
    undone.iter().try_for_each(|(slot, &(found, left))| {
        let is_right = done.get(slot).is_some_and(|&(old, new)| found != new || left == old);
        // Between the parts of a group, others may have written.
        require(is_right || transaction.header.is_group, || {
            format!("{undo:?} does not undo {transaction:?}")
        })
    })
}

type Images = (Option<Cells>, Option<Cells>);

/// Per key, the row before the first write and after the last.
fn net(
    writes: impl Iterator<Item = (usize, Option<Cells>, Option<Cells>)>,
) -> BTreeMap<(usize, i64), Images> {
    let mut net: BTreeMap<_, Images> = BTreeMap::new();
    for (table, old, new) in writes {
        if let Some(row) = old {
            net.entry((table, row[ID])).or_insert((old, None)).1 = None;
        }
        if let Some(row) = new {
            net.entry((table, row[ID])).or_default().1 = new;
        }
    }
    net
}
