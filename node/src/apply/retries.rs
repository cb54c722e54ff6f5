//! When parked transactions are tried again: on a backoff, and on an operator's word.

use std::time::{Duration, Instant};

use toklat_converge::Applier;

use super::Errand;

const FIRST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(10);
/// A long queue that keeps failing gets at most about a tenth of apply's time.
const REST_PER_WORK: u32 = 10;

pub struct Retries {
    delay: Duration,
    round: Round,
    ordered: Vec<Errand>,
}

enum Round {
    NoneNeeded,
    DueAt(Instant),
    RunningSince(Instant),
}

impl Retries {
    pub fn new() -> Retries {
        Retries { delay: FIRST_DELAY, round: Round::NoneNeeded, ordered: Vec::new() }
    }

    pub fn take(&mut self, errand: Errand, applier: &mut Applier) {
        // An operator who was told that apply is not running must not be obeyed later.
        if errand.done.is_closed() {
            return;
        }
        match errand.is_discard {
            true => errand.stamps.iter().for_each(|stamp| applier.discard(*stamp)),
            false => applier.retry(errand.stamps.clone()),
        }
        self.ordered.push(errand);
    }

    /// Called after each step.
    pub fn tend(&mut self, applier: &mut Applier, now: Instant) {
        let Some(parked) = applier.parked().filter(|_| !applier.has_errands()) else { return };
        for errand in self.ordered.drain(..) {
            let left =
                errand.stamps.iter().filter_map(|s| Some((*s, parked.get(s)?.error.clone())));
            errand.done.send(left.collect()).ok();
        }
        self.round = match self.round {
            _ if parked.is_empty() => {
                self.delay = FIRST_DELAY;
                Round::NoneNeeded
            }
            Round::NoneNeeded => Round::DueAt(now + self.delay),
            Round::RunningSince(start) => {
                self.delay = (2 * self.delay).min(LONGEST_DELAY);
                Round::DueAt(now + self.delay.max((now - start) * REST_PER_WORK))
            }
            Round::DueAt(due) if due > now => Round::DueAt(due),
            Round::DueAt(_) => {
                applier.retry(parked.keys().copied().collect());
                Round::RunningSince(now)
            }
        };
    }
}
