//! Barriers, and the case in which nobody has to wait for one.
//!
//! Every write takes a transaction id, and the server hands them out in order. If all ids since an
//! earlier barrier are apply's own, nothing else lies between that barrier and this one. So capture
//! has read all that matters once it has passed the earlier one.

use tokio_postgres::types::Type;
use tokio_postgres::{Client, Statement};
use toklat_converge::{Fault, Mark};
use toklat_protocol::{Marker, Stored};

use super::records::synchrony;
use crate::fault::fault;
use crate::session::{RAISE_MARKER, lost_row};
use crate::sql;

pub(super) struct Barriers {
    /// They commit while apply's transaction is open, so they need a connection of their own.
    pub client: Client,
    raise_marker: Statement,
    ids_since: Statement,
    solitude: Solitude,
    was_alone: bool,
}

/// What capture must pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Awaited {
    This(Mark),
    /// Nobody else has written to the server since.
    Earlier(Mark),
}

impl Barriers {
    pub async fn new(client: Client) -> Result<Barriers, Fault> {
        // Whoever it waits for may be waiting for apply's transaction, and the server cannot see that.
        sql::run(&client, "SET lock_timeout = '400ms'").await?;
        let raise_marker = format!(
            "{RAISE_MARKER}, pg_snapshot_xmin(pg_current_snapshot())::text::int8, \
             set_config('synchronous_commit', $2, true)"
        );
        let (raise_marker, ids_since) = tokio::try_join!(
            client.prepare(&raise_marker),
            // Outside a writing transaction, `age` counts from the next id to be handed out.
            client.prepare_typed("SELECT age(($1 % 4294967296)::text::xid)", &[Type::INT8]),
        )
        .map_err(fault)?;
        Ok(Barriers {
            client,
            raise_marker,
            ids_since,
            solitude: Solitude::default(),
            was_alone: false,
        })
    }

    /// Apply's transaction has got this id.
    pub fn note_transaction(&mut self, id: i64) {
        self.solitude.transaction = Tally { first: id, own: 0 };
        self.solitude.count(1);
    }

    /// Apply's transaction has certainly taken this many more ids, for savepoints. To count too
    /// few costs a wait; to count too many would hide another's commit.
    pub fn note_savepoints(&mut self, count: i64) {
        self.solitude.count(count);
    }

    pub async fn put(&mut self, marker: &Marker) -> Result<Awaited, Fault> {
        let first = self.solitude.since.map_or(self.solitude.transaction, |(_, tally)| tally).first;
        // Capture sees only what is flushed, but probably nobody will wait for it.
        let is_flushed = !self.was_alone;
        let age = async { self.client.query_one(&self.ids_since, &[&first]).await.map_err(fault) };
        // Two transactions in one round trip, in this order.
        let ((mark, oldest_running), age) =
            tokio::try_join!(biased; self.raise(Some(marker), is_flushed), age)?;
        self.solitude.count(1);
        let awaited = self.solitude.awaited(mark, oldest_running, age.get::<_, i32>(0).into());
        self.was_alone = matches!(awaited, Awaited::Earlier(_));
        if !is_flushed && !self.was_alone {
            self.flush().await?;
        }
        Ok(awaited)
    }

    /// A commit that waits for the disk takes all earlier ones along.
    pub async fn flush(&mut self) -> Result<Mark, Fault> {
        let (mark, _) = self.raise(None, true).await?;
        self.solitude.count(1);
        Ok(mark)
    }

    /// Also returns the id of the oldest transaction that was running before.
    async fn raise(&self, marker: Option<&Marker>, is_flushed: bool) -> Result<(Mark, i64), Fault> {
        let (body, synchrony) = (marker.map(Stored::to_bytes), synchrony(is_flushed));
        let row = self.client.query_opt(&self.raise_marker, &[&body, &synchrony]).await;
        let row = row.map_err(fault)?.ok_or_else(|| lost_row("marker"))?;
        Ok((Mark(row.get::<_, i64>(0).cast_unsigned()), row.get(1)))
    }
}

/// How many of the ids from `first` on are apply's.
#[derive(Debug, Clone, Copy, Default)]
struct Tally {
    first: i64,
    own: i64,
}

#[derive(Debug, Default)]
struct Solitude {
    transaction: Tally,
    /// A barrier that follows the end of every transaction below its tally's first id.
    since: Option<(Mark, Tally)>,
}

impl Solitude {
    fn count(&mut self, ids: i64) {
        self.transaction.own += ids;
        self.since.iter_mut().for_each(|(_, tally)| tally.own += ids);
    }

    /// `oldest_running` is from before the barrier at `mark`. `handed_out` is from after it, and
    /// counts from the first id of `since`.
    fn awaited(&mut self, mark: Mark, oldest_running: i64, handed_out: i64) -> Awaited {
        if let Some((earlier, _)) = self.since.filter(|(_, tally)| tally.own == handed_out) {
            return Awaited::Earlier(earlier);
        }
        self.since = (oldest_running >= self.transaction.first).then_some((mark, self.transaction));
        Awaited::This(mark)
    }
}
