//! Column groups that follow from constraints.

use std::collections::BTreeSet;

use toklat_protocol::{ColumnGroup, Handler};

use crate::TableSchema;

/// Adds to the `given` groups one for each set of other columns that constraints tie together, so
/// that merging two valid rows cannot give an invalid one. Key columns tie nothing: both rows of a
/// conflict have the same key.
///
/// Also returns the constraints that still span several groups, because a given one cuts them.
pub fn derive_groups(
    table: &TableSchema,
    given: Vec<ColumnGroup>,
) -> (Vec<ColumnGroup>, Vec<Vec<String>>) {
    let is_key = |name: &String| table.key.iter().any(|key| key.name == *name);
    let given_group = |name: &String| given.iter().position(|group| group.columns.contains(name));
    let mut tied: Vec<BTreeSet<String>> = Vec::new();
    let mut cut = Vec::new();
    for constraint in &table.constraints {
        let columns = || constraint.iter().filter(|name| !is_key(name));
        if columns().map(given_group).collect::<BTreeSet<_>>().len() > 1 {
            cut.push(constraint.clone());
        }
        let mut set: BTreeSet<String> =
            columns().filter(|name| given_group(name).is_none()).cloned().collect();
        let overlapping: Vec<_> = tied.extract_if(.., |other| !other.is_disjoint(&set)).collect();
        set.extend(overlapping.into_iter().flatten());
        tied.push(set);
    }
    tied.retain(|set| set.len() > 1);
    tied.sort();
    let derived = tied
        .into_iter()
        .map(|set| ColumnGroup { columns: set.into_iter().collect(), handler: Handler::Latest });
    (given.iter().cloned().chain(derived).collect(), cut)
}
