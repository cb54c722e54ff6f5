//! Lost nodes, links, disks and quorums.

use std::fs;

use toklat_control::{ControlError, Trouble};

use crate::THREE;
use crate::lab::{Lab, pause};

crate::scenarios!(
    a_site_leaves_a_dead_leader_and_returns,
    a_site_leaves_a_dead_follower,
    an_isolated_node_returns_without_an_election,
    an_isolated_leader_is_replaced,
    wiped_and_damaged_nodes_rejoin,
    a_quorum_of_wiped_nodes_is_rebuilt,
    the_plan_outlives_the_quorum,
    a_failing_disk_is_reported_and_outlived,
    a_two_node_cluster_is_recovered,
    a_returning_majority_follows_a_recovery,
    troubles_move_a_site_or_raise_its_epoch,
);

fn others(node: &str) -> Vec<&'static str> {
    THREE.iter().copied().filter(|other| *other != node).collect()
}

/// A cluster whose leader, which is returned, runs `east`, or whose follower does.
async fn with_east_on(leader: bool) -> (Lab, String) {
    let lab = Lab::formed(THREE).await;
    let leading = lab.settled(THREE).await;
    let node = if leader { leading } else { others(&leading)[0].to_owned() };
    let pin = toklat_control::Command::Pin { site: "east".into(), node: Some(node.clone()) };
    assert_eq!(lab.node(&node).submit(pin).await, Ok(true));
    lab.east_is_on(&node).await;
    (lab, node)
}

async fn a_site_leaves_a_dead_leader_and_returns() {
    let (lab, leader) = with_east_on(true).await;
    let (watcher, epoch) =
        (lab.node(others(&leader)[0]), lab.node(&leader).plan().assignments["east"].epoch);
    lab.stop(&[&leader]).await;
    lab.until("left the leader", || watcher.plan().holder("east") != Some(&leader)).await;
    lab.start(&[&leader]).await;
    lab.settled(THREE).await;
    lab.east_is_on(&leader).await;
    assert_eq!(watcher.plan().assignments["east"].epoch, epoch + 2);
}

async fn a_site_leaves_a_dead_follower() {
    let (lab, follower) = with_east_on(false).await;
    lab.stop(&[&follower]).await;
    let watcher = lab.node(others(&follower)[0]);
    lab.until("left the follower", || watcher.plan().holder("east") != Some(&follower)).await;
    assert_eq!(watcher.plan().holder("west"), Some("n3"));
}

async fn an_isolated_node_returns_without_an_election() {
    let lab = Lab::formed(THREE).await;
    let leader = lab.settled(THREE).await;
    let (before, rest) = (lab.node(&leader).status(), others(&leader));
    // Cut off from all, and then from the leader alone.
    for (from, paused) in [(others(rest[1]), true), (vec![leader.as_str()], false)] {
        lab.cut(rest[1], &from);
        lab.until("cut off", || !lab.node(rest[1]).status().has_quorum).await;
        assert_eq!(lab.node(&leader).submit(pause(paused)).await, Ok(true));
        let refused = lab.node(rest[1]).submit(pause(paused)).await;
        assert!(matches!(refused, Err(ControlError::NoQuorum(_))), "{refused:?}");
        if !paused {
            lab.world().cut.clear();
        }
        lab.world().cut.retain(|pair| pair.contains(&leader));
        let plan = || lab.node(rest[1]).plan();
        lab.until("told by a peer", || plan().paused.is_empty() != paused).await;
    }
    lab.settled(THREE).await;
    assert_eq!(lab.node(rest[1]).status(), before);
}

async fn an_isolated_leader_is_replaced() {
    let lab = Lab::formed(THREE).await;
    let leader = lab.settled(THREE).await;
    lab.cut(&leader, &others(&leader));
    let refused = lab.node(&leader).submit(pause(true)).await;
    assert!(matches!(refused, Err(ControlError::NoQuorum(_))), "{refused:?}");
    let successor = || lab.node(others(&leader)[0]).status().leader.filter(|it| *it != leader);
    lab.until("replaced", || successor().is_some()).await;
    lab.world().cut.clear();
    lab.settled(THREE).await;
    assert!(lab.node(&leader).plan().paused.is_empty());
}

async fn wiped_and_damaged_nodes_rejoin() {
    let lab = Lab::formed(THREE).await;
    assert_eq!(lab.node("n1").submit(pause(true)).await, Ok(true));
    lab.wipe("n1").await;
    lab.start(&["n1"]).await;
    lab.settled(THREE).await;
    for (node, path) in [
        ("n2", lab.raft_file("n2", "log")),
        ("n3", lab.dir("n3").join("identity")),
        ("n1", lab.raft_file("n1", "vote")),
        ("n2", lab.dir("n2").join("plan")),
        ("n3", lab.raft_file("n3", "snapshot")),
    ] {
        lab.stop(&[node]).await;
        let whole = fs::read(&path).unwrap();
        assert!(!String::from_utf8_lossy(&whole).contains("s3cret"));
        fs::write(&path, &whole[1..]).unwrap();
        lab.start(&[node]).await;
        lab.settled(THREE).await;
        assert_eq!(lab.node(node).plan().paused.len(), 1);
    }
    assert!(lab.dir("n2").join("raft-1-0.damaged/log").exists());
    // Every vote has changed hands, and the quorum was never lost.
    assert!(lab.raft_file("n1", "log").exists());
}

