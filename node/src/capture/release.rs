//! When a database may forget its log: once `trail_copies` nodes have that part fsynced, or after
//! a timeout, so that a peer's outage never fills the database's disk.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use toklat_cluster_config::Cluster;
use toklat_protocol::{Checkpoint, Clock, LogPosition};

const COPY_TIMEOUT: Duration = Duration::from_secs(60);

/// The clock up to which `trail_copies` members have a trail fsynced.
pub fn copied_through(cluster: &Cluster, copies: BTreeMap<String, Clock>) -> Clock {
    let of_members = copies.into_iter().filter(|(node, _)| cluster.node(node).is_some());
    let mut clocks: Vec<Clock> = of_members.map(|(_, clock)| clock).collect();
    clocks.sort_unstable_by(|a, b| b.cmp(a));
    clocks.get(cluster.trail_copies - 1).copied().unwrap_or_default()
}

#[derive(Debug, Default)]
pub struct Releases {
    /// Checkpoints that are fsynced here, and since when.
    held: VecDeque<(Clock, LogPosition, Instant)>,
    released: Option<(Clock, LogPosition)>,
}

impl Releases {
    /// `copied` is how far enough other nodes have come. Returns the position to release.
    pub fn advance(
        &mut self,
        durable: &Checkpoint,
        copied: Clock,
        now: Instant,
    ) -> Option<LogPosition> {
        let newest = self.held.back().map(|held| held.0).or(self.released.map(|last| last.0));
        if Some(durable.clock) > newest {
            self.held.push_back((durable.clock, durable.position, now));
        }
        let is_due =
            |held: &mut (Clock, _, Instant)| held.0 <= copied || now - held.2 >= COPY_TIMEOUT;
        while let Some((clock, position, _)) = self.held.pop_front_if(is_due) {
            self.released = Some((clock, position));
        }
        self.released.map(|(_, position)| position)
    }

    pub fn is_short_of_copies(&self, copied: Clock) -> bool {
        self.released.is_some_and(|(clock, _)| clock > copied)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checkpoint(number: u64) -> Checkpoint {
        Checkpoint {
            clock: Clock(number),
            position: LogPosition(10 * number),
            ..Default::default()
        }
    }

    #[test]
    fn the_log_is_kept_until_a_peer_has_it_or_the_timeout_has_passed() {
        let (mut releases, start) = (Releases::default(), Instant::now());
        assert_eq!(releases.advance(&checkpoint(1), Clock(0), start), None);
        assert_eq!(releases.advance(&checkpoint(2), Clock(1), start), Some(LogPosition(10)));
        assert!(!releases.is_short_of_copies(Clock(1)));

        let later = start + COPY_TIMEOUT;
        assert_eq!(releases.advance(&checkpoint(3), Clock(1), later), Some(LogPosition(20)));
        assert!(releases.is_short_of_copies(Clock(1)));
        assert_eq!(releases.advance(&checkpoint(3), Clock(3), later), Some(LogPosition(30)));
        assert!(!releases.is_short_of_copies(Clock(3)));
    }
}
