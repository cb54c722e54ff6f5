//! Rows of all sites as of one clock: what a comparison, a repair and a table's copy rest on.

pub mod holder;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use toklat_control::{LifeState, Plan};
use toklat_converge::{Reading, Rebased, Rows};
use toklat_protocol::Clock;

use crate::admin::api::{AdminError, SiteRequest};
use crate::admin::server::ask_site;
use crate::daemon::Node;

/// A hold that is not renewed for this long lapses, as when its coordinator has crashed.
const LEASE: Duration = Duration::from_secs(15);
const RENEWAL: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AsOfRequest {
    /// `Clock`: stops the watermark, and gives a clock that neither it nor any known change is above.
    Freeze { hold: u64 },
    /// `()`: lets the watermark go up to the clock, and renews the lease.
    Hold { hold: u64, clock: Clock },
    /// `()`
    Release { hold: u64 },
    /// [`Reading`]
    Read { clock: Clock, rows: Rows },
    /// [`Rebased`]
    Rebase { clock: Clock, rows: Rows, logs: bool },
}

/// The watermarks of all sites, held at one clock until this is dropped. History grows meanwhile.
/// Of several moments the earliest goes first, so drop one before using the next.
pub struct Moment {
    hold: Arc<Hold>,
    clock: Clock,
    /// Why the hold could not be renewed.
    lost: watch::Receiver<Option<AdminError>>,
    renewals: Option<AbortOnDropHandle<()>>,
}

struct Hold {
    node: Arc<Node>,
    id: u64,
    sites: Vec<String>,
}

impl Hold {
    async fn ask<T: DeserializeOwned>(
        &self,
        site: &str,
        request: AsOfRequest,
    ) -> Result<T, AdminError> {
        ask_site(&self.node, site, SiteRequest::AsOf(request)).await
    }

    async fn ask_all<T: DeserializeOwned>(
        &self,
        request: AsOfRequest,
    ) -> Result<Vec<T>, AdminError> {
        try_join_all(self.sites.iter().map(|site| self.ask(site, request.clone()))).await
    }

    async fn renew(&self, clock: Clock) -> Result<(), AdminError> {
        sites_to_hold(&self.node.control.plan())?;
        self.ask_all::<()>(AsOfRequest::Hold { hold: self.id, clock }).await.map(drop)
    }
}

/// No watermark passes the cut of a site that is being copied.
fn sites_to_hold(plan: &Plan) -> Result<Vec<String>, AdminError> {
    let sites = plan.present_lives().map(|life| match life.state {
        LifeState::Copying { .. } | LifeState::Adopting { .. } => Err(AdminError::Unavailable(
            format!("site {} is still joining; see `toklat status`", life.site),
        )),
        _ => Ok(life.site.clone()),
    });
    sites.collect()
}

impl Moment {
    /// At or above all that the sites' nodes have captured or received.
    pub async fn take(node: &Arc<Node>) -> Result<Moment, AdminError> {
        let sites = sites_to_hold(&node.control.plan())?;
        let hold = Arc::new(Hold { node: node.clone(), id: fastrand::u64(..), sites });
        let (loss, lost) = watch::channel(None);
        let mut moment = Moment { hold: hold.clone(), clock: Clock::ZERO, lost, renewals: None };
        let clocks = hold.ask_all(AsOfRequest::Freeze { hold: hold.id }).await?;
        let clock = clocks.into_iter().max().unwrap_or_default();
        hold.renew(clock).await?;
        let renewals = node.runtime.spawn(async move {
            while loss.borrow().is_none() {
                tokio::time::sleep(RENEWAL).await;
                loss.send_replace(hold.renew(clock).await.err());
            }
        });
        (moment.clock, moment.renewals) = (clock, Some(AbortOnDropHandle::new(renewals)));
        Ok(moment)
    }

    pub fn clock(&self) -> Clock {
        self.clock
    }

    /// Waits until the site has come so far. After [`AdminError::Unavailable`] another moment may do.
    pub async fn read(&self, site: &str, rows: Rows) -> Result<Reading, AdminError> {
        self.while_held(site, AsOfRequest::Read { clock: self.clock, rows }).await
    }

    /// One transaction of the site. With `logs`, what it overwrites goes into the conflict log.
    pub async fn rebase(&self, site: &str, rows: Rows, logs: bool) -> Result<Rebased, AdminError> {
        self.while_held(site, AsOfRequest::Rebase { clock: self.clock, rows, logs }).await
    }

    async fn while_held<T: DeserializeOwned>(
        &self,
        site: &str,
        request: AsOfRequest,
    ) -> Result<T, AdminError> {
        let mut lost = self.lost.clone();
        let lost = async { lost.wait_for(Option::is_some).await.ok()?.clone() };
        tokio::select! {
            answer = self.hold.ask(site, request) => answer,
            Some(reason) = lost => Err(reason),
        }
    }
}

impl Drop for Moment {
    fn drop(&mut self) {
        self.renewals = None;
        let hold = self.hold.clone();
        self.hold.node.runtime.spawn(async move {
            let release = |site| hold.ask::<()>(site, AsOfRequest::Release { hold: hold.id });
            // Where this does not arrive, the lease runs out.
            join_all(hold.sites.iter().map(String::as_str).map(release)).await;
        });
    }
}
