//! Mends the drift that some sites began with, from a site that has none, while all take writes.

use std::collections::BTreeSet;
use std::rc::Rc;

use toklat_converge::{Applier, AsOf, Counted, Fault, Reading, Rows, Trails};
use toklat_protocol::{Clock, TableName};

use crate::Event;
use crate::membership::Life;
use crate::oracle::{self, Rebase};
use crate::scenario::{COLUMNS, Cells, ID, KEYLESS, SOURCE, TABLES};
use crate::world::World;
use crate::writer::SimulatedWriter;

/// For whichever of a site's appliers gets to it.
#[derive(Debug, Clone)]
pub struct Errand {
    serial: i64,
    rows: Rows,
    clock: Clock,
    /// `None` for a read.
    rebase: Option<Rebase>,
}

pub async fn run(world: Rc<World>) {
    loop {
        world.hold.set(None);
        world.pause(world.random.pick(&[50, 400])).await;
        let Some(target) = world.live_sites().into_iter().find(|s| world.sites[*s].has_drift.get())
        else {
            continue;
        };
        world.hold.set(Some(Clock::ZERO));
        world.pause(40).await;
        let watermark =
            |site: usize| world.sites[site].database.borrow().store.progress().watermark;
        let last_change = world.changes().last().map(|change| Clock(change.clock));
        let clock = world.live_sites().into_iter().map(watermark).chain(last_change).max();
        world.hold.set(clock);
        if mend(&world, target, clock.unwrap_or_default()).await.is_some() {
            world.sites[target].has_drift.set(false);
        }
    }
}

async fn mend(world: &World, target: usize, clock: Clock) -> Option<()> {
    for (table, name) in TABLES.into_iter().enumerate() {
        // Once a table has been read, every change up to the clock is in some log.
        let initial = world.sites.iter().flat_map(|site| site.start.borrow().rows.clone());
        let writes = world.changes().into_iter().map(|change| change.write);
        let written =
            writes.flat_map(|w| w.old.into_iter().chain(w.new).map(move |r| (w.table, r)));
        let rows = initial.chain(written).filter(|(its_table, _)| *its_table == table);
        let sought = |(_, row): (usize, Cells)| if table == KEYLESS { row } else { key_of(row) };
        let mut rows: BTreeSet<Cells> = rows.map(sought).collect();
        rows.extend((0..world.scenario.keys).map(|id| [id, 0, 0, 0, 0]));
        let rows = Rows {
            table: TableName::in_default_schema(name),
            columns: world.scenario.sites[SOURCE].column_order.map(|c| COLUMNS[c].into()).into(),
            rows: rows
                .iter()
                .map(|r| Counted { row: world.encode(SOURCE, r), copies: 0 })
                .collect(),
        };
        read(world, target, table, clock, rows.clone()).await?;
        let (reading, rows) = read(world, SOURCE, table, clock, rows).await?;
        let rebase = Rebase { clock: clock.0, table, rows };
        ask(world, target, reading.rows, clock, Some(rebase)).await?;
    }
    Some(())
}

fn key_of(row: Cells) -> Cells {
    [row[ID], 0, 0, 0, 0]
}

/// Checks the answer against the oracle.
async fn read(
    world: &World,
    site: usize,
    table: usize,
    clock: Clock,
    rows: Rows,
) -> Option<(Reading, Vec<(Cells, u64)>)> {
    let reading = ask(world, site, rows, clock, None).await??;
    let (start, discarded) =
        (world.sites[site].start.borrow(), world.sites[site].discarded.borrow());
    let was_held =
        |c: &oracle::Change| c.clock <= clock.0 && !discarded.contains(&(c.site, c.clock));
    let expected = oracle::replay(&world.scenario, &start, &world.changes(), was_held).rows;
    let decode = |found: &Counted| (world.decode(site, &found.row), found.copies);
    let found: Vec<_> = reading.rows.rows.iter().map(decode).collect();
    for (index, &(row, copies)) in found.iter().enumerate() {
        let is_sought = |&(its_table, other): &(usize, Cells)| {
            its_table == table && if table == KEYLESS { other == row } else { other[ID] == row[ID] }
        };
        let is_right =
            expected.iter().copied().filter(is_sought).eq((0..copies).map(|_| (table, row)));
        if reading.unsure.contains(&index) {
            world.count(Event::UnsureCount);
        } else if !is_right || reading.astray.contains(&index) {
            world.fail(format!(
                "site {site} read {copies} of {row:?} as of {clock:?}: {expected:?}"
            ));
        }
    }
    world.count(if world.is_stormy() { Event::ReadUnderLoad } else { Event::ReadAtRest });
    Some((reading, found))
}

/// `None` if it cannot be done as of this clock.
async fn ask(
    world: &World,
    site: usize,
    rows: Rows,
    clock: Clock,
    rebase: Option<Rebase>,
) -> Option<Option<Reading>> {
    let here = &world.sites[site];
    here.errand.replace(Some(Errand { serial: world.serial(), rows, clock, rebase }));
    here.reading.take();
    world.until(|| here.errand.borrow().is_none() || here.life.get() != Life::Live).await;
    here.reading.take()
}

/// A node's part, between two steps of its applier.
pub async fn serve(
    world: &World,
    site: usize,
    applier: &mut Applier,
    writer: &mut SimulatedWriter,
    trails: &mut dyn Trails,
) -> Result<(), Fault> {
    let here = &world.sites[site];
    let Some(Errand { serial, rows, clock, rebase }) = here.errand.borrow().clone() else {
        return Ok(());
    };
    let is_spilled = applier.spilled_bytes() > 0;
    let outcome = if rebase.is_some() {
        writer.rebase = rebase;
        let outcome = applier.rebase(writer, trails, clock, &rows, true).await;
        writer.rebase = None;
        outcome?.map(|_| None)
    } else {
        applier.read_as_of(writer, trails, clock, &rows).await?.map(Some)
    };
    let answer = match outcome {
        AsOf::NotYet | AsOf::Contended => return Ok(()),
        AsOf::Done(reading) => Some(reading),
        AsOf::Passed(_) | AsOf::Refused(_) => None,
    };
    if is_spilled && answer.is_some() {
        world.count(Event::AsOfWithSpill);
    }
    if here.errand.borrow_mut().take_if(|errand| errand.serial == serial).is_some() {
        here.reading.replace(answer);
    }
    Ok(())
}
