//! Rows of awkward types and tables of awkward shapes.

use toklat_converge::Guard::{Key, WholeRow};
use toklat_converge::{Commit, Fault};
use toklat_protocol::Value::{Binary, Decimal, Double, Integer, Null, Single};
use toklat_protocol::{Row, Value};

use crate::{Database, assert_refused, ints, refs, row, text};

const NONE: [usize; 0] = [];

/// A type, and two of its values that are easily taken for each other.
fn look_alikes(large: &str) -> Vec<(&'static str, Value<'_>, Value<'_>)> {
    vec![
        ("bool", Integer(1), Integer(0)),
        ("int2", Integer(-32768), Null),
        ("int8", Integer(9007199254740993), Integer(9007199254740992)),
        ("float4", Single(0.1), Single(f32::NEG_INFINITY)),
        ("float8", Double(0.0), Double(-0.0)),
        ("float8", Double(f64::NAN), Double(5e-324)),
        ("numeric", Decimal(b"1.10"), Decimal(b"1.100")),
        ("numeric(6,2)", Decimal(b"NaN"), Decimal(b"-0.50")),
        ("bytea", Binary(b"\0\xff\\"), Binary(b"")),
        ("text", text("\\N\t'é😀\r\n\\."), text("")),
        ("text", text(large), text(&large[1..])),
        ("char(3)", text("a  "), text("   ")),
        ("citext", text("a"), text("A")),
        ("json", text(r#"{"a":1,  "a":2}"#), text(r#"{"a":2}"#)),
        ("jsonb", text("1.0"), text("1.00")),
        ("point", text("(1,2)"), text("(1,2.0000000001)")),
        ("box", text("(1,1),(0,0)"), text("(2,2),(1,1)")),
        ("inet", text("127.0.0.1"), text("127.0.0.1/8")),
        ("bit(3)", text("101"), text("100")),
        ("interval", text("1 day"), text("24:00:00")),
        ("timestamptz(3)", text("2024-01-02 03:04:05.678+00"), text("infinity")),
        ("money", text("$1.00"), Null),
        ("mood[]", text("{ok,NULL}"), text("{}")),
        ("int[]", text("[0:1]={1,2}"), text("{1,2}")),
        ("pair", text("(,)"), Null),
        ("positive", Integer(7), Integer(8)),
        ("short", text("abc"), text("ab")),
        ("numrange", text("[1.0,2)"), text("[1.00,2)")),
    ]
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn values_arrive_exactly_and_guards_tell_them_apart() {
    let large: String = (0..20_000u64).map(|n| n.wrapping_mul(2654435761).to_string()).collect();
    let cases = look_alikes(&large);
    let mut schema = "CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('ok');
        CREATE TYPE pair AS (n int, s text); CREATE DOMAIN positive AS int CHECK (VALUE > 0);
        CREATE DOMAIN short AS varchar(3);"
        .to_owned();
    for (n, (sql_type, ..)) in cases.iter().enumerate() {
        schema += &format!("CREATE TABLE t{n:02} (id int PRIMARY KEY, v {sql_type});");
    }
    let database = Database::with(&schema).await;
    let mut writer = database.writer().await;
    for (table, (sql_type, a, b)) in cases.into_iter().enumerate() {
        println!("{sql_type}");
        let (one, other) = (row([Integer(1), a]), row([Integer(1), b]));
        assert_eq!(writer.insert(table, &[&one]).await.unwrap(), NONE);
        assert_eq!(writer.insert(table, &[&other]).await.unwrap(), [0]);
        assert_eq!(writer.lock(table, &[&other]).await.unwrap(), [Some(one.clone())]);
        assert_eq!(writer.update(table, &[(&other, &one)], WholeRow).await.unwrap(), [0]);
        assert_eq!(writer.update(table, &[(&one, &other)], WholeRow).await.unwrap(), NONE);
        assert_eq!(writer.lock(table, &[&one]).await.unwrap(), [Some(other.clone())]);
        assert_eq!(writer.delete(table, &[&one], WholeRow).await.unwrap(), [0]);
        assert_eq!(writer.remove(table, &[&one, &other]).await.unwrap(), [0]);

        // Enough rows for COPY.
        let value = |id| [a, b].get(id as usize).copied().unwrap_or(Null);
        let many: Vec<Row> = (0..500).map(|id| row([Integer(id), value(id)])).collect();
        assert_eq!(writer.insert(table, &refs(&many)).await.unwrap(), NONE);
        let found = writer.lock(table, &refs(&many)).await.unwrap();
        assert!(found.iter().flatten().eq(&many));
        assert_eq!(writer.delete(table, &refs(&many), WholeRow).await.unwrap(), NONE);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn what_a_column_cannot_hold_is_refused_and_matches_nothing() {
    let database = Database::with(
        "CREATE DOMAIN short AS varchar(3); CREATE TABLE t (id uuid PRIMARY KEY, n numeric(5,2),
             s short, b bit(2), a varchar(2)[], at timestamp)",
    )
    .await;
    let mut writer = database.writer().await;
    let good = [text("00000000-0000-0000-0000-000000000001"), Double(1.5), Null, Null, Null, Null];
    let with = |column: usize, value| {
        let mut values = good;
        values[column] = value;
        row(values)
    };
    let misfits = [
        (with(0, text("x")), "uuid"),
        (with(1, Double(0.125)), "\"n\""),
        (with(1, Integer(1000)), "overflow"),
        (with(2, text("abcd")), "\"s\""),
        (with(2, text("a\0")), "\"s\""),
        (with(2, Binary(b"a")), "\"s\""),
        (with(3, text("101")), "bit"),
        (with(4, text("{abc}")), "too long"),
        (with(5, Integer(20240101)), "\"at\""),
        (with(5, text("2024-13-45")), "2024-13-45"),
    ];
    for (misfit, words) in &misfits {
        for copies in [1, 500] {
            writer.savepoint().await.unwrap();
            assert_refused(writer.insert(0, &vec![misfit; copies]).await, words);
            writer.rollback_to_savepoint().await.unwrap();
        }
    }
    let good = row(good);
    writer.insert(0, &[&good]).await.unwrap();
    writer.commit(Commit::default()).await.unwrap();

    writer.begin().await.unwrap();
    assert_eq!(writer.delete(0, &[&misfits[0].0], WholeRow).await, Err(Fault::Contention));
    writer.rollback().await.unwrap();
    writer.begin().await.unwrap();
    for (misfit, _) in &misfits {
        assert_eq!(writer.delete(0, &[misfit], WholeRow).await.unwrap(), [0]);
    }
    let found = writer.lock(0, &[&misfits[0].0, &good]).await.unwrap();
    assert_eq!(found, [None, Some(with(1, Decimal(b"1.50")))]);
    assert_eq!(writer.update(0, &[(&good, &misfits[1].0)], WholeRow).await.unwrap(), [0]);
    assert_eq!(writer.remove(0, &[&misfits[9].0, &good, &misfits[3].0]).await.unwrap(), [0, 2]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn tables_of_every_shape_can_be_written() {
    let database = Database::with(
        r#"CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('ok'); CREATE DOMAIN feeling AS mood;
        CREATE TABLE "A.'T" ("ID" int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
            "order" int GENERATED ALWAYS AS ("a""b" * 2) STORED, "a""b" int,
            serial int GENERATED ALWAYS AS IDENTITY);
        CREATE TABLE b (name citext, f feeling, code char(2), a int[], PRIMARY KEY (a, code, f, name));
        CREATE TABLE c ();
        CREATE TABLE d (id int PRIMARY KEY, v int); CREATE TABLE e () INHERITS (d);
        INSERT INTO e VALUES (1, 0);
        CREATE RULE frozen AS ON UPDATE TO d DO INSTEAD NOTHING;
        CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''fired''; END';
        CREATE TRIGGER fail BEFORE INSERT ON d FOR EACH ROW EXECUTE FUNCTION fail();"#,
    )
    .await;
    let mut writer = database.writer().await;
    let [first, second, third] = [ints([5, 1, 1]), ints([5, 4, 1]), ints([5, 4, 9])];
    writer.insert(0, &[&first]).await.unwrap();
    assert_eq!(writer.update(0, &[(&first, &second)], WholeRow).await.unwrap(), NONE);
    assert_eq!(writer.update(0, &[(&first, &third)], WholeRow).await.unwrap(), [0]);
    assert_eq!(writer.update(0, &[(&second, &third)], Key).await.unwrap(), NONE);
    assert_eq!(writer.update(0, &[(&third, &third)], Key).await.unwrap(), NONE);

    let named = |name| row([text(name), text("ok"), text("x"), text("{1}")]);
    assert_eq!(writer.insert(1, &[&named("abc")]).await.unwrap(), NONE);
    assert_eq!(writer.insert(1, &[&named("z"), &named("ABC")]).await.unwrap(), [1]);
    assert_eq!(writer.update(1, &[(&named("abc"), &named("Abc"))], Key).await.unwrap(), NONE);
    assert_eq!(writer.delete(1, &[&named("Z")], Key).await.unwrap(), NONE);

    let empty = row([]);
    writer.append(2, &[&empty; 500]).await.unwrap();
    assert_eq!(writer.remove(2, &[&empty; 2]).await.unwrap(), NONE);

    assert_eq!(writer.insert(3, &[&ints([1, 1])]).await.unwrap(), NONE);
    assert_eq!(writer.insert(3, &[&ints([2, 1]), &ints([1, 1])]).await.unwrap(), [1]);
    assert_eq!(writer.update(3, &[(&ints([1, 1]), &ints([1, 2]))], Key).await.unwrap(), NONE);
    writer.commit(Commit::default()).await.unwrap();
    assert_eq!(
        database.sql(r#"TABLE "A.'T"; TABLE b; SELECT count(*) FROM c; TABLE d ORDER BY 1, 2"#),
        "5|8|4|9\nAbc|ok|x |{1}\n498\n1|0\n1|2\n2|1"
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_removal_takes_one_copy() {
    let database = Database::with("CREATE TABLE t (n int, v varchar(9))").await;
    let mut writer = database.writer().await;
    let [x, null] = [row([Integer(1), text("x")]), row([Null, Null])];
    writer.append(0, &[&x, &x, &x, &null]).await.unwrap();
    assert_eq!(writer.remove(0, &[&x, &null, &null, &x]).await.unwrap(), [2]);
    writer.commit(Commit::default()).await.unwrap();
    assert_eq!(database.sql("TABLE t"), "1|x");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn large_sets_report_their_misses_and_never_scan() {
    let database = Database::with(
        "CREATE TABLE t (a int, b int, v int UNIQUE, PRIMARY KEY (a, b))
             WITH (autovacuum_enabled = off);
         VACUUM ANALYZE t; INSERT INTO t VALUES (0, 55000, -1)",
    )
    .await;
    let scans = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 't'";
    let mut writer = database.writer().await;
    let rows = |shift| Vec::from_iter((0..60_000).map(|n| ints([n % 2, n, n + shift])));
    let (old, new) = (rows(0), rows(100_000));
    writer.savepoint().await.unwrap();
    assert_eq!(writer.insert(0, &refs(&old)).await.unwrap(), [55_000]);
    writer.release_savepoint().await.unwrap();
    let pairs: Vec<_> = old.iter().zip(&new).collect();
    assert_eq!(writer.update(0, &pairs, WholeRow).await.unwrap(), [55_000]);
    assert_eq!(writer.delete(0, &refs(&new[1..]), WholeRow).await.unwrap(), [54_999]);
    assert_refused(writer.insert(0, &[&ints([9, 9, -1])]).await, "t_v_key");
    drop(writer);
    database.until(&format!("({scans}) >= 120000")).await;
    assert!(database.sql(scans).parse::<u64>().unwrap() < 180_000);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn an_unchanged_large_value_is_not_stored_again() {
    let database = Database::with(
        "CREATE TABLE t (id int PRIMARY KEY, n int, big text); INSERT INTO t VALUES (2, 0, 'x');
         INSERT INTO t SELECT 1, 0, string_agg(md5(g::text), '') FROM generate_series(1, 5000) g",
    )
    .await;
    let toast = database.sql("SELECT reltoastrelid::regclass FROM pg_class WHERE relname = 't'");
    let chunks = || database.sql(&format!("SELECT DISTINCT chunk_id FROM {toast}"));
    let (before, big) = (chunks(), database.sql("SELECT big FROM t WHERE id = 1"));
    let mut writer = database.writer().await;
    let of = |id, n, big| row([Integer(id), Integer(n), text(big)]);
    let pairs = [(&of(1, 0, &big), &of(1, 1, &big)), (&of(2, 0, "x"), &of(2, 0, "y"))];
    assert_eq!(writer.update(0, &pairs, WholeRow).await.unwrap(), NONE);
    writer.commit(Commit::default()).await.unwrap();
    assert_eq!(database.sql("SELECT n, length(big) FROM t ORDER BY id"), "1|160000\n0|1");
    assert_eq!(chunks(), before);
}
