//! Apply's transaction.

mod barrier;
pub(crate) mod encode;
pub(crate) mod fit;
mod link;
pub(crate) mod records;
mod sets;
mod signatures;
mod target;

use std::cell::RefCell;
use std::collections::HashSet;

use async_trait::async_trait;
use futures_util::future::try_join_all;
use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use toklat_converge::{Commit, Fault, Guard, Mark, Snapshot, TableId, Writer};
use toklat_protocol::{Marker, Row};
use toklat_site::SiteName;

use self::barrier::{Awaited, Barriers};
use self::link::{Link, SHORT_WAITS};
use self::records::{RAISE_VERSION, Records};
use self::sets::{Item, MANY_ROWS, Sets, items};
use self::signatures::Signatures;
use self::target::{Action, Target};
use crate::connect::Connector;
use crate::fault::fault;
use crate::session::lost_row;
use crate::setup::{Installation, catalogs};
use crate::{schema, sql};

pub(crate) struct PostgresWriter {
    link: Link,
    records: Records,
    barriers: Barriers,
    origin: Option<String>,
    has_origin: bool,
    /// Whether to set the origin up before the next transaction.
    wants_origin: bool,
    is_open: bool,
    targets: Vec<Target>,
    /// Of the barriers' connection.
    signatures: Signatures,
    /// The tables that this transaction has used without knowing them to be unaltered.
    unchecked: HashSet<TableId>,
    /// Those that were found unaltered since anyone else last wrote to the server.
    unaltered: HashSet<TableId>,
    suspects: RefCell<HashSet<u32>>,
}

impl PostgresWriter {
    pub async fn open(connector: &Connector, name: &SiteName) -> Result<PostgresWriter, Fault> {
        let main = async {
            let client = connector.connect("apply").await?;
            let origin = Installation::of(&client, name).await?.origin;
            Ok::<_, Fault>((origin, Records::prepare(&client).await?, Link::new(client).await?))
        };
        let second = async {
            let client = connector.connect("barrier").await?;
            Installation::of(&client, name).await?;
            Ok((Signatures::prepare(&client).await?, Barriers::new(client).await?))
        };
        let ((origin, records, link), (signatures, barriers)) =
            tokio::try_join!(biased; main, second)?;
        Ok(PostgresWriter {
            records,
            link,
            barriers,
            origin,
            has_origin: false,
            wants_origin: true,
            is_open: false,
            targets: Vec::new(),
            signatures,
            unchecked: HashSet::new(),
            unaltered: HashSet::new(),
            suspects: RefCell::default(),
        })
    }

    /// The origin only saves capture work, so apply goes on without one that is busy or gone.
    async fn take_origin(&mut self) -> Result<(), Fault> {
        let is_due = std::mem::take(&mut self.wants_origin) && !self.has_origin;
        let Some(origin) = self.origin.as_ref().filter(|_| is_due) else { return Ok(()) };
        let setup = format!("SELECT pg_replication_origin_session_setup({})", sql::literal(origin));
        match self.link.client.batch_execute(&setup).await {
            Ok(()) => self.has_origin = true,
            Err(error) if error.code().is_none() => return Err(fault(error)),
            Err(error) => tracing::debug!(error = %fault(error), "applying without an origin"),
        }
        Ok(())
    }

    fn note_new_transaction(&mut self) {
        self.is_open = true;
        self.unchecked.clear();
        self.link.note_new_transaction();
    }

    fn target(&self, table: TableId) -> Result<&Target, Fault> {
        let unknown = || Fault::Stopped(format!("apply has not loaded a table number {table}"));
        self.targets.get(table).ok_or_else(unknown)
    }

    /// Runs `work` on a table. For many rows it is pinned first: a COPY must not fail before it has
    /// begun. For a few, that would cost more than the work, and it is checked afterwards.
    async fn on_table<T>(
        &mut self,
        table: TableId,
        rows: usize,
        work: impl AsyncFnOnce(&Sets<'_>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        if rows < MANY_ROWS {
            self.unchecked.insert(table);
        }
        let target = self.target(table)?;
        let pinned_work = async {
            let is_large = rows >= MANY_ROWS && self.link.pin(target).await?;
            work(&Sets { link: &self.link, target, is_large, suspects: &self.suspects }).await
        };
        let result = pinned_work.await;
        if let Err(Fault::Refused(_) | Fault::Stopped(_)) = result {
            self.check_unaltered(table).await?;
        }
        result.map_err(|fault| of_table(target, fault))
    }

    /// On the other connection, since the transaction may have failed.
    async fn check_unaltered(&self, table: TableId) -> Result<(), Fault> {
        let target = self.target(table)?;
        let checked = self.signatures.check(&self.barriers.client, target).await;
        checked.map(drop).map_err(|fault| of_table(target, fault))
    }

