//! Trails travel by subscription: the node that wants one says where its copy ends, and gets the
//! chunks from there on, as they are stored. The sender keeps no state and no queue, so a slow or
//! absent peer costs it nothing, and any node can serve any trail that it holds.

mod follow;
mod serve;

use std::time::Duration;

use toklat_protocol::Frame;

pub use follow::{Source, follow};
pub use serve::serve;

use crate::daemon::{HeldTrail, Node};

/// How often both ends say how far they are, if that has changed.
const REPORT_INTERVAL: Duration = Duration::from_millis(500);

/// Reports on one subscription, each only if it is news.
#[derive(Default)]
struct Reporter(Option<Frame>);

impl Reporter {
    fn news(&mut self, node: &Node, held: &HeldTrail) -> Option<Frame> {
        let durable = held.trail.extent().durable_end();
        let report = Some(Frame::Progress { durable, watermarks: node.trails.watermarks() });
        if self.0 == report {
            return None;
        }
        self.0 = report;
        self.0.clone()
    }
}
