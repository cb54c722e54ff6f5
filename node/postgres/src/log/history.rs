//! Which log a server has: its system, its timeline, and where that left the earlier ones.

use std::str::FromStr;

use tokio_postgres::types::PgLsn;
use toklat_converge::Fault;

use super::pgoutput::Malformed;
use crate::connect::Replication;

const ODD: Malformed = Malformed("an odd description of the server");

#[derive(Debug, Clone)]
pub(crate) struct History {
    pub system_identifier: u64,
    pub timeline: u32,
    pub wal_end: PgLsn,
    /// Each earlier timeline, and the point up to which it is part of this one.
    forks: Vec<(u32, PgLsn)>,
}

impl History {
    pub async fn read(connection: &mut Replication) -> Result<History, Fault> {
        let system = connection.query("IDENTIFY_SYSTEM").await?;
        let timeline = cell(&system, 1)?;
        let file = match timeline {
            1 => String::new(),
            _ => cell(&connection.query(&format!("TIMELINE_HISTORY {timeline}")).await?, 1)?,
        };
        let (system_identifier, wal_end) = (cell(&system, 0)?, cell(&system, 2)?);
        Ok(History { system_identifier, timeline, wal_end, forks: forks(&file).ok_or(ODD)? })
    }

    /// Why this log lacks what `timeline` had up to `position`.
    pub fn departure_from(&self, timeline: u32, position: PgLsn) -> Option<String> {
        let fork = self.forks.iter().find(|(earlier, _)| *earlier == timeline);
        match fork {
            _ if timeline == self.timeline => (self.wal_end < position)
                .then(|| format!("the server's log ends at {}, before {position}", self.wal_end)),
            Some((_, fork)) => (*fork < position).then(|| {
                format!("the server left timeline {timeline} at {fork}, before {position}")
            }),
            None => Some(format!(
                "the server is on timeline {}, which does not come from timeline {timeline} at \
                 {position}",
                self.timeline
            )),
        }
    }
}

pub(super) fn cell<T: FromStr>(row: &[Option<String>], index: usize) -> Result<T, Fault> {
    Ok(row.get(index).and_then(|cell| cell.as_deref()?.parse().ok()).ok_or(ODD)?)
}

/// Each line of a history file has a timeline, a position and a reason.
fn forks(file: &str) -> Option<Vec<(u32, PgLsn)>> {
    let lines =
        file.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let fork = |line: &str| {
        let mut fields = line.split_whitespace();
        Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
    };
    lines.map(fork).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_must_lie_on_the_way_to_the_servers_timeline() {
        let forks =
            forks("1\t0/100\tno recovery target\n\n# a note\n3\t0/200\tbefore x\n").unwrap();
        let history = History { system_identifier: 1, timeline: 4, wal_end: 0x300.into(), forks };
        let holds = |timeline, at: u64| history.departure_from(timeline, at.into()).is_none();
        assert!(holds(1, 0x100) && holds(3, 0x200) && holds(4, 0x300));
        assert!(!holds(1, 0x101) && !holds(3, 0x201) && !holds(4, 0x301));
        assert!(!holds(2, 0x10) && !holds(5, 0x10));
    }
}
