//! Tells the node how far trails may be purged for this site.

use std::time::{Duration, Instant};

use toklat_converge::{Fault, Writer};
use toklat_protocol::Clock;

/// Batches do not wait for the disk, and one flush serves many.
const FLUSH_INTERVAL: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct DurableWatermark {
    clock: Clock,
    flushed_at: Option<Instant>,
}

impl DurableWatermark {
    /// Returns a watermark that no crash of the database can take back.
    pub async fn follow(
        &mut self,
        committed: Clock,
        writer: &mut dyn Writer,
    ) -> Result<Clock, Fault> {
        if committed > self.clock && self.flushed_at.is_none_or(|at| at.elapsed() >= FLUSH_INTERVAL)
        {
            writer.flush().await?;
            (self.clock, self.flushed_at) = (committed, Some(Instant::now()));
        }
        Ok(self.clock)
    }
}
