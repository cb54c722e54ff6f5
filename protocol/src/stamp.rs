//! The one order of transactions on which all sites agree.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// Microseconds since 1970. As a stamp it never falls behind anything its site has seen.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Clock(pub u64);

impl Clock {
    pub const ZERO: Clock = Clock(0);

    #[must_use]
    pub fn next(self) -> Clock {
        Clock(self.0.saturating_add(1))
    }

    #[must_use]
    pub fn previous(self) -> Clock {
        Clock(self.0.saturating_sub(1))
    }
}

/// RFC 3339, in UTC.
impl fmt::Display for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match i64::try_from(self.0).map(jiff::Timestamp::from_microsecond) {
            Ok(Ok(time)) => write!(f, "{time:.6}"),
            _ => write!(f, "{} microseconds after 1970", self.0),
        }
    }
}

/// The site where a transaction was committed, in one of its lives. A site that is added again, or
/// returns after a gap in its log, begins a new life with a trail of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Origin(pub u64);

impl Origin {
    /// A hash of the name, with the life in its lowest 16 bits.
    pub fn of_life(name: &str, life: u16) -> Origin {
        Origin(xxhash_rust::xxh3::xxh3_64(name.as_bytes()) >> 16 << 16 | u64::from(life))
    }

    /// The site's first life.
    pub fn of_site(name: &str) -> Origin {
        Origin::of_life(name, 0)
    }

    pub fn life(self) -> u16 {
        self.0 as u16
    }

    pub fn is_same_site(self, other: Origin) -> bool {
        self.0 >> 16 == other.0 >> 16
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// Sorts by clock; the origin breaks ties.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Stamp {
    pub clock: Clock,
    pub origin: Origin,
}

/// One clock per origin. An origin that is not listed stands at zero.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frontiers(BTreeMap<Origin, Clock>);

impl Frontiers {
    pub fn get(&self, origin: Origin) -> Clock {
        self.0.get(&origin).copied().unwrap_or_default()
    }

    /// Never lowers a clock. Returns whether it rose.
    pub fn raise(&mut self, origin: Origin, clock: Clock) -> bool {
        let rises = clock > self.get(origin);
        if rises {
            self.0.insert(origin, clock);
        }
        rises
    }

    pub fn highest(&self) -> Clock {
        self.0.values().copied().max().unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Origin, Clock)> + '_ {
        self.0.iter().map(|(origin, clock)| (*origin, *clock))
    }
}

impl FromIterator<(Origin, Clock)> for Frontiers {
    fn from_iter<I: IntoIterator<Item = (Origin, Clock)>>(pairs: I) -> Self {
        Frontiers(pairs.into_iter().filter(|(_, clock)| *clock > Clock::ZERO).collect())
    }
}
