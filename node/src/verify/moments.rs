//! Lets one clock serve many rechecks, since taking it costs a round of heartbeats.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use super::descent::Outcome;
use crate::apply::as_of::Moment;
use crate::daemon::Node;

/// Each site's history grows while a clock is held.
const MOMENT_LIFE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Moments(Option<(Weak<Moment>, AbortOnDropHandle<()>)>);

impl Moments {
    pub async fn current(&mut self, node: &Arc<Node>) -> Outcome<Arc<Moment>> {
        if let Some(moment) = self.0.as_ref().and_then(|(moment, _)| moment.upgrade()) {
            return Ok(moment);
        }
        let moment = Arc::new(Moment::take(node).await?);
        tracing::debug!("rechecking rows as of {}", moment.clock());
        let kept = moment.clone();
        let keeper = tokio::spawn(async move {
            tokio::time::sleep(MOMENT_LIFE).await;
            drop(kept);
        });
        self.0 = Some((Arc::downgrade(&moment), AbortOnDropHandle::new(keeper)));
        Ok(moment)
    }

    pub fn let_go(&mut self) {
        self.0 = None;
    }
}
