//! Scenarios as stories, and the line-ups of engines that they run on.

use std::time::{Duration, SystemTime};

use toklat_chaos_tests::{Cluster, Engine, Site, eventually};

/// The schema of most stories.
pub const NOTES: &str = "create table t (id int primary key, note text);
    insert into t values (1, 'one'), (2, 'two')";

/// The engines of the sites a, b and c.
pub type LineUp = [Engine; 3];

/// Makes a test of a story for each line-up that is named.
macro_rules! run_on {
    ($story:ident: $($line_up:ident),+) => {
        mod $story {
            use toklat_chaos_tests::Engine::*;
            $(run_on!(@$line_up $story);)+
        }
    };
    (@sqlite $story:ident) => {
        #[test]
        fn sqlite() {
            super::$story([Sqlite, Sqlite, Sqlite]);
        }
    };
    (@postgres $story:ident) => { run_on!(@server postgres $story [Postgres, Postgres, Postgres]); };
    (@mixed $story:ident) => { run_on!(@server mixed $story [Postgres, Sqlite, Postgres]); };
    (@sqlite_first $story:ident) => { run_on!(@server sqlite_first $story [Sqlite, Postgres, Sqlite]); };
    (@server $name:ident $story:ident $engines:expr) => {
        #[test]
        #[ignore = "needs PostgreSQL; ./test.sh runs it"]
        fn $name() {
            super::$story($engines);
        }
    };
}

/// One site for each engine, with `schema` run at each.
pub fn sites(engines: &[Engine], schema: &str) -> Vec<Site> {
    let sites = ["a", "b", "c"].iter().zip(engines).map(|(name, engine)| Site::new(name, *engine));
    sites.inspect(|site| site.sql(schema)).collect()
}

/// A running cluster, with all its sites captured.
pub fn started(sites: Vec<Site>, rules: &str) -> Cluster {
    let cluster = Cluster::new(sites, rules);
    cluster.tell("heal");
    cluster
}

pub fn two_sites(line_up: LineUp, schema: &str) -> Cluster {
    started(sites(&line_up[..2], schema), "")
}

pub fn three_sites(line_up: LineUp, schema: &str) -> Cluster {
    started(sites(&line_up, schema), "")
}

/// `settings` are lines for the entry of the table `t` in cluster.toml.
pub fn with_settings(engines: &[Engine], schema: &str, settings: &str) -> Cluster {
    started(sites(engines, schema), &format!("[[table]]\nname = 't'\n{settings}"))
}

/// A number from the environment, which can lengthen or repeat a run.
pub fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().expect("a whole number"))
}

pub trait Story {
    /// Takes one step for each line.
    ///
    /// | Line | Step |
    /// |---|---|
    /// | `a: SQL` | Commit at that site, later than all steps before |
    /// | `a: QUERY => ROW; ROW` | The site has exactly these rows now |
    /// | `all: QUERY => ROW; ROW` | Every site has them now |
    /// | `await a: QUERY => ROW; ROW` | Wait until the site has them |
    /// | `cut` | Kill all nodes, so that no site hears of another |
    /// | `heal` | Start the nodes that are down, then `sync` |
    /// | `start` | Start them, and wait until all is applied or parked |
    /// | `sync` | Wait until all is applied, with nothing parked |
    /// | `toklat ARGUMENTS` | Run a command, which must succeed |
    fn tell(&self, story: &str);
}

impl Story for Cluster {
    #[track_caller]
    fn tell(&self, story: &str) {
        for line in story.lines().map(str::trim).filter(|line| !line.is_empty()) {
            println!("> {line}");
            match (line, line.split_once(": ")) {
                ("cut", _) => self.kill(),
                ("sync", _) => self.sync(),
                ("heal", _) => {
                    self.start();
                    self.sync();
                }
                ("start", _) => {
                    self.start();
                    self.wait();
                }
                (_, Some((place, sql))) => match sql.split_once(" =>") {
                    Some((query, rows)) => expect(self, place, query, rows),
                    None => commit(self.site(place), sql),
                },
                (_, None) => {
                    self.run(line.strip_prefix("toklat ").expect("a known step")).exits(0);
                }
            }
        }
    }
}

#[track_caller]
fn expect(cluster: &Cluster, place: &str, query: &str, rows: &str) {
    let expected: Vec<_> = rows.split_terminator(';').map(str::trim).collect();
    match place.strip_prefix("await ") {
        Some(site) => drop(eventually(rows, || cluster.site(site).rows(query), |r| *r == expected)),
        None if place == "all" => assert_eq!(cluster.agreed_rows(query), expected),
        None => assert_eq!(cluster.site(place).rows(query), expected),
    }
}

#[track_caller]
fn commit(site: &Site, sql: &str) {
    site.sql(sql);
    // SQLite's clock counts milliseconds, and the next commit must read a later one.
    let later = SystemTime::now() + Duration::from_millis(2);
    eventually("the clock to move", SystemTime::now, |now| *now > later);
}
