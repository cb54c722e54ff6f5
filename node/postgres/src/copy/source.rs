//! Reads a site's tables as they were at one point of its log.
//!
//! A temporary slot gives the point and its snapshot, and goes with its connection. No lock is held
//! between two pieces, and a slow piece gives way to a TRUNCATE or an ALTER TABLE.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use tokio_postgres::Client;
use tokio_postgres::types::PgLsn;
use toklat_converge::{Fault, Snapshot};
use toklat_protocol::{LogPosition, TableName, Value};
use toklat_site::{BATCH_BYTES, Batch, BatchSink, Format, Piece, Source, Transfer};

use super::pool::Pool;
use super::{BINARY_HEADER, BINARY_TRAILER, LANES, Tables, altered, columns_named, matching};
use crate::connect::Connector;
use crate::fault::fault;
use crate::schema::{Column, Table};
use crate::sql::{self, literal, quote};
use crate::writer::records;

const FEWEST_RANGE_PAGES: u64 = 64;
const MOST_RANGE_PAGES: u64 = 4096;
/// Most pieces are read sooner than this, so waiting for them spares the copy a new attempt.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct PostgresSource {
    /// Its open transaction keeps the snapshot alive.
    anchor: Client,
    snapshot: String,
    end: LogPosition,
    tables: Tables,
    pool: Pool,
}

fn begin_in(snapshot: &str) -> String {
    format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}; \
         SET LOCAL jit = off; SET LOCAL max_parallel_workers_per_gather = 0",
        literal(snapshot)
    )
}

impl PostgresSource {
    pub async fn open(connector: &Connector) -> Result<PostgresSource, Fault> {
        let anchor = connector.connect("copy").await?;
        let process: i32 = sql::row(&anchor, "SELECT pg_backend_pid()").await?.get(0);
        let mut walsender = connector.replicate().await?;
        let create = format!(
            "CREATE_REPLICATION_SLOT toklat_copy_{process} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT"
        );
        let slot = walsender.query(&create).await?;
        let cell = |index: usize| slot.get(index).and_then(Option::as_deref);
        let (Some(Ok(end)), Some(exported)) = (cell(1).map(str::parse::<PgLsn>), cell(2)) else {
            return Err(Fault::Stopped("PostgreSQL exported no snapshot for the copy".to_owned()));
        };
        sql::run(&anchor, &begin_in(exported)).await?;
        drop(walsender);
        let snapshot = sql::row(&anchor, "SELECT pg_export_snapshot()").await?.get(0);
        let (tables, pool) = (Tables::read(&anchor).await?, Pool::new(connector));
        Ok(PostgresSource { anchor, snapshot, end: LogPosition(end.into()), tables, pool })
    }

    /// Runs `work` in the snapshot. A table that has been truncated or rewritten since has another
    /// file, in which the snapshot would see nothing.
    async fn on_table<T>(
        &self,
        table: &Table,
        work: impl AsyncFnOnce(&Client) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let (name, oid) = (table.relation.sql(), table.relation.oid);
        let begin =
            format!("{}; LOCK TABLE ONLY {name} IN ACCESS SHARE MODE", begin_in(&self.snapshot));
        let is_same = format!(
            "SELECT relfilenode = pg_relation_filenode({}) FROM pg_class WHERE oid = {oid}",
            literal(&name)
        );
        let in_transaction = async |client: &Client| {
            sql::run(client, &begin).await?;
            if sql::row(client, &is_same).await?.get::<_, Option<bool>>(0) != Some(true) {
                return Err(altered(&table.relation.name));
            }
            let done = work(client).await?;
            sql::run(client, "COMMIT").await.map(|()| done)
        };
        tokio::select! {
            done = self.pool.with(in_transaction) => done,
            Err(fault) = self.give_way(table) => Err(fault),
        }
    }

    /// Fails once someone waits to have the table alone, since all its users queue behind them.
    async fn give_way(&self, table: &Table) -> Result<Infallible, Fault> {
        let is_awaited = format!(
            "SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND mode = 'AccessExclusiveLock'
                AND relation = {}
                AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))",
            table.relation.oid
        );
        loop {
            tokio::time::sleep(LOCK_PATIENCE).await;
            if sql::row(&self.anchor, &is_awaited).await?.get(0) {
                return Err(altered(&table.relation.name));
            }
        }
    }
}

#[async_trait(?Send)]
impl Source for PostgresSource {
    fn end(&self) -> LogPosition {
        self.end
    }

    fn lanes(&self) -> usize {
        LANES
    }

    async fn records(&self) -> Result<Snapshot, Fault> {
        records::read(&self.anchor).await
    }

