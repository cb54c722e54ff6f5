//! Apply's connection to a simulated database, as unhelpful as the `Writer` contract allows.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem;
use std::rc::Rc;

use async_trait::async_trait;
use toklat_converge::{
    ColumnSchema, Commit, Fault, Guard, Mark, Snapshot, TableId, TableSchema, Writer,
};
use toklat_protocol::{Clock, Marker, Row, TableName};

use crate::capture::key_of;
use crate::database::{Logged, Open, TableLock};
use crate::oracle::Rebase;
use crate::scenario::{COLUMNS, Cells, ID, TABLES};
use crate::session::Session;
use crate::world::World;
use crate::{Event, Sabotage, checks};

pub struct SimulatedWriter {
    world: Rc<World>,
    site: usize,
    open: Option<Transaction>,
    /// The version that this connection last read or wrote.
    known_version: u64,
    /// What the next commit does, if it is a rebase.
    pub rebase: Option<Rebase>,
}

struct Transaction {
    session: Session,
    savepoint: Option<(Open, usize)>,
    has_sliced: bool,
    barriers: usize,
    /// Where there is one writer, the barrier commits with the rows.
    marker: Option<Marker>,
    tag: Option<String>,
    /// The records of the parts so far.
    staged: Option<Commit>,
    /// Keyless rows that were not there to be removed.
    missed: Vec<Cells>,
}

fn on_top_of(earlier: Option<Commit>, mut later: Commit) -> Commit {
    let Commit { bases, park, conflicts, .. } = earlier.unwrap_or_default();
    later.bases.splice(..0, bases);
    later.park.splice(..0, park);
    later.conflicts.splice(..0, conflicts);
    later
}

fn lost_connection() -> Fault {
    Fault::Unavailable("the connection was lost".to_owned())
}

impl SimulatedWriter {
    pub fn new(world: &Rc<World>, site: usize) -> SimulatedWriter {
        SimulatedWriter { world: world.clone(), site, open: None, known_version: 0, rebase: None }
    }

    pub fn is_in_transaction(&self) -> bool {
        self.open.is_some()
    }

    fn transaction(&mut self) -> &mut Transaction {
        self.open.as_mut().expect("a transaction is open")
    }

    fn session(&mut self) -> &mut Session {
        &mut self.transaction().session
    }

    async fn round_trip(&mut self) -> Result<(), Fault> {
        self.world.pause(4).await;
        if self.world.mishap(self.world.scenario.crashes / 2) {
            self.open = None;
            return Err(lost_connection());
        }
        Ok(())
    }

    async fn open(&mut self, tag: Option<String>) -> Result<(), Fault> {
        assert!(self.open.is_none(), "transactions do not nest");
        self.round_trip().await?;
        let session = Session::begin(&self.world, self.site).await?;
        let (savepoint, has_sliced, barriers, marker, staged, missed) = Default::default();
        self.open = Some(Transaction {
            session,
            savepoint,
            has_sliced,
            barriers,
            marker,
            tag,
            staged,
            missed,
        });
        Ok(())
    }

