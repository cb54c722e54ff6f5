//! Reads a long backlog by SQL, in legs, from a temporary copy of the site's slot.
//!
//! A walsender makes three system calls per row, which is most of what it costs. The SQL function
//! gives the same messages for a quarter of that. It consumes what it gives, hence the copy, which
//! the server drops with the connection.

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::message::backend::{DataRowBody, Message};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncWriteExt, WriteHalf};
use tokio::time::Instant;
use tokio_postgres::types::PgLsn;
use toklat_converge::Fault;
use toklat_protocol::LogPosition;

use super::inbox::{Inbox, Item, lost};
use super::pgoutput::Malformed;
use crate::connect::{Replication, Socket};
use crate::sql::literal;
use crate::value::parse;

/// With less log than this to read, a sprint gains nothing.
pub(super) const LEAST_BACKLOG_BYTES: u64 = 16 << 20;
/// The server sends nothing until it has decoded a whole leg, so the first ones are short.
const FIRST_LEG_MESSAGES: u64 = 40_000;
const LEG_MESSAGES: u64 = 400_000;
/// Each leg reads the log again from the oldest open transaction on, and must be worth that.
const REREAD_BYTES_PER_MESSAGE: u64 = 1_000;
/// Moving the site's own slot reads the log once more.
const RELEASE_STEP_BYTES: u64 = 256 << 20;
const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const COPY_TRAILER: &[u8] = b"\xff\xff";

/// Before these minor versions, moving a slot by SQL could let vacuum remove catalog rows that it
/// needs. A copy would not wait for the standbys that a failover slot waits for. And the last free
/// slot is left to others.
const IS_POSSIBLE: &str = "
    SELECT current_setting('server_version_num')::int % 10000 >=
            CASE current_setting('server_version_num')::int / 10000
                WHEN 14 THEN 18 WHEN 15 THEN 13 WHEN 16 THEN 9 WHEN 17 THEN 5 ELSE 0 END
        AND coalesce(current_setting('synchronized_standby_slots', true), '') = ''
        AND current_setting('max_replication_slots')::int - count(*) >= 2
    FROM pg_replication_slots";

pub(super) struct Sprint {
    inbox: Inbox,
    outbox: WriteHalf<Box<dyn Socket>>,
    slot: String,
    copy: String,
    filters_origins: bool,
    /// How far the site's own slot has been moved, or where the sprint began.
    released: LogPosition,
    leg: Leg,
}

#[derive(Default)]
struct Leg {
    asked: u64,
    received: u64,
    /// Where it ended, and where the next would begin to read.
    end: Option<(LogPosition, LogPosition)>,
}

pub(super) enum Event<'a> {
    /// A message of pgoutput.
    Data(&'a [u8]),
    /// There is more: call [`Sprint::go_on`].
    EndOfLeg,
    /// All up to here has been given, and there is little more.
    Finish(LogPosition),
    /// The server will not go on. Streaming names the cause, if it is one that matters.
    Refusal(String),
    Nothing,
}

impl Sprint {
    pub async fn is_possible(connection: &mut Replication) -> Result<bool, Fault> {
        Ok(connection.query(IS_POSSIBLE).await? == [Some("t".to_owned())])
    }

    /// Reads all that committed after `position`. The server refuses if the slot is past that.
    pub async fn start(
        connection: Replication,
        pid: i32,
        slot: &str,
        position: LogPosition,
        filters_origins: bool,
    ) -> Result<Sprint, Fault> {
        let (inbox, outbox) = Inbox::split(connection);
        let (slot, copy) = (literal(slot), literal(&format!("toklat_sprint_{pid}")));
        let prelude = format!(
            "SET work_mem = '32MB'; SELECT FROM pg_copy_logical_replication_slot({slot}, {copy}, true); {}",
            advance(&copy, position)
        );
        let (released, leg) = (position, Leg::default());
        let mut sprint = Sprint { inbox, outbox, slot, copy, filters_origins, released, leg };
        sprint.ask(&prelude, FIRST_LEG_MESSAGES).await?;
        Ok(sprint)
    }

