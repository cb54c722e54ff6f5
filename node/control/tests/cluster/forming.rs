//! Founding and joining.

use std::time::Duration;

use bytes::Bytes;
use toklat_control::{Assignment, ControlError};

use crate::THREE;
use crate::lab::{Lab, file, pause};

crate::scenarios!(
    a_majority_forms_and_the_rest_join_by_snapshot,
    rival_founders_make_one_cluster,
    a_half_founded_cluster_is_finished_without_its_founder,
    nodes_that_crash_while_forming_make_one_cluster,
    other_clusters_and_nodes_are_refused,
    garbage_gets_an_error,
);

#[tokio::test]
async fn clusters_of_any_size_form() {
    for nodes in [&THREE[..1], &THREE[..2], THREE, &["n1", "n2", "n3", "n4", "n5", "n6", "n7"]] {
        let (lab, last) = (Lab::formed(nodes).await, nodes[nodes.len() - 1]);
        assert_eq!(lab.node(last).status().voters, toklat_control::voters_of(&lab.seed));
        let plan = lab.node(last).plan();
        assert_eq!((plan.config_version, plan.holder("west")), (1, Some(last)));
        assert_eq!(plan.assignments["east"], Assignment { node: "n1".into(), epoch: 1 });
        assert_eq!(lab.node(last).submit(pause(true)).await, Ok(true));
        assert!(!plan.cluster.to_toml().contains("s3cret"));
        lab.stop(nodes).await;
    }
}

async fn a_majority_forms_and_the_rest_join_by_snapshot() {
    let mut lab = Lab::new(THREE);
    lab.start(&["n2"]).await;
    let alone = lab.node("n2").plan();
    assert!(alone.config_version == 0 && alone.assignments.is_empty());
    lab.start(&["n3"]).await;
    lab.settled(&["n2", "n3"]).await;
    for round in 0..25 {
        assert_eq!(lab.node("n3").submit(pause(round % 2 == 0)).await, Ok(true));
    }
    lab.seed.trail_copies = 1;
    lab.start(&["n1"]).await;
    lab.settled(THREE).await;
    let plan = lab.node("n1").plan();
    assert_eq!((plan.cluster.trail_copies, plan.paused.len()), (2, 1));
    assert!(lab.world().snapshots_sent > 0);
}

async fn rival_founders_make_one_cluster() {
    // n1 and n2 each see a majority, and each is first in it.
    let lab = Lab::new(THREE);
    lab.cut("n1", &["n2"]);
    lab.world().max_delay = Duration::from_millis(60);
    lab.start(THREE).await;
    lab.until("formed", || THREE.iter().all(|it| lab.node(it).plan().config_version == 1)).await;
    lab.world().cut.clear();
    lab.settled(THREE).await;
}

async fn a_half_founded_cluster_is_finished_without_its_founder() {
    let lab = Lab::new(THREE);
    lab.world().censored = Some("Fetch");
    lab.start(THREE).await;
    let is_founder = |node: &&str| lab.node(node).plan().config_version == 1;
    lab.until("founded", || THREE.iter().any(is_founder)).await;
    let founder = THREE.iter().copied().find(is_founder).unwrap();
    lab.stop(&[founder]).await;
    lab.world().censored = None;
    lab.settled(THREE).await;
    lab.start(&[founder]).await;
    lab.settled(THREE).await;
}

async fn nodes_that_crash_while_forming_make_one_cluster() {
    let lab = Lab::new(THREE);
    lab.world().max_delay = Duration::from_millis(10);
    lab.world().loss = 0.03;
    lab.start(THREE).await;
    for _ in 0..30 {
        tokio::time::sleep(Duration::from_millis(fastrand::u64(..80))).await;
        let victim = [THREE[fastrand::usize(..3)]];
        lab.stop(&victim).await;
        lab.start(&victim).await;
    }
    lab.world().loss = 0.0;
    lab.settled(THREE).await;
}

async fn other_clusters_and_nodes_are_refused() {
    let (mut lab, other) = (Lab::formed(THREE).await, Lab::formed(THREE).await);
    assert_eq!(other.node("n3").submit(pause(true)).await, Ok(true));
    other.stop(THREE).await;
    lab.wipe("n3").await;
    std::fs::rename(other.dir("n3"), lab.dir("n3")).unwrap();

    assert!(matches!(lab.start_in("n3", "n2").await, Err(ControlError::Foreign(_))));
    lab.seed.name = "other".into();
    assert!(matches!(lab.start_in("n3", "n3").await, Err(ControlError::Foreign(_))));
    lab.seed = file(THREE);

    lab.start(&["n3"]).await;
    let says_so =
        |node| lab.node(node).status().problem.is_some_and(|it| it.contains("different clusters"));
    lab.until("refused", || says_so("n3") && says_so("n1")).await;
    assert!(!lab.node("n3").status().has_quorum && lab.node("n1").plan().paused.is_empty());
}

async fn garbage_gets_an_error() {
    let lab = Lab::formed(&["n1"]).await;
    let (deep, huge) = ([b"\x01".as_slice(), &[b'['; 100_000]].concat(), vec![1; 17 << 20]);
    for (message, words) in [
        (b"".as_slice(), "empty"),
        (b"\x02{}", "version 2"),
        (b"\x01\xff", "malformed"),
        (&deep, "malformed"),
        (&huge, "16 MiB"),
    ] {
        let answer = lab.node("n1").handle("n2", Bytes::copy_from_slice(message)).await;
        assert!(String::from_utf8_lossy(&answer).contains(words), "{answer:?}");
    }
    assert_eq!(lab.node("n1").submit(pause(true)).await, Ok(true));
}