    /// Starts a statement on keyed rows. A database visits them in any order.
    async fn statement<'a>(
        &mut self,
        rows: impl Iterator<Item = &'a Row>,
    ) -> Result<Vec<(usize, Cells)>, Fault> {
        self.round_trip().await?;
        let mut rows: Vec<_> =
            rows.map(|row| self.world.decode(self.site, row)).enumerate().collect();
        let keys: BTreeSet<i64> = rows.iter().map(|(_, row)| row[ID]).collect();
        assert_eq!(keys.len(), rows.len(), "a statement never gets one key twice");
        self.world.random.shuffle(&mut rows);
        Ok(rows)
    }

    fn admit(&self, row: &Row) -> Result<Cells, Fault> {
        let row = self.world.decode(self.site, row);
        let is_odd = (row.iter().sum::<i64>() + self.site as i64).rem_euclid(5) == 0;
        match self.world.scenario.has_refusals && self.world.is_stormy() && is_odd {
            true => Err(Fault::Refused(format!("a check refuses {row:?}"))),
            false => Ok(row),
        }
    }

    fn noting_violations<T>(&self, result: Result<T, Fault>) -> Result<T, Fault> {
        if matches!(result, Err(Fault::Refused(_))) {
            self.world.count(Event::UniqueViolation);
        }
        result
    }

    /// An update or a delete.
    async fn overwrite(
        &mut self,
        table: TableId,
        rows: &[(&Row, Option<&Row>)],
        guard: Guard,
    ) -> Result<Vec<usize>, Fault> {
        let is_guarded = guard == Guard::WholeRow && !self.world.withholds(Sabotage::WholeRowGuard);
        let mut missed = Vec::new();
        for (index, present) in self.statement(rows.iter().map(|(present, _)| *present)).await? {
            let slot = (table, present[ID]);
            let is_locked = self.session().state().held.contains_key(&slot);
            assert!(is_locked || guard == Guard::WholeRow, "an unguarded write needs a lock");
            let is_blind = is_guarded && self.world.mishap(5);
            let matches = |row: &Cells| !is_guarded || *row == present;
            if is_blind || self.session().lock(slot, matches).await?.is_none() {
                missed.push(index);
                continue;
            }
            let wanted = rows[index].1.map(|wanted| self.admit(wanted)).transpose()?;
            let result = self.session().write(slot, wanted).await;
            self.noting_violations(result)?;
        }
        missed.sort_unstable();
        Ok(missed)
    }

    /// Loses the answer to some commits, whether they succeeded or not.
    fn answer(&self) -> Result<(), Fault> {
        if self.world.mishap(3 * self.world.scenario.crashes) {
            self.world.count(Event::UnknownOutcome);
            return Err(lost_connection());
        }
        Ok(())
    }

    fn schema(&self, table: usize) -> TableSchema {
        let column = |column: usize| ColumnSchema {
            name: COLUMNS[column].to_owned(),
            is_numeric: true,
            fill: None,
        };
        TableSchema {
            name: TableName::in_default_schema(TABLES[table]),
            ancestors: Vec::new(),
            columns: self.world.scenario.sites[self.site].column_order.map(column).into(),
            generated: Vec::new(),
            key: key_of(table),
            constraints: Vec::new(),
        }
    }
}

#[async_trait(?Send)]
impl Writer for SimulatedWriter {
    async fn load(&mut self) -> Result<Snapshot, Fault> {
        assert!(self.open.is_none(), "a snapshot is read outside a transaction");
        self.round_trip().await?;
        let store = &self.world.sites[self.site].database.borrow().store;
        match (store.version, store.bases.len()) {
            (0, _) => {}
            (_, 0) => self.world.count(Event::Rebuild),
            _ => self.world.count(Event::RebuildWithBases),
        }
        self.known_version = store.version;
        let tables = (0..TABLES.len()).map(|table| self.schema(table)).collect();
        Ok(Snapshot { tables, ..store.snapshot() })
    }

    async fn begin(&mut self) -> Result<u64, Fault> {
        self.open(None).await?;
        self.session().lock_progress().await?;
        Ok(match self.world.withholds(Sabotage::VersionCheck) {
            true => self.known_version,
            false => self.world.sites[self.site].database.borrow().store.version,
        })
    }

    async fn lock_tables(&mut self, tables: &[TableId]) -> Result<(), Fault> {
        self.round_trip().await?;
        for &table in tables {
            self.session().lock_table(table, TableLock::Exclusive).await?;
        }
        self.world.count(Event::TableLock);
        Ok(())
    }

