//! Barriers, and the case in which nobody has to wait for one.
//!
//! Every write takes a transaction id, and the server hands them out in order. If all ids since an
//! earlier barrier are apply's own, nothing else lies between that barrier and this one. So capture
//! has read all that matters once it has passed the earlier one.

use tokio_postgres::types::Type;
use tokio_postgres::{Client, Statement};
use toklat_converge::{Fault, Mark};
use toklat_protocol::{Marker, Stored};

use crate::fault::fault;
use crate::session::{RAISE_MARKER, lost_row};

pub(super) struct Barriers {
    /// They commit while apply's transaction is open, so they need a connection of their own.
    pub client: Client,
    raise_marker: Statement,
    ids_since: Statement,
    solitude: Solitude,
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
        let raise_marker =
            format!("{RAISE_MARKER}, pg_snapshot_xmin(pg_current_snapshot())::text::int8");
        let (raise_marker, ids_since) = tokio::try_join!(
            client.prepare(&raise_marker),
            // Outside a writing transaction, `age` counts from the next id to be handed out.
            client.prepare_typed("SELECT age(($1 % 4294967296)::text::xid)", &[Type::INT8]),
        )
        .map_err(fault)?;
        Ok(Barriers { client, raise_marker, ids_since, solitude: Solitude::default() })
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
        let (client, solitude, body) = (&self.client, &mut self.solitude, marker.to_bytes());
        let first = solitude.since.map_or(solitude.transaction, |(_, tally)| tally).first;
        // Two transactions in one round trip, in this order.
        let (raised, age) = tokio::try_join!(
            biased;
            async { client.query_opt(&self.raise_marker, &[&body]).await },
            async { client.query_one(&self.ids_since, &[&first]).await },
        )
        .map_err(fault)?;
        let raised = raised.ok_or_else(|| lost_row("marker"))?;
        let mark = Mark(raised.get::<_, i64>(0).cast_unsigned());
        solitude.count(1);
        Ok(solitude.awaited(mark, raised.get(1), age.get::<_, i32>(0).into()))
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
