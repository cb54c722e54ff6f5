//! Configurations that are refused with the reason, and change nothing.

use std::fs;

use toklat_chaos_tests::{Cluster, Outcome, toklat};

use crate::disks::commit_mark;
use crate::drill::{Drill, TWO_FILES, running};

/// `edit` leads to a refusal with this code and reason, and is then taken back.
#[track_caller]
fn refuses(cluster: &Cluster, edit: impl FnOnce(), command: &str, code: i32, reason: &str) {
    let before = fs::read_to_string(cluster.folder().join("cluster.toml")).expect("it is there");
    edit();
    cluster.run(command).exits(code).says(reason);
    cluster.edit_config(|_| before.clone());
    cluster.play("exit 0 config diff => version 1");
}

#[test]
fn unknown_sites_and_unconfirmed_removals_are_refused() {
    let cluster = running(TWO_FILES, &["w"]);
    let additions = [
        ("[[table]]\nname = 't'\nconflict = [{ resolve = 'home', site = 'mars' }]", "mars"),
        ("[[table]]\nname = 't'\nexclude = true", "--yes"),
    ];
    for (entry, reason) in additions {
        refuses(&cluster, || cluster.append(entry), "config apply", 2, reason);
    }
    refuses(&cluster, || cluster.remove_node_from_file("w"), "config apply", 2, "--yes");
    cluster.play("exit 2 assign mars --to a => mars\nexit 2 drain mars => mars\nexchange a b");
}

#[test]
fn a_removal_that_would_lose_the_quorum_is_refused() {
    let cluster = running(TWO_FILES, &["w"]);
    cluster.play("kill b\nawait exit 0 drain w --undo");
    cluster.await_status("/nodes/1/reachable", false);
    let remove = || cluster.remove_node_from_file("w");
    refuses(&cluster, remove, "config apply --yes", 1, "no majority");
    assert_eq!(cluster.nodes_that_are("voter"), ["a", "b", "w"]);
}

#[test]
fn a_removal_that_would_strand_changes_is_refused() {
    let cluster = running(TWO_FILES, &["w"]);
    cluster.play("toklat pause link a b");
    commit_mark(&cluster, "w");
    cluster.play("kill a");
    let remove = || cluster.remove_node_from_file("w");
    refuses(&cluster, remove, "config apply --yes", 1, "no remaining node has");
}

#[test]
fn of_concurrent_applies_none_is_based_on_a_version_that_is_gone() {
    let cluster = running(TWO_FILES, &["w"]);
    let text = fs::read_to_string(cluster.folder().join("cluster.toml")).expect("it is there");
    let outcomes = std::thread::scope(|scope| {
        let applies = [1, 2, 3, 4].map(|hours| {
            let file = cluster.folder().join(format!("{hours}.toml"));
            fs::write(&file, format!("trail_retention = '{hours}h'\n{text}")).expect("it is ours");
            let mut command = toklat(cluster.folder());
            command.args(["config", "apply", "--config"]).arg(file);
            scope.spawn(move || Outcome::of(&mut command))
        });
        applies.map(|apply| apply.join().expect("it runs"))
    });
    let (taken, refused): (Vec<_>, Vec<_>) =
        outcomes.into_iter().partition(|it| it.code == Some(0));
    for outcome in refused {
        outcome.exits(1).says("compare again");
    }
    for version in 2..=taken.len() + 1 {
        let makers = taken.iter().filter(|it| it.mentions(&format!("now version {version}.")));
        assert_eq!(makers.count(), 1, "{taken:?}");
    }
    cluster.await_status("/config_version", taken.len() + 1);
}
