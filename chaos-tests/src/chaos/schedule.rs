//! Which faults come when, and which of them overlap.

use clap::ValueEnum;
use fastrand::Rng;

const OVERLAP_CHANCE: f64 = 0.5;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Fault {
    Kill,
    KillAll,
    Freeze,
    Partition,
    OneWayPartition,
    BadNetwork,
    DatabaseCrash,
    Wipe,
    Corruption,
    FullDisk,
    DatabaseClock,
    NodeClock,
    AddNode,
    RemoveNode,
    AddSite,
    RemoveSite,
    LoseSite,
    Drain,
    Assign,
    HandlerChange,
}

impl Fault {
    pub fn all() -> &'static [Fault] {
        Fault::value_variants()
    }

    /// With two copies of each trail, one disk may be lost at a time.
    pub(super) fn needs_whole_cluster(self) -> bool {
        self.loses_disk() || self.needs_quorum()
    }

    /// It returns while the cluster is still at it, so that the next fault can get in between.
    pub(super) fn changes_sites(self) -> bool {
        matches!(self, Fault::AddSite | Fault::RemoveSite | Fault::LoseSite)
    }

    fn loses_disk(self) -> bool {
        matches!(self, Fault::Wipe | Fault::Corruption | Fault::LoseSite)
    }

    /// It is a command, or waits for roles to move.
    fn needs_quorum(self) -> bool {
        use Fault::*;
        self.changes_sites()
            || matches!(self, Freeze | AddNode | RemoveNode | Drain | Assign | HandlerChange)
    }

    fn may_follow(self, first: Fault) -> bool {
        let is_second_disk =
            self.loses_disk() && (first.loses_disk() || first == Fault::RemoveNode);
        !(self.needs_quorum() || is_second_disk || first == Fault::KillAll)
    }
}

/// The faults of an episode, one or two, are healed together.
pub fn episodes(rng: &mut Rng, kinds: &[Fault], count: usize) -> Vec<Vec<Fault>> {
    let mut episodes: Vec<Vec<Fault>> = Vec::new();
    let mut deck = Vec::new();
    for _ in 0..count {
        if deck.is_empty() {
            deck = kinds.to_vec();
            rng.shuffle(&mut deck);
        }
        let fault = deck.pop().expect("there is a kind of fault");
        let overlaps = rng.f64() < OVERLAP_CHANCE;
        match episodes.last_mut() {
            Some(last)
                if (overlaps || last[0].changes_sites())
                    && last.len() == 1
                    && fault.may_follow(last[0]) =>
            {
                last.push(fault);
            }
            _ => episodes.push(vec![fault]),
        }
    }
    episodes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_comes_once_a_round_and_no_two_disks_are_lost_together() {
        for seed in 0..100 {
            let episodes = episodes(&mut Rng::with_seed(seed), Fault::all(), Fault::all().len());
            assert!(Fault::all().iter().all(|kind| episodes.concat().contains(kind)));
            let disks = |faults: &Vec<Fault>| faults.iter().filter(|it| it.loses_disk()).count();
            assert_eq!(episodes.iter().map(disks).max(), Some(1));
        }
    }
}
