//! Waiting for a state, with a deadline.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// Far more than any step needs on a busy machine. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// As [`within`], with [`PATIENCE`].
#[track_caller]
pub fn eventually<T: Debug>(what: &str, look: impl FnMut() -> T, holds: impl Fn(&T) -> bool) -> T {
    within(PATIENCE, what, look, holds)
}

/// Looks until what it sees `holds`, and returns that. After `limit` it panics with the last sight.
#[track_caller]
pub fn within<T: Debug>(
    limit: Duration,
    what: &str,
    mut look: impl FnMut() -> T,
    holds: impl Fn(&T) -> bool,
) -> T {
    let start = Instant::now();
    loop {
        let seen = look();
        if holds(&seen) {
            return seen;
        }
        assert!(start.elapsed() < limit, "waited {limit:?} for {what}; last saw {seen:?}");
        std::thread::sleep((start.elapsed() / 4).clamp(LONGEST_PAUSE / 20, LONGEST_PAUSE));
    }
}
