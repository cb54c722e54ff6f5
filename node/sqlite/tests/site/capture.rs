//! The log: what it yields, where it resumes, and when it stops.

use toklat_converge::Loss;
use toklat_protocol::Clock;
use toklat_site::{Severity, Site};

use crate::fixture::{Capture, Fixture, assert_gap, site_at, stop_reason};

const TABLE: &str = "CREATE TABLE t (id INTEGER PRIMARY KEY, u UNIQUE)";

#[tokio::test]
async fn replace_is_an_update_of_its_key_and_a_delete_of_others() {
    let site = Fixture::new(&format!("{TABLE}; INSERT INTO t VALUES (1, 'x'), (2, 'y')")).await;
    site.run("REPLACE INTO t VALUES (1, 'y'); REPLACE INTO t VALUES (1, 'y')");
    site.run("REPLACE INTO t (u) VALUES ('y')");
    let expected = ["t: 2|y >", "t: 1|x > 1|y", "t: 1|y >", "t: > 2|y"];
    assert_eq!(site.capture().await.changes().await, expected);
}

#[tokio::test]
async fn values_keep_their_storage_class() {
    let site = Fixture::new("CREATE TABLE t (v, r REAL)").await;
    site.run(
        "INSERT INTO t VALUES (0.1 + 0.2, 1), (x'00ff', 9e999), ('1', NULL), (x'', 0),
         (9007199254740993, 2.5), (CAST(x'ff0041' AS TEXT), -3), ('', 1e18)",
    );
    let lcrs = site.capture().await.lcrs().await;
    let rows: Vec<_> = lcrs.iter().map(|lcr| lcr.edit.after().unwrap().clone()).collect();
    assert_eq!(rows, site.rows("SELECT * FROM t"));
}

#[tokio::test]
async fn triggers_that_touch_the_same_row_leave_a_chain() {
    let site = Fixture::new(
        "CREATE TABLE t (id INT PRIMARY KEY, v, n); INSERT INTO t VALUES (1, 'a', 0);
         CREATE TRIGGER count BEFORE UPDATE OF v ON t BEGIN UPDATE t SET n = n + 1; END",
    )
    .await;
    site.run(
        "CREATE TRIGGER back AFTER DELETE ON t BEGIN INSERT INTO t VALUES (OLD.id, 'gone', 0); END;
         UPDATE t SET v = 'b'; DELETE FROM t",
    );
    let expected = ["t: 1|a|0 > 1|a|1", "t: 1|a|1 > 1|b|1", "t: 1|b|1 >", "t: > 1|gone|0"];
    assert_eq!(site.capture().await.changes().await, expected);
}

#[tokio::test]
async fn a_long_transaction_is_one_group() {
    let site = Fixture::new(TABLE).await;
    site.run(
        "WITH RECURSIVE n (i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n WHERE i < 25000)
         INSERT INTO t SELECT i, printf('%100d', i) FROM n",
    );
    let groups = site.capture().await.transactions().await.unwrap();
    assert_eq!(groups.iter().map(|group| group.lcrs.len()).collect::<Vec<_>>(), [25000]);
}

#[tokio::test]
async fn capture_resumes_after_released_rows() {
    let site = Fixture::new(TABLE).await;
    let mut first = site.capture().await;
    site.run("INSERT INTO t VALUES (1, 1), (2, 2)");
    assert_eq!(first.lcrs().await.len(), 2);
    first.log.release(first.checkpoint.position).await.unwrap();
    assert_eq!(site.shown("SELECT count(*) FROM _toklat_changes"), ["1"]);

    let mut session = site.site.session().await.unwrap();
    let announce = Clock(u64::MAX / 4);
    session.heartbeat(announce).await.unwrap();
    site.run("DELETE FROM sqlite_sequence; DELETE FROM t WHERE id = 1");
    let mut second = Capture::open(&site.site, Some(first.checkpoint.clone())).await.unwrap();
    let transactions = second.transactions().await.unwrap();
    assert_eq!(transactions, first.transactions().await.unwrap());
    assert_eq!(transactions[0].clock, announce.next());
    assert_eq!(transactions[1].lcrs.len(), 1);
    assert_eq!(second.stamper.reached().mark, session.mark().await.unwrap());
    assert_gap(Capture::open(&site.site, None).await, Loss::Log, "no longer holds change 1");
}

#[tokio::test]
async fn a_missing_file_or_another_sites_is_refused() {
    let mut site = Fixture::new(TABLE).await;
    let missing = site.path.with_extension("missing");
    assert!(stop_reason(site_at(&missing, "a").survey(&|_| true).await).contains("site.missing"));
    assert!(!missing.exists());

    site.site = site_at(&site.path, "b");
    assert_eq!(site.findings(Severity::Blocker).await.len(), 1);
    assert!(stop_reason(site.site.prepare(&site.catalog().await).await).contains("site \"a\""));
    site.run("UPDATE _toklat_site SET layout = 2");
    assert!(stop_reason(site_at(&site.path, "a").writer().await).contains("upgrade"));
}
