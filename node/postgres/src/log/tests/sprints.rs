//! A long backlog, read by SQL.

use super::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, note text)";
const SLOTS: &str = "SELECT count(*) FROM pg_replication_slots WHERE temporary";

/// 120,000 rows, which is several legs, and a transaction that stays open across all of them.
async fn write_backlog(database: &Database<'_>) {
    let url = database.server.url(database.name);
    let (straggler, connection) =
        tokio_postgres::connect(&url, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    straggler.batch_execute("BEGIN; INSERT INTO t VALUES (-1, 'late')").await.unwrap();
    database.sql(
        "DO $$ BEGIN FOR i IN 0..119 LOOP
            INSERT INTO t SELECT g, md5(g::text) FROM generate_series(i * 1000, i * 1000 + 999) g;
            COMMIT;
        END LOOP; END $$",
    );
    straggler.batch_execute("COMMIT").await.unwrap();
}

fn rows(transactions: &[Transaction]) -> usize {
    transactions.iter().map(|transaction| transaction.lcrs.len()).sum()
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_sprint_gives_what_the_stream_gives_and_leaves_the_slot_alone() {
    let server = Postgres::start_recent("");
    let database = Database::new(&server, "sprint", TABLE).await;
    let mut capture = database.open(None).await.unwrap();
    database.sql("INSERT INTO t VALUES (-2, 'captured, but not released')");
    capture.catch_up(&database).await.unwrap();
    let (start, confirmed) = (capture.end.clone(), database.slot_has("confirmed_flush_lsn"));
    drop(capture);
    write_backlog(&database).await;

    let mut capture = database.open(Some(start.clone())).await.unwrap();
    wait_until(|| database.sql(SLOTS) == "1").await;
    let mut sprinted = capture.catch_up(&database).await.unwrap();
    assert_eq!(rows(&sprinted), 120_001);
    while database.slot_has("active") != "t" {
        assert_eq!(capture.step().await.unwrap(), []);
    }
    database.sql("DELETE FROM t WHERE id = 7");
    sprinted.extend(capture.catch_up(&database).await.unwrap());
    wait_until(|| database.sql(SLOTS) == "0").await;
    assert_eq!(database.slot_has("confirmed_flush_lsn"), confirmed);
    drop(capture);

    // The server refuses the first leg, and the stream takes over.
    database
        .sql("ALTER FUNCTION pg_copy_logical_replication_slot(name, name, bool) RENAME TO gone");
    let mut capture = database.open(Some(start)).await.unwrap();
    assert!(capture.catch_up(&database).await.unwrap() == sprinted);
}
