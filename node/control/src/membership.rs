//! Decides which nodes are in the Raft group, and which of them vote.

use std::collections::{BTreeMap, BTreeSet};

use toklat_cluster_config::Cluster;

use crate::raft::{Membership, RaftId};

const MAX_VOTERS: usize = 5;

/// The nodes that vote once all have joined.
pub fn voters_of(cluster: &Cluster) -> Vec<String> {
    cluster.nodes.iter().take(MAX_VOTERS).map(|node| node.name.clone()).collect()
}

/// The first in the file among the nodes that have a `member` fit to vote.
pub(crate) fn choose_voters(
    cluster: &Cluster,
    member: impl Fn(&str) -> Option<RaftId>,
) -> BTreeSet<RaftId> {
    cluster.nodes.iter().filter_map(|node| member(&node.name)).take(MAX_VOTERS).collect()
}

/// Whether `present` has a majority of each set. While the voters change there are two.
pub(crate) fn is_quorum(voters: &[BTreeSet<RaftId>], present: &BTreeSet<RaftId>) -> bool {
    let has_majority = |set: &BTreeSet<_>| set.intersection(present).count() > set.len() / 2;
    !voters.is_empty() && voters.iter().all(has_majority)
}

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    AddLearner(RaftId, String),
    SetVoters(BTreeSet<RaftId>),
    RemoveLearner(RaftId),
}

/// The next step towards one member for each node of the configuration. `live` has the id under
/// which each answering node runs Raft.
pub(crate) fn next_step(
    cluster: &Cluster,
    membership: &Membership,
    live: &BTreeMap<String, RaftId>,
    is_caught_up: impl Fn(RaftId) -> bool,
) -> Option<Step> {
    let voters = match membership.get_joint_config().as_slice() {
        [voters] => voters,
        half_changed => return half_changed.last().cloned().map(Step::SetVoters),
    };
    let is_configured = |name: &str| cluster.node(name).is_some();
    let is_new = |name, id| is_configured(name) && membership.get_node(id).is_none();
    if let Some((name, id)) = live.iter().find(|(name, id)| is_new(name, id)) {
        return Some(Step::AddLearner(*id, name.clone()));
    }

    let wanted = choose_voters(cluster, |name| {
        let sitting = membership.nodes().find(|(id, it)| it.name == name && voters.contains(id));
        live.get(name).copied().filter(|&id| is_caught_up(id)).or(sitting.map(|(id, _)| *id))
    });
    let present = live.values().copied().collect();
    if wanted != *voters && is_quorum(std::slice::from_ref(&wanted), &present) {
        return Some(Step::SetVoters(wanted));
    }

    let (gone, _) = membership.nodes().find(|(id, node)| {
        let is_replaced = live.get(&node.name).is_some_and(|current| current != *id);
        !voters.contains(id) && (is_replaced || !is_configured(&node.name))
    })?;
    Some(Step::RemoveLearner(*gone))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::tests::cluster;
    use crate::raft::Named;

    #[test]
    fn a_wiped_voter_is_replaced_once_it_has_caught_up() {
        let cluster = cluster(3, "url = 'sqlite:a'");
        let live =
            [("n1", 1), ("n2", 2), ("n3", 13)].map(|(name, id)| (name.to_owned(), id)).into();
        let step = |voters: [RaftId; 3], learner: Option<RaftId>, caught_up: bool| {
            let named = |id: RaftId| (id, Named { name: format!("n{}", id % 10) });
            let nodes: BTreeMap<_, _> = voters.into_iter().chain(learner).map(named).collect();
            next_step(&cluster, &Membership::new(vec![voters.into()], nodes), &live, |_| caught_up)
        };
        assert_eq!(step([1, 2, 3], None, false), Some(Step::AddLearner(13, "n3".into())));
        assert_eq!(step([1, 2, 3], Some(13), false), None);
        assert_eq!(step([1, 2, 3], Some(13), true), Some(Step::SetVoters([1, 2, 13].into())));
        assert_eq!(step([1, 2, 13], Some(3), true), Some(Step::RemoveLearner(3)));
        assert_eq!(step([1, 2, 13], None, false), None);
    }
}
