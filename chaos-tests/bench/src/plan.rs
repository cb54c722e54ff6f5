//! How much to run, and with what.

use std::time::Duration;

use crate::rig::Replicator;

#[derive(Debug)]
pub struct Plan {
    pub scale: f64,
    pub rounds: usize,
    /// Toklat comes last.
    pub replicators: Vec<Replicator>,
}

impl Plan {
    pub fn scaled(&self, full: u64) -> u64 {
        ((full as f64 * self.scale).round() as u64).max(1)
    }

    /// How long a steady load lasts, in whole seconds.
    pub fn duration(&self) -> Duration {
        Duration::from_secs(self.scaled(20))
    }
}
