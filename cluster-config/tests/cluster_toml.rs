//! Whole files, from text to settings or to a report.

use std::path::Path;

use toklat_cluster_config::{
    Cluster, ConfigFile, ConflictRule, Location, OnDelete, Resolve, TableSettings, UrlError,
};

const FILE: &str = r#"name = "shop"
[[node]]
name = "n1"
peer = "127.0.0.1:7401"
http = "127.0.0.1:7501"
[[node]]
name = "n2"
peer = "localhost:7402"
data_dir = "two"
[[site]]
name = "east"
url = "postgres://toklat:s3cret@db.east/shop"
node = "n1"
[[site]]
name = "west"
url = "sqlite:west.db"
node = "n2"
[[table]]
name = "*"
"#;

fn parse(text: &str) -> Cluster {
    Cluster::parse(text, "cluster.toml").unwrap_or_else(|error| panic!("{error}"))
}

fn report(text: &str) -> String {
    Cluster::parse(text, "cluster.toml").expect_err(text).to_string()
}

/// Expects a single mistake, which holds `words` and no password.
fn assert_refused(text: &str, words: &str) {
    let report = report(text);
    assert!(report.contains(words), "no {words:?} in:\n{report}");
    assert!(report.matches("help:").count() == 1 && !report.contains("s3cret"), "{report}");
}

fn with_entries(entries: &[(&str, &str)]) -> Cluster {
    let blocks = entries.iter().map(|(name, keys)| format!("[[table]]\nname = '{name}'\n{keys}\n"));
    parse(&(FILE.to_owned() + &blocks.collect::<String>()))
}

fn rule(columns: &[&str], resolve: Resolve) -> ConflictRule {
    let listed = columns.iter().map(|&column| column.to_owned()).collect();
    ConflictRule { columns: (!columns.is_empty()).then_some(listed), resolve }
}

#[test]
fn defaults_fill_what_is_left_out() {
    let cluster = parse(FILE);
    assert_eq!(cluster.trail_copies, 2);
    assert_eq!(cluster.node("n1").unwrap().data_dir, Path::new("data/n1"));
    assert_eq!(cluster.node("n2").unwrap().http, None);
    assert_eq!(cluster.site("west").unwrap().node, "n2");
    assert_eq!(cluster.table_settings(&[(Some("sales"), "a")]), Some(TableSettings::default()));

    let spelled_out = format!("protection = 'performance'\n{FILE}on_unique = 'error'")
        .replace("[[site]]", "[[site]]\nrole = 'writable'");
    assert_eq!(parse(&spelled_out), cluster);
    assert_eq!(parse(&format!("\u{feff}{}", FILE.replace('\n', "\r\n"))), cluster);
}

#[test]
fn a_cluster_survives_a_binary_round_trip() {
    let cluster = with_entries(&[("s.a*", "conflict = [{ resolve = 'home', site = 'east' }]")]);
    let format = bincode::config::standard();
    let bytes = bincode::serde::encode_to_vec(&cluster, format).unwrap();
    let (decoded, _): (Cluster, _) = bincode::serde::decode_from_slice(&bytes, format).unwrap();
    assert_eq!(decoded, cluster);
}

#[test]
fn one_report_points_at_every_mistake_and_hides_passwords() {
    let text = FILE.replace("postgres:", "mysql:").replace("data_dir", "datadir");
    let expected = r#"cluster.toml:9: unknown key "datadir" in [[node]]
  9 | datadir = "two"
    | ^^^^^^^
  help: did you mean `data_dir`?

cluster.toml:12: mysql:// URLs are not supported by this version
  12 | url = "mysql://toklat:***@db.east/shop"
     |       ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  help: write postgres://USER@HOST/DATABASE, sqlite:///absolute/file.db or sqlite:relative.db"#;
    assert_eq!(report(&text), expected);
}

