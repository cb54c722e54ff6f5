//! The receiving half of a replication connection that is in CopyBoth mode.

use std::io;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use futures_util::FutureExt;
use postgres_protocol::message::backend::{Header, Message};
use tokio::io::{AsyncReadExt, ReadHalf};
use tokio::time::{Instant, timeout_at};
use toklat_converge::Fault;
use toklat_protocol::Clock;

use super::feedback::Feedback;
use super::gap;
use super::pgoutput::{Input, Malformed};
use crate::connect::{Replication, Socket, server_error};
use crate::fault::{ServerError, lost_connection};

/// The walsender has to wake a waiting reader for every row. While we are behind, pauses between
/// reads spare both sides that. The size of the socket's buffer is best left to the system.
const GULP_PAUSE: Duration = Duration::from_millis(4);
const GULP_BYTES: usize = 1 << 20;
const HEADER_BYTES: usize = 5;

pub(super) struct Stream {
    socket: ReadHalf<Box<dyn Socket>>,
    input: BytesMut,
    /// The length of the message that was handed out last, and is still in `input`.
    lent_bytes: usize,
    last_read: Instant,
    pub feedback: Feedback,
}

pub(super) enum Event<'a> {
    /// A message of pgoutput, and when the server sent it.
    Data { message: &'a [u8], sent: Clock },
    /// The server sends one whenever it runs out of log.
    Keepalive,
}

impl Stream {
    pub fn new(connection: Replication) -> Stream {
        let (socket, writer) = tokio::io::split(connection.socket);
        let (input, feedback) = (connection.input, Feedback::start(writer));
        Stream { socket, input, lent_bytes: 0, last_read: Instant::now(), feedback }
    }

    /// The next event among the bytes that have been received.
    pub fn next(&mut self) -> Result<Option<Event<'_>>, Fault> {
        let length = loop {
            self.input.advance(std::mem::take(&mut self.lent_bytes));
            let Some(header) = Header::parse(&self.input).map_err(lost)? else { return Ok(None) };
            let length = 1 + header.len() as usize;
            if self.input.len() < length {
                return Ok(None);
            } else if header.tag() == b'd' {
                break length;
            }
            check_aside(self.input.split_to(length))?;
        };
        self.lent_bytes = length;
        let mut input = Input(&self.input[HEADER_BYTES..length]);
        match input.byte()? {
            b'w' => {
                let (_start, _end, sent) = (input.lsn()?, input.lsn()?, input.time()?);
                Ok(Some(Event::Data { message: input.0, sent }))
            }
            b'k' => {
                let (end, _sent) = (input.lsn()?, input.time()?);
                if input.byte()? != 0 {
                    self.feedback.answer(end);
                }
                Ok(Some(Event::Keepalive))
            }
            _ => Err(Malformed("a packet of an unknown kind").into()),
        }
    }

    /// Lets the server fill the socket. The thread itself sleeps: a timer would leave it listening
    /// to the socket, and the server would still wake it for every row.
    pub async fn pause(&self) {
        std::thread::sleep(GULP_PAUSE.saturating_sub(self.last_read.elapsed()));
        // So that the runtime notices what has arrived meanwhile.
        tokio::task::yield_now().await;
    }

    /// Takes what has arrived, after waiting until `deadline` for it, if there is one.
    /// Returns whether there was anything.
    pub async fn receive(&mut self, deadline: Option<Instant>) -> Result<bool, Fault> {
        if self.input.is_empty() && self.input.try_reclaim(8 * GULP_BYTES) {
            // A huge row left this behind.
            self.input = BytesMut::new();
        }
        self.input.reserve(GULP_BYTES);
        let (limit, read) = (self.input.len() + GULP_BYTES, self.socket.read_buf(&mut self.input));
        let outcome = match deadline {
            Some(deadline) => timeout_at(deadline, read).await.ok(),
            None => read.now_or_never(),
        };
        match outcome.transpose().map_err(lost)? {
            None => return Ok(false),
            Some(0) => return Err(ended()),
            Some(_) => {}
        }
        // TLS yields one record at a time. A failure here recurs on the next call.
        while self.input.len() < limit
            && let Some(Ok(1..)) = self.socket.read_buf(&mut self.input).now_or_never()
        {}
        self.last_read = Instant::now();
        self.feedback.note_life();
        Ok(true)
    }
}

/// For a message that is not part of the copy.
fn check_aside(mut frame: BytesMut) -> Result<(), Fault> {
    let is_about_publication = |error: &ServerError| {
        matches!(error.routine.as_deref(), Some("LoadPublications" | "get_publication_oid"))
    };
    let (error, is_fatal) = match Message::parse(&mut frame).map_err(lost)? {
        Some(Message::ErrorResponse(body)) => (server_error(body.fields()).map_err(lost)?, true),
        Some(Message::NoticeResponse(body)) => (server_error(body.fields()).map_err(lost)?, false),
        Some(Message::ParameterStatus(_)) => return Ok(()),
        _ => return Err(ended()),
    };
    if is_about_publication(&error) {
        // Version 18 only warns, and goes on without the changes.
        Err(gap("the publication `toklat` was dropped"))
    } else if is_fatal {
        Err(error.fault_outside_apply())
    } else {
        Ok(())
    }
}

fn ended() -> Fault {
    Fault::Unavailable("PostgreSQL ended the log stream; it may be shutting down".into())
}

fn lost(error: io::Error) -> Fault {
    lost_connection(&error)
}
