//! Tells when transactions come so fast that a role does better to let a few of them gather.

use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_millis(250);
/// A thousand a second. Below that, CPU is not short, and a pause would only add delay.
const RUSH_TRANSACTIONS: u64 = 250;
/// A piece of work of this many changes pays for its own overhead.
const LARGE_CHANGES: u64 = 500;

pub struct Rush {
    window_start: Instant,
    transactions: u64,
    is_on: bool,
}

impl Rush {
    pub fn new(now: Instant) -> Rush {
        Rush { window_start: now, transactions: 0, is_on: false }
    }

    /// Takes a piece of work that is done, and returns whether to pause before the next.
    pub fn calls_for_a_pause(&mut self, transactions: u64, changes: u64, now: Instant) -> bool {
        let elapsed = now - self.window_start;
        if elapsed >= WINDOW {
            self.is_on = elapsed < 2 * WINDOW && self.transactions >= RUSH_TRANSACTIONS;
            (self.window_start, self.transactions) = (now, 0);
        }
        self.transactions += transactions;
        self.is_on && (1..LARGE_CHANGES).contains(&changes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_small_pieces_of_a_fast_stream_are_paused() {
        let start = Instant::now();
        let mut rush = Rush::new(start);
        let mut pauses = |transactions, changes, milliseconds| {
            rush.calls_for_a_pause(
                transactions,
                changes,
                start + Duration::from_millis(milliseconds),
            )
        };
        assert!(!pauses(100, 100, 0) && !pauses(300, 300, 250));
        assert!(pauses(300, 300, 500));
        assert!(!pauses(1, 5000, 510), "a backlog is not held up");
        assert!(!pauses(1, 1, 2000), "the rush is over");
    }
}
