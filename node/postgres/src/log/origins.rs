//! Decides when the server may drop apply's echo for us.
//!
//! `origin = none` is much cheaper than skipping rows here, but it drops what *any* replication
//! origin wrote, a user's subscription too. So it is used only on a stretch of log during which
//! no such origin is known to have existed. Nothing tells that of the log that was written before
//! we connected, so that part is always read whole.

use tokio_postgres::types::PgLsn;
use tokio_postgres::{Client, Row};
use toklat_converge::Fault;
use toklat_protocol::LogPosition;

use crate::fault::fault;

/// Two columns. A subscription's origins are `pg_OID` and `pg_OID_TABLE`, and write to its own
/// database only. The count of dropped origins gives away one that came and went between looks.
pub(super) const CENSUS: &str = "
    EXISTS (
        SELECT FROM pg_replication_origin
        WHERE NOT starts_with(roname, 'toklat_') AND NOT EXISTS (
            SELECT FROM pg_subscription s JOIN pg_database d ON d.oid = s.subdbid
            WHERE starts_with(roname || '_', 'pg_' || s.oid || '_')
                AND d.datname <> current_database())) AS has_other_origins,
    pg_stat_get_tuples_deleted('pg_replication_origin'::regclass) AS dropped_origins";

/// Permission to filter.
#[derive(Debug, Clone, Copy)]
pub(super) struct Clearance {
    pub from: LogPosition,
    dropped_origins: i64,
}

impl Clearance {
    pub async fn seek(client: &Client) -> Result<Option<Clearance>, Fault> {
        let query = format!("SELECT pg_current_wal_insert_lsn(), {CENSUS}");
        let row = client.query_one(&query, &[]).await.map_err(fault)?;
        let from = LogPosition(row.get::<_, PgLsn>(0).into());
        let clearance = Clearance { from, dropped_origins: row.get("dropped_origins") };
        Ok(clearance.check(&row).is_ok().then_some(clearance))
    }

    /// `census` has the columns of [`CENSUS`].
    pub fn check(self, census: &Row) -> Result<(), Fault> {
        let dropped: i64 = census.get("dropped_origins");
        if census.get("has_other_origins") || dropped != self.dropped_origins {
            let cause = "the server's replication origins changed, so its log is read again";
            return Err(Fault::Unavailable(cause.into()));
        }
        Ok(())
    }
}
