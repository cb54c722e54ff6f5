//! Tells the node how far trails may be purged for this site.

use std::time::{Duration, Instant};

use toklat_converge::{Fault, Mark};
use toklat_protocol::Clock;

/// Batches do not wait for the disk, and would have to wait for a flush between them.
const FLUSH_INTERVAL: Duration = Duration::from_secs(2);
/// When no batch has come for this long, a flush holds up nothing.
const LULL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct DurableWatermark {
    clock: Clock,
    /// Flushed, with the mark that capture has yet to pass.
    pending: Option<(Clock, Mark)>,
    flushed_at: Option<Instant>,
    /// The last committed watermark, and since when it stands.
    latest: Option<(Clock, Instant)>,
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
        self.latest.take_if(|(clock, _)| *clock != committed);
        let (_, since) = self.latest.get_or_insert_with(|| (committed, Instant::now()));
        let is_due = since.elapsed() >= LULL
            || self.flushed_at.is_none_or(|at| at.elapsed() >= FLUSH_INTERVAL);
        if committed > self.clock && self.pending.is_none() && is_due {
            self.flushed_at = Some(Instant::now());
            match flush.await {
                Ok(mark) => self.pending = Some((committed, mark)),
                Err(Fault::Contention) => {}
                Err(fault) => return Err(fault),
            }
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
