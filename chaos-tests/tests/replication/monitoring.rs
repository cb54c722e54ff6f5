//! `/metrics` and `/healthz`.

use toklat_chaos_tests::eventually;

use crate::story::{LineUp, NOTES, Story, two_sites};

run_on!(metrics_count_what_happened: sqlite, postgres);
fn metrics_count_what_happened(line_up: LineUp) {
    let cluster = two_sites(line_up, NOTES);
    cluster.tell(
        "cut
         a: insert into t values (3, 'a'), (4, 'a'), (5, 'a')
         b: insert into t values (3, 'b')
         heal",
    );
    let node = cluster.node("b");
    assert_eq!(node.get("/healthz"), (200, "ok\n".to_owned()));
    assert_eq!(node.get("/nothing").0, 404);
    let (status, page) = node.get("/metrics");
    assert_eq!(status, 200);
    let is_ours =
        |line: &str| line.is_empty() || line.starts_with('#') || line.starts_with("toklat_");
    assert!(page.lines().all(is_ours), "{page}");

    for (name, label, value) in [
        ("toklat_captured_changes_total", ("site", "b"), 1.0),
        ("toklat_applied_changes_total", ("origin", "a"), 3.0),
        ("toklat_conflicts_total", ("kind", "insert_exists"), 1.0),
        ("toklat_role_running", ("site", "b"), 2.0),
        ("toklat_peer_connected", ("peer", "a"), 1.0),
        ("toklat_link_up", ("origin", "a"), 1.0),
        ("toklat_link_lag_seconds", ("origin", "a"), 0.0),
    ] {
        eventually(name, || node.metric(name, &[label]), |seen| *seen == Some(value));
    }

    cluster.tell("toklat pause apply b\na: delete from t");
    eventually("lag", || node.metric("toklat_link_lag_seconds", &[]), |lag| *lag > Some(0.0));
}
