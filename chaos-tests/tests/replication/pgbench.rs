//! pgbench at three sites at once, all fighting for one branch row.

use std::thread;

use toklat_chaos_tests::{Outcome, Site};

use crate::story::{LineUp, setting, sites, started};

const BALANCES: [(&str, &str, &str); 3] = [
    ("pgbench_accounts", "aid", "abalance"),
    ("pgbench_tellers", "tid", "tbalance"),
    ("pgbench_branches", "bid", "bbalance"),
];

/// Returns the number of transactions, none of which may fail.
fn run_pgbench(site: &Site) -> u64 {
    let seconds = setting("TOKLAT_PGBENCH_SECONDS", 10).to_string();
    let arguments = ["--no-vacuum", "--client=2", "--time", &seconds];
    let report = Outcome::of(site.program("pgbench").args(arguments)).exits(0).stdout;
    let number = |label: &str| {
        let rest = report.lines().find_map(|line| line.strip_prefix(label))?;
        rest.split_whitespace().next()?.parse::<u64>().ok()
    };
    // Before version 15, a failed transaction ends pgbench with an error instead.
    assert_eq!(number("number of failed transactions:").unwrap_or(0), 0, "{report}");
    number("number of transactions actually processed:").expect("pgbench's report")
}

run_on!(balances_add_up_and_no_transaction_fails: postgres);
fn balances_add_up_and_no_transaction_fails(line_up: LineUp) {
    let sites = sites(&line_up, "");
    for site in &sites {
        Outcome::of(site.program("pgbench").args(["--initialize", "--quiet"])).exits(0);
    }
    let rules = BALANCES.map(|(table, _, balance)| {
        format!(
            "[[table]]\nname = '{table}'\n\
             conflict = [{{ columns = ['{balance}'], resolve = 'delta' }}]\n"
        )
    });
    let cluster = started(sites, &rules.concat());

    let counts: Vec<u64> = thread::scope(|scope| {
        let runs: Vec<_> = cluster.sites.iter().map(|s| scope.spawn(|| run_pgbench(s))).collect();
        runs.into_iter().map(|run| run.join().expect("pgbench succeeds")).collect()
    });
    println!("transactions per site: {counts:?}");
    assert!(!counts.contains(&0));
    cluster.sync();

    let history =
        cluster.agreed_rows("select * from pgbench_history order by mtime, aid, tid, delta");
    assert_eq!(history.len() as u64, counts.iter().sum::<u64>());
    let total = cluster.agreed_rows("select sum(delta) from pgbench_history");
    for (table, key, balance) in BALANCES {
        cluster.agreed_rows(&format!("select {key}, {balance} from {table} order by {key}"));
        assert_eq!(cluster.agreed_rows(&format!("select sum({balance}) from {table}")), total);
    }
}
