//! The keys that are written most while a table is compared. They are rechecked even if their
//! hashes agree, since an increment in flight can happen to make up for a difference.

use std::cmp::Reverse;
use std::collections::HashMap;

use toklat_protocol::{Clock, Lcr, RecordDecoder, Row};
use toklat_site::compare::Selection;

use crate::daemon::{HeldTrail, Node};

const MOST_KEYS: usize = 1000;
/// Per trail. A key that is hot shows in any stretch of this length.
const MOST_LCRS: usize = 20_000;

/// Blocks on the disk.
pub fn keys(node: &Node, selection: &Selection, after: Clock) -> Vec<Row> {
    let mut counts: HashMap<Row, u64> = HashMap::new();
    for held in node.trails.all().iter().filter(|held| held.last_change() > after) {
        // Apply reports a trail that cannot be read.
        read(held, after, |lcr| {
            key_of(lcr, selection).into_iter().for_each(|key| *counts.entry(key).or_default() += 1);
        });
    }
    let mut keys = Vec::from_iter(counts);
    keys.sort_unstable_by_key(|(_, count)| Reverse(*count));
    keys.into_iter().take(MOST_KEYS).map(|(key, _)| key).collect()
}

fn read(held: &HeldTrail, after: Clock, mut take: impl FnMut(&Lcr)) -> Option<()> {
    let after = after.max(held.trail.extent().start);
    let (mut reader, mut decoder) = (held.trail.reader(after), RecordDecoder::new(after.into()));
    let mut count = 0;
    while count < MOST_LCRS {
        for transaction in decoder.feed(&reader.next_chunk().ok()??).ok()? {
            count += transaction.lcrs.len().max(1);
            transaction.lcrs.iter().for_each(&mut take);
        }
    }
    Some(())
}

fn key_of(lcr: &Lcr, selection: &Selection) -> Option<Row> {
    let row = lcr.edit.after().filter(|_| lcr.shape.table == selection.table)?;
    let value =
        |name| row.values().nth(lcr.shape.columns.iter().position(|column| column == name)?);
    let key: Option<Row> = selection.columns[..selection.key_width].iter().map(value).collect();
    key.filter(|key| selection.is_keyed(key))
}
