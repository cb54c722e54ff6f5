//! Counts rows without a key as of a clock, and corrects them by the difference.

use std::iter::repeat_n;

use foldhash::HashMap;
use toklat_protocol::Row;

use super::request::{Mend, Request};
use super::{Stop, barrier};
use crate::Fault;
use crate::attempt::Attempt;
use crate::key::Key;

pub(super) struct Count {
    /// The present copies, less what later changes have added. A delete counts even if it missed,
    /// which is just what keeps a rebase from putting back the row that it was meant for.
    pub copies: i64,
    pub present: u64,
    pub is_unsure: bool,
}

/// Counting locks no row. So it stands between two barriers, and is good if none of the rows has
/// changed from the one to the other.
pub(super) async fn count(
    attempt: &mut Attempt<'_>,
    request: &Request,
) -> Result<Vec<Count>, Stop> {
    if request.keyless.is_empty() {
        return Ok(Vec::new());
    }
    barrier(attempt, request).await?;
    let counted_after = attempt.memory.absorbed;
    let rows: Vec<&Row> = request.keyless.iter().map(|sought| &sought.row).collect();
    let present = attempt.writer.count(request.table.id, &rows).await?;
    barrier(attempt, request).await?;
    let count = |present: u64| Count { copies: present.cast_signed(), present, is_unsure: false };
    let mut counts: Vec<Count> = present.into_iter().map(count).collect();
    let places: HashMap<&Key, usize> = request.keyless.iter().map(|s| &s.key).zip(0..).collect();
    let (memory, mut scratch, mut has_raced) = (&attempt.memory, Vec::new(), false);
    memory.history[request.table.id].keyless_after(request.after(), |change| {
        for (row, is_delete) in [(&change.old, true), (&change.new, false)] {
            let key = row.as_ref().map(|row| Key::of_whole(row, &mut scratch));
            let Some(&place) = key.and_then(|key| places.get(&key)) else { continue };
            counts[place].copies += if is_delete { 1 } else { -1 };
            counts[place].is_unsure |= is_delete;
            has_raced |= change.order.origin == memory.site && change.order.clock > counted_after;
        }
    })?;
    if has_raced { Err(Fault::Contention.into()) } else { Ok(counts) }
}

pub(super) async fn rebase(
    attempt: &mut Attempt<'_>,
    request: &Request,
) -> Result<Vec<Mend>, Stop> {
    let (mut removals, mut additions) = (Vec::new(), Vec::new());
    for (sought, count) in request.keyless.iter().zip(count(attempt, request).await?) {
        let lacking = sought.copies.cast_signed().saturating_sub(count.copies);
        let rows = repeat_n(&sought.row, lacking.unsigned_abs() as usize);
        if lacking > 0 { additions.extend(rows) } else { removals.extend(rows) }
    }
    let mut mends = Vec::new();
    if !removals.is_empty() {
        // A copy that has been deleted since is as good as removed.
        let missed = attempt.writer.remove(request.table.id, &removals).await?;
        let removed = removals.iter().zip(0..).filter(|(_, at)| missed.binary_search(at).is_err());
        let removed = removed.map(|(row, _)| Some(Row::clone(row)));
        mends.extend(removed.map(|found| Mend { found, base: None, result: None }));
    }
    if !additions.is_empty() {
        attempt.writer.append(request.table.id, &additions).await?;
        let added = additions.into_iter().map(|row| Some(row.clone()));
        mends.extend(added.map(|row| Mend { found: None, base: row.clone(), result: row }));
    }
    Ok(mends)
}
