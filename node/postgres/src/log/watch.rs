//! Looks out for what an open log does not show by itself, and stores the gaps that it does show.

use std::rc::Rc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tokio::time::timeout;
use tokio_postgres::Client;
use toklat_converge::{Fault, Stamper};
use toklat_protocol::LogPosition;
use toklat_site::Log;

use super::reader::Reader;
use super::source::Source;
use crate::connect::Pin;
use crate::setup::seal::{self, Breach};

const AUDIT_INTERVAL: Duration = Duration::from_secs(2);
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Watched {
    reader: Reader,
    source: Source,
    primary: Rc<Client>,
    identity: i64,
    last_audit: Instant,
    released: LogPosition,
    _pin: Pin,
}

impl Watched {
    pub fn new(
        reader: Reader,
        source: Source,
        primary: Rc<Client>,
        identity: i64,
        _pin: Pin,
    ) -> Watched {
        let (last_audit, released) = (Instant::now(), LogPosition(0));
        Watched { reader, source, primary, identity, last_audit, released, _pin }
    }
}

async fn in_time<T>(queries: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    let silent = |_| Err(Fault::Unavailable("PostgreSQL does not answer".into()));
    timeout(QUERY_TIMEOUT, queries).await.unwrap_or_else(silent)
}

#[async_trait(?Send)]
impl Log for Watched {
    async fn read(&mut self, stamper: &mut Stamper, patience: Duration) -> Result<(), Fault> {
        if !stamper.is_in_transaction() && self.last_audit.elapsed() >= AUDIT_INTERVAL {
            in_time(seal::enforce(&self.primary)).await?;
            in_time(self.source.tend(&self.primary, self.released.0.into())).await?;
            self.last_audit = Instant::now();
        }
        match self.reader.read(stamper, patience).await {
            Err(Fault::Gap(gap)) => {
                let breach = Breach { gap, identity: self.identity };
                in_time(async { Err(breach.store(&self.primary).await) }).await
            }
            outcome => outcome,
        }
    }

    async fn vouch(&mut self, ids: &[u64]) -> Result<Vec<u64>, Fault> {
        in_time(self.source.vouch()).await?;
        self.reader.vouch(ids).await
    }

    async fn release(&mut self, position: LogPosition) -> Result<(), Fault> {
        self.released = position;
        self.reader.release(position).await
    }

    fn idle_heartbeat(&self) -> Option<Duration> {
        self.reader.idle_heartbeat()
    }
}
