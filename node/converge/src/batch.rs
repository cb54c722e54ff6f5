//! Sorts a batch's effects into one plan for each table.

use crate::TableId;
use crate::binding::Effect;
use crate::plan::TablePlan;
use crate::replay::Order;

/// The tables of a batch, in the order that the source touched them: applications that all take
/// their locks in one order then never deadlock with apply.
pub(crate) struct Tables {
    pub plans: Vec<TablePlan>,
    /// By `TableId`, the index in `plans`.
    pub slots: Vec<usize>,
}

impl Tables {
    /// A retried insert of a keyless row is cancelled by a delete that missed that row earlier.
    pub fn add(&mut self, effects: Vec<(TableId, Effect)>, debts: &mut Vec<[u8; 16]>) {
        let mut keyed = vec![0; self.plans.len()];
        for (table, effect) in &effects {
            keyed[self.slots[*table]] += usize::from(matches!(effect, Effect::Keyed(..)));
        }
        self.plans.iter_mut().zip(keyed).for_each(|(plan, changes)| plan.reserve(changes));
        for (table, effect) in effects {
            if let Effect::Keyless(change) = &effect
                && let Some(row) = change.new.as_ref().filter(|_| !debts.is_empty())
                && let id = change.rules.table.identify_row(row)
                && let Some(debt) = debts.iter().position(|debt| *debt == id)
            {
                debts.swap_remove(debt);
                continue;
            }
            self.plans[self.slots[table]].add(effect);
        }
    }
}

/// Each table with its last TRUNCATE, in the order of first use.
pub(crate) fn touched_tables(
    effects: &[(TableId, Effect)],
    count: usize,
) -> Vec<(TableId, Option<Order>)> {
    let mut touched: Vec<(TableId, Option<Order>)> = Vec::new();
    let mut slots = vec![None; count];
    for (table, effect) in effects {
        let slot = *slots[*table].get_or_insert_with(|| {
            touched.push((*table, None));
            touched.len() - 1
        });
        if let Effect::Truncate(order) = effect {
            touched[slot].1 = touched[slot].1.max(Some(*order));
        }
    }
    touched
}
