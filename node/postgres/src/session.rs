//! Markers, the conflict log and the error queue, outside apply's transaction.

use async_trait::async_trait;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Row, Statement};
use toklat_converge::{Fault, Mark, ParkedRow};
use toklat_protocol::{Clock, Marker, Origin, Stamp, Stored};
use toklat_site::{ConflictQuery, LoggedConflict, QueuedError, Session, SiteName};

use crate::connect::Connector;
use crate::fault::fault;
use crate::setup::{Installation, seal};
use crate::sql;

pub(crate) const RAISE_MARKER: &str =
    "UPDATE toklat.marker SET number = number + 1, body = $1 WHERE id = 1 RETURNING number";

pub(crate) struct PostgresSession {
    client: Client,
    raise_marker: Statement,
}

impl PostgresSession {
    pub async fn open(
        connector: &Connector,
        name: &SiteName,
        purpose: &str,
    ) -> Result<PostgresSession, Fault> {
        let client = connector.connect(purpose).await?;
        Installation::of(&client, name).await?;
        let raise_marker = client.prepare(RAISE_MARKER).await.map_err(fault)?;
        Ok(PostgresSession { client, raise_marker })
    }

    pub async fn put_marker(&self, marker: Option<&Marker>) -> Result<Mark, Fault> {
        let body = marker.map(Stored::to_bytes);
        let row = self.client.query_opt(&self.raise_marker, &[&body]).await.map_err(fault)?;
        let row = row.ok_or_else(|| lost_row("marker"))?;
        Ok(Mark(row.get::<_, i64>(0).cast_unsigned()))
    }
}

pub(crate) fn lost_row(table: &str) -> Fault {
    Fault::Stopped(format!(
        "the row of toklat.{table} was deleted; restore it, or run `toklat uninstall` and set the \
         site up again"
    ))
}

fn microseconds(column: &str) -> String {
    format!("(extract(epoch FROM {column}) * 1000000)::int8")
}

/// Reads entries of the error queue in stamp order. `packed` is the SQL for that field.
pub(crate) async fn queued_errors(
    client: &Client,
    packed: &str,
    condition: &str,
) -> Result<Vec<QueuedError>, Fault> {
    let query = format!(
        "SELECT clock, origin, changes, {}, origin_name, error, {packed} FROM toklat.errors \
         WHERE {condition}",
        microseconds("parked_at")
    );
    let entry = |row: Row| {
        let number = |index: usize| row.get::<_, i64>(index).cast_unsigned();
        QueuedError {
            parked_at: Clock(number(3)),
            row: ParkedRow {
                stamp: Stamp { clock: Clock(number(0)), origin: Origin(number(1)) },
                changes: number(2),
                origin_name: row.get(4),
                error: row.get(5),
                packed: row.get(6),
            },
        }
    };
    let mut entries: Vec<_> = sql::rows(client, &query).await?.into_iter().map(entry).collect();
    entries.sort_by_key(|entry| entry.row.stamp);
    Ok(entries)
}

#[async_trait(?Send)]
impl Session for PostgresSession {
    async fn heartbeat(&mut self, announce: Clock) -> Result<(), Fault> {
        self.put_marker(Some(&Marker::Heartbeat { announce })).await.map(drop)
    }

    async fn mark(&mut self) -> Result<Mark, Fault> {
        // Capture would pass the mark without having seen a table that is no longer published.
        seal::enforce(&self.client).await?;
        self.put_marker(None).await
    }

    async fn conflicts(&mut self, query: &ConflictQuery) -> Result<Vec<LoggedConflict>, Fault> {
        let select = format!(
            "SELECT id, {}, conflict::text FROM toklat.conflicts \
             WHERE ($1 IS NULL OR id = $1) AND ($2 IS NULL OR table_name = $2) \
             ORDER BY id DESC LIMIT $3",
            microseconds("logged_at")
        );
        let id = query.id.map(u64::cast_signed);
        let limit = i64::try_from(query.limit).unwrap_or(i64::MAX);
        let parameters =
            [(&id as _, Type::INT8), (&query.table as _, Type::TEXT), (&limit as _, Type::INT8)];
        let entry = |row: Row| {
            let id = row.get::<_, i64>(0).cast_unsigned();
            let conflict = serde_json::from_str(row.get(2)).map_err(|error| {
                Fault::Stopped(format!("entry {id} of toklat.conflicts cannot be read: {error}"))
            })?;
            Ok(LoggedConflict {
                id,
                logged_at: Clock(row.get::<_, i64>(1).cast_unsigned()),
                conflict,
            })
        };
        let rows = self.client.query_typed(&select, &parameters).await.map_err(fault)?;
        rows.into_iter().map(entry).collect()
    }

    async fn purge_conflicts(&mut self, logged_before: Clock) -> Result<u64, Fault> {
        // Up to here, which is in the year 2255, the multiplication is exact.
        let before = logged_before.0.min(1 << 53).cast_signed();
        let delete = "DELETE FROM toklat.conflicts \
             WHERE logged_at < timestamptz 'epoch' + $1 * interval '1 microsecond'";
        self.client.execute_typed(delete, &[(&before, Type::INT8)]).await.map_err(fault)
    }

    async fn errors(&mut self) -> Result<Vec<QueuedError>, Fault> {
        queued_errors(&self.client, "''::bytea", "true").await
    }

    async fn error(&mut self, stamp: Stamp) -> Result<Option<QueuedError>, Fault> {
        let (clock, origin) = (stamp.clock.0.cast_signed(), stamp.origin.0.cast_signed());
        let condition = format!("clock = '{clock}' AND origin = '{origin}'");
        Ok(queued_errors(&self.client, "packed", &condition).await?.pop())
    }
}
