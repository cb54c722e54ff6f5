//! Apply's connection. SQLite has one writer at a time, so its transaction locks everything.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use rusqlite::params;
use toklat_converge::{Commit, Fault, Guard, Mark, Snapshot, TableId, Writer};
use toklat_protocol::{Marker, Row};

use crate::changes::{self, TAG, TAG_END};
use crate::database::{Connection, Database};
use crate::failure::{Failure, Result, stopped};
use crate::layout::{self, NOW_AS_CLOCK};
use crate::rows::Rows;
use crate::schema::Schema;
use crate::session::queued_errors;
use crate::setup;
use crate::table::Table;
use crate::triggers::{Triggers, shape_of};

/// Nothing is locked during this wait, so it delays nobody else.
const BEGIN_PATIENCE: Duration = Duration::from_millis(250);
const LONGEST_REST: Duration = Duration::from_millis(100);

pub(crate) struct SqliteWriter {
    database: Arc<Database>,
    connection: Connection,
    tables: Vec<Rows>,
    /// The schema at which `tables` were last found right.
    schema_version: u64,
    /// The progress row's version, as last loaded or committed.
    version: u64,
    /// The last change that was committed before this transaction.
    mark: Mark,
    locked_at: Option<Instant>,
    rests_until: Instant,
}

impl SqliteWriter {
    pub fn open(database: Arc<Database>) -> Result<SqliteWriter> {
        let (connection, _) = layout::connect(&database)?;
        connection.execute_batch("PRAGMA cache_size = -32768")?;
        Ok(SqliteWriter {
            database,
            connection,
            tables: Vec::new(),
            schema_version: 0,
            version: 0,
            mark: Mark::default(),
            locked_at: None,
            rests_until: Instant::now(),
        })
    }

    fn snapshot(&mut self) -> Result<Snapshot> {
        self.database.check_file()?;
        // Values applied to a column that the triggers lack would later be taken for local ones.
        setup::prepare(&self.database, &self.connection, None)?;
        let (tables, schema_version, snapshot) = self.connection.read(|connection| {
            if !setup::statements(&self.database, connection, None)?.is_empty() {
                return Err(Failure(Fault::Contention));
            }
            let schema = self.database.schema(connection)?;
            let tables = setup::tables_of(&layout::all_catalogs_merged(connection)?, &schema);
            let described = tables.iter().map(|table| table.describe()).collect();
            let snapshot = Snapshot { tables: described, ..records(connection)? };
            let tables = tables.into_iter().cloned().map(Rows::new).collect();
            Ok((tables, schema_version(connection)?, snapshot))
        })?;
        (self.tables, self.schema_version, self.version) =
            (tables, schema_version, snapshot.version);
        Ok(snapshot)
    }

    fn take_lock(&mut self) -> Result<()> {
        let rest = self.rests_until.saturating_duration_since(Instant::now());
        if !rest.is_zero() {
            std::thread::sleep(rest);
        }
        self.database.check_file()?;
        self.connection.begin_writing(BEGIN_PATIENCE)?;
        self.locked_at = Some(Instant::now());
        self.mark = Mark(changes::last_number(&self.connection)?);
        self.connection.run("DELETE FROM _toklat_displaced WHERE 1", []).map(drop)
    }

    /// Applications only poll for the lock, so it has to stay free for a part of the time.
    fn unlocked(&mut self) {
        if let Some(since) = self.locked_at.take() {
            self.rests_until = Instant::now() + LONGEST_REST.min(since.elapsed() / 4);
            self.database.news.notify_one();
        }
    }

    fn check_schema(&mut self) -> Result<()> {
        let version = schema_version(&self.connection)?;
        if version != self.schema_version {
            let schema = self.database.schema(&self.connection)?;
            for Rows { table, .. } in &self.tables {
                if let Some(difference) = difference(table, &schema) {
                    return Err(stopped(format!(
                        "table {} was altered: {difference}; apply goes on once it has read the \
                         schema again",
                        table.name
                    )));
                }
            }
            self.schema_version = version;
        }
        Ok(())
    }