    /// The statements' own locks keep these tables as they are until the transaction ends.
    async fn check_tables(&mut self) -> Result<(), Fault> {
        try_join_all(self.unchecked.iter().map(|table| self.check_unaltered(*table))).await?;
        self.unaltered.extend(self.unchecked.drain());
        Ok(())
    }

    /// Returns the version from before, and the transaction's id.
    async fn lock_progress(&self, statements: &str) -> Result<(u64, i64), Fault> {
        let messages = self.link.client.simple_query(statements).await.map_err(fault)?;
        let numbers = messages.iter().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => row.get(0)?.parse().ok().zip(row.get(1)?.parse().ok()),
            _ => None,
        });
        numbers.ok_or_else(|| lost_row("progress"))
    }
}

fn of_table(target: &Target, fault: Fault) -> Fault {
    let name = &target.table.relation.name;
    match fault {
        Fault::Refused(problem) => Fault::Refused(format!("table {name}: {problem}")),
        Fault::Stopped(problem) => Fault::Stopped(format!("table {name}: {problem}")),
        fault => fault,
    }
}

fn singles<'a>(rows: &[&'a Row]) -> Vec<Item<'a>> {
    items(rows.iter().map(|row| (*row, *row)))
}

fn sorted(mut missed: Vec<usize>) -> Vec<usize> {
    missed.sort_unstable();
    missed
}

#[async_trait(?Send)]
impl Writer for PostgresWriter {
    async fn load(&mut self) -> Result<Snapshot, Fault> {
        let client = &self.link.client;
        let (mut snapshot, mut tables) = sql::in_snapshot(client, async {
            let mut catalogs = catalogs(client).await?;
            let newest = catalogs.pop().unwrap_or_default();
            let mut relations = schema::relations(client).await?;
            relations.retain(|relation| match newest.tables.contains_key(&relation.name) {
                // Until a table is published, the local writes that apply must respect go unseen.
                true => relation.is_published,
                false => catalogs.iter().any(|older| older.tables.contains_key(&relation.name)),
            });
            Ok((records::read(client).await?, schema::describe(client, relations).await?))
        })
        .await?;
        tables.retain(|table| table.unusable_key_column().is_none());
        snapshot.tables = schema::schemas(client, &tables).await?;
        self.targets = tables.into_iter().map(Target::new).collect();
        self.link.forget_statements();
        self.unaltered.clear();
        self.wants_origin = true;
        Ok(snapshot)
    }

    async fn begin(&mut self) -> Result<u64, Fault> {
        self.take_origin().await?;
        self.note_new_transaction();
        let (version, id) = match self.lock_progress(&format!("BEGIN; {RAISE_VERSION}")).await {
            // Only another applier can hold this row, and no application waits for us yet.
            Err(Fault::Contention) => {
                let patiently = format!(
                    "ROLLBACK; BEGIN; SET LOCAL lock_timeout = '5s'; {RAISE_VERSION}; \
                     SET LOCAL {SHORT_WAITS}"
                );
                self.lock_progress(&patiently).await?
            }
            result => result?,
        };
        self.barriers.note_transaction(id);
        Ok(version)
    }

    async fn lock_tables(&mut self, tables: &[TableId]) -> Result<(), Fault> {
        if tables.is_empty() {
            return Ok(());
        }
        let name = |id: &TableId| Ok(format!("ONLY {}", self.target(*id)?.table.relation.sql()));
        let names: Vec<String> = tables.iter().map(name).collect::<Result<_, Fault>>()?;
        // `lock_timeout` would count each table apart.
        let lock = format!(
            "SET LOCAL lock_timeout = 0; SET LOCAL statement_timeout = '200ms'; \
             LOCK TABLE {} IN EXCLUSIVE MODE; \
             SET LOCAL statement_timeout = 0; SET LOCAL {SHORT_WAITS}",
            sql::list(names)
        );
        self.link.client.batch_execute(&lock).await.map_err(|error| match error.code() {
            Some(&SqlState::QUERY_CANCELED) => Fault::Contention,
            _ => fault(error),
        })?;
        self.link.note_table_locks();
        self.unchecked.extend(tables);
        Ok(())
    }

    async fn lock(&mut self, table: TableId, rows: &[&Row]) -> Result<Vec<Option<Row>>, Fault> {
        self.on_table(table, 0, async |sets| sets.lock(&singles(rows)).await).await
    }

    async fn insert(&mut self, table: TableId, rows: &[&Row]) -> Result<Vec<usize>, Fault> {
        let insert = async |sets: &Sets<'_>| sets.add(&Action::Insert, &singles(rows)).await;
        self.on_table(table, rows.len(), insert).await.map(sorted)
    }

