//! Narrows a table down to the rows that may differ.
//!
//! The sites are read at slightly different times, so rows in flight differ too. The descent never
//! waits for those: it has a fixed number of steps, and what is left after them is only suspect.

use std::collections::BTreeMap;

use async_trait::async_trait;
use toklat_protocol::Row;
use toklat_site::compare::{Axis, Cell, Entry, Span};

use crate::admin::api::AdminError;

/// Cells this small make a second look cheap, and cost a thousandth of the table on the network.
const CELL_ROWS: u64 = 256;
const MOST_CELLS: u64 = 1 << 16;
/// What a site gathers is kept in parts of about this size, and looked at one part at a time.
const PART_ROWS: u64 = 1 << 15;
const FINE_CELL_ROWS: u64 = 4;
/// With more to gather than this, it pays to let what was in flight arrive, and to look again.
const SECOND_LOOK_ROWS: u64 = 20_000;

pub type Outcome<T> = Result<T, AdminError>;

/// The sites that are compared. Each question goes to all at once, and has one answer from each.
#[async_trait]
pub trait Sides: Send {
    /// Reads the tables.
    async fn cells(&mut self, spans: &[Span], shift: u32) -> Outcome<Vec<Vec<Cell>>>;

    /// Hears, after the first read, how many rows the largest side has.
    fn note_size(&mut self, rows: u64);

    /// Reads the tables, and keeps an entry for each row of these parts.
    async fn gather(&mut self, parts: &[Vec<Span>]) -> Outcome<()>;

    async fn gathered_cells(&mut self, part: usize, shift: u32) -> Outcome<Vec<Vec<Cell>>>;

    async fn gathered(&mut self, part: usize, spans: &[Span]) -> Outcome<Vec<Vec<Entry>>>;

    /// How many entries to ask for at once.
    fn portion(&self) -> u64;

    /// Takes keys, each with the side that has it.
    async fn suspect(&mut self, keys: Vec<(usize, Row)>) -> Outcome<()>;
}

/// A cell that differs, with its rows at the side that has the most.
#[derive(Debug, Clone, Copy)]
struct Odd {
    span: Span,
    rows: u64,
}

/// The shift that cuts `extent` into cells of a good size, if its `rows` are spread evenly.
pub fn first_shift(extent: Span, rows: u64) -> u32 {
    let width = extent.1.abs_diff(extent.0);
    let cells = (rows.min(width) / CELL_ROWS).clamp(1, MOST_CELLS);
    (width / cells).checked_ilog2().map_or(0, |bits| (bits + 1).min(63))
}

/// Hands every row of `span` that differs to [`Sides::suspect`].
pub async fn descend(sides: &mut impl Sides, axis: Axis, span: Span, shift: u32) -> Outcome<()> {
    let mut is_first = true;
    let mut pending = vec![(vec![span], shift)];
    while let Some((spans, shift)) = pending.pop() {
        let cells = sides.cells(&spans, shift).await?;
        if std::mem::take(&mut is_first) {
            let sizes = cells.iter().map(|side| side.iter().map(|cell| cell.1).sum());
            sides.note_size(sizes.max().unwrap_or_default());
        }
        let is_in_flight_possible = cells.iter().all(|side| !side.is_empty());
        let odd = odd_cells(cells, shift, span).into_iter();
        let (large, mut small): (Vec<_>, Vec<_>) =
            odd.partition(|c| c.rows > PART_ROWS && shift > 0);
        for some in large.chunks(MOST_CELLS as usize / 16) {
            // Keys may crowd in a corner of their cell, so these are cut finer than they seem to need.
            let cells = (16 * total(some) / CELL_ROWS).min(MOST_CELLS) / some.len() as u64;
            pending.push((spans_of(some), shift.saturating_sub(cells.ilog2())));
        }
        if axis == Axis::Key && is_in_flight_possible && total(&small) > SECOND_LOOK_ROWS {
            small = odd_cells(sides.cells(&spans_of(&small), shift).await?, shift, span);
        }
        if !small.is_empty() {
            sift(sides, &small, shift, span).await?;
        }
    }
    Ok(())
}

/// Reads these cells once more, and goes on with what the sites have kept of them.
async fn sift(sides: &mut impl Sides, mut odd: &[Odd], shift: u32, within: Span) -> Outcome<()> {
    let parts: Vec<&[Odd]> = std::iter::from_fn(|| take(&mut odd, PART_ROWS)).collect();
    sides.gather(&Vec::from_iter(parts.iter().copied().map(spans_of))).await?;
    for (part, cells) in parts.into_iter().enumerate() {
        let largest = cells.iter().map(|cell| cell.rows).max().unwrap_or_default();
        let shift = shift.saturating_sub((largest / FINE_CELL_ROWS).max(1).ilog2());
        let fine = odd_cells(sides.gathered_cells(part, shift).await?, shift, within);
        let mut fine = &fine[..];
        while let Some(some) = take(&mut fine, sides.portion()) {
            let entries = sides.gathered(part, &spans_of(some)).await?;
            sides.suspect(unmatched(entries)).await?;
        }
    }
    Ok(())
}

fn total(cells: &[Odd]) -> u64 {
    cells.iter().map(|cell| cell.rows).sum()
}

/// Takes cells off the front until they have `rows`.
fn take<'a>(cells: &mut &'a [Odd], rows: u64) -> Option<&'a [Odd]> {
    let mut taken = 0;
    let has_room = |cell: &&Odd| {
        taken += cell.rows;
        taken - cell.rows < rows
    };
    let count = cells.iter().take_while(has_room).count();
    cells.split_off(..count).filter(|some| !some.is_empty())
}

/// Joins neighbours.
fn spans_of(cells: &[Odd]) -> Vec<Span> {
    let runs = cells.chunk_by(|a, b| a.span.1.checked_add(1) == Some(b.span.0));
    runs.map(|run| Span(run[0].span.0, run[run.len() - 1].span.1)).collect()
}

/// In order.
fn odd_cells(sides: Vec<Vec<Cell>>, shift: u32, within: Span) -> Vec<Odd> {
    let count = sides.len();
    let mut cells = sides.concat();
    cells.sort_by_key(|cell| cell.0);
    let versions = cells.chunk_by(|a, b| a.0 == b.0);
    let odd = versions.filter(|all| all.len() < count || all.iter().any(|cell| *cell != all[0]));
    let odd = odd.map(|all| {
        let first = all[0].0 << shift;
        let last = first | ((1u64 << shift) - 1).cast_signed();
        let rows = all.iter().map(|cell| cell.1).max().unwrap_or_default();
        Odd { span: Span(first.max(within.0), last.min(within.1)), rows }
    });
    odd.collect()
}

/// The keys of the entries that not every side has. Rows without a key may come several times, so
/// a side gives each with the sum of its copies' digests.
pub fn unmatched(sides: Vec<Vec<Entry>>) -> Vec<(usize, Row)> {
    let count = sides.len();
    let mut holders: BTreeMap<(i64, u64), Vec<(usize, Row)>> = BTreeMap::new();
    for (side, entries) in sides.into_iter().enumerate() {
        for Entry { position, digest, key } in entries {
            holders.entry((position, digest)).or_default().push((side, key));
        }
    }
    let is_everywhere =
        |keys: &Vec<(usize, Row)>| keys.chunk_by(|a, b| a.0 == b.0).count() == count;
    holders.into_values().filter(|keys| !is_everywhere(keys)).flatten().collect()
}

#[cfg(test)]
mod tests;
