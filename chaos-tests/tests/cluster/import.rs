//! The move from built-in logical replication, by the steps and the SQL of docs/import.md.

use toklat_chaos_tests::{Cluster, Outcome, Site, eventually, toklat};
use toklat_servers::Postgres;

use crate::story::Story;

const SCHEMA: &str = r#"create table orders (id int primary key, region text);
    create table "odd.one" (id int primary key, hidden int); create table local (n int)"#;

fn sql_of_the_manual() -> Vec<&'static str> {
    let blocks = include_str!("../../../docs/import.md").split("```sql").skip(1);
    blocks.map(|block| block.split_once("```").expect("the block ends").0).collect()
}

#[test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
fn the_documented_move_loses_no_write() {
    let [east, west] =
        ["east", "west"].map(|name| Site::on_server(name, Postgres::start_recent("")));
    east.sql(&format!(
        r#"{SCHEMA}; create publication sales for table orders where (id < 9000), "odd.one" (id)
           with (publish = 'insert, update, delete'); create publication idle for table local"#
    ));
    let conninfo = format!(
        "host=127.0.0.1 port={} user=postgres password=s3cret dbname=site",
        east.server().port()
    );
    west.sql(&format!(
        "{SCHEMA}; create subscription from_east connection '{conninfo}' publication sales"
    ));
    let ready = "select count(*) from pg_subscription_rel where srsubstate = 'r'";
    eventually("the first copy", || west.rows(ready), |rows| *rows == ["2"]);

    // The harness supplies free ports. The databases and the tables are as imported.
    let cluster = Cluster::new(vec![west, east], "");
    let [west, east] = ["west", "east"].map(|name| cluster.site(name));
    let file = cluster.folder().join("imported.toml");
    let import = |url: &str| {
        Outcome::of(toklat(cluster.folder()).arg("--config").arg(&file).args(["import", url]))
    };
    import(&east.url).exits(1).says("give its subscribers' URLs");
    let mut report = import(&west.url).exits(0);
    for words in [
        "becomes two-way",
        "row filter (id < 9000)",
        "column list on",
        "leaves out truncate",
        "idle at",
        "TOKLAT_PASSWORD_2",
    ] {
        report = report.says(words);
    }
    import(&west.url).exits(1).says("exists already");
    let text = std::fs::read_to_string(&file).unwrap();
    assert!(!text.contains("s3cret") && !report.mentions("s3cret"));
    assert!(
        text.contains(&west.url) && text.contains(&east.url.replace('@', ":${TOKLAT_PASSWORD_2}@"))
    );
    let tables = |text: &str| text.find("[[table]]").expect("an entry for tables");
    cluster.edit_config(|own| format!("{}{}", &own[..tables(&own)], &text[tables(&text)..]));

    east.sql(
        r#"insert into "odd.one" values (1, null);
        do $$ begin for id in 1..2000 loop insert into orders values (id, 'east'); commit; end loop; end $$"#,
    );
    let [catch_up, unsubscribe, unpublish] = sql_of_the_manual()[..] else {
        panic!("three steps have SQL")
    };
    east.sql(catch_up);
    west.sql(unsubscribe);
    east.sql(unpublish);
    report.says(r#"DROP SUBSCRIPTION "from_east";"#).says(r#"DROP PUBLICATION "sales";"#);
    cluster.tell(
        r#"toklat check
        heal
        east: update "odd.one" set hidden = 7; insert into local values (1)
        west: insert into orders values (9001, 'west')
        sync
        all: select count(*), max(id) from orders => 2001|9001
        all: select hidden from "odd.one" => 7
        all: select count(*) from toklat.conflicts => 0
        west: select n from local =>"#,
    );
}
