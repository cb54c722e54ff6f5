//! Takes hold of the site's replication slot, and makes sure that no change was lost to it.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_postgres::Client;
use tokio_postgres::types::PgLsn;
use toklat_converge::Fault;
use toklat_protocol::LogPosition;

use super::gap;
use super::stream::Stream;
use crate::connect::{Connector, Replication};
use crate::fault::fault;

/// How long the walsender of a connection that just closed may take to end.
const HOLDER_PATIENCE: Duration = Duration::from_secs(3);
const HOLDER_POLL: Duration = Duration::from_millis(5);

/// A replication connection that does not stream yet.
pub(super) struct Walsender {
    connection: Replication,
    pub system_identifier: u64,
    wal_end: PgLsn,
    pub pid: i32,
}

struct Slot {
    confirmed: LogPosition,
    holder: Option<i32>,
}

impl Walsender {
    pub async fn connect(connector: &Connector) -> Result<Walsender, Fault> {
        fn cell<T: std::str::FromStr>(row: &[Option<String>], index: usize) -> Result<T, Fault> {
            let value = row.get(index).and_then(|cell| cell.as_deref()?.parse().ok());
            Ok(value.ok_or(super::pgoutput::Malformed("an odd description of the server"))?)
        }
        let mut connection = connector.replicate().await?;
        let system = connection.query("IDENTIFY_SYSTEM").await?;
        let pid = cell(&connection.query("SELECT pg_backend_pid()").await?, 0)?;
        let (system_identifier, wal_end) = (cell(&system, 0)?, cell(&system, 2)?);
        Ok(Walsender { connection, system_identifier, wal_end, pid })
    }

    /// Streams all that committed after `position`. Also returns what the slot has confirmed.
    pub async fn stream(
        mut self,
        client: &Client,
        slot: &str,
        position: LogPosition,
        filters_origins: bool,
    ) -> Result<(Stream, LogPosition), Fault> {
        let start = PgLsn::from(position.0);
        if self.wal_end < start {
            return Err(gap(format_args!(
                "the server's log ends at {}, before {start}, up to which it has been captured: \
                 the database was restored, or failed over and lost commits",
                self.wal_end
            )));
        }
        wait_until_free(client, slot, position).await?;
        let command = format!(
            "START_REPLICATION SLOT {} LOGICAL {start} \
             (proto_version '1', publication_names 'toklat'{})",
            postgres_protocol::escape::escape_identifier(slot),
            if filters_origins { ", origin 'none'" } else { "" },
        );
        self.connection.start_copy(&command).await?;
        // The server silently starts at the confirmed position, and until now that could move.
        let held = inspect(client, slot, position).await?;
        if held.holder != Some(self.pid) {
            let cause = "the log stream ended at once, or two connections reached two servers";
            return Err(Fault::Unavailable(cause.into()));
        }
        Ok((Stream::new(self.connection), held.confirmed))
    }
}

async fn wait_until_free(client: &Client, slot: &str, position: LogPosition) -> Result<(), Fault> {
    let deadline = Instant::now() + HOLDER_PATIENCE;
    while let Some(pid) = inspect(client, slot, position).await?.holder {
        if Instant::now() > deadline {
            return Err(Fault::Unavailable(format!(
                "the replication slot {slot} is still in use by process {pid} of the server"
            )));
        }
        sleep(HOLDER_POLL).await;
    }
    Ok(())
}

/// Fails unless the slot can give everything after `position`.
async fn inspect(client: &Client, name: &str, position: LogPosition) -> Result<Slot, Fault> {
    let query = "
        SELECT confirmed_flush_lsn, active_pid, wal_status IS NOT DISTINCT FROM 'lost'
        FROM pg_replication_slots
        WHERE slot_name = $1::text AND database = current_database() AND plugin = 'pgoutput'";
    let Some(row) = client.query_opt(query, &[&name]).await.map_err(fault)? else {
        return Err(gap(format_args!(
            "the replication slot {name} is gone: it was dropped, or the database was restored \
             or failed over without it"
        )));
    };
    if row.get(2) {
        return Err(gap(format_args!(
            "the server invalidated the replication slot {name} and removed log that was not \
             captured yet (see max_slot_wal_keep_size)"
        )));
    }
    // A slot that is still being created has no position.
    let confirmed = row.get::<_, Option<PgLsn>>(0).map_or(0, u64::from);
    if confirmed > position.0 {
        return Err(gap(format_args!(
            "the replication slot {name} has moved on to {}, but this node's trail ends at {}: \
             trail files were lost, or something else read or recreated the slot",
            PgLsn::from(confirmed),
            PgLsn::from(position.0),
        )));
    }
    Ok(Slot { confirmed: LogPosition(confirmed), holder: row.get(1) })
}