    async fn lock(&mut self, table: TableId, rows: &[&Row]) -> Result<Vec<Option<Row>>, Fault> {
        let mut found = vec![None; rows.len()];
        for (index, row) in self.statement(rows.iter().copied()).await? {
            let row = self.session().lock((table, row[ID]), |_| true).await?;
            found[index] = row.map(|row| self.world.encode(self.site, &row));
        }
        Ok(found)
    }

    async fn insert(&mut self, table: TableId, rows: &[&Row]) -> Result<Vec<usize>, Fault> {
        let mut missed = Vec::new();
        for (index, _) in self.statement(rows.iter().copied()).await? {
            let row = self.admit(rows[index])?;
            let result = self.session().insert(table, row).await;
            if !self.noting_violations(result)? {
                missed.push(index);
            }
        }
        missed.sort_unstable();
        Ok(missed)
    }

    async fn update(
        &mut self,
        table: TableId,
        rows: &[(&Row, &Row)],
        guard: Guard,
    ) -> Result<Vec<usize>, Fault> {
        let rows: Vec<_> = rows.iter().map(|(present, wanted)| (*present, Some(*wanted))).collect();
        self.overwrite(table, &rows, guard).await
    }

    async fn delete(
        &mut self,
        table: TableId,
        rows: &[&Row],
        guard: Guard,
    ) -> Result<Vec<usize>, Fault> {
        let rows: Vec<_> = rows.iter().map(|present| (*present, None)).collect();
        self.overwrite(table, &rows, guard).await
    }

    async fn append(&mut self, table: TableId, rows: &[&Row]) -> Result<(), Fault> {
        self.round_trip().await?;
        for row in rows {
            let row = self.admit(row)?;
            self.session().insert(table, row).await?;
        }
        Ok(())
    }

    async fn remove(&mut self, table: TableId, rows: &[&Row]) -> Result<Vec<usize>, Fault> {
        self.round_trip().await?;
        self.session().lock_table(table, TableLock::Shared).await?;
        let mut missed = Vec::new();
        for (index, row) in rows.iter().enumerate() {
            let (row, session) = (self.world.decode(self.site, row), self.session());
            match session.scan(table).into_iter().find(|(_, found)| *found == row) {
                Some((slot, _)) if session.lock(slot, |found| *found == row).await?.is_some() => {
                    session.write(slot, None).await?;
                    if self.transaction().barriers > 0 && self.transaction().missed.contains(&row) {
                        self.world.count(Event::LateKeylessHit);
                    }
                }
                _ => {
                    self.world.count(Event::KeylessMiss);
                    self.transaction().missed.push(row);
                    missed.push(index);
                }
            }
        }
        Ok(missed)
    }

    async fn count(&mut self, table: TableId, rows: &[&Row]) -> Result<Vec<u64>, Fault> {
        self.round_trip().await?;
        self.session().lock_table(table, TableLock::Shared).await?;
        let present = self.session().scan(table);
        let copies = |row| present.iter().filter(|(_, found)| *found == row).count() as u64;
        Ok(rows.iter().map(|row| copies(self.world.decode(self.site, row))).collect())
    }

    async fn clear(&mut self, table: TableId) -> Result<(), Fault> {
        self.round_trip().await?;
        assert_eq!(self.session().state().tables[table], TableLock::Exclusive);
        self.world.count(Event::Clear);
        self.session().truncate(table).await
    }

    async fn savepoint(&mut self) -> Result<(), Fault> {
        self.round_trip().await?;
        let Transaction { session, savepoint, .. } = self.transaction();
        let state = (session.state().clone(), session.writes.len());
        assert!(savepoint.replace(state).is_none(), "savepoints do not nest");
        Ok(())
    }

    async fn release_savepoint(&mut self) -> Result<(), Fault> {
        self.transaction().savepoint.take().expect("a savepoint is open");
        self.round_trip().await
    }

    async fn rollback_to_savepoint(&mut self) -> Result<(), Fault> {
        let transaction = self.transaction();
        let (state, writes) = transaction.savepoint.take().expect("a savepoint is open");
        *transaction.session.state() = state;
        transaction.session.writes.truncate(writes);
        transaction.has_sliced = true;
        self.round_trip().await
    }

