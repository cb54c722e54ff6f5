//! Whether a database still holds all that was captured from it.
//!
//! A restore or a failover can take commits back, and the log then grows past the old position with
//! other ones. Timelines tell that only if recovery began a new one, so the checkpoint's witness is
//! asked as well.

use tokio_postgres::Client;
use tokio_postgres::types::{PgLsn, Type};
use toklat_converge::{Fault, Gap, Loss};
use toklat_protocol::{Checkpoint, Clock};

use super::history::History;
use super::pgoutput::MICROSECONDS_BEFORE_2000;
use super::slot;
use crate::fault::fault;
use crate::session::lost_row;
use crate::sql;

/// The primary, compared with the end of a trail.
pub(super) struct Continuity<'a> {
    primary: &'a Client,
    history: &'a History,
    end: &'a Checkpoint,
    /// The number of the database's last marker.
    mark: u64,
    /// The server has been running, on one timeline, since before the last captured commit.
    is_undisturbed: bool,
}

impl<'a> Continuity<'a> {
    pub async fn read(
        primary: &'a Client,
        history: &'a History,
        end: &'a Checkpoint,
    ) -> Result<Continuity<'a>, Fault> {
        let look = async |locking: &str| {
            let query = format!(
                "SELECT number, (extract(epoch FROM pg_postmaster_start_time()) * 1000000)::int8 \
                 FROM toklat.marker {locking}"
            );
            let row = sql::rows(primary, &query).await?.pop().ok_or_else(|| lost_row("marker"))?;
            Ok::<_, Fault>([0, 1].map(|index: usize| row.get::<_, i64>(index).cast_unsigned()))
        };
        let [mark, started] = match look("").await? {
            // A marker is in the log a moment before it is visible.
            [mark, _] if mark < end.witness.mark => look("FOR SHARE").await?,
            seen => seen,
        };
        let is_undisturbed = end.witness.time == Clock::ZERO
            || (end.witness.timeline == history.timeline && Clock(started) < end.witness.time);
        Ok(Continuity { primary, history, end, mark, is_undisturbed })
    }

    /// What shows, without the slot, that the database went back in time.
    pub fn rewind(&self) -> Option<Gap> {
        let Checkpoint { witness, position, .. } = self.end;
        let departure = self.history.departure_from(witness.timeline, position.0.into());
        let lost_marker = || {
            (self.mark < witness.mark).then(|| {
                format!("the database's markers end at {}, before {}", self.mark, witness.mark)
            })
        };
        departure.or_else(lost_marker).map(|sign| rewind(&sign))
    }

    /// Waits until the slot is free, and fails unless it continues the trail.
    pub async fn check_slot(&self, source: &Client, name: &str) -> Result<(), Fault> {
        let slot = match slot::wait_until_free(source, name, self.end.position).await {
            Err(Fault::Gap(gap)) => return Err(Fault::gap(self.loss().await?, gap.cause)),
            slot => slot?,
        };
        let is_proven = self.is_undisturbed || slot.confirmed == self.end.position;
        if is_proven || self.finds_last_commit(source, name).await? {
            return Ok(());
        }
        let position = PgLsn::from(self.end.position.0);
        Err(Fault::Gap(rewind(&format!("the server's log has other commits before {position}"))))
    }

    /// Without a slot, the database counts as rewound unless something shows that it is not.
    async fn loss(&self) -> Result<Loss, Fault> {
        let Checkpoint { witness, clock, last_change, .. } = self.end;
        if self.is_undisturbed && self.mark == witness.mark {
            // So that this can still be shown after a restart of the server.
            sql::run(self.primary, "UPDATE toklat.marker SET number = number + 1, body = NULL")
                .await?;
        }
        let has_marker_after_last_change = self.mark > witness.mark || clock > last_change;
        let forked_later = witness.timeline != self.history.timeline;
        let is_whole = self.is_undisturbed || has_marker_after_last_change || forked_later;
        Ok(if is_whole { Loss::Log } else { Loss::Rewind })
    }

    /// Decodes what the slot has not confirmed yet. A commit's message is a `C`, a byte of flags,
    /// two positions and its time.
    async fn finds_last_commit(&self, source: &Client, slot: &str) -> Result<bool, Fault> {
        let query = "
            SELECT EXISTS (SELECT FROM pg_logical_slot_peek_binary_changes($1::name, $2, NULL,
                'proto_version', '1', 'publication_names', 'toklat')
            WHERE lsn = $2 AND get_byte(data, 0) = ascii('C')
                AND substring(data FROM 19 FOR 8) = int8send($3))";
        let position = PgLsn::from(self.end.position.0);
        let time = self.end.witness.time.0.cast_signed() - MICROSECONDS_BEFORE_2000;
        let parameters =
            [(&slot as _, Type::TEXT), (&position as _, Type::PG_LSN), (&time as _, Type::INT8)];
        Ok(source.query_typed_one(query, &parameters).await.map_err(fault)?.get(0))
    }
}

fn rewind(sign: &str) -> Gap {
    let cause = format!(
        "{sign}, up to which it has been captured: the database was restored, or failed over and \
         lost commits"
    );
    Gap { loss: Loss::Rewind, cause }
}