async fn a_quorum_of_wiped_nodes_is_rebuilt() {
    for nodes in [&THREE[..2], &THREE[..1]] {
        let lab = Lab::formed(nodes).await;
        assert_eq!(lab.node("n1").submit(pause(true)).await, Ok(true));
        lab.settled(nodes).await;
        lab.stop(&["n1"]).await;
        let lost = if nodes.len() == 1 { lab.dir("n1").join("raft-1-0") } else { lab.dir("n1") };
        fs::remove_dir_all(lost).unwrap();
        lab.start(&["n1"]).await;
        lab.settled(nodes).await;
        assert_eq!(lab.node("n1").submit(pause(false)).await, Ok(true));
    }
}

async fn the_plan_outlives_the_quorum() {
    let lab = Lab::formed(THREE).await;
    assert_eq!(lab.node("n2").submit(pause(true)).await, Ok(true));
    let plan = lab.node("n2").plan();
    lab.stop(THREE).await;
    lab.start(&["n2"]).await;
    let watch = lab.node("n2").watch();
    assert_eq!(lab.node("n2").plan(), plan);
    assert!(matches!(lab.node("n2").submit(pause(false)).await, Err(ControlError::NoQuorum(_))));
    lab.start(&["n3"]).await;
    lab.settled(THREE).await;
    lab.start(&["n1"]).await;
    lab.settled(THREE).await;
    // Neither the replay of the log nor the late start of east's node changed anything.
    assert!(!watch.has_changed().unwrap());
}

async fn a_failing_disk_is_reported_and_outlived() {
    let lab = Lab::formed(THREE).await;
    let leader = lab.settled(THREE).await;
    let obstacle = lab.raft_file(&leader, "log.new");
    lab.until("obstructed", || fs::create_dir(&obstacle).is_ok()).await;
    let outcome = lab.node(&leader).submit(pause(true)).await;
    assert!(matches!(outcome, Ok(true) | Err(ControlError::NoQuorum(_))), "{outcome:?}");
    let status = || lab.node(&leader).status();
    lab.until("reported", || status().problem.is_some_and(|it| it.contains("free space"))).await;
    let other = lab.node(others(&leader)[0]);
    lab.until("replaced", || other.status().leader.is_some_and(|it| it != leader)).await;
    other.submit(pause(true)).await.unwrap();
    fs::remove_dir(obstacle).unwrap();
    lab.settled(THREE).await;
    assert_eq!(lab.node(&leader).plan().paused.len(), 1);
}

async fn a_two_node_cluster_is_recovered() {
    let (both, keep) = (&THREE[..2], ["n2".to_owned()]);
    let lab = Lab::formed(both).await;
    let n2 = lab.node("n2");
    assert_eq!(n2.submit(pause(true)).await, Ok(true));
    assert!(n2.recover(&keep).await.unwrap_err().to_string().contains("has a quorum"));
    lab.stop(&["n1"]).await;
    lab.until("without a quorum", || !n2.status().has_quorum).await;
    for (keep, words) in [(both, "n1 cannot be kept"), (&["n1"], "not among"), (&["n9"], "no node")]
    {
        let keep: Vec<_> = keep.iter().map(|&node| node.to_owned()).collect();
        assert!(n2.recover(&keep).await.unwrap_err().to_string().contains(words));
    }

    n2.recover(&keep).await.unwrap();
    assert!(n2.status().voters == keep && n2.plan().assignments["west"].epoch > 1);
    lab.east_is_on("n2").await;
    lab.start(&["n1"]).await;
    lab.settled(both).await;
    assert_eq!(lab.node("n1").submit(pause(false)).await, Ok(true));
}

async fn a_returning_majority_follows_a_recovery() {
    let lab = Lab::formed(THREE).await;
    lab.cut("n3", &["n1", "n2"]);
    lab.until("cut off", || !lab.node("n3").status().has_quorum).await;
    lab.node("n3").recover(&["n3".to_owned()]).await.unwrap();
    assert_eq!(lab.node("n3").submit(pause(true)).await, Ok(true));
    lab.world().cut.clear();
    assert_eq!(lab.settled(THREE).await, "n3");
    assert_eq!(lab.node("n1").plan().paused.len(), 1);
}

async fn troubles_move_a_site_or_raise_its_epoch() {
    let lab = Lab::formed(THREE).await;
    lab.world().troubles.insert("n1".into(), Trouble::Superseded { epoch: 41 });
    lab.until("raised", || lab.node("n1").plan().assignments["east"].epoch == 42).await;
    lab.world().without_database.extend(["n1".into(), "n2".into()]);
    lab.world().troubles.insert("n1".into(), Trouble::Unreachable);
    lab.east_is_on("n3").await;
}