    async fn barrier(&mut self, marker: &Marker) -> Result<Mark, Fault> {
        self.round_trip().await?;
        let (world, site, mut marker) = (self.world.clone(), self.site, marker.clone());
        self.transaction().barriers += 1;
        if self.transaction().barriers > 1 {
            world.count(Event::SecondBarrier);
            if world.withholds(Sabotage::SecondBarrier) {
                return Ok(Mark(0));
            }
        }
        if let Marker::Barrier { announce, .. } = &mut marker
            && world.withholds(Sabotage::BarrierClock)
        {
            *announce = Clock::ZERO;
        }
        let mark = Rc::new(Cell::new(None));
        if world.scenario.sites[site].has_one_writer {
            self.transaction().marker = Some(marker);
            mark.set(Some(world.sites[site].database.borrow().log.len()));
        } else {
            // It goes by a second connection, so it may land long after its sender has crashed.
            let mark = mark.clone();
            self.world.executor.spawn(async move {
                world.pause(if world.mishap(8) { 600 } else { 4 }).await;
                mark.set(Some(world.log(site, Logged::Marker(marker), true) + 1));
            });
        }
        loop {
            match mark.get() {
                Some(_) if self.world.withholds(Sabotage::Barrier) => return Ok(Mark(0)),
                Some(position) => return Ok(Mark(position as u64)),
                None => self.world.pause(6).await,
            }
        }
    }

    async fn blocks_others(&mut self) -> Result<bool, Fault> {
        self.round_trip().await?;
        let blocks_others = self.session().blocks_others();
        if blocks_others {
            self.world.count(Event::CaptureBehind);
        }
        Ok(blocks_others)
    }

    async fn stage(&mut self, commit: Commit) -> Result<(), Fault> {
        self.round_trip().await?;
        let staged = &mut self.transaction().staged;
        *staged = Some(on_top_of(staged.take(), commit));
        Ok(())
    }

    async fn commit(&mut self, commit: Commit) -> Result<(), Fault> {
        let staged = self.transaction().staged.take();
        if staged.is_some() {
            self.world.count(Event::CommitInParts);
        }
        let mut commit = on_top_of(staged, commit);
        commit.bases.retain(|_| !self.world.withholds(Sabotage::StoredBases));
        self.round_trip().await?;
        let Transaction { mut session, savepoint, has_sliced, marker, tag, .. } =
            self.open.take().expect("a transaction is open");
        assert!(savepoint.is_none() && tag.is_none());
        self.answer()?;
        let (world, site) = (self.world.clone(), self.site);
        let observed = checks::Observed {
            writes: mem::take(&mut session.writes),
            tables: session.state().tables,
            has_sliced,
            rebase: self.rebase.take(),
        };
        let on_visible = move || checks::take_in_commit(&world, site, commit, &observed);
        session.commit(marker.map(Logged::Marker), on_visible).await;
        self.known_version += 1;
        self.answer()
    }

    async fn rollback(&mut self) -> Result<(), Fault> {
        self.world.pause(4).await;
        self.open = None;
        Ok(())
    }

    async fn begin_tagged(&mut self, tag: &str) -> Result<bool, Fault> {
        self.open(Some(tag.to_owned())).await?;
        Ok(!self.world.sites[self.site].database.borrow().store.tags.contains(tag))
    }

    async fn commit_tagged(&mut self) -> Result<(), Fault> {
        self.round_trip().await?;
        let Transaction { session, tag, .. } = self.open.take().expect("a transaction is open");
        let tags = tag.expect("it began with a tag");
        let is_first = self.world.sites[self.site].database.borrow_mut().store.tags.insert(tags);
        assert!(is_first, "a tag commits once");
        session.commit_writes(|| ()).await;
        self.answer()
    }
}
