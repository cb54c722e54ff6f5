//! Connections to a site: ordinary ones, and the one that streams its log.

mod replication;
mod session;
mod tls;
mod transport;
mod url;

use std::error::Error;
use std::sync::Arc;
use std::{fmt, io};

use tokio_postgres::config::{self, SslNegotiation};
use tokio_postgres::{Client, Config, SimpleQueryMessage};
use toklat_converge::Fault;

pub(crate) use replication::{Replication, server_error};
pub(crate) use transport::Socket;
use transport::{AlreadyNegotiated, Transport};
use url::{Host, Settings, SslMode};

use crate::fault::{lost_connection, with_causes};
use crate::fence;

#[derive(Clone)]
pub(crate) struct Connector {
    settings: Arc<Settings>,
    /// Set on the node that runs the site's roles.
    pub epoch: Option<u64>,
}

impl Connector {
    pub fn parse(url: &str) -> Result<Connector, Fault> {
        let settings = Settings::parse(url, |name| std::env::var(name).ok())?;
        Ok(Connector { settings: settings.into(), epoch: None })
    }

    /// `purpose` shows in `pg_stat_activity`.
    pub async fn connect(&self, purpose: &str) -> Result<Client, Fault> {
        let client = self.connect_unfenced(purpose).await?;
        if let Some(epoch) = self.epoch {
            fence::enter(&client, epoch).await?;
        }
        Ok(client)
    }

    pub async fn connect_unfenced(&self, purpose: &str) -> Result<Client, Fault> {
        self.establish(async |transport| self.log_in(purpose, transport).await).await
    }

    pub async fn replicate(&self) -> Result<Replication, Fault> {
        let name = self.application_name("log");
        let log_in =
            async |transport| Ok(Replication::log_in(&self.settings, &name, transport).await?);
        let mut connection = self.establish(log_in).await?;
        // The ordinary connection that goes with this one is the one that checks the epoch.
        if let Some(epoch) = self.epoch {
            connection.query(&fence::show_epoch(epoch)).await?;
        }
        Ok(connection)
    }

    /// Tries each host in turn. If any of them may yet come up, the failure is a passing one.
    async fn establish<T>(
        &self,
        log_in: impl AsyncFn(Transport) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let (mut failures, mut may_pass) = (Vec::new(), false);
        for host in &self.settings.hosts {
            for &asks_for_tls in tls_attempts(self.settings.ssl_mode, host) {
                let attempt = async {
                    log_in(Transport::open(&self.settings, host, asks_for_tls).await?).await
                };
                let fault = match tokio::time::timeout(self.settings.connect_timeout, attempt).await
                {
                    Ok(Ok(connection)) => return Ok(connection),
                    Ok(Err(fault)) => fault,
                    Err(_) => Fault::Unavailable("no answer within connect_timeout".into()),
                };
                failures.push(format!("cannot connect to PostgreSQL at {host}: {fault}"));
                // Only a rejection can be due to having, or not having, TLS.
                if matches!(fault, Fault::Unavailable(_)) {
                    may_pass = true;
                    break;
                }
            }
        }
        failures.dedup();
        let message = failures.join("; ");
        Err(if may_pass { Fault::Unavailable(message) } else { Fault::Stopped(message) })
    }

    async fn log_in(&self, purpose: &str, transport: Transport) -> Result<Client, Fault> {
        let settings = &*self.settings;
        let mut config = Config::new();
        config.user(&settings.user).dbname(&settings.database).options(session::options(settings));
        config.application_name(self.application_name(purpose));
        config.channel_binding(settings.channel_binding);
        // With these two, tokio-postgres goes straight to `AlreadyNegotiated`.
        config.ssl_mode(config::SslMode::Require).ssl_negotiation(SslNegotiation::Direct);
        if let Some(password) = &settings.password {
            config.password(password);
        }
        let (client, connection) =
            config.connect_raw(transport, AlreadyNegotiated).await.map_err(login_fault)?;
        tokio::spawn(async {
            if let Err(error) = connection.await {
                tracing::debug!("a connection to PostgreSQL ended: {error}");
            }
        });
        for message in client.simple_query(session::GREETING).await.map_err(login_fault)? {
            if let SimpleQueryMessage::Row(row) = message {
                let columns = [0, 1].map(|index: usize| row.try_get(index).ok().flatten());
                session::check_greeting(settings, columns)?;
            }
        }
        Ok(client)
    }

    fn application_name(&self, purpose: &str) -> String {
        format!("{} {purpose}", self.settings.application_name)
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector").field("hosts", &self.settings.hosts).finish_non_exhaustive()
    }
}

/// For each attempt on one host, whether it asks for TLS.
fn tls_attempts(mode: SslMode, host: &Host) -> &'static [bool] {
    match (host, mode) {
        (Host::Unix(_), _) | (_, SslMode::Disable) => &[false],
        (_, SslMode::Allow) => &[false, true],
        (_, SslMode::Prefer) => &[true, false],
        (_, SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull) => &[true],
    }
}

fn login_fault(error: tokio_postgres::Error) -> Fault {
    if let Some(error) = error.as_db_error() {
        session::rejection(&error.into())
    } else if error.is_closed() || error.source().is_some_and(|cause| cause.is::<io::Error>()) {
        lost_connection(&error)
    } else {
        cannot_log_in(&with_causes(&error))
    }
}

fn cannot_log_in(cause: &str) -> Fault {
    Fault::Stopped(format!(
        "{cause}. Fix: give the password in the site's URL or in PGPASSWORD, and use \
         scram-sha-256 in pg_hba.conf, over TLS if channel_binding is `require`"
    ))
}
