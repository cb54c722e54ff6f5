//! PostgreSQL 14 to 18 as a site: captured by logical decoding, written with set-based SQL.

mod compare;
mod connect;
mod copy;
mod fault;
mod fence;
pub mod import;
mod log;
mod schema;
mod session;
mod setup;
mod sql;
mod standby;
mod survey;
mod value;
mod writer;

use async_trait::async_trait;
use toklat_converge::{Fault, Writer};
use toklat_protocol::{Catalog, Checkpoint, Origin, TableName};
use toklat_site::compare::Reader;
use toklat_site::{Log, Removal, Session, Site, SiteName, Survey, TableFilter};

use crate::connect::Connector;
use crate::session::PostgresSession;
use crate::standby::Standby;
use crate::writer::PostgresWriter;

/// One PostgreSQL database.
pub struct PostgresSite {
    connector: Connector,
    name: SiteName,
}

impl PostgresSite {
    /// Checks the URL, and does not connect.
    pub fn new(url: &str, name: SiteName) -> Result<PostgresSite, Fault> {
        Ok(PostgresSite { connector: Connector::parse(url)?, name })
    }

    /// Has the slot live on the physical standby at `url`, and the log read there.
    pub fn reading_log_at(mut self, url: &str) -> Result<PostgresSite, Fault> {
        self.connector.set_standby(url).map(|()| self)
    }

    /// With an epoch, its connections are those of the site's holder: see [`Site::take_over`].
    #[must_use]
    pub fn held_under(mut self, epoch: Option<u64>) -> PostgresSite {
        self.connector.epoch = epoch;
        self
    }
}

#[async_trait(?Send)]
impl Site for PostgresSite {
    async fn survey(&self, is_wanted: TableFilter<'_>) -> Result<Survey, Fault> {
        survey::survey(&self.connector, &self.name, is_wanted).await
    }

    async fn grants(
        &self,
        is_wanted: TableFilter<'_>,
        elsewhere: &[TableName],
    ) -> Result<Vec<String>, Fault> {
        survey::grants(&self.connector, is_wanted, elsewhere).await
    }

    async fn plan(&self, catalog: &Catalog) -> Result<Vec<String>, Fault> {
        setup::plan(&self.connector, &self.name, catalog).await
    }

    async fn prepare(&self, catalog: &Catalog) -> Result<(), Fault> {
        let client = self.connector.connect("set-up").await?;
        setup::prepare(&self.connector, &client, &self.name, catalog).await
    }

    async fn renew(&self, origin: Origin, catalog: &Catalog) -> Result<(), Fault> {
        setup::renew(&self.connector, &self.name, origin, catalog).await
    }

    async fn take_over(&self) -> Result<Option<u64>, Fault> {
        let Some(epoch) = self.connector.epoch else { return Ok(None) };
        fence::take_over(&self.connector.connect_unfenced("takeover").await?, &self.name, epoch)
            .await
    }

    async fn log(
        &self,
        trail_end: Option<Checkpoint>,
    ) -> Result<(Box<dyn Log>, Checkpoint), Fault> {
        log::open(&self.connector, &self.name, trail_end).await
    }

    async fn writer(&self) -> Result<Box<dyn Writer>, Fault> {
        Ok(Box::new(PostgresWriter::open(&self.connector, &self.name).await?))
    }

    async fn session(&self) -> Result<Box<dyn Session>, Fault> {
        Ok(Box::new(PostgresSession::open(&self.connector, &self.name, "session").await?))
    }

    async fn reader(&self) -> Result<Box<dyn Reader>, Fault> {
        Ok(Box::new(compare::PostgresReader::open(&self.connector).await?))
    }

    async fn plan_uninstall(&self) -> Result<Removal, Fault> {
        let client = self.connector.connect("uninstall").await?;
        let mut removal = setup::plan_uninstall(&client).await?;
        if let Some(standby) = Standby::reach(&self.connector, &client).await? {
            let theirs = setup::plan_uninstall(&standby.client).await?.statements;
            removal
                .statements
                .splice(..0, theirs.iter().map(|statement| setup::on_standby(statement)));
        }
        Ok(removal)
    }

    async fn uninstall(&self) -> Result<(), Fault> {
        let client = self.connector.connect("uninstall").await?;
        if let Some(standby) = Standby::reach(&self.connector, &client).await? {
            setup::uninstall(&standby.client).await?;
        }
        setup::uninstall(&client).await?;
        copy::release(&client).await
    }
}
