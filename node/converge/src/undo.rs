//! Reverses a transaction at its origin, as a new transaction that replicates like any other.

use std::sync::Arc;

use toklat_protocol::Transaction;

use crate::binding::{Binder, Effect, Purpose};
use crate::conflict::ConflictKind;
use crate::fault::Interrupt;
use crate::replay::{Change, Verdict};
use crate::{Fault, Guard, TableId, Writer};

/// Takes back each change, the last first. Later changes to other columns, and later increments
/// under `delta`, stay. If taking one back would lose a later write, nothing is changed.
///
/// Returns false if a transaction with this `tag` has committed before, so it is safe to repeat.
pub async fn undo(
    writer: &mut dyn Writer,
    transaction: &Transaction,
    tag: &str,
) -> Result<bool, Fault> {
    let mut binder = Binder::default();
    binder.use_tables(writer.load().await?.tables);
    let mut effects = Vec::new();
    for index in 0..transaction.lcrs.len() {
        binder.trust_schema_for(Arc::clone(&transaction.lcrs[index].shape));
        let take = |table, effect| effects.push((table, effect));
        if let Err(Interrupt::Fault(fault)) = binder.bind(transaction, index, Purpose::Apply, take)
        {
            return Err(fault);
        }
    }
    let result = reverse_all(writer, effects, tag).await;
    if result != Ok(true) {
        // The first fault is the one that names the cause.
        let rolled_back = writer.rollback().await;
        return result.and(rolled_back).map(|()| false);
    }
    result
}

async fn reverse_all(
    writer: &mut dyn Writer,
    effects: Vec<(TableId, Effect)>,
    tag: &str,
) -> Result<bool, Fault> {
    if !writer.begin_tagged(tag).await? {
        return Ok(false);
    }
    for (table, effect) in effects.into_iter().rev() {
        match effect {
            Effect::Keyed(_, change) => reverse_keyed(writer, table, change).await?,
            Effect::Keyless(Change { old: Some(row), .. }) => writer.append(table, &[&row]).await?,
            Effect::Keyless(change) => {
                let rows: Vec<_> = change.new.iter().collect();
                if !writer.remove(table, &rows).await?.is_empty() {
                    return Err(changed_since(&change));
                }
            }
            Effect::Truncate(_) => {
                let problem = "it holds a TRUNCATE, which does not keep the rows that it removes";
                return Err(Fault::Refused(problem.to_owned()));
            }
        }
    }
    writer.commit_tagged().await?;
    Ok(true)
}

async fn reverse_keyed(
    writer: &mut dyn Writer,
    table: TableId,
    change: Change,
) -> Result<(), Fault> {
    let reverse = Change { old: change.new.clone(), new: change.old.clone(), ..change };
    let sample: Vec<_> = reverse.old.iter().chain(&reverse.new).take(1).collect();
    let present = writer.lock(table, &sample).await?.pop().flatten();
    let wanted = match reverse.replay_on(&present) {
        // Putting a deleted row back must not merge it into a newer one.
        _ if reverse.old.is_none() && present.is_some() => return Err(changed_since(&reverse)),
        (wanted, Verdict::Clean | Verdict::Merged) => wanted,
        (_, Verdict::Conflict(ConflictKind::DeleteMissing | ConflictKind::UpdateMissing, _)) => {
            None
        }
        (_, Verdict::Conflict(..)) => return Err(changed_since(&reverse)),
    };
    let missed = match (&present, &wanted) {
        (Some(present), Some(wanted)) => {
            writer.update(table, &[(present, wanted)], Guard::Key).await?
        }
        (Some(present), None) => writer.delete(table, &[present], Guard::Key).await?,
        (None, Some(wanted)) => writer.insert(table, &[wanted]).await?,
        (None, None) => Vec::new(),
    };
    if missed.is_empty() { Ok(()) } else { Err(Fault::Contention) }
}

fn changed_since(change: &Change) -> Fault {
    let table = &change.rules.table;
    let row = change.old.iter().chain(&change.new).next().map(|row| row.to_json(&table.columns));
    Fault::Refused(format!(
        "the row {} of table {} has changed since; mend the rows by hand instead",
        row.unwrap_or_default(),
        table.name
    ))
}