    /// Begins the next leg. The server may forget its log up to `released`.
    pub async fn go_on(&mut self, released: LogPosition) -> Result<(), Fault> {
        let (end, restart) = self.leg.end.ok_or(UNKNOWN_ANSWER)?;
        let worthwhile = end.0.saturating_sub(restart.0) / REREAD_BYTES_PER_MESSAGE;
        let messages = (3 * self.leg.asked / 2).min(LEG_MESSAGES).max(worthwhile);
        let mut prelude = String::new();
        if released.0 >= self.released.0 + RELEASE_STEP_BYTES {
            (prelude, self.released) = (advance(&self.slot, released), released);
        }
        self.ask(&prelude, messages.min(i32::MAX as u64)).await
    }

    async fn ask(&mut self, prelude: &str, messages: u64) -> Result<(), Fault> {
        let copy = &self.copy;
        let origin = if self.filters_origins { ", 'origin', 'none'" } else { "" };
        let query = format!(
            "{prelude} COPY (SELECT data FROM pg_logical_slot_get_binary_changes({copy}, NULL, \
                {messages}, 'proto_version', '1', 'publication_names', 'toklat'{origin})) \
                TO STDOUT (FORMAT binary); \
             SELECT confirmed_flush_lsn, restart_lsn FROM pg_replication_slots WHERE slot_name = {copy}"
        );
        self.leg = Leg { asked: messages, ..Leg::default() };
        let mut request = BytesMut::new();
        frontend::query(&query, &mut request).map_err(lost)?;
        self.outbox.write_all(&request).await.map_err(lost)?;
        self.outbox.flush().await.map_err(lost)
    }

    /// The next event among the bytes that have been received.
    #[inline]
    pub fn next(&mut self) -> Result<Option<Event<'_>>, Fault> {
        let leg = &mut self.leg;
        Ok(Some(match self.inbox.next()? {
            None => return Ok(None),
            Some(Item::CopyData(row)) => match row.strip_prefix(COPY_HEADER).unwrap_or(row) {
                [0, 1, _, _, _, _, message @ ..] => {
                    leg.received += 1;
                    Event::Data(message)
                }
                COPY_TRAILER => Event::Nothing,
                _ => return Err(UNKNOWN_ANSWER.into()),
            },
            Some(Item::Aside) => Event::Nothing,
            Some(Item::Failure(error)) => Event::Refusal(error.message),
            Some(Item::Other(message)) => match *message {
                Message::DataRow(row) => {
                    leg.end = positions(&row);
                    Event::Nothing
                }
                Message::ReadyForQuery(_) if leg.received >= leg.asked => Event::EndOfLeg,
                Message::ReadyForQuery(_) => Event::Finish(leg.end.ok_or(UNKNOWN_ANSWER)?.0),
                _ => Event::Nothing,
            },
        }))
    }

    /// As [`Inbox::receive`].
    pub async fn receive(&mut self, deadline: Option<Instant>) -> Result<bool, Fault> {
        self.inbox.receive(deadline).await
    }

    pub fn last_read(&mut self) -> &mut Instant {
        &mut self.inbox.last_read
    }
}

const UNKNOWN_ANSWER: Malformed = Malformed("an answer of an unknown form");

fn advance(slot: &str, position: LogPosition) -> String {
    format!("SELECT FROM pg_replication_slot_advance({slot}, '{}');", PgLsn::from(position.0))
}

fn positions(row: &DataRowBody) -> Option<(LogPosition, LogPosition)> {
    let mut cells = row.ranges();
    let mut next = || {
        let position: PgLsn = parse(&row.buffer()[cells.next().ok()???])?;
        Some(LogPosition(position.into()))
    };
    Some((next()?, next()?))
}