    /// Triggers of the TEMP schema fire even where all others are switched off.
    fn capture_own_writes(&self, tag: &str) -> Result<()> {
        let schema = self.database.schema(&self.connection)?;
        for Rows { table, .. } in &self.tables {
            let shape = schema.triggers_on(&table.name).iter().find_map(|t| shape_of(&t.name));
            let shape = shape.ok_or_else(|| {
                stopped(format!("table {} has lost its triggers; try again", table.name))
            })?;
            for trigger in (Triggers { table, shape }).temporary() {
                let sql = format!("CREATE TEMP TRIGGER {} {}", trigger.name, trigger.definition);
                self.connection.execute_batch(&sql)?;
            }
        }
        self.connection.run(&changes::signal(TAG, "?1"), [tag]).map(drop)
    }

    fn end_own_writes(&self) -> Result<()> {
        let listing = "SELECT name FROM sqlite_temp_master WHERE type = 'trigger'";
        for name in self.connection.list(listing, [], |row| Ok(row.get::<_, String>(0)?))? {
            self.connection.execute_batch(&format!("DROP TRIGGER temp.{name}"))?;
        }
        self.connection.run(&changes::signal(TAG_END, "NULL"), []).map(drop)
    }

    fn store(&self, commit: &Commit) -> Result<()> {
        let connection = &self.connection;
        connection.run("UPDATE _toklat_progress SET progress = ?1", [&commit.progress])?;
        for (id, base) in &commit.bases {
            match base {
                Some(base) => connection
                    .run("REPLACE INTO _toklat_bases VALUES (?1, ?2)", params![id, base])?,
                None => connection.run("DELETE FROM _toklat_bases WHERE id = ?1", [id])?,
            };
        }
        for stamp in &commit.unpark {
            let stamp = [stamp.clock.0, stamp.origin.0].map(u64::cast_signed);
            connection.run("DELETE FROM _toklat_errors WHERE clock = ?1 AND origin = ?2", stamp)?;
        }
        let park = format!(
            "INSERT INTO _toklat_errors VALUES (?1, ?2, ?3, {NOW_AS_CLOCK}, ?4, ?5, ?6)
             ON CONFLICT DO UPDATE SET origin_name = ?3, changes = ?4, error = ?5, packed = ?6"
        );
        for row in &commit.park {
            let [clock, origin, changes] =
                [row.stamp.clock.0, row.stamp.origin.0, row.changes].map(u64::cast_signed);
            connection.run(
                &park,
                params![clock, origin, row.origin_name, changes, row.error, row.packed],
            )?;
        }
        let log =
            format!("INSERT INTO _toklat_conflicts VALUES (NULL, {NOW_AS_CLOCK}, ?1, ?2, ?3)");
        for conflict in &commit.conflicts {
            let json = serde_json::to_string(conflict)?;
            connection.run(&log, [&conflict.table, conflict.kind.name(), &json])?;
        }
        Ok(())
    }

    fn run(&self, sql: &str) -> Result<(), Fault> {
        Ok(self.connection.run(sql, []).map(drop)?)
    }
}

/// All of a snapshot but its tables. Call it inside a transaction.
pub(crate) fn records(connection: &Connection) -> Result<Snapshot> {
    let progress = "SELECT progress FROM _toklat_progress";
    Ok(Snapshot {
        tables: Vec::new(),
        version: progress_version(connection)?,
        progress: connection.query_row(progress, [], |row| row.get(0))?,
        bases: connection.list("SELECT id, base FROM _toklat_bases", [], |r| Ok(r.try_into()?))?,
        parked: queued_errors(connection, None, true)?.into_iter().map(|e| e.row).collect(),
    })
}

fn progress_version(connection: &Connection) -> Result<u64> {
    connection.number("SELECT version FROM _toklat_progress", [])
}

fn schema_version(connection: &Connection) -> Result<u64> {
    connection.number("PRAGMA schema_version", [])
}

/// What keeps statements that were made for `table` from being right under `schema`.
fn difference(table: &Table, schema: &Schema) -> Option<String> {
    let Some(now) = schema.table(&table.name) else { return Some("it is gone".to_owned()) };
    let only_in = |a: &Table, b: &Table| {
        let is_alike =
            |name: &str, affinity| b.column(name).is_some_and(|c| c.affinity == affinity);
        a.columns.iter().find(|c| !is_alike(&c.name, c.affinity)).map(|c| c.name.clone())
    };
    let has_new_key = table.key_columns() != now.key_columns() || table.rowid != now.rowid;
    (only_in(table, now).map(|name| format!("column \"{name}\" is gone or has another type")))
        .or_else(|| only_in(now, table).map(|name| format!("column \"{name}\" is new")))
        .or_else(|| has_new_key.then(|| "it has another key".to_owned()))
}

