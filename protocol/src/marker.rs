//! What a node writes into a site's own log, for capture to read back in commit order.

use serde::{Deserialize, Serialize};

use crate::{Clock, Frontiers, Stored};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Marker {
    /// Whatever commits later is stamped above `announce`, and depends on `seen`.
    Barrier { announce: Clock, seen: Frontiers },
    /// Becomes an empty transaction, stamped above `announce`.
    Heartbeat { announce: Clock },
}

impl Stored for Marker {
    const NAME: &'static str = "a marker";
    const VERSION: u8 = 1;
}
