//! The [`Log`] of a PostgreSQL site: when to read, when to return, and what to ask the server.

use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, timeout};
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row, Statement};
use toklat_converge::{Fault, Stamper};
use toklat_protocol::LogPosition;
use toklat_site::{Log, RECORD_TARGET_BYTES};

use super::origins::{CENSUS, Clearance};
use super::pgoutput::Malformed;
use super::slot::Walsender;
use super::stream::{Event, Stream};
use super::translator::{Completed, Translator};
use super::visibility::invisible;
use crate::connect::Connector;
use crate::fault::fault;

/// How much of one transaction a call of `read` takes.
const SLICE_BYTES: usize = 1 << 20;
/// How much one call takes in all, since echo adds nothing to the record.
const CALL_BYTES: usize = 4 << 20;
/// We are behind when a row is sent this long after its commit.
const BEHIND_MICROSECONDS: u64 = 20_000;
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
/// A slot holds back the log of all databases of its server, and only a commit moves it.
const IDLE_HEARTBEAT: Duration = Duration::from_secs(10);

pub(super) struct Reader {
    /// These two reach the server that has the slot, which may be a standby.
    connector: Connector,
    source: Rc<Client>,
    /// The primary.
    client: Rc<Client>,
    slot: String,
    translator: Translator,
    /// `None` while one stream gives way to the next.
    stream: Option<Stream>,
    walsender_pid: i32,
    filter: Filter,
    snapshot: Statement,
    confirmed: LogPosition,
    is_behind: bool,
}

/// Whether the server drops what replication origins wrote.
#[derive(Debug, Clone, Copy)]
enum Filter {
    Never,
    Soon(Clearance),
    On(Clearance),
}

impl Reader {
    pub async fn start(
        connector: Connector,
        [source, client]: [Rc<Client>; 2],
        walsender: Walsender,
        slot: String,
        translator: Translator,
        clearance: Option<Clearance>,
    ) -> Result<Reader, Fault> {
        let census = if clearance.is_some() { CENSUS } else { "NULL" };
        let query = format!("SELECT pg_current_snapshot()::text, {census}");
        let snapshot = client.prepare(&query).await.map_err(fault)?;
        let position = translator.boundary().expect("nothing has been read");
        let walsender_pid = walsender.pid;
        let (stream, confirmed) = walsender.stream(&source, &slot, position, false).await?;
        Ok(Reader {
            connector,
            source,
            client,
            slot,
            translator,
            stream: Some(stream),
            walsender_pid,
            filter: clearance.map_or(Filter::Never, Filter::Soon),
            snapshot,
            confirmed,
            is_behind: false,
        })
    }

    /// The option cannot be changed on a running stream, so this starts another.
    async fn filter_once_cleared(&mut self) -> Result<(), Fault> {
        let Filter::Soon(clearance) = self.filter else { return Ok(()) };
        let Some(position) = self.translator.boundary().filter(|at| *at >= clearance.from) else {
            return Ok(());
        };
        self.stream = None;
        let walsender = Walsender::connect(&self.connector).await?;
        self.walsender_pid = walsender.pid;
        let (stream, confirmed) =
            walsender.stream(&self.source, &self.slot, position, true).await?;
        if self.confirmed > confirmed {
            stream.feedback.confirm(self.confirmed);
        }
        (self.stream, self.filter) = (Some(stream), Filter::On(clearance));
        Ok(())
    }

    /// A walsender says nothing while it works through a large transaction that is not published.
    async fn check_that_walsender_is_busy(&self) -> Result<(), Fault> {
        let query = "SELECT EXISTS (SELECT FROM pg_stat_activity
            WHERE pid = $1 AND wait_event_type IS DISTINCT FROM 'Client')";
        if Reader::ask(&self.source, query, &[&self.walsender_pid]).await?.get(0) {
            return Ok(());
        }
        Err(Fault::Unavailable("PostgreSQL's log stream has gone silent".into()))
    }

    async fn ask(
        client: &Client,
        query: &(impl tokio_postgres::ToStatement + ?Sized),
        parameters: &[&(dyn ToSql + Sync)],
    ) -> Result<Row, Fault> {
        match timeout(QUERY_TIMEOUT, client.query_one(query, parameters)).await {
            Ok(row) => row.map_err(fault),
            Err(_) => Err(Fault::Unavailable("PostgreSQL does not answer".into())),
        }
    }
}

#[async_trait(?Send)]
impl Log for Reader {
    async fn read(&mut self, stamper: &mut Stamper, patience: Duration) -> Result<(), Fault> {
        self.filter_once_cleared().await?;
        let stream = self.stream.as_mut().expect("only a change of filter leaves no stream");
        // The caller comes back anyway, and silence is noticed only at a deadline.
        let deadline = Instant::now() + patience.min(IDLE_HEARTBEAT);
        let (mut call_bytes, mut slice_bytes, mut has_news) = (0, 0, false);
        loop {
            while let Some(event) = stream.next()? {
                let Event::Data { message, sent } = event else {
                    self.is_behind = false;
                    continue;
                };
                let completed = self.translator.take(message, stamper)?;
                let lag = sent.0.saturating_sub(self.translator.commit_time().0);
                self.is_behind = lag > BEHIND_MICROSECONDS;
                has_news |= completed != Completed::Nothing;
                call_bytes += message.len();
                let is_enough = if stamper.is_in_transaction() {
                    slice_bytes += message.len();
                    slice_bytes >= SLICE_BYTES
                } else {
                    slice_bytes = 0;
                    completed == Completed::Mark
                        || stamper.record_bytes() >= RECORD_TARGET_BYTES && has_news
                        || call_bytes >= CALL_BYTES
                };
                if is_enough {
                    return Ok(());
                }
            }
            if self.is_behind {
                stream.pause().await;
            }
            let may_wait = stamper.is_in_transaction() || !has_news;
            if !stream.receive(may_wait.then_some(deadline)).await? {
                break;
            }
        }
        if stream.feedback.is_server_silent() {
            stream.feedback.note_life();
            self.check_that_walsender_is_busy().await?;
        }
        Ok(())
    }

    /// The server sends only log that it has flushed, so a power cut cannot undo any of it.
    async fn vouch(&mut self, ids: &[u64]) -> Result<Vec<u64>, Fault> {
        if ids.is_empty() && !matches!(self.filter, Filter::On(_)) {
            return Ok(Vec::new());
        }
        let row = Reader::ask(&self.client, &self.snapshot, &[]).await?;
        if let Filter::On(clearance) = self.filter {
            clearance.check(&row)?;
        }
        Ok(invisible(row.get(0), ids).ok_or(Malformed("a snapshot of an unknown form"))?)
    }

    async fn release(&mut self, position: LogPosition) -> Result<(), Fault> {
        if position > self.confirmed {
            self.confirmed = position;
            if let Some(stream) = &self.stream {
                stream.feedback.confirm(position);
            }
        }
        Ok(())
    }

    fn idle_heartbeat(&self) -> Option<Duration> {
        Some(IDLE_HEARTBEAT)
    }
}
