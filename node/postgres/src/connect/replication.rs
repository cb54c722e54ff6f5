//! A replication connection. tokio-postgres can neither start one nor speak CopyBoth, so this
//! logs in and runs commands by itself.

use std::io;

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{self, ScramSha256};
use postgres_protocol::message::backend::{DataRowBody, ErrorFields, Header, Message};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_postgres::config::ChannelBinding;
use toklat_converge::Fault;

use super::session::{self, Incarnation};
use super::transport::{Socket, Transport};
use super::url::Settings;
use crate::fault::{ServerError, lost_connection};

const COPY_BOTH_RESPONSE: u8 = b'W';
/// Far above any answer to our commands.
const MAX_ANSWER_BYTES: i32 = 1 << 20;

pub(crate) struct Replication {
    pub socket: Box<dyn Socket>,
    /// Received, and not yet parsed.
    pub input: BytesMut,
}

pub(crate) enum CommandError {
    Server(Box<ServerError>),
    Other(Fault),
}

impl From<io::Error> for CommandError {
    fn from(error: io::Error) -> Self {
        CommandError::Other(lost_connection(&error))
    }
}

impl From<CommandError> for Fault {
    fn from(error: CommandError) -> Fault {
        match error {
            CommandError::Server(error) => session::rejection(&error),
            CommandError::Other(fault) => fault,
        }
    }
}

impl Replication {
    pub(super) async fn log_in(
        settings: &Settings,
        application_name: &str,
        transport: Transport,
    ) -> Result<(Replication, Incarnation), CommandError> {
        let mut connection = Replication { socket: transport.socket, input: BytesMut::new() };
        let options = session::options(settings);
        let parameters = [
            ("user", settings.user.as_str()),
            ("database", &settings.database),
            ("replication", "database"),
            ("application_name", application_name),
            ("options", &options),
        ];
        connection.send(|out| frontend::startup_message(parameters, out)).await?;
        connection.authenticate(settings, transport.binding).await?;
        connection.answer().await?;
        let greeting = connection.query(session::GREETING).await?;
        let columns = [0, 1, 2].map(|index| greeting.get(index).and_then(Option::as_deref));
        Ok((connection, session::read_greeting(columns).map_err(CommandError::Other)?))
    }

    /// Returns the last row.
    pub async fn query(&mut self, command: &str) -> Result<Vec<Option<String>>, CommandError> {
        self.send(|out| frontend::query(command, out)).await?;
        self.answer().await
    }

    /// Runs a command that switches to CopyBoth.
    pub async fn start_copy(&mut self, command: &str) -> Result<(), CommandError> {
        self.send(|out| frontend::query(command, out)).await?;
        while self.receive_or_copy().await?.is_some() {}
        Ok(())
    }

