//! Per key, the changes above the watermark: what a late change is slotted into.
//!
//! History is a cache of the trails. Only a key's *base*, its row at the watermark, cannot always
//! be read from them; such bases are stored in the site, and this module says when.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::rc::Rc;

use foldhash::HashMap;
use toklat_protocol::{Clock, Origin};

use crate::BaseId;
use crate::binding::{Effect, Table};
use crate::conflict::Collision;
use crate::key::Key;
use crate::progress::StoredBase;
use crate::replay::{Change, Image, Order, Verdict};

/// Bases to write (`Some`) or remove with the next commit.
pub(crate) type BaseWrites = BTreeMap<BaseId, Option<Vec<u8>>>;

#[derive(Debug)]
struct Entry {
    change: Change,
    /// The row after this change, so that a rewind replays only what follows the newcomer.
    after: Image,
    /// The fingerprint of its verdict. A rewind reports a conflict again only if that changes.
    verdict: u64,
}

#[derive(Debug)]
pub(crate) struct KeyHistory {
    base: Image,
    /// The base that the site has, or will have after the next commit.
    stored_base: Option<Image>,
    /// In order, never empty.
    entries: VecDeque<Entry>,
}

/// What replaying a key with some new changes gives.
#[derive(Debug, Clone, Default)]
pub(crate) struct Outcome {
    pub row: Image,
    pub collisions: Vec<Collision>,
    pub merges: u64,
}

impl KeyHistory {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// The row that the site should hold.
    pub fn row(&self) -> &Image {
        self.row_before(self.entries.len())
    }

    fn row_before(&self, index: usize) -> &Image {
        index.checked_sub(1).map_or(&self.base, |previous| &self.entries[previous].after)
    }

    /// How many entries precede all of `changes`, which are in order.
    fn rewind_point(&self, changes: &[Change]) -> usize {
        self.entries.partition_point(|e| changes.first().is_none_or(|c| e.change.order < c.order))
    }

    fn insert(&mut self, changes: &[Change]) {
        let rewound = self.entries.split_off(self.rewind_point(changes));
        for (change, _) in interleave(rewound.iter(), changes) {
            let (after, verdict) = change.replay_on(self.row());
            let verdict = verdict.fingerprint(self.row(), &change.rules.table);
            self.entries.push_back(Entry { change: change.clone(), after, verdict });
        }
    }

    /// Keeps the site's copy of the base in step, after the base or the first entry changed.
    fn store_base(&mut self, table: &Table, key: &Key, writes: &mut BaseWrites) {
        let is_needed = self.entries.front().is_some_and(|first| first.change.old != self.base);
        let needed = is_needed.then(|| self.base.clone());
        if needed != self.stored_base {
            let body = needed.as_ref().map(|row| StoredBase::encode(&table.columns, row));
            writes.insert(table.identify(key.as_bytes()), body);
            self.stored_base = needed;
        }
    }
}

/// Replays a key's history with `changes` slotted in. Without history, the row is `found`.
pub(crate) fn preview(history: Option<&KeyHistory>, found: &Image, changes: &[Change]) -> Outcome {
    /// How far back to look for the site that wrote a row.
    const LOOK_BACK: usize = 8;
    let none = VecDeque::new();
    let (entries, start, row) = match history {
        Some(history) => {
            let start = history.rewind_point(changes);
            (&history.entries, start, history.row_before(start))
        }
        None => (&none, 0, found),
    };
    let mut writers = Writers::default();
    entries.range(start.saturating_sub(LOOK_BACK)..start).for_each(|e| writers.note(&e.change));
    let mut outcome = Outcome { row: row.clone(), ..Outcome::default() };
    for (change, reported) in interleave(entries.range(start..), changes) {
        let (result, verdict) = change.replay_on(&outcome.row);
        let is_news = reported
            .is_none_or(|known| known != verdict.fingerprint(&outcome.row, &change.rules.table));
        match verdict {
            Verdict::Merged if is_news => outcome.merges += 1,
            Verdict::Conflict(kind, decisions) if is_news => {
                outcome.collisions.push(Collision {
                    kind,
                    decisions,
                    row: outcome.row.clone(),
                    row_origin: writers.other_than(change.order.origin),
                    change: change.clone(),
                    result: result.clone(),
                });
            }
            _ => {}
        }
        writers.note(change);
        outcome.row = result;
    }
    outcome
}

/// Merges two ordered runs. A known change comes with the fingerprint of its verdict so far.
fn interleave<'a>(
    known: impl Iterator<Item = &'a Entry>,
    new: &'a [Change],
) -> impl Iterator<Item = (&'a Change, Option<u64>)> {
    let (mut known, mut new) = (known.peekable(), new.iter().peekable());
    std::iter::from_fn(move || {
        match known.next_if(|entry| new.peek().is_none_or(|c| entry.change.order < c.order)) {
            Some(entry) => Some((&entry.change, Some(entry.verdict))),
            None => new.next().map(|change| (change, None)),
        }
    })
}

/// The last two sites that changed a row, the latest first.
#[derive(Default)]
struct Writers([Option<Origin>; 2]);

impl Writers {
    fn note(&mut self, change: &Change) {
        if self.0[0] != Some(change.order.origin) {
            self.0 = [Some(change.order.origin), self.0[0]];
        }
    }

