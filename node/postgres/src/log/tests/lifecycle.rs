//! The slot's position, and servers that stop, stall or are in use.

use tokio::net::{TcpListener, TcpStream};
use tokio_postgres::types::PgLsn;

use super::*;

const TABLE: &str = "CREATE TABLE t (id int)";

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn the_slot_follows_release_alone_and_a_shutdown_is_not_held_up() {
    let server = Postgres::start();
    let database = Database::new(&server, "release", TABLE).await;
    let mut capture = database.open(None).await.unwrap();
    database.sql("INSERT INTO t VALUES (1)");
    capture.catch_up(&database).await.unwrap();
    let released = capture.end.clone();
    capture.log.release(released.position).await.unwrap();
    let position = PgLsn::from(released.position.0).to_string();
    wait_until(|| database.slot_has("confirmed_flush_lsn") == position).await;

    database.sql("INSERT INTO t VALUES (2)");
    let unreleased = capture.catch_up(&database).await.unwrap();
    let mut stop = server.program("pg_ctl").args(["stop", "-s", "-m", "fast"]).spawn().unwrap();
    // No query is made, so only the stream's end can end this.
    let start = Instant::now();
    while capture.log.read(&mut capture.stamper, DEADLINE).await.is_ok() {
        assert!(start.elapsed() < DEADLINE, "the server did not end the stream");
    }
    assert!(stop.wait().unwrap().success());
    assert!(matches!(database.open(Some(released.clone())).await, Err(Fault::Unavailable(_))));

    for _ in 0..2 {
        server.restart();
        let mut capture = database.open(Some(released.clone())).await.unwrap();
        assert_eq!(capture.catch_up(&database).await.unwrap(), unreleased);
        server.crash();
        assert!(matches!(capture.run_until_fault().await, Fault::Unavailable(_)));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_slot_in_use_is_unavailable_until_it_is_free() {
    let database = Database::new(&SHARED, "in_use", TABLE).await;
    let holder = database.open(None).await.unwrap();
    let refusal = database.open(None).await.err();
    assert!(matches!(refusal, Some(Fault::Unavailable(text)) if text.contains("still in use")));
    drop(holder);
    assert!(database.open(None).await.is_ok());
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_commit_that_waits_for_a_standby_is_invisible() {
    let server =
        Postgres::start_with("synchronous_standby_names = absent\nsynchronous_commit = local");
    let database = Database::new(&server, "invisible", TABLE).await;
    let mut capture = database.open(None).await.unwrap();
    let write = "SET synchronous_commit = on; INSERT INTO t VALUES (1)";
    let mut psql = server.program("psql");
    psql.args(["-Xq", "-c", write, "invisible"]).stderr(std::process::Stdio::null());
    let mut writer = psql.spawn().unwrap();
    let waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    wait_until(|| database.sql(&format!("SELECT count(*) {waiting}")) == "1").await;

    let id = capture.catch_up(&database).await.unwrap()[0].header.id;
    assert_eq!(capture.end.invisible, [id]);
    database.sql(&format!("SELECT pg_cancel_backend(pid) {waiting}"));
    writer.wait().unwrap();
    assert!(capture.log.vouch(&[id]).await.unwrap().is_empty());
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_stream_that_goes_silent_is_noticed() {
    let database = Database::new(&SHARED, "silent", TABLE).await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("postgres://postgres@{}/silent", listener.local_addr().unwrap());
    database.sql("UPDATE toklat.site SET origin = NULL");
    let (freeze, frozen) = tokio::sync::oneshot::channel::<()>();
    tokio::spawn(async move {
        let accept = async || {
            let near = listener.accept().await.unwrap().0;
            (near, TcpStream::connect(("127.0.0.1", SHARED.port())).await.unwrap())
        };
        let mut sql = accept().await;
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut sql.0, &mut sql.1).await });
        let mut log = accept().await;
        tokio::select! {
            _ = tokio::io::copy_bidirectional(&mut log.0, &mut log.1) => {}
            _ = frozen => std::future::pending().await,
        }
    });
    let mut capture = database.open_at(&url, None).await.unwrap();
    capture.catch_up(&database).await.unwrap();
    freeze.send(()).unwrap();
    let fault = capture.run_until_fault().await;
    assert!(matches!(fault, Fault::Unavailable(text) if text.contains("silent")));
}
