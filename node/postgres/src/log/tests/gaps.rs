//! Each way to lose a part of the log stops capture, and is told from a database that went back.

use std::process::Command;

use super::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v int)";

impl Database<'_> {
    /// Commits and captures `script`, with no marker after it, and returns the trail's end.
    async fn capture_only(
        &self,
        trail_end: Option<Checkpoint>,
        script: &str,
    ) -> Option<Checkpoint> {
        let mut capture = self.open(trail_end).await.unwrap();
        capture.catch_up(self).await.unwrap();
        self.sql(script);
        let start = Instant::now();
        while capture.step().await.unwrap().is_empty() {
            assert!(start.elapsed() < DEADLINE, "the change never came");
        }
        let capture_end = capture.end.clone();
        drop(capture);
        wait_until(|| self.slot_has("active") == "f").await;
        Some(capture_end)
    }
}

const GROW: &str = "INSERT INTO t SELECT generate_series(1000, 9000); SELECT pg_switch_wal()";

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_slot_that_moved_on_is_gone_or_was_recreated() {
    let database = Database::new(&SHARED, "moved", TABLE).await;
    let (slot, end) =
        (&database.slot, database.capture_only(None, "INSERT INTO t VALUES (1)").await);
    database.sql(&format!(
        "INSERT INTO t VALUES (2); SELECT pg_replication_slot_advance('{slot}', pg_current_wal_lsn())"
    ));
    assert_gap(database.open(end.clone()).await, Loss::Log, "has moved on");
    database.sql(&format!("SELECT pg_drop_replication_slot('{slot}')"));
    assert_gap(database.open(end.clone()).await, Loss::Log, "is gone");
    database.sql(&format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')"));
    assert_gap(database.open(end).await, Loss::Log, "recreated");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_slot_that_was_invalidated() {
    let server = Postgres::start_with("max_slot_wal_keep_size = 0");
    let database = Database::new(&server, "invalidated", TABLE).await;
    let end = database.capture_only(None, "INSERT INTO t VALUES (1)").await;
    database.sql(
        &"DELETE FROM t; INSERT INTO t VALUES (1); SELECT pg_switch_wal(); CHECKPOINT;".repeat(3),
    );
    assert_gap(database.open(end.clone()).await, Loss::Log, "max_slot_wal_keep_size");
    server.restart();
    assert_gap(database.open(end).await, Loss::Log, "max_slot_wal_keep_size");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_server_whose_files_were_put_back() {
    let server = Postgres::start();
    let database = Database::new(&server, "rewound", TABLE).await;
    let first = database.capture_only(None, "INSERT INTO t VALUES (1)").await;
    server.stop();
    let backup = server.socket_dir().join("backup");
    let copy = Command::new("cp").arg("-a").args([server.data_dir(), &backup]).status();
    assert!(copy.unwrap().success());
    server.restart();
    // No marker is lost with this commit, and the timeline stays the same.
    let mut capture = database.open(first.clone()).await.unwrap();
    database.sql("INSERT INTO t VALUES (2)");
    while capture.step().await.unwrap().is_empty() {}
    let second = Some(capture.end.clone());
    drop(capture);
    let third = database.capture_only(second.clone(), "INSERT INTO t VALUES (3)").await;

    server.crash();
    std::fs::remove_dir_all(server.data_dir()).unwrap();
    std::fs::rename(&backup, server.data_dir()).unwrap();
    server.restart();
    database.sql(GROW);
    assert!(database.open(first.clone()).await.is_ok());
    assert_gap(database.open(second.clone()).await, Loss::Rewind, "has other commits");
    // As after pg_basebackup, which leaves slots out.
    database.sql(&format!("SELECT pg_drop_replication_slot('{}')", database.slot));
    assert_gap(database.open(second).await, Loss::Rewind, "is gone");
    assert_gap(database.open(third).await, Loss::Rewind, "markers end at");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_standby_that_was_promoted_without_the_slot_or_the_last_commit() {
    let server = Postgres::start();
    let database = Database::new(&server, "promoted", TABLE).await;
    let standby = server.standby("");
    let kept = database.capture_only(None, "INSERT INTO t VALUES (1)").await;
    standby.await_replay_of(&server);
    standby.promote();
    let lost = database.capture_only(kept.clone(), "INSERT INTO t VALUES (2)").await;
    standby.sql("promoted", GROW);
    let url = standby.url("promoted");
    assert_gap(database.open_at(&url, kept).await, Loss::Log, "is gone");
    assert_gap(database.open_at(&url, lost).await, Loss::Rewind, "left timeline 1");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_dump_that_was_restored_in_place() {
    let database = Database::new(&SHARED, "dump", TABLE).await;
    let dump = SHARED.program("pg_dump").args(["--clean", "dump"]).output().unwrap().stdout;
    let end = database.capture_only(None, "INSERT INTO t VALUES (1)").await;
    database.sql(&String::from_utf8(dump).unwrap());
    let site = database.site();
    assert_gap(site.prepare(&catalog_of(&site).await).await, Loss::Rewind, "from a dump");
    assert_gap(database.open(end).await, Loss::Rewind, "markers end at");

    let database = Database::new(&SHARED, "live", TABLE).await;
    let mut capture = database.open(None).await.unwrap();
    database
        .sql("BEGIN; TRUNCATE t, toklat.marker; INSERT INTO toklat.marker VALUES (1, 0); COMMIT");
    assert_gap(capture.catch_up(&database).await, Loss::Rewind, "restoring a dump");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_database_that_is_not_the_trails() {
    let database = Database::new(&SHARED, "replaced", TABLE).await;
    let end = database.open(None).await.unwrap().end;
    let later_catalog = Checkpoint { catalog: 99, ..end.clone() };
    assert_gap(database.open(Some(later_catalog)).await, Loss::Rewind, "row 99 of toklat.catalog");
    let ahead = Checkpoint { position: toklat_protocol::LogPosition(1 << 50), ..end.clone() };
    assert_gap(database.open(Some(ahead)).await, Loss::Rewind, "log ends at");
    assert_gap(database.open(Some(end.clone())).await, Loss::Rewind, "log ends at");
    database.sql("UPDATE toklat.site SET identity = identity # 1");
    assert_gap(database.open(Some(end)).await, Loss::Rewind, "not the database");
    database.sql("UPDATE toklat.site SET site = 'west'");
    assert_stopped(database.open(None).await, "is site west");
    assert_gap(database.open_at(&SHARED.url("postgres"), None).await, Loss::Rewind, "not set up");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_change_without_its_old_row() {
    for (name, change) in [("no_old", "UPDATE t SET v = 2"), ("old_key", "DELETE FROM t")] {
        let database = Database::new(&SHARED, name, TABLE).await;
        database.sql(&format!(
            "INSERT INTO t VALUES (1); ALTER TABLE t REPLICA IDENTITY DEFAULT; {change};
             ALTER TABLE t REPLICA IDENTITY FULL"
        ));
        let mut capture = database.open(None).await.unwrap();
        assert_gap(capture.catch_up(&database).await, Loss::Log, "table t was changed while");
        drop(capture);
        assert_gap(database.open(None).await, Loss::Log, "table t was changed while");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_publication_that_was_tampered_with_until_the_site_is_renewed() {
    let database = Database::new(&SHARED, "unpublished", TABLE).await;
    database
        .sql("INSERT INTO toklat.bases VALUES ('k', 'b'); UPDATE toklat.progress SET version = 9");
    let site = database.site();
    let catalog = catalog_of(&site).await;
    let (alter, all) = ("ALTER PUBLICATION toklat", "insert, update, delete, truncate");
    let rounds = [
        ("DROP PUBLICATION toklat".to_owned(), String::new(), "was dropped"),
        (format!("{alter} DROP TABLE t"), format!("{alter} ADD TABLE t"), "public.t was taken out"),
        (
            format!("{alter} SET (publish = 'update')"),
            format!("{alter} SET (publish = '{all}')"),
            "was altered",
        ),
    ];
    for (life, (change, change_back, cause)) in (1..).zip(rounds) {
        let mut capture = database.open(None).await.unwrap();
        database.sql(&format!("{change}; INSERT INTO t VALUES ({life}); {change_back}"));
        assert_gap(site.session().await.unwrap().mark().await, Loss::Log, cause);
        assert_gap::<()>(Err(capture.run_until_fault().await), Loss::Log, cause);
        assert_gap(site.prepare(&catalog).await, Loss::Log, cause);
        assert!(
            site.survey(&|_| true).await.unwrap().findings[0].fix.contains("rejoin unpublished")
        );

        site.renew(Origin(life), &catalog).await.unwrap();
        database.sql(&format!("DELETE FROM t WHERE id = {life}"));
        site.renew(Origin(life), &catalog).await.unwrap();
        assert_gap(database.open(Some(capture.end)).await, Loss::Rewind, "not the database");
        let captured = database.open(None).await.unwrap().catch_up(&database).await.unwrap();
        assert_eq!(outline(&captured), [format!("delete t ({life},NULL)")]);
    }
    assert_eq!(
        database.sql("SELECT count(*), max(version) FROM toklat.bases, toklat.progress"),
        "1|9"
    );
}