#[test]
fn each_slip_gets_one_message() {
    for (right, wrong, words) in [
        ("name = \"shop\"", "", "`name` is missing"),
        ("\"shop\"", "shop", "in double quotes"),
        ("\"shop\"", "“shop”", "curly quotes"),
        ("\"shop\"", "'-shop'", "not a valid name"),
        ("\"shop\"", "'shop'\ntrail_copies = 3", "which is 2"),
        ("\"shop\"", "'shop'\ntrail_copies = '2'", "without quotes"),
        ("name = \"n2\"", "name = 'N1'", "already a node named \"n1\""),
        ("\"west\"", "'east'", "already a site"),
        ("node = \"n2\"", "node = 'N2'", "did you mean `n2`?"),
        ("localhost:7402", "localhost:7401", "another node has this peer"),
        ("localhost:7402", "localhost", "host:port"),
        ("localhost:7402", "10.0.0.256:7402", "host:port"),
        ("localhost:7402", "0.0.0.0:7402", "cannot connect"),
        ("\"two\"", "'./data/n1/'", "has this data_dir"),
        ("\"two\"", "'two'\nhttp = 'localhost:7501'", "has this http"),
        ("\"two\"", "\"C:\\data\"", "single quotes"),
        ("sqlite:west.db", "postgresql://other:s3cret@db.east/shop", "another site has"),
        ("sqlite:west.db", "host=h password=a&s3cret", "no known kind"),
        ("east/shop\"", "east/shop", "quote at each end"),
        ("url = \"sqlite", "password = 's3cret'\nurl = \"sqlite", "unknown key \"password\""),
        ("\n", "\r", "line endings"),
        ("name = \"shop\"", "```toml", "Markdown"),
        ("[[table]]", "[table]", "write [[table]]"),
        ("[[table]]", "[[tables]]", "did you mean `table`?"),
        ("[[site]]", "[site]", "double brackets"),
        ("[[table]]\nname = \"*\"", "", "at least one [[table]]"),
        ("\"*\"", "'*'\ntrail_copies = 1", "move it above"),
        ("\"*\"", "'*'\non_delete = 'win'", "did you mean `wins`?"),
    ] {
        assert_refused(&FILE.replace(right, wrong), words);
    }
}

#[test]
fn conflict_rules_are_checked() {
    for (rules, words) in [
        ("{ resolve = 'delta' }", "`columns` is missing"),
        ("{ columns = [], resolve = 'delta' }", "`columns` is empty"),
        ("{ columns = 'a', resolve = 'delta' }", "square brackets"),
        ("{ column = ['a'], resolve = 'maximum' }", "did you mean `columns`?"),
        ("{ resolve = 'max' }", "did you mean `maximum`?"),
        ("{ columns = ['a', 'b'], resolve = 'maximum' }", "`by` is missing"),
        ("{ columns = ['a'], resolve = 'minimum', by = 'b' }", "not among"),
        ("{ columns = ['a'], by = 'a' }", "no effect"),
        ("{ columns = ['a'], resolve = 'priority' }", "`order` is missing"),
        ("{ columns = ['a'], resolve = 'priority', order = [1, '1'] }", "twice"),
        ("{ resolve = 'home', site = 'eats' }", "did you mean `east`?"),
        ("{ columns = ['a'] }, { columns = ['b', 'a'] }", "listed twice"),
        ("{ resolve = 'latest' }, { resolve = 'earliest' }", "already covers the whole row"),
        ("{ resolve = 'maximum', by = 'a' }, { columns = ['a'] }", "which another rule covers"),
    ] {
        assert_refused(&format!("{FILE}conflict = [{rules}]"), words);
    }
}

#[test]
fn settings_that_this_version_lacks_are_refused_at_their_line() {
    let (top, site, table) = (1, 13, 19);
    for (after, setting) in [
        (top, "protection = 'availability'"),
        (site, "role = 'standby'"),
        (site, "delay = '1h'"),
        (table, "on_unique = 'latest'"),
        (table, "conflict = [{ resolve = 'manual' }]"),
        (table, "conflict = [{ resolve = 'script' }]"),
        (table, "[[feed]]"),
        (table, "[[queue]]"),
    ] {
        let mut lines: Vec<_> = FILE.lines().collect();
        lines.insert(after, setting);
        assert_refused(&lines.join("\n"), "not supported by this version");
        assert_refused(&lines.join("\n"), &format!("cluster.toml:{}:", after + 1));
    }
}

