//! Each way to lose a part of the log stops capture.

use toklat_protocol::LogPosition;

use super::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v int)";

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_slot_that_moved_on_or_is_gone() {
    let database = Database::new(&SHARED, "moved", TABLE).await;
    let slot = &database.slot;
    database.sql(&format!(
        "INSERT INTO t VALUES (1); SELECT pg_replication_slot_advance('{slot}', pg_current_wal_lsn())"
    ));
    assert_stopped(database.open(None).await, "has moved on");
    database.sql(&format!("SELECT pg_drop_replication_slot('{slot}')"));
    assert_stopped(database.open(None).await, "is gone");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_slot_that_was_invalidated() {
    let server = Postgres::start_with("max_slot_wal_keep_size = 0");
    let database = Database::new(&server, "invalidated", TABLE).await;
    database.sql(
        &"DELETE FROM t; INSERT INTO t VALUES (1); SELECT pg_switch_wal(); CHECKPOINT;".repeat(3),
    );
    assert_stopped(database.open(None).await, "invalidated the replication slot");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_database_that_is_not_the_trails() {
    let database = Database::new(&SHARED, "replaced", TABLE).await;
    let end = database.open(None).await.unwrap().end;
    let ahead = Checkpoint { position: LogPosition(1 << 50), ..end.clone() };
    assert_stopped(database.open(Some(ahead)).await, "log ends at");
    let later_catalog = Checkpoint { catalog: 99, ..end.clone() };
    assert_stopped(database.open(Some(later_catalog)).await, "row 99 of toklat.catalog");
    database.sql("UPDATE toklat.site SET identity = identity # 1");
    assert_stopped(database.open(Some(end)).await, "not the database");
    database.sql("UPDATE toklat.site SET site = 'west'");
    assert_stopped(database.open(None).await, "is site west");
    assert_stopped(database.open_at(&SHARED.url("postgres"), None).await, "not set up");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_change_without_its_old_row() {
    for (name, change) in [("no_old", "UPDATE t SET v = 2"), ("old_key", "DELETE FROM t")] {
        let database = Database::new(&SHARED, name, TABLE).await;
        database.sql(&format!(
            "INSERT INTO t VALUES (1); ALTER TABLE t REPLICA IDENTITY DEFAULT; {change}"
        ));
        let mut capture = database.open(None).await.unwrap();
        assert_stopped(capture.catch_up(&database).await, "table t was changed while");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_publication_that_was_dropped() {
    let database = Database::new(&SHARED, "unpublished", TABLE).await;
    let mut capture = database.open(None).await.unwrap();
    database.sql("DROP PUBLICATION toklat; INSERT INTO t VALUES (1)");
    assert_stopped(capture.catch_up(&database).await, "publication `toklat` was dropped");
}