#[async_trait(?Send)]
impl Writer for SqliteWriter {
    async fn load(&mut self) -> Result<Snapshot, Fault> {
        Ok(self.snapshot()?)
    }

    async fn begin(&mut self) -> Result<u64, Fault> {
        self.take_lock()?;
        let version = progress_version(&self.connection)?;
        // At another version the caller loads again anyway.
        if version == self.version {
            self.check_schema()?;
        }
        self.run("UPDATE _toklat_progress SET version = version + 1")?;
        Ok(version)
    }

    async fn lock_tables(&mut self, _tables: &[TableId]) -> Result<(), Fault> {
        Ok(())
    }

    async fn lock(&mut self, table: TableId, rows: &[&Row]) -> Result<Vec<Option<Row>>, Fault> {
        Ok(self.tables[table].find(&self.connection, rows)?)
    }

    async fn insert(&mut self, table: TableId, rows: &[&Row]) -> Result<Vec<usize>, Fault> {
        Ok(self.tables[table].insert(&self.connection, rows)?)
    }

    async fn update(
        &mut self,
        table: TableId,
        rows: &[(&Row, &Row)],
        guard: Guard,
    ) -> Result<Vec<usize>, Fault> {
        Ok(self.tables[table].update(&self.connection, rows, guard)?)
    }

    async fn delete(
        &mut self,
        table: TableId,
        rows: &[&Row],
        guard: Guard,
    ) -> Result<Vec<usize>, Fault> {
        Ok(self.tables[table].delete(&self.connection, rows, guard)?)
    }

    /// A row without a key cannot be missed.
    async fn append(&mut self, table: TableId, rows: &[&Row]) -> Result<(), Fault> {
        self.insert(table, rows).await.map(drop)
    }

    async fn remove(&mut self, table: TableId, rows: &[&Row]) -> Result<Vec<usize>, Fault> {
        Ok(self.tables[table].remove(&self.connection, rows)?)
    }

    async fn count(&mut self, table: TableId, rows: &[&Row]) -> Result<Vec<u64>, Fault> {
        Ok(self.tables[table].count(&self.connection, rows)?)
    }

    async fn clear(&mut self, table: TableId) -> Result<(), Fault> {
        Ok(self.tables[table].clear(&self.connection)?)
    }

    async fn savepoint(&mut self) -> Result<(), Fault> {
        self.run("SAVEPOINT slice")
    }

    async fn release_savepoint(&mut self) -> Result<(), Fault> {
        self.run("RELEASE slice")
    }

    async fn rollback_to_savepoint(&mut self) -> Result<(), Fault> {
        self.run("ROLLBACK TO slice")?;
        self.run("RELEASE slice")
    }

    async fn barrier(&mut self, marker: &Marker) -> Result<Mark, Fault> {
        changes::log_marker(&self.connection, marker)?;
        self.database.news.notify_one();
        Ok(self.mark)
    }

    async fn blocks_others(&mut self) -> Result<bool, Fault> {
        Ok(true)
    }

    async fn stage(&mut self, commit: Commit) -> Result<(), Fault> {
        Ok(self.store(&commit)?)
    }

    async fn commit(&mut self, commit: Commit) -> Result<(), Fault> {
        self.store(&commit)?;
        self.version = progress_version(&self.connection)?;
        self.connection.commit()?;
        self.unlocked();
        Ok(())
    }

    async fn rollback(&mut self) -> Result<(), Fault> {
        self.connection.rollback()?;
        self.unlocked();
        Ok(())
    }

    async fn begin_tagged(&mut self, tag: &str) -> Result<bool, Fault> {
        self.take_lock()?;
        self.check_schema()?;
        let is_new =
            self.connection.run("INSERT OR IGNORE INTO _toklat_tags VALUES (?1)", [tag])? > 0;
        if is_new {
            self.capture_own_writes(tag)?;
        }
        Ok(is_new)
    }

    async fn commit_tagged(&mut self) -> Result<(), Fault> {
        self.end_own_writes()?;
        self.connection.commit()?;
        self.unlocked();
        Ok(())
    }
}