#[test]
fn nodes_on_different_hosts_may_use_the_same_local_things() {
    let text = FILE
        .replace("localhost:7402", "n2.example.com:7401")
        .replace("\"two\"", "'data/n1'\nhttp = '127.0.0.1:7501'");
    for url in ["sqlite:west.db", "postgres://u@localhost/shop", "${URL}"] {
        let text = text.replace("postgres://toklat:s3cret@db.east/shop", url);
        let cluster = parse(&text.replace("sqlite:west.db", url));
        assert_eq!(cluster.sites[0].url, cluster.sites[1].url);
    }
}

#[test]
fn only_a_deliberate_entry_undoes_an_exclusion() {
    let cluster = with_entries(&[
        ("tmp_*", "exclude = true"),
        ("t*", "on_delete = 'latest'"),
        ("tmp_named", ""),
        ("tmp_keep*", "exclude = false"),
    ]);
    let on_delete = |table| cluster.table_settings(&[(None, table)]).map(|found| found.on_delete);
    assert_eq!(on_delete("tmp_a"), None);
    assert_eq!(on_delete("tmp_named"), Some(OnDelete::Latest));
    assert_eq!(on_delete("tmp_keep1"), Some(OnDelete::Latest));
    assert_eq!(on_delete("other"), Some(OnDelete::Wins));
    assert_eq!(cluster.table_settings(&[(None, "tmp_parent"), (Some("parts"), "p1")]), None);
    assert_eq!(parse(&FILE.replace('*', "a")).table_settings(&[(None, "b")]), None);
}

#[test]
fn later_rules_replace_those_that_share_a_column() {
    let cluster = with_entries(&[
        ("*", "conflict = [{ resolve = 'discard' }, { columns = ['a', 'b'] }]"),
        ("*", "conflict = [{ columns = ['c'], resolve = 'priority', order = [0x10, 'x'] }]"),
        ("t", "conflict = [{ columns = ['b'], resolve = 'delta' }]"),
        ("u", "conflict = [{ resolve = 'maximum', by = 'v' }]"),
    ]);
    let rules = |table| cluster.table_settings(&[(None, table)]).unwrap().conflict;
    let priority = Resolve::Priority { by: "c".into(), order: vec!["16".into(), "x".into()] };
    assert_eq!(
        rules("t"),
        [rule(&["c"], priority), rule(&["b"], Resolve::Delta), rule(&[], Resolve::Earliest)]
    );
    assert_eq!(rules("u"), [rule(&[], Resolve::Maximum { by: "v".into() })]);
}

#[test]
fn a_report_stays_short_however_bad_the_file() {
    let keys: String = (0..20_000).map(|n| format!("k{n} = 1, ")).collect();
    let report = report(&format!("{FILE}conflict = [{{ {keys} }}]"));
    assert!(report.len() < 30_000 && report.ends_with("19950 more not shown"));
    assert_refused(&format!("a = {}", "[".repeat(100_000)), "invalid TOML");
}

#[test]
fn files_are_loaded_or_refused_with_the_next_step() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("cluster.toml");
    let refusal = || ConfigFile::load(&path).unwrap_err().to_string();
    assert!(refusal().contains("toklat init") && refusal().contains("--config"));

    for bom in ["\u{feff}", ""] {
        let text = format!("{bom}{FILE}");
        std::fs::write(&path, text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>())
            .unwrap();
        assert!(refusal().contains("save it as UTF-8"));
    }
    std::fs::write(&path, format!("{FILE}#{}", "é".repeat(1 << 19))).unwrap();
    assert!(refusal().contains("1 MiB"));

    std::fs::write(&path, FILE).unwrap();
    let file = ConfigFile::load(&path).unwrap();
    assert_eq!((file.dir.as_path(), file.cluster), (dir.path(), parse(FILE)));
}

/// Adds a node for each `links` line, from n3 on.
fn with_nodes(links: &[&str]) -> String {
    let nodes = (3..).zip(links).map(|(number, links)| {
        format!("[[node]]\nname = 'n{number}'\npeer = '127.0.0.1:740{number}'\n{links}\n")
    });
    FILE.to_owned() + &nodes.collect::<String>()
}