    async fn update(
        &mut self,
        table: TableId,
        rows: &[(&Row, &Row)],
        guard: Guard,
    ) -> Result<Vec<usize>, Fault> {
        let (mut items, is_guarded) = (items(rows.iter().copied()), guard == Guard::WholeRow);
        sets::sort_by_key(self.target(table)?, &mut items);
        self.on_table(table, rows.len(), async |sets| sets.update(&items, is_guarded).await)
            .await
            .map(sorted)
    }

    async fn delete(
        &mut self,
        table: TableId,
        rows: &[&Row],
        guard: Guard,
    ) -> Result<Vec<usize>, Fault> {
        let action = Action::Delete { is_guarded: guard == Guard::WholeRow };
        let mut items = singles(rows);
        sets::sort_by_key(self.target(table)?, &mut items);
        let delete = async |sets: &Sets<'_>| sets.write(&action, &items).await;
        self.on_table(table, rows.len(), delete).await.map(sorted)
    }

    async fn append(&mut self, table: TableId, rows: &[&Row]) -> Result<(), Fault> {
        let append = async |sets: &Sets<'_>| sets.add(&Action::Append, &singles(rows)).await;
        self.on_table(table, rows.len(), append).await.map(drop)
    }

    async fn remove(&mut self, table: TableId, rows: &[&Row]) -> Result<Vec<usize>, Fault> {
        self.on_table(table, 0, async |sets| sets.remove(&singles(rows)).await).await.map(sorted)
    }

    async fn count(&mut self, table: TableId, rows: &[&Row]) -> Result<Vec<u64>, Fault> {
        self.on_table(table, 0, async |sets| sets.count(&singles(rows)).await).await
    }

    async fn clear(&mut self, table: TableId) -> Result<(), Fault> {
        self.on_table(table, 0, async |sets| sets.clear().await).await
    }

    async fn savepoint(&mut self) -> Result<(), Fault> {
        self.link.note_slice(true);
        self.link.run("SAVEPOINT slice").await
    }

    async fn release_savepoint(&mut self) -> Result<(), Fault> {
        self.link.note_slice(false);
        self.link.run("RELEASE slice").await
    }

    async fn rollback_to_savepoint(&mut self) -> Result<(), Fault> {
        self.link.note_slice(false);
        self.link.run("ROLLBACK TO slice; RELEASE slice").await
    }

    async fn barrier(&mut self, marker: &Marker) -> Result<Mark, Fault> {
        self.barriers.note_savepoints(self.link.take_savepoint_ids());
        let awaited = self.barriers.put(marker).await;
        if !matches!(awaited, Ok(Awaited::Earlier(_))) {
            self.unaltered.clear();
        }
        let (Awaited::This(mark) | Awaited::Earlier(mark)) = awaited?;
        self.unchecked.retain(|table| !self.unaltered.contains(table));
        self.check_tables().await?;
        Ok(mark)
    }

    async fn blocks_others(&mut self) -> Result<bool, Fault> {
        self.link.blocks_others().await
    }

    async fn stage(&mut self, commit: Commit) -> Result<(), Fault> {
        self.records.write_then(&self.link.client, &commit, "").await
    }

    async fn commit(&mut self, commit: Commit) -> Result<(), Fault> {
        self.check_tables().await?;
        self.records.write_then(&self.link.client, &commit, "COMMIT").await?;
        self.is_open = false;
        Ok(())
    }

    async fn flush(&mut self) -> Result<Mark, Fault> {
        self.barriers.flush().await
    }

    async fn rollback(&mut self) -> Result<(), Fault> {
        if self.is_open {
            self.link.run("ROLLBACK").await?;
            self.is_open = false;
        }
        Ok(())
    }

    async fn begin_tagged(&mut self, tag: &str) -> Result<bool, Fault> {
        if self.has_origin {
            self.link.run("SELECT pg_replication_origin_session_reset()").await?;
            (self.has_origin, self.wants_origin) = (false, true);
        }
        self.note_new_transaction();
        self.link.run("BEGIN").await?;
        let insert = "INSERT INTO toklat.tagged (tag) VALUES ($1) ON CONFLICT DO NOTHING";
        let inserted = self.link.client.execute_typed(insert, &[(&tag, Type::TEXT)]).await;
        Ok(inserted.map_err(fault)? == 1)
    }

    async fn commit_tagged(&mut self) -> Result<(), Fault> {
        self.check_tables().await?;
        // After an error, COMMIT alone would roll back and report success.
        self.link.run("SELECT; COMMIT").await?;
        self.is_open = false;
        Ok(())
    }
}
