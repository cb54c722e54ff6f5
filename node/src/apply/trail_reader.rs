//! This node's trails, as the applier reads them.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::watch;
use toklat_converge::{Fault, Mark, Settled, Trails};
use toklat_protocol::{Clock, Origin, Transaction, decode_record};
use toklat_trail::Reader;

use crate::daemon::{HeldSite, Node, trail_fault};

/// The longest that capture's lag may keep an application waiting for apply's locks.
const BARRIER_PATIENCE: Duration = Duration::from_millis(200);

pub struct TrailReader<'a> {
    node: &'a Node,
    site: &'a HeldSite,
    readers: BTreeMap<Origin, Reader>,
    settled: watch::Receiver<Settled>,
    /// Off while history is rebuilt, which reads only what has been applied before.
    pub obeys_pauses: bool,
}

impl<'a> TrailReader<'a> {
    pub fn new(node: &'a Node, site: &'a HeldSite) -> Self {
        let settled = site.settled.subscribe();
        TrailReader { node, site, readers: BTreeMap::new(), settled, obeys_pauses: false }
    }
}

#[async_trait(?Send)]
impl Trails for TrailReader<'_> {
    fn read(&mut self, origin: Origin, after: Clock) -> Result<Vec<Transaction>, Fault> {
        let Some(held) = self.node.trails.of(origin) else {
            return Err(Fault::Stopped(format!(
                "recent changes came from a site ({origin}) that the configuration no longer has; \
                 put it back"
            )));
        };
        if self.readers.get(&origin).is_none_or(|reader| reader.position() != after) {
            self.readers.insert(origin, held.trail.reader(after));
        }
        let record = self.readers.get_mut(&origin).map_or(Ok(None), Reader::next_record);
        let record = record.inspect_err(|error| held.report(error)).map_err(trail_fault)?;
        // Checked last, so that nothing that was committed after the pause gets through.
        if self.obeys_pauses && self.node.control.plan().is_link_paused(&held.site, &self.site.name)
        {
            return Ok(Vec::new());
        }
        Ok(record.map(|record| decode_record(&record, after)).transpose()?.unwrap_or_default())
    }

    fn settled(&self) -> Settled {
        *self.settled.borrow()
    }

    async fn wait_until_settled(&mut self, mark: Mark) -> Result<bool, Fault> {
        let settled = self.settled.wait_for(|settled| settled.mark >= mark);
        Ok(tokio::time::timeout(BARRIER_PATIENCE, settled).await.is_ok_and(|seen| seen.is_ok()))
    }
}
