use std::sync::Arc;

use toklat_protocol::{
    Checkpoint, Clock, Edit, LogPosition, Marker, Transaction, TransactionHeader, decode_record,
};

use super::{Story, encoded, site};
use crate::Stamper;

enum Logged {
    Commit { time: u64 },
    Group { times: [u64; 3] },
    Barrier { announce: u64, west: u64 },
    Heartbeat { announce: u64 },
}
use Logged::{Barrier, Commit, Group, Heartbeat};

/// One record of east's log.
fn capture(from: Checkpoint, log: &[Logged]) -> (Vec<Transaction>, Checkpoint) {
    let (shape, new) = (Arc::new(Story::new("id", "-").shape), encoded("1"));
    let insert = Edit::Insert { new: new.as_bytes() };
    let mut stamper = Stamper::resume(site("east"), from);
    for logged in log {
        let commit_time = Clock(if let Commit { time } = logged { *time } else { 0 });
        let is_group = matches!(logged, Group { .. });
        stamper.begin(TransactionHeader { commit_time, is_group, ..Default::default() });
        match *logged {
            Commit { .. } => stamper.lcr(&shape, &insert),
            Group { times } => {
                times.iter().for_each(|t| stamper.lcr_at(Clock(*t), &shape, &insert))
            }
            Barrier { announce, west } => {
                let seen = [(site("west"), Clock(west))].into_iter().collect();
                stamper.marker(Marker::Barrier { announce: Clock(announce), seen });
            }
            Heartbeat { announce } => {
                stamper.marker(Marker::Heartbeat { announce: Clock(announce) })
            }
        }
        stamper.commit(LogPosition(0));
    }
    let chunks = stamper.finish_record(Vec::new());
    (decode_record(&chunks, Clock::ZERO).unwrap(), chunks[0].checkpoint().unwrap().clone())
}

/// Each transaction's clock, and what it had seen of west.
fn stamps(log: &[Logged]) -> Vec<(u64, u64)> {
    let (transactions, _) = capture(Checkpoint::default(), log);
    transactions.iter().map(|t| (t.clock.0, t.seen.get(site("west")).0)).collect()
}

#[test]
fn clocks_follow_commit_times_but_never_go_back() {
    let log = [Commit { time: 50 }, Commit { time: 20 }, Commit { time: 51 }, Commit { time: 90 }];
    assert_eq!(stamps(&log), [(50, 0), (51, 0), (52, 0), (90, 0)]);
}

#[test]
fn what_follows_a_marker_is_stamped_above_what_it_announced() {
    let log = [Barrier { announce: 70, west: 60 }, Commit { time: 5 }, Heartbeat { announce: 80 }];
    assert_eq!(stamps(&log), [(71, 60), (81, 60)]);
}

#[test]
fn a_barrier_that_lands_late_takes_nothing_back() {
    let barrier = |clock| Barrier { announce: clock, west: clock };
    assert_eq!(stamps(&[barrier(70), barrier(30), Commit { time: 5 }]), [(71, 70)]);
}

#[test]
fn each_change_of_a_group_has_its_own_clock() {
    let (transactions, _) = capture(Checkpoint::default(), &[Group { times: [10, 10, 40] }]);
    let clocks: Vec<_> = transactions[0].lcrs.iter().map(|lcr| lcr.clock.0).collect();
    assert_eq!(clocks, [10, 11, 40]);
}

#[test]
fn a_capture_that_resumes_gives_the_same_transactions() {
    let log = [Commit { time: 50 }, Barrier { announce: 70, west: 60 }, Commit { time: 5 }];
    let (mut resumed, checkpoint) = capture(Checkpoint::default(), &log[..2]);
    resumed.extend(capture(checkpoint, &log[2..]).0);
    assert_eq!(resumed, capture(Checkpoint::default(), &log).0);
}
