//! Turns what triggers logged into what happened: per key, a chain of old and new rows.
//!
//! Each step here involves the changes of one statement only. The result is therefore the same
//! wherever a capture cuts its groups.

use std::collections::{HashSet, VecDeque};
use std::mem;

use toklat_protocol::{Clock, Equality, Row, Value};

use crate::changes::{Change, DISPLACED, KEY_IS_BACK, NEW_IS_GONE};

/// How far back a change looks for one that outdated its old row.
const MOST_RECENT: usize = 64;

/// Serves one group.
#[derive(Debug, Default)]
pub(crate) struct Sorter {
    /// The times of the statements that have a late change. Only those are held in memory.
    late_times: HashSet<Clock>,
    displaced: Vec<Change>,
    held: Vec<Change>,
    ready: VecDeque<Change>,
    /// The last changes handed out, all of one time.
    recent: VecDeque<Change>,
}

impl Sorter {
    pub fn new(late_times: HashSet<Clock>) -> Sorter {
        Sorter { late_times, ..Sorter::default() }
    }

    pub fn push(&mut self, mut change: Change) {
        if change.op == DISPLACED {
            // A row that clashed in two indexes was logged twice.
            if self.displaced.iter().all(|known| known.old != change.old) {
                self.displaced.push(change);
            }
            return;
        }
        if self.held.last().is_some_and(|last| last.time != change.time) {
            self.finish();
        }
        let place = self.place_of(&change);
        let mut displaced = mem::take(&mut self.displaced);
        // A nested statement can have noted the new row itself as one that is in its way.
        displaced.retain(|row| {
            let nested = self.held[place..].iter().filter(|nested| same_table(nested, row));
            !nested.flat_map(|nested| [&nested.old, &nested.new]).any(|image| *image == row.old)
        });
        if change.old.is_none()
            && let Some(at) = displaced.iter().position(|row| same_key(row, &row.old, &change.new))
        {
            change.old = displaced.remove(at).old;
        }
        let is_held = self.late_times.contains(&change.time);
        let changes = displaced.into_iter().chain([change]);
        if is_held {
            self.held.splice(place..place, changes);
        } else {
            self.ready.extend(changes);
        }
    }

    /// A late change belongs before the nested ones that built on it.
    fn place_of(&self, late: &Change) -> usize {
        let last = |flag: i64, builds_on: &dyn Fn(&Change) -> bool| {
            let is_nested = |other: &Change| same_table(other, late) && builds_on(other);
            (late.op & flag != 0).then(|| self.held.iter().rposition(is_nested)).flatten()
        };
        let changed_it = last(NEW_IS_GONE, &|other| other.old == late.new);
        let took_its_key = last(KEY_IS_BACK, &|other| {
            same_key(late, &other.new, &late.old) && !same_key(late, &other.old, &late.old)
        });
        changed_it.into_iter().chain(took_its_key).min().unwrap_or(self.held.len())
    }

    /// Says that no more changes of the last statement will come.
    pub fn finish(&mut self) {
        self.ready.extend(self.held.drain(..));
    }

    pub fn pop(&mut self) -> Option<&Change> {
        let mut change = self.ready.pop_front()?;
        if self.recent.back().is_some_and(|last| last.time != change.time) {
            self.recent.clear();
        }
        if let Some(old) = self.true_old(&change) {
            change.old = Some(old);
        }
        if self.recent.len() == MOST_RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back(change);
        self.recent.back()
    }

    /// If a BEFORE trigger or a foreign key's action updates the row at hand, SQLite still reports
    /// the row from before that as the old one. Two changes then start from the same row.
    fn true_old(&self, change: &Change) -> Option<Row> {
        change.old.as_ref()?;
        let mut earlier = self.recent.iter().rev().filter(|other| same_table(other, change));
        earlier.clone().find(|other| other.old == change.old)?;
        earlier.find(|other| same_key(change, &other.new, &change.old))?.new.clone()
    }
}

fn same_table(a: &Change, b: &Change) -> bool {
    a.source.number == b.source.number
}

/// Whether two rows of the table of `change` have a key, and the same one.
fn same_key(change: &Change, a: &Option<Row>, b: &Option<Row>) -> bool {
    let (Some(a), Some(b), key @ [_, ..]) = (a, b, &change.source.key[..]) else { return false };
    key.iter().all(|&(column, equality)| match (a.values().nth(column), b.values().nth(column)) {
        (Some(a), Some(b)) => same_value(a, b, equality),
        _ => false,
    })
}

fn same_value(a: Value<'_>, b: Value<'_>, equality: Equality) -> bool {
    let unpadded = |text: &[u8]| text.iter().rposition(|byte| *byte != b' ').map_or(0, |at| at + 1);
    match (a, b, equality) {
        (Value::Null, ..) => false,
        (Value::Text(a), Value::Text(b), Equality::IgnoreAsciiCase) => a.eq_ignore_ascii_case(b),
        (Value::Text(a), Value::Text(b), Equality::IgnoreTrailingSpaces) => {
            a[..unpadded(a)] == b[..unpadded(b)]
        }
        (Value::Integer(integer), Value::Double(real), _)
        | (Value::Double(real), Value::Integer(integer), _) => {
            real.fract() == 0.0 && real as i128 == i128::from(integer)
        }
        _ => a == b,
    }
}