#[test]
fn trail_settings_and_placement_are_checked() {
    let cluster = parse(&format!("trail_retention = '2d'\ntrail_limit = '5 GB'\n{FILE}"));
    assert_eq!((cluster.trail_retention.as_secs(), cluster.trail_limit), (172_800, 5_000_000_000));
    assert_eq!((parse(FILE).trail_retention.as_secs(), parse(FILE).trail_limit), (0, 100 << 30));
    for (after, setting, words) in [
        ("\"shop\"", "trail_retention = 60", "not a duration"),
        ("\"shop\"", "trail_retention = '-1h'", "not a duration"),
        ("\"shop\"", "trail_limit = '99999999999TiB'", "not a size"),
        ("\"shop\"", "trail_limit = '1023KiB'", "at least 1MiB"),
        ("node = \"n1\"", "capture_on = ['n22']", "did you mean `n2`?"),
        ("node = \"n1\"", "capture_on = ['n2', 'n2']", "listed twice"),
        ("node = \"n2\"", "capture_on = ['n1']", "SQLite"),
        ("\"two\"", "listen = '7402'", "host:port"),
        ("\"two\"", "links = ['n2']", "to itself"),
        ("\"two\"", "links = ['n7']", "no node named"),
        ("\"two\"", "links = []", "no chain of links joins n2 to n1"),
    ] {
        assert_refused(&FILE.replace(after, &format!("{after}\n{setting}")), words);
    }
}

#[test]
fn unlinked_nodes_are_joined_by_the_shortest_chain() {
    let cluster = parse(&with_nodes(&["links = ['n2', 'n4']", "links = ['n3']"]));
    assert!(cluster.are_linked("n1", "n2") && cluster.are_linked("n2", "n3"));
    assert!(!cluster.are_linked("n1", "n3") && !cluster.are_linked("n1", "n1"));
    let way = |from, to| (cluster.next_hop(from, to), cluster.distance(from, to));
    assert_eq!(way("n1", "n4"), (Some("n2"), Some(3)));
    assert_eq!(way("n4", "n1"), (Some("n3"), Some(3)));
    assert_eq!(way("n3", "n4"), (Some("n4"), Some(1)));
    assert_eq!(way("n1", "n1"), (None, Some(0)));
    assert_eq!(way("n1", "n9"), (None, None));
    assert_refused(&with_nodes(&["links = ['n2']", "links = ['n3']"]), "joins n4 to n1");
}

#[test]
fn a_written_file_parses_back() {
    let tables = r#"[[table]]
name = 'sales."v1.2"'
exclude = false
on_delete = 'latest'
conflict = [
  { columns = ["a\nb", 'c"'], resolve = 'minimum', by = 'c"' },
  { columns = ['d'], resolve = 'priority', order = [1, 'x'] },
  { columns = ['e'], resolve = 'delta' },
  { resolve = 'home', site = 'east' },
]"#;
    let text = with_nodes(&["links = ['n1']\nlisten = '0.0.0.0:1'"])
        .replace("node = \"n1\"", "node = 'n1'\ncapture_on = ['n3']");
    let cluster =
        parse(&format!("trail_retention = '90s'\ntrail_limit = '1500KB'\n{text}{tables}"));
    assert_eq!(parse(&cluster.to_toml()), cluster);
    assert_eq!(parse(&cluster.to_toml_without_secrets()), cluster);
    assert!(cluster.to_toml().contains("s3cret"));
    assert!(!cluster.to_toml_without_secrets().contains("s3cret"));
}

#[test]
fn a_password_comes_back_only_from_the_nodes_own_file() {
    let (own, stored) = (parse(FILE), parse(&FILE.replace("db.east", "moved")).without_secrets());
    let (east, west) = (&stored.sites[0].url, &stored.sites[1].url);
    let restored = east.with_secret_from(Some(&own.sites[0].url)).unwrap();
    let expected = Location::Postgres("postgres://toklat:s3cret@moved/shop".into());
    assert_eq!(restored.resolve(Path::new("/")), Ok(expected));
    assert_eq!(east.resolve(Path::new("/")), Err(UrlError::MissingPassword));
    for own in [None, Some(east), Some(west)] {
        assert_eq!(east.with_secret_from(own), Err(UrlError::MissingPassword));
    }
    assert_eq!(west.with_secret_from(None).as_ref(), Ok(west));
}