    async fn authenticate(
        &mut self,
        settings: &Settings,
        binding: Option<Vec<u8>>,
    ) -> Result<(), CommandError> {
        let password = || {
            let password = settings.password.as_deref().map(str::as_bytes);
            password.ok_or_else(|| cannot_log_in("the server asks for a password"))
        };
        let binding = binding.filter(|_| settings.channel_binding != ChannelBinding::Disable);
        let request = self.receive().await?;
        let is_bound = match &request {
            Message::AuthenticationSasl(offer) if binding.is_some() => {
                offer.mechanisms().any(|name| Ok(name == sasl::SCRAM_SHA_256_PLUS))?
            }
            _ => false,
        };
        if settings.channel_binding == ChannelBinding::Require && !is_bound {
            return Err(cannot_log_in("the server did not use channel binding"));
        }
        match request {
            Message::AuthenticationOk => Ok(()),
            Message::AuthenticationCleartextPassword => {
                let password = password()?;
                self.send(|out| frontend::password_message(password, out)).await
            }
            Message::AuthenticationMd5Password(challenge) => {
                let hash = md5_hash(settings.user.as_bytes(), password()?, challenge.salt());
                self.send(|out| frontend::password_message(hash.as_bytes(), out)).await
            }
            Message::AuthenticationSasl(_) => {
                let (mechanism, binding) = match binding {
                    Some(hash) if is_bound => {
                        (sasl::SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash))
                    }
                    Some(_) => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
                    None => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
                };
                self.scram(mechanism, ScramSha256::new(password()?, binding)).await
            }
            _ => Err(cannot_log_in("the server asks for a method that Toklat does not have")),
        }
    }

    async fn scram(&mut self, mechanism: &str, mut scram: ScramSha256) -> Result<(), CommandError> {
        let unproven = || cannot_log_in("the server did not prove that it knows the password");
        self.send(|out| frontend::sasl_initial_response(mechanism, scram.message(), out)).await?;
        let Message::AuthenticationSaslContinue(challenge) = self.receive().await? else {
            return Err(unproven());
        };
        scram.update(challenge.data()).map_err(|_| unproven())?;
        self.send(|out| frontend::sasl_response(scram.message(), out)).await?;
        let Message::AuthenticationSaslFinal(proof) = self.receive().await? else {
            return Err(unproven());
        };
        scram.finish(proof.data()).map_err(|_| unproven())
    }

    /// Reads until the server is ready again, and returns the last row.
    async fn answer(&mut self) -> Result<Vec<Option<String>>, CommandError> {
        let mut row = Vec::new();
        loop {
            match self.receive().await? {
                Message::DataRow(body) => row = cells(&body)?,
                Message::ReadyForQuery(_) => return Ok(row),
                _ => {}
            }
        }
    }

    async fn send(
        &mut self,
        write: impl FnOnce(&mut BytesMut) -> io::Result<()>,
    ) -> Result<(), CommandError> {
        let mut message = BytesMut::new();
        write(&mut message)?;
        self.socket.write_all(&message).await?;
        Ok(self.socket.flush().await?)
    }

    async fn receive(&mut self) -> Result<Message, CommandError> {
        Ok(self.receive_or_copy().await?.ok_or_else(|| io::Error::other("unexpected CopyBoth"))?)
    }

    /// `None` is the CopyBothResponse, which postgres-protocol does not know.
    async fn receive_or_copy(&mut self) -> Result<Option<Message>, CommandError> {
        loop {
            match Header::parse(&self.input)? {
                Some(header) if header.len() > MAX_ANSWER_BYTES => {
                    return Err(io::Error::other("the answer is not PostgreSQL's").into());
                }
                Some(header) if self.input.len() > header.len() as usize => {
                    let mut frame = self.input.split_to(1 + header.len() as usize);
                    if header.tag() == COPY_BOTH_RESPONSE {
                        return Ok(None);
                    }
                    match Message::parse(&mut frame)? {
                        Some(Message::ErrorResponse(body)) => {
                            return Err(CommandError::Server(server_error(body.fields())?.into()));
                        }
                        Some(Message::NoticeResponse(_)) | None => {}
                        message => return Ok(message),
                    }
                }
                _ if self.socket.read_buf(&mut self.input).await? == 0 => {
                    return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
                }
                _ => {}
            }
        }
    }
}

pub(crate) fn server_error(mut fields: ErrorFields<'_>) -> io::Result<ServerError> {
    let mut error = ServerError::default();
    while let Some(field) = fields.next()? {
        let value = String::from_utf8_lossy(field.value_bytes()).into_owned();
        match field.type_() {
            b'C' => error.code = value,
            b'M' => error.message = value,
            b'R' => error.routine = Some(value),
            _ => {}
        }
    }
    Ok(error)
}

fn cells(row: &DataRowBody) -> io::Result<Vec<Option<String>>> {
    let text = |range| String::from_utf8_lossy(&row.buffer()[range]).into_owned();
    row.ranges().map(|range| Ok(range.map(text))).collect()
}

fn cannot_log_in(cause: &str) -> CommandError {
    CommandError::Other(super::cannot_log_in(cause))
}
