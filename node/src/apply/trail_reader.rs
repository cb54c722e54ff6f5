//! This node's trails, as the applier reads them.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::watch;
use toklat_converge::{Fault, Mark, Settled, Trails};
use toklat_protocol::{Origin, RecordDecoder, TrailPosition, Transaction};
use toklat_trail::Reader;

use crate::daemon::{HeldSite, HeldTrail, Node, trail_fault};

/// The longest that capture's lag may keep an application waiting for apply's locks.
const BARRIER_PATIENCE: Duration = Duration::from_millis(200);

pub struct TrailReader<'a> {
    node: &'a Node,
    site: &'a HeldSite,
    readers: BTreeMap<Origin, Cursor>,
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

struct Cursor {
    position: TrailPosition,
    reader: Reader,
    decoder: RecordDecoder,
}

impl Cursor {
    fn at(held: &HeldTrail, position: TrailPosition) -> Cursor {
        let (reader, decoder) = (held.trail.reader(position.clock), RecordDecoder::new(position));
        Cursor { position, reader, decoder }
    }

    fn read(&mut self, held: &HeldTrail) -> Result<Vec<Transaction>, Fault> {
        loop {
            let chunk = self.reader.next_chunk().inspect_err(|error| held.report(error));
            let Some(chunk) = chunk.map_err(trail_fault)? else { return Ok(Vec::new()) };
            if chunk.index() == 0 {
                self.decoder = RecordDecoder::new(self.position);
            }
            let transactions = self.decoder.feed(&chunk)?;
            if let Some(last) = transactions.last() {
                self.position = last.end();
                return Ok(transactions);
            }
        }
    }
}

#[async_trait(?Send)]
impl Trails for TrailReader<'_> {
    fn read(&mut self, origin: Origin, after: TrailPosition) -> Result<Vec<Transaction>, Fault> {
        // It is not open yet, or it has ended and been deleted.
        let Some(held) = self.node.trails.of(origin) else { return Ok(Vec::new()) };
        let cursor = self.readers.entry(origin).or_insert_with(|| Cursor::at(&held, after));
        if cursor.position != after {
            *cursor = Cursor::at(&held, after);
        }
        let transactions = cursor.read(&held)?;
        // Checked last, so that nothing that was committed after the pause gets through.
        let is_paused = self.obeys_pauses
            && after.lcrs == 0
            && self.node.control.plan().is_link_paused(&held.site, &self.site.name);
        Ok(if is_paused { Vec::new() } else { transactions })
    }

    fn settled(&self) -> Settled {
        *self.settled.borrow()
    }

    async fn wait_until_settled(&mut self, mark: Mark) -> Result<bool, Fault> {
        let settled = self.settled.wait_for(|settled| settled.mark >= mark);
        Ok(tokio::time::timeout(BARRIER_PATIENCE, settled).await.is_ok_and(|seen| seen.is_ok()))
    }
}