    fn other_than(&self, origin: Origin) -> Option<Origin> {
        self.0.into_iter().flatten().find(|writer| *writer != origin)
    }
}

#[derive(Debug)]
pub(crate) struct TableHistory {
    table: Rc<Table>,
    keys: HashMap<Key, KeyHistory>,
    /// Each key, at or before its first change, so that pruning visits only what it prunes.
    due: BinaryHeap<Reverse<(Clock, Key)>>,
    /// Changes to keyless rows, by order and whether they add. Only a TRUNCATE needs them.
    keyless: BTreeMap<(Order, bool), Change>,
    /// The last TRUNCATE. Whatever precedes it no longer matters.
    truncated: Option<Order>,
    /// Rises with every change that is taken in.
    revision: u64,
}

impl TableHistory {
    pub fn new(table: Rc<Table>) -> TableHistory {
        let (keys, due, keyless) = Default::default();
        TableHistory { table, keys, due, keyless, truncated: None, revision: 0 }
    }

    pub fn key(&self, key: &Key) -> Option<&KeyHistory> {
        self.keys.get(key)
    }

    pub fn truncated(&self) -> Option<Order> {
        self.truncated
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// Takes in what the site's rows already hold. A key that is new starts from its old image.
    pub fn remember(&mut self, effect: Effect, writes: &mut BaseWrites) {
        match effect {
            Effect::Truncate(order) => self.truncate(order, writes),
            Effect::Keyless(change) => self.record_keyless(change),
            Effect::Keyed(key, change) => {
                self.record(key, &change.old, std::slice::from_ref(&change), writes);
            }
        }
    }

    /// Starts a key's history from a base that the site has stored.
    pub fn restore(&mut self, key: Key, base: Image, change: Change, writes: &mut BaseWrites) {
        let stored_base = Some(base.clone());
        let history = KeyHistory { base, stored_base, entries: VecDeque::new() };
        self.keys.insert(key.clone(), history);
        self.record(key, &None, &[change], writes);
    }

    /// Slots `changes` into the key's history, which starts from `found` if it has none.
    pub fn record(&mut self, key: Key, found: &Image, changes: &[Change], writes: &mut BaseWrites) {
        let Some(first) = changes.first() else { return };
        self.revision += 1;
        let history = self.keys.entry(key.clone()).or_insert_with(|| KeyHistory {
            base: found.clone(),
            stored_base: None,
            entries: VecDeque::with_capacity(changes.len()),
        });
        let is_first = history.rewind_point(changes) == 0;
        history.insert(changes);
        if is_first {
            history.store_base(&self.table, &key, writes);
            self.due.push(Reverse((first.order.clock, key)));
        }
    }

    pub fn record_keyless(&mut self, change: Change) {
        self.keyless.insert((change.order, change.new.is_some()), change);
    }

    /// Forgets every key. The caller records again whatever follows `order`.
    pub fn truncate(&mut self, order: Order, writes: &mut BaseWrites) {
        for (key, _) in self.keys.drain().filter(|(_, history)| history.stored_base.is_some()) {
            writes.insert(self.table.identify(key.as_bytes()), None);
        }
        self.due.clear();
        self.keyless.clear();
        self.truncated = Some(order);
        self.revision += 1;
    }

    /// The changes that a TRUNCATE at `order` leaves standing, in order.
    pub fn effects_after(&self, order: Order) -> Vec<Effect> {
        let keyed = self.keys.iter().flat_map(|(key, history)| {
            history.entries.iter().map(move |entry| (&entry.change, Some(key)))
        });
        let mut changes: Vec<_> = keyed.chain(self.keyless.values().map(|c| (c, None))).collect();
        changes.retain(|(change, _)| change.order > order);
        changes.sort_by_key(|(change, _)| (change.order, change.new.is_some()));
        let effect = |(change, key): (&Change, Option<&Key>)| match key {
            Some(key) => Effect::Keyed(key.clone(), change.clone()),
            None => Effect::Keyless(change.clone()),
        };
        changes.into_iter().map(effect).collect()
    }

    /// Folds all changes up to `watermark` into their keys' bases.
    pub fn prune(&mut self, watermark: Clock, writes: &mut BaseWrites) {
        let is_old = |change: &Change| change.order.clock <= watermark;
        while self.due.peek().is_some_and(|Reverse((clock, _))| *clock <= watermark) {
            let Some(Reverse((_, key))) = self.due.pop() else { break };
            let Some(history) = self.keys.get_mut(&key) else { continue };
            let old = history.entries.partition_point(|entry| is_old(&entry.change));
            let Some(last) = history.entries.drain(..old).next_back() else { continue };
            history.base = last.after;
            history.store_base(&self.table, &key, writes);
            match history.entries.front() {
                Some(first) => self.due.push(Reverse((first.change.order.clock, key))),
                None => drop(self.keys.remove(&key)),
            }
        }
        while self.keyless.first_key_value().is_some_and(|(_, change)| is_old(change)) {
            self.keyless.pop_first();
        }
        self.truncated.take_if(|order| order.clock <= watermark);
    }

    /// The number of keys and keyless rows held.
    pub fn len(&self) -> usize {
        self.keys.len() + self.keyless.len()
    }
}