    async fn split(&self, table: &TableName) -> Result<(Vec<Piece<'static>>, u64), Fault> {
        let table = self.tables.get(table)?;
        // The first pages stand in for statistics that were never gathered.
        let measure = format!(
            "SELECT pages, (pages * CASE WHEN reltuples > 0 AND relpages > 0 THEN reltuples / relpages
                ELSE (SELECT count(*) FROM ONLY {} WHERE ctid < '({FEWEST_RANGE_PAGES},0)')::float8
                    / greatest(1, least(pages, {FEWEST_RANGE_PAGES})) END)::int8
            FROM pg_class, LATERAL (SELECT pg_relation_size(oid)
                / current_setting('block_size')::int8 AS pages) size WHERE oid = {}",
            table.relation.sql(),
            table.relation.oid
        );
        let row = self.on_table(table, async |client| sql::row(client, &measure).await).await?;
        let [pages, rows] = [0, 1].map(|index: usize| row.get::<_, i64>(index).cast_unsigned());
        let step = (pages / (2 * LANES as u64)).clamp(FEWEST_RANGE_PAGES, MOST_RANGE_PAGES);
        let range = |start| Piece::Range { start, end: Some(start + step).filter(|e| *e < pages) };
        Ok(((0..pages.max(1)).step_by(step as usize).map(range).collect(), rows))
    }

    async fn read(
        &self,
        transfer: &Transfer,
        piece: Piece<'_>,
        sink: &dyn BatchSink,
    ) -> Result<(), Fault> {
        let table = self.tables.get(&transfer.table)?;
        let columns = columns_named(table, &transfer.columns)?;
        let condition = match piece {
            Piece::Range { start, end: None } => format!("ctid >= '({start},0)'"),
            Piece::Range { start, end: Some(end) } => {
                format!("ctid >= '({start},0)' AND ctid < '({end},0)'")
            }
            Piece::Matching(matching) => matching::condition(table, matching)?,
        };
        let copy = format!(
            "COPY (SELECT {} FROM ONLY {} t WHERE {condition}) TO STDOUT {}",
            sql::list(transfer.columns.iter().map(|name| quote(name))),
            table.relation.sql(),
            if transfer.format == Format::Binary { "(FORMAT binary)" } else { "" }
        );
        let read = async |client: &Client| {
            if matches!(piece, Piece::Range { .. }) {
                sql::run(client, "SET LOCAL enable_seqscan = off").await?;
            }
            pass_on(client, &copy, transfer.format, &columns, sink).await
        };
        self.on_table(table, read).await
    }
}

/// The server sends each row as one message.
async fn pass_on(
    client: &Client,
    copy: &str,
    format: Format,
    columns: &[&Column],
    sink: &dyn BatchSink,
) -> Result<(), Fault> {
    let mut messages = pin!(client.copy_out(copy).await.map_err(fault)?);
    let (mut bytes, mut rows, mut is_first) = (Vec::new(), 0, true);
    let mut field = Vec::new();
    while let Some(message) = messages.try_next().await.map_err(fault)? {
        match format {
            Format::Values => encode_line(&message, columns, &mut field, &mut bytes)?,
            Format::Text => bytes.extend_from_slice(&message),
            Format::Binary => {
                let header = if std::mem::take(&mut is_first) { BINARY_HEADER } else { b"" };
                let row = message.strip_prefix(header).ok_or_else(|| {
                    Fault::Stopped("PostgreSQL's binary COPY has an unknown header".to_owned())
                })?;
                if row == BINARY_TRAILER {
                    continue;
                }
                bytes.extend_from_slice(row);
            }
        }
        rows += 1;
        if bytes.len() >= BATCH_BYTES {
            let full = std::mem::replace(&mut bytes, Vec::with_capacity(BATCH_BYTES * 9 / 8));
            sink.put(Batch { rows: std::mem::take(&mut rows), bytes: full.into() }).await?;
        }
    }
    if rows > 0 {
        sink.put(Batch { rows, bytes: bytes.into() }).await?;
    }
    Ok(())
}

/// From a line of COPY's text format to values. `field` is scratch space.
fn encode_line(
    line: &[u8],
    columns: &[&Column],
    field: &mut Vec<u8>,
    out: &mut Vec<u8>,
) -> Result<(), Fault> {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    for (escaped, column) in line.split(|byte| *byte == b'\t').zip(columns) {
        if escaped == b"\\N" {
            Value::Null.encode(out);
            continue;
        }
        field.clear();
        let mut bytes = escaped.iter().copied();
        while let Some(byte) = bytes.next() {
            field.push(match byte {
                b'\\' => match bytes.next().unwrap_or(byte) {
                    b'b' => 8,
                    b't' => b'\t',
                    b'n' => b'\n',
                    b'v' => 11,
                    b'f' => 12,
                    b'r' => b'\r',
                    itself => itself,
                },
                plain => plain,
            });
        }
        column.kind.encode(field, out)?;
    }
    Ok(())
}