#[test]
fn differences_are_listed_and_removals_marked() {
    let lines = |old: &str, new: &str| -> Vec<_> {
        let found = parse(old).differences(&parse(new));
        found.iter().map(|each| (each.to_string(), each.is_removal())).collect()
    };
    assert_eq!(lines(FILE, &FILE.replace("s3cret", "other")), []);
    let new = format!("trail_copies = 1\n{FILE}[[table]]\nname = 'tmp'\nexclude = true");
    let expected = [
        ("~ cluster: trail_copies 2 -> 1", false),
        ("- node \"n3\"", true),
        (
            r#"~ site "east": url "postgres://toklat:***@db.east/shop" -> "postgres://toklat:***@b/shop""#,
            false,
        ),
        ("+ table \"tmp\": exclude = true", true),
    ];
    let expected = expected.map(|(line, is_removal)| (line.to_owned(), is_removal));
    assert_eq!(lines(&with_nodes(&[""]), &new.replace("db.east", "b")), expected);

    let mut reordered = parse(&new);
    reordered.tables.reverse();
    assert!(reordered.differences(&parse(&new))[0].is_removal());
}

#[test]
fn a_running_cluster_keeps_its_name_and_a_site() {
    let check = |new: &str| parse(FILE).check_change(&parse(new));
    let without_west = FILE.replace("\"west\"", "'north'");
    assert_eq!(check(&without_west), Ok(()));
    assert!(check(&FILE.replace("\"shop\"", "'store'")).unwrap_err().contains("renamed"));
    assert!(check(&without_west.replace("\"east\"", "'south'")).unwrap_err().contains("remain"));
}

fn with_keys(top: &str, east: &str, west: &str) -> String {
    format!("{top}\n{FILE}")
        .replace("node = \"n1\"", &format!("node = 'n1'\n{east}"))
        .replace("node = \"n2\"", &format!("node = 'n2'\n{west}"))
}

#[test]
fn copies_standbys_and_schedules_are_read_and_written() {
    let east = "copy_from = 'west'\nreplace_rows = ['orders', 'log.*']\n\
                capture_url = 'postgres://toklat:0ther@standby/shop'";
    let cluster = parse(&with_keys("verify_every = '12h'\nverify_rate = 500", east, ""));
    assert_eq!(cluster.verify_every.map(|every| every.as_secs()), Some(12 * 3600));
    assert_eq!(cluster.verify_rate, Some(500));
    let east = &cluster.sites[0];
    assert_eq!(east.copy_from.as_deref(), Some("west"));
    assert!(east.may_replace_rows(&[(None, "orders"), (None, "orders_1")]));
    assert!(!east.may_replace_rows(&[(None, "accounts")]));
    assert_eq!(parse(&cluster.to_toml_without_secrets()), cluster);
    assert!(!cluster.to_toml_without_secrets().contains("0ther"));
    let differences = parse(FILE).differences(&cluster);
    assert_eq!(differences.iter().filter(|each| each.is_removal()).count(), 1);
    assert!(!format!("{differences:?}").contains("0ther"));
}

#[test]
fn copies_standbys_and_schedules_are_checked() {
    for (top, east, west, words) in [
        ("", "copy_from = 'wets'", "", "did you mean `west`?"),
        ("", "copy_from = 'east'", "", "leads back to it"),
        ("", "copy_from = 'west'", "copy_from = 'east'", "leads back to it"),
        ("", "replace_rows = ['a']", "", "without `copy_from`"),
        ("", "copy_from = 'west'\nreplace_rows = ['a, b']", "", "outside double quotes"),
        ("", "capture_url = 'sqlite:a.db'", "", "SQLite has none"),
        ("", "", "capture_url = 'postgres://u:s3cret@h/d'", "SQLite has none"),
        ("verify_every = '0'", "", "", "at least 1s"),
        ("verify_every = 'daily'", "", "", "not a duration"),
        ("verify_rate = 0", "", "", "at least 1 row"),
    ] {
        assert_refused(&with_keys(top, east, west), words);
    }
}
