//! How far a copy has come.

use std::fmt;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use toklat_site::Finding;

const BAR_WIDTH: usize = 24;

/// Part of `status --json`, so fields are only added.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CopyStatus {
    pub from: String,
    pub phase: CopyPhase,
    pub rows: u64,
    /// An estimate, until all rows are there.
    pub total_rows: u64,
    /// Until all rows are there. Indexes take their time after that.
    pub seconds_left: Option<u64>,
    /// Indexes and constraints.
    pub indexes: u64,
    pub total_indexes: u64,
    /// What is not copied, or not exactly.
    pub findings: Vec<Finding>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CopyPhase {
    #[default]
    Schema,
    Snapshot,
    Rows,
    Indexes,
    Done,
}

impl CopyStatus {
    /// Of the rows, from 0 to 1.
    pub fn share(&self) -> f64 {
        match self.phase {
            CopyPhase::Schema | CopyPhase::Snapshot => 0.0,
            CopyPhase::Rows => self.rows as f64 / self.total_rows.max(1) as f64,
            CopyPhase::Indexes | CopyPhase::Done => 1.0,
        }
    }
}

impl fmt::Display for CopyStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let CopyStatus { rows, total_rows, indexes, total_indexes, .. } = self;
        let bar = "#".repeat((self.share() * BAR_WIDTH as f64) as usize);
        write!(f, "[{bar:.<BAR_WIDTH$}] {:3.0}%  ", (100.0 * self.share()).floor())?;
        match (self.phase, self.seconds_left) {
            (CopyPhase::Schema, _) => write!(f, "creating tables"),
            (CopyPhase::Snapshot, _) => write!(f, "waiting for a snapshot"),
            (CopyPhase::Rows, None) => write!(f, "{rows} of about {total_rows} rows"),
            (CopyPhase::Rows, Some(seconds)) => {
                let left = jiff::SignedDuration::from_secs(seconds.cast_signed());
                write!(f, "{rows} of about {total_rows} rows, {left:#} left")
            }
            (CopyPhase::Indexes, _) => {
                write!(f, "{rows} rows; {indexes} of {total_indexes} indexes and constraints")
            }
            (CopyPhase::Done, _) => write!(f, "{rows} rows; done"),
        }
    }
}

/// Counts rows against estimates, which give way to the facts table by table.
pub struct Meter {
    started: Instant,
    rows: u64,
    /// By table, how many rows are still expected, and the sum of that.
    expected: Vec<u64>,
    left: u64,
}

impl Meter {
    pub fn new(estimates: Vec<u64>) -> Meter {
        Meter {
            started: Instant::now(),
            rows: 0,
            left: estimates.iter().sum(),
            expected: estimates,
        }
    }

    pub fn count(&mut self, table: usize, rows: u64) {
        self.rows += rows;
        let expected = rows.min(self.expected[table]);
        self.expected[table] -= expected;
        self.left -= expected;
    }

    pub fn close(&mut self, table: usize) {
        self.left -= std::mem::take(&mut self.expected[table]);
    }

    pub fn show(&self, status: &mut CopyStatus) {
        self.show_after(self.started.elapsed(), status);
    }

    fn show_after(&self, elapsed: Duration, status: &mut CopyStatus) {
        (status.rows, status.total_rows) = (self.rows, self.rows + self.left);
        let seconds = elapsed.as_secs_f64() * self.left as f64 / self.rows as f64;
        status.seconds_left = (self.rows > 0).then_some(seconds.ceil() as u64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bar_and_the_time_left_follow_the_rows_whatever_was_estimated() {
        let mut meter = Meter::new(vec![10, 500, 300]);
        meter.count(0, 60);
        meter.count(1, 40);
        meter.close(1);
        let mut status = CopyStatus { phase: CopyPhase::Rows, ..CopyStatus::default() };
        meter.show_after(Duration::from_secs(30), &mut status);
        assert_eq!(
            status.to_string(),
            "[######..................]  25%  100 of about 400 rows, 1m 30s left"
        );
    }
}
