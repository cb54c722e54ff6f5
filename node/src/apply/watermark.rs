//! Tells the node how far trails may be purged for this site.

use std::time::{Duration, Instant};

use toklat_converge::{Fault, Mark};
use toklat_protocol::Clock;

/// Batches do not wait for the disk, and one flush serves many.
const FLUSH_INTERVAL: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct DurableWatermark {
    clock: Clock,
    /// Flushed, with the mark that capture has yet to pass.
    pending: Option<(Clock, Mark)>,
    flushed_at: Option<Instant>,
}

impl DurableWatermark {
    /// Returns a watermark that no crash of the database can take back, and no failover to a
    /// standby that capture waits for. `flush` is run only when it is due.
    pub async fn follow(
        &mut self,
        committed: Clock,
        captured: Mark,
        flush: impl Future<Output = Result<Mark, Fault>>,
    ) -> Result<Clock, Fault> {
        let is_due = self.flushed_at.is_none_or(|at| at.elapsed() >= FLUSH_INTERVAL);
        if committed > self.clock && self.pending.is_none() && is_due {
            (self.pending, self.flushed_at) =
                (Some((committed, flush.await?)), Some(Instant::now()));
        }
        if let Some((clock, _)) = self.pending.take_if(|(_, mark)| *mark <= captured) {
            self.clock = clock;
        }
        Ok(self.clock)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn it_rises_only_once_capture_has_passed_the_flush() {
        let mut watermark = DurableWatermark::default();
        for (committed, captured, expected) in [(10, 6, 0), (20, 6, 0), (30, 7, 10)] {
            let durable = watermark.follow(Clock(committed), Mark(captured), async { Ok(Mark(7)) });
            assert_eq!(durable.await, Ok(Clock(expected)));
        }
    }
}
