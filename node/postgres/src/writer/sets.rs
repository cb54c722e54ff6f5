//! Sends sets of rows to one table, in runs of bounded size.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, stream};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;
use toklat_converge::Fault;
use toklat_protocol::{Row, Value};

use super::encode::{Array, put_line};
use super::link::{Link, PLAN_BY_KEY, PLAN_BY_VALUE};
use super::target::{Action, Form, Target};
use crate::fault::fault;
use crate::sql::RawText;

const RUN_ROWS: usize = 5_000;
/// For COPY, which needs a savepoint per run, and for removals, which read the table per run.
const LONG_RUN_ROWS: usize = 50_000;
const RUN_BYTES: usize = 8 << 20;
/// From about here, COPY, sorting and a look at the statistics pay for themselves.
pub(super) const MANY_ROWS: usize = 400;
const COPY_PIECE_BYTES: usize = 64 << 10;
/// From about this size, a value is stored outside its row.
const TOAST_BYTES: usize = 2_000;
/// A query can select 1,664 columns.
const MOST_ARRAYS: usize = 1_660;

const SAVE: &str = "SAVEPOINT attempt";
const KEEP: &str = "RELEASE attempt";
const TAKE_BACK: &str = "ROLLBACK TO attempt; RELEASE attempt";

/// One of the caller's rows: what to look for and what to write.
#[derive(Clone, Copy)]
pub(super) struct Item<'a> {
    index: usize,
    old: &'a Row,
    new: &'a Row,
}

pub(super) fn items<'a>(pairs: impl Iterator<Item = (&'a Row, &'a Row)>) -> Vec<Item<'a>> {
    pairs.enumerate().map(|(index, (old, new))| Item { index, old, new }).collect()
}

/// In key order, the server finds most pages in its caches. Where another unique index exists, the
/// source's order stays, since in that a value is given up before it is taken.
pub(super) fn sort_by_key(target: &Target, items: &mut [Item<'_>]) {
    let ([_], Some(first)) = (&target.table.indexes[..], target.table.key.first()) else { return };
    if items.len() >= MANY_ROWS {
        items.sort_by_cached_key(|item| match item.old.values().nth(first.column) {
            Some(Value::Integer(number)) => (number, &[][..]),
            Some(Value::Text(bytes) | Value::Binary(bytes)) => (0, bytes),
            _ => (0, &[][..]),
        });
    }
}

/// Takes the next run off the front.
fn next_run<'s, 'a>(items: &mut &'s [Item<'a>], most_rows: usize) -> Option<&'s [Item<'a>]> {
    let mut bytes = 0;
    let has_room = |item: &&Item<'_>| {
        let has_room = bytes < RUN_BYTES;
        bytes += item.old.as_bytes().len().max(item.new.as_bytes().len());
        has_room
    };
    let length = items.iter().take(most_rows).take_while(has_room).count();
    items.split_off(..length).filter(|run| !run.is_empty())
}

/// A statement's parameters.
struct Arrays {
    /// For each ordinal, the caller's index.
    indexes: Vec<usize>,
    columns: Vec<Array>,
}

pub(super) struct Sets<'a> {
    pub link: &'a Link,
    pub target: &'a Target,
    /// By statistics that were read a moment ago.
    pub is_large: bool,
    /// The tables that were asked for a value which the server could not read.
    pub suspects: &'a RefCell<HashSet<u32>>,
}

