//! URLs with several hosts, and a slot on a standby.

use super::*;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY)";
const SLOTS: &str = "SELECT count(*) FROM pg_replication_slots WHERE slot_type = 'logical'";

fn url_of(servers: &[&Postgres], database: &str) -> String {
    let hosts: Vec<_> =
        servers.iter().map(|server| format!("127.0.0.1:{}", server.port())).collect();
    format!("postgres://postgres@{}/{database}", hosts.join(","))
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn all_connections_reach_the_latest_primary_and_none_leaves_an_open_log() {
    let old = Postgres::start();
    let new = old.standby("");
    let port = async |client: &tokio_postgres::Client| {
        let row = client.query_one("SELECT inet_server_port()", &[]).await.ok()?;
        u16::try_from(row.get::<_, i32>(0)).ok()
    };
    let connector = Connector::parse(&url_of(&[&new, &old], "postgres")).unwrap();
    let first = connector.connect("test").await.unwrap();
    assert_eq!(port(&first).await, Some(old.port()));

    let pin = connector.pin();
    new.promote();
    assert_eq!(port(&connector.connect("test").await.unwrap()).await, Some(old.port()));
    drop(pin);
    let second = connector.connect("test").await.unwrap();
    assert_eq!((port(&second).await, port(&first).await), (Some(new.port()), None));
    let reversed = Connector::parse(&url_of(&[&old, &new], "postgres")).unwrap();
    assert_eq!(port(&reversed.connect("test").await.unwrap()).await, Some(new.port()));

    let _pin = connector.pin();
    new.restart();
    let refusal = connector.connect("test").await.err();
    assert!(matches!(refusal, Some(Fault::Unavailable(text)) if text.contains("restarted")));
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_slot_on_a_standby_from_set_up_to_a_promotion_that_the_primary_survives() {
    let primary = Postgres::start_recent("bgwriter_delay = 10s");
    primary.create_database("far");
    primary.sql("far", TABLE);
    let database = Database { server: &primary, name: "far", slot: String::new() };
    let standby = primary.standby("");
    let reading_at = |url: &str| database.site().reading_log_at(url).unwrap();
    let blocker = async |site: PostgresSite| {
        let finding = site.survey(&|_| true).await.unwrap().findings.remove(0);
        assert_eq!(finding.severity, toklat_site::Severity::Blocker);
        finding.problem
    };
    assert!(
        blocker(reading_at(&SHARED.url("postgres"))).await.contains("another PostgreSQL cluster")
    );
    assert!(blocker(reading_at(&standby.url("postgres"))).await.contains("another database"));
    assert!(blocker(reading_at(&standby.url("far"))).await.contains("hot_standby_feedback"));
    assert_stopped(
        database.site().reading_log_at(&url_of(&[&primary, &standby], "far")),
        "one host",
    );

    let site = reading_at(&standby.url("far"));
    let catalog = catalog_of(&site).await;
    assert!(site.plan(&catalog).await.unwrap().last().unwrap().contains("on the standby"));
    site.prepare(&catalog).await.unwrap();
    assert_eq!(site.plan(&catalog).await.unwrap(), [""; 0]);
    assert_eq!([&primary, &standby].map(|server| server.sql("far", SLOTS)), ["0", "1"]);
    database.sql("INSERT INTO t VALUES (1)");
    let mut capture = Capture::open(&site, None).await.unwrap();
    assert_eq!(outline(&capture.catch_up(&database).await.unwrap()), ["insert t (1)"]);
    let end = Some(capture.end.clone());
    drop(capture);

    // Without feedback, the primary takes what the slot needs.
    database
        .sql("CREATE TABLE gone (); DROP TABLE gone; VACUUM pg_class; INSERT INTO t VALUES (2)");
    standby.await_replay_of(&primary);
    assert_gap(site.log(end).await, Loss::Log, "hot_standby_feedback");
    standby.sql("far", "ALTER SYSTEM SET hot_standby_feedback = on; SELECT pg_reload_conf()");
    site.renew(Origin(2), &catalog).await.unwrap();
    assert!(site.plan_uninstall().await.unwrap().statements[2].contains("on the standby"));
    site.uninstall().await.unwrap();
    assert_eq!(standby.sql("far", SLOTS), "0");

    site.prepare(&catalog).await.unwrap();
    let mut capture = Capture::open(&site, None).await.unwrap();
    capture.catch_up(&database).await.unwrap();
    standby.promote();
    standby.sql("far", "INSERT INTO t VALUES (3)");
    assert!(matches!(capture.run_until_fault().await, Fault::Unavailable(_)));
    assert_eq!(capture.end.last_change, Clock::ZERO);
    assert_stopped(site.log(None).await, "has been promoted");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_slot_on_a_standby_outlasts_the_promotion_of_another() {
    let old = Postgres::start_recent("");
    old.create_database("far");
    old.sql("far", TABLE);
    let (new, standby) = (old.standby(""), old.standby("hot_standby_feedback = on"));
    let open = |url: &str| PostgresSite::new(url, site_name("far")).unwrap();
    let site = open(&url_of(&[&old, &new], "far")).reading_log_at(&standby.url("far")).unwrap();
    site.prepare(&catalog_of(&site).await).await.unwrap();
    let [before, after] =
        [&old, &new].map(|server| Database { server, name: "far", slot: String::new() });
    let mut capture = Capture::open(&site, None).await.unwrap();
    before.sql("INSERT INTO t VALUES (1)");
    capture.catch_up(&before).await.unwrap();
    let end = Some(capture.end.clone());
    drop(capture);

    old.stop();
    new.promote();
    // Enough log for a sprint.
    after.sql("SELECT pg_logical_emit_message(false, 'bulk', repeat('x', 20000000)); INSERT INTO t VALUES (2)");
    standby.sql(
        "far",
        &format!(
            "ALTER SYSTEM SET primary_conninfo = 'host=127.0.0.1 port={} user=postgres';
             ALTER SYSTEM SET primary_slot_name = ''; SELECT pg_reload_conf()",
            new.port()
        ),
    );
    standby.await_replay_of(&new);
    let mut capture = Capture::open(&site, end).await.unwrap();
    wait_until(|| standby.sql("far", &format!("{SLOTS} AND temporary")) == "1").await;
    assert_eq!(outline(&capture.catch_up(&after).await.unwrap()), ["insert t (2)"]);
    assert_eq!(capture.end.witness.timeline, 2);

    drop(capture);
    wait_until(|| standby.sql("far", &format!("{SLOTS} AND active")) == "0").await;
    open(&standby.url("far")).uninstall().await.unwrap();
    assert_eq!(standby.sql("far", &format!("{SLOTS}; SELECT count(*) FROM toklat.site")), "0\n1");
}
