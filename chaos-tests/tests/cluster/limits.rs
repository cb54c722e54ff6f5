//! How long databases keep their logs, and nodes their trails.

use std::time::{Duration, Instant};

use toklat_chaos_tests::{Cluster, Engine, Site, eventually};

use crate::disks::commit_mark;
use crate::drill::{Drill, TWO_FILES, planned};
use crate::story::LineUp;

/// Returns a test of whether the site has dropped all that its log holds now.
pub fn forgetting(site: &Site) -> impl Fn() -> bool {
    let now = |query| site.rows(query).remove(0);
    let query = match site.engine() {
        Engine::Postgres => format!(
            "select count(*) from pg_replication_slots where confirmed_flush_lsn < '{}'",
            now("select pg_current_wal_lsn()")
        ),
        Engine::Sqlite => format!(
            "select count(*) from _toklat_changes where id <= {}",
            now("select max(id) from _toklat_changes")
        ),
    };
    move || {
        // A log is released up to a later transaction.
        site.sql(
            "update t set note = 'passing' where id = 2; update t set note = 'two' where id = 2",
        );
        site.rows(&query) == ["0"]
    }
}

run_on!(a_database_keeps_its_log_until_enough_nodes_have_it: sqlite, mixed);
fn a_database_keeps_its_log_until_enough_nodes_have_it(line_up: LineUp) {
    let cluster = planned(&line_up[..2], &["w"]);
    cluster.set("trail_copies = 3");
    cluster.play("form\nkill b");
    commit_mark(&cluster, "w");
    let is_forgotten = forgetting(cluster.site("a"));
    cluster.play("exit 1 wait --timeout 3s => site b");
    assert!(!is_forgotten());

    // The only two copies go, so the change can come from the log alone.
    cluster.play("kill a w\nwipe a w\nheal\nall: select count(*) from t where note = 'one' => 0");
    eventually("the log to be released", is_forgotten, |is| *is);
}

/// Adds rows of 32 KiB of random text to site a, each in a transaction.
fn add_noise(cluster: &Cluster, rows: usize) {
    for _ in 0..rows {
        let noise: String = (0..32 << 10).map(|_| fastrand::alphanumeric()).collect();
        cluster.site("a").sql(&format!("insert into log values ('{noise}', 0)"));
    }
}

#[test]
fn applied_trails_are_kept_for_the_retention() {
    const RETENTION: Duration = Duration::from_secs(8);
    let cluster = planned(TWO_FILES, &[]);
    cluster.set(&format!("trail_limit = '4MiB'\ntrail_retention = '{}s'", RETENTION.as_secs()));
    cluster.play("form");
    let written = Instant::now();
    add_noise(&cluster, 16);
    cluster.play("sync");
    let first = cluster.node("b").segments("a").remove(0);
    eventually("the purge", || first.exists(), |exists| !exists);
    assert!(written.elapsed() >= RETENTION);
}

run_on!(the_limit_warns_then_stops_capture_and_all_resumes: sqlite, mixed);
fn the_limit_warns_then_stops_capture_and_all_resumes(line_up: LineUp) {
    let cluster = planned(&line_up[..2], &["w"]);
    cluster.set("trail_limit = '1MiB'");
    cluster.play("form\nkill b");
    add_noise(&cluster, 20);
    cluster.play("await exit 0 status --json => % of trail_limit\na runs on a");
    add_noise(&cluster, 20);
    assert!(cluster.await_role("a", "capture", "stopped").contains("trail_limit"));
    add_noise(&cluster, 40);
    cluster.play(
        "b: delete from t where id = 1
         heal
         all: select count(*), count(distinct site) from log => 80|80
         all: select id from t => 2",
    );
    let status = || cluster.status().to_string();
    eventually("the warning to end", status, |status| !status.contains("trail_limit"));
}