impl Sets<'_> {
    /// Leaves out, as `missed`, rows that look for what the table cannot hold.
    fn arrays(
        &self,
        action: &Action,
        items: &[Item<'_>],
        missed: &mut Vec<usize>,
    ) -> Result<Arrays, Fault> {
        let (matched, written) = self.target.columns_of(action);
        let columns = matched.iter().chain(&written).map(|c| Array::new(self.target.holds[*c]));
        let mut arrays = Arrays { indexes: Vec::new(), columns: columns.collect() };
        // A guarded write is a guess. It is refused only once the locked row calls for it.
        let is_guess = matches!(action, Action::Update { is_guarded: true, .. });
        let mut values = Vec::new();
        for item in items {
            values.clear();
            let old = self.target.fit(item.old, &matched, &mut values);
            let may_miss = old.is_err() || is_guess;
            match old.and_then(|()| self.target.fit(item.new, &written, &mut values)) {
                Ok(()) => {
                    arrays.indexes.push(item.index);
                    arrays.columns.iter_mut().zip(&values).for_each(|(a, value)| a.push(value));
                }
                Err(Fault::Refused(_)) if may_miss => missed.push(item.index),
                Err(fault) => return Err(fault),
            }
        }
        Ok(arrays)
    }

    /// The inner error is the statement's own.
    async fn query(
        &self,
        action: &Action,
        arrays: &Arrays,
    ) -> Result<Result<Vec<tokio_postgres::Row>, tokio_postgres::Error>, Fault> {
        let statement = self
            .link
            .statement(self.target, action, self.form(action, arrays.indexes.len()))
            .await?;
        let count = arrays.indexes.len() as i32;
        let mut parameters: Vec<&(dyn ToSql + Sync)> = vec![&count];
        parameters.extend(arrays.columns.iter().map(|array| array as &(dyn ToSql + Sync)));
        Ok(self.link.client.query(&statement, &parameters).await)
    }

    fn form(&self, action: &Action, rows: usize) -> Form {
        action.form(rows, self.is_large)
    }

    fn parsed_columns(&self, action: &Action) -> Vec<usize> {
        let (mut matched, _) = self.target.columns_of(action);
        matched.retain(|column| self.target.holds[*column].is_parsed());
        matched
    }

    /// Leaves out, as `missed`, rows that look for a text which the server cannot read.
    async fn screen<'r>(
        &self,
        action: &Action,
        items: &[Item<'r>],
        missed: &mut Vec<usize>,
    ) -> Result<Vec<Item<'r>>, Fault> {
        let columns = self.parsed_columns(action);
        if columns.is_empty() {
            return Ok(items.to_vec());
        }
        let parse = Action::Parse(columns);
        self.link.statement(self.target, &parse, Form::Probing).await?;
        let (mut readable, mut pending) = (Vec::new(), vec![items]);
        while let Some(some) = pending.pop() {
            let arrays = self.arrays(&parse, some, &mut Vec::new())?;
            let (saved, parsed, taken_back) = tokio::join!(
                biased;
                self.link.run(SAVE),
                self.query(&parse, &arrays),
                self.link.run(TAKE_BACK)
            );
            saved.and(taken_back)?;
            match (parsed?.map_err(fault), some) {
                (Ok(_), _) => readable.extend(some),
                (Err(Fault::Refused(_)), [only]) => missed.push(only.index),
                (Err(Fault::Refused(_)), _) => {
                    pending.extend(some.chunks(some.len().div_ceil(2)).rev());
                }
                (Err(fault), _) => return Err(fault),
            }
        }
        Ok(readable)
    }

    /// Returns the missed indexes, in any order.
    pub async fn write(
        &self,
        action: &Action,
        mut items: &[Item<'_>],
    ) -> Result<Vec<usize>, Fault> {
        let is_removal = *action == Action::Remove;
        let screens =
            is_removal || self.suspects.borrow().contains(&self.target.table.relation.oid);
        let most_rows = if is_removal { LONG_RUN_ROWS } else { RUN_ROWS };
        if items.len() > most_rows {
            self.link.statement(self.target, action, self.form(action, most_rows)).await?;
        }
        let runs = stream::iter(std::iter::from_fn(|| next_run(&mut items, most_rows)));
        // One run is encoded while the server works on another. Savepoints must not interleave.
        let writes = runs.map(|run| self.write_run(action, run, screens));
        let mut writes = writes.buffered(if screens { 1 } else { 2 });
        let mut missed = Vec::new();
        while let Some(more) = writes.next().await {
            missed.extend(more?);
        }
        Ok(missed)
    }

    async fn write_run(
        &self,
        action: &Action,
        run: &[Item<'_>],
        screens: bool,
    ) -> Result<Vec<usize>, Fault> {
        let mut missed = Vec::new();
        let arrays = match screens {
            true => {
                let readable = self.screen(action, run, &mut missed).await?;
                self.arrays(action, &readable, &mut missed)?
            }
            false => self.arrays(action, run, &mut missed)?,
        };
        if arrays.indexes.is_empty() {
            return Ok(missed);
        }
        self.link.give_way().await?;
        let rows = self.query(action, &arrays).await?.map_err(|error| {
            // Screening costs too much to be the rule, so it starts with the caller's next try.
            let is_bad_value = error.code().is_some_and(|code| code.code().starts_with("22"));
            if is_bad_value && !screens && !self.parsed_columns(action).is_empty() {
                self.suspects.borrow_mut().insert(self.target.table.relation.oid);
                return Fault::Contention;
            }
            fault(error)
        })?;
        if rows.is_empty() {
            missed.extend(&arrays.indexes);
        }
        for row in rows {
            if *action == Action::Remove && row.get(1) {
                return Err(Fault::Contention);
            }
            let ordinals = row.get::<_, Option<Vec<i32>>>(0).unwrap_or_default();
            missed.extend(ordinals.into_iter().map(|n| arrays.indexes[n as usize - 1]));
        }
        // A trigger can keep a row from being appended without our knowing.
        if missed.len() < run.len() && *action != Action::Append {
            self.link.note_write(0);
        }
        Ok(missed)
    }

    pub async fn lock(&self, mut items: &[Item<'_>]) -> Result<Vec<Option<Row>>, Fault> {
        let mut found = vec![None; items.len()];
        while let Some(run) = next_run(&mut items, RUN_ROWS) {
            let readable = self.screen(&Action::Lock, run, &mut Vec::new()).await?;
            let arrays = self.arrays(&Action::Lock, &readable, &mut Vec::new())?;
            self.link.give_way().await?;
            for row in self.query(&Action::Lock, &arrays).await?.map_err(fault)? {
                let mut encoded = Vec::new();
                for (column, place) in self.target.table.columns.iter().zip(1usize..) {
                    match row.get(place) {
                        Some(RawText(text)) => column.kind.encode(text, &mut encoded)?,
                        None => Value::Null.encode(&mut encoded),
                    }
                }
                let index = arrays.indexes[row.get::<_, i32>(0) as usize - 1];
                found[index] = Some(Row::from_encoded(encoded)?);
            }
        }
        Ok(found)
    }

    pub async fn remove(&self, items: &[Item<'_>]) -> Result<Vec<usize>, Fault> {
        self.by_value(self.write(&Action::Remove, items)).await
    }

    pub async fn count(&self, mut items: &[Item<'_>]) -> Result<Vec<u64>, Fault> {
        let mut counts = vec![0; items.len()];
        while let Some(run) = next_run(&mut items, LONG_RUN_ROWS) {
            let readable = self.screen(&Action::Count, run, &mut Vec::new()).await?;
            let arrays = self.arrays(&Action::Count, &readable, &mut Vec::new())?;
            let query = async { self.query(&Action::Count, &arrays).await?.map_err(fault) };
            for row in self.by_value(query).await? {
                let index = arrays.indexes[row.get::<_, i32>(0) as usize - 1];
                counts[index] = row.get::<_, i64>(1).cast_unsigned();
            }
        }
        Ok(counts)
    }

    async fn by_value<T>(&self, work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        // A rollback restores the settings too.
        let (set, done) = tokio::join!(biased; self.link.run(PLAN_BY_VALUE), work);
        let restored = self.link.run(PLAN_BY_KEY).await;
        set.and(done).and_then(|done| restored.map(|()| done))
    }

    fn would_copy(&self, rows: usize) -> bool {
        rows >= MANY_ROWS && !self.target.holds.is_empty()
    }

    /// `action` is `Insert` or `Append`.
    pub async fn add(&self, action: &Action, mut items: &[Item<'_>]) -> Result<Vec<usize>, Fault> {
        while self.would_copy(items.len()) {
            let mut rest = items;
            let run = next_run(&mut rest, LONG_RUN_ROWS).unwrap_or_default();
            self.link.give_way().await?;
            if *action == Action::Append {
                self.copy(run).await?.map_err(fault)?;
            } else {
                self.link.run(SAVE).await?;
                match self.copy(run).await? {
                    Ok(written) => {
                        if written > 0 {
                            self.link.note_write(1);
                        }
                        self.link.run(KEEP).await?;
                    }
                    Err(error) if error.code() == Some(&SqlState::UNIQUE_VIOLATION) => {
                        self.link.run(TAKE_BACK).await?;
                        break;
                    }
                    Err(error) => return Err(fault(error)),
                }
            }
            items = rest;
        }
        self.write(action, items).await
    }

    /// Returns how many rows it wrote. The inner error is the statement's own.
    async fn copy(&self, items: &[Item<'_>]) -> Result<Result<u64, tokio_postgres::Error>, Fault> {
        let sink =
            self.link.client.copy_in::<_, Bytes>(&self.target.copy()).await.map_err(fault)?;
        let mut sink = std::pin::pin!(sink);
        let columns = self.target.all_columns();
        let (mut piece, mut values) = (Vec::new(), Vec::new());
        for item in items {
            values.clear();
            self.target.fit(item.new, &columns, &mut values)?;
            put_line(&values, &mut piece);
            if piece.len() >= COPY_PIECE_BYTES {
                let full = std::mem::replace(&mut piece, Vec::with_capacity(2 * COPY_PIECE_BYTES));
                sink.send(full.into()).await.map_err(fault)?;
            }
        }
        sink.send(piece.into()).await.map_err(fault)?;
        Ok(sink.finish().await)
    }

    pub async fn update(&self, items: &[Item<'_>], is_guarded: bool) -> Result<Vec<usize>, Fault> {
        let mut missed = Vec::new();
        for (columns, mut items) in self.by_changed_columns(items) {
            let is_identity = |c: &usize| self.target.table.columns[*c].is_always_identity;
            if columns.is_empty() || columns.iter().any(is_identity) {
                // No UPDATE can do this.
                let absent = self.write(&Action::Delete { is_guarded }, &items).await?;
                let absent: HashSet<usize> = absent.into_iter().collect();
                items.retain(|item| !absent.contains(&item.index));
                self.write(&Action::Append, &items).await?;
                missed.extend(absent);
            } else if is_guarded && self.target.holds.len() + columns.len() > MOST_ARRAYS {
                missed.extend(items.iter().map(|item| item.index));
            } else {
                missed.extend(self.write(&Action::Update { is_guarded, columns }, &items).await?);
            }
        }
        Ok(missed)
    }

    /// Most rows share one statement, which sets each column that any of them changes. A row goes
    /// apart if that could store its large value again, or if it changes an identity column.
    fn by_changed_columns<'r>(&self, items: &[Item<'r>]) -> BTreeMap<Vec<usize>, Vec<Item<'r>>> {
        let columns = &self.target.table.columns;
        let mut groups: BTreeMap<Vec<usize>, Vec<Item<'r>>> = BTreeMap::new();
        let (mut shared, mut is_set) = (Vec::new(), vec![false; columns.len()]);
        let mut changed = Vec::new();
        for item in items {
            changed.clear();
            let mut goes_apart = false;
            let values = item.old.values().zip(item.new.values());
            for (index, (column, (old, new))) in columns.iter().zip(values).enumerate() {
                if old != new {
                    changed.push(index);
                    goes_apart |= column.is_always_identity;
                } else if let Value::Text(bytes) | Value::Binary(bytes) = old {
                    goes_apart |= bytes.len() >= TOAST_BYTES;
                }
            }
            if changed.is_empty() {
                changed.extend(columns.iter().position(|column| !column.is_always_identity));
            }
            if goes_apart {
                groups.entry(changed.clone()).or_default().push(*item);
            } else {
                changed.iter().for_each(|column| is_set[*column] = true);
                shared.push(*item);
            }
        }
        if !shared.is_empty() {
            let set = (0..columns.len()).filter(|column| is_set[*column]).collect();
            groups.entry(set).or_default().append(&mut shared);
        }
        groups
    }

    pub async fn clear(&self) -> Result<(), Fault> {
        let table = self.target.table.relation.sql();
        let is_referenced = format!(
            "SELECT EXISTS (SELECT FROM pg_constraint WHERE contype = 'f' AND confrelid = {})",
            self.target.table.relation.oid
        );
        if !crate::sql::row(&self.link.client, &is_referenced).await?.get::<_, bool>(0) {
            let truncate = format!(
                "{SAVE}; LOCK TABLE ONLY {table} IN ACCESS EXCLUSIVE MODE NOWAIT; \
                 TRUNCATE ONLY {table}; {KEEP}"
            );
            match self.link.run(&truncate).await {
                Err(Fault::Contention) => self.link.run(TAKE_BACK).await?,
                result => return result,
            }
        }
        self.link.run(&format!("DELETE FROM ONLY {table}")).await
    }
}
