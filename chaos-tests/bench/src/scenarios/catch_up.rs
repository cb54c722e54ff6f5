//! A backlog is written while replication is down, and its drain is timed.

use toklat_chaos_tests::{Engine, Site};

use crate::built_in::Replay;
use crate::database::{self, fill_orders, in_parallel, insert_in_batches, update_scattered};
use crate::pgbench;
use crate::plan::Plan;
use crate::rig::{Replicator, Rig};
use crate::table::compare;

pub const COLUMNS: [&str; 2] = ["seconds", "rows/s"];

/// Returns [`COLUMNS`] for a backlog of `rows` at the first site.
pub fn drain(rig: &Rig, rows: u64, write_backlog: impl FnOnce(&Site)) -> [f64; 2] {
    rig.cut();
    write_backlog(&rig.sites()[0]);
    let seconds = rig.catch_up(&rig.sites()[..1]);
    rig.check();
    [seconds, rows as f64 / seconds]
}

pub fn drain_inserts(rig: &Rig, rows: u64) -> [f64; 2] {
    drain(rig, rows, |source| insert_in_batches(source, rows))
}

pub fn oltp(plan: &Plan) {
    let transactions = 2 * plan.scaled(50_000);
    let title = format!(
        "Catch-up on {transactions} pgbench transactions.\n\
         Built-in's bytes are the TCP payload of its stream, read again through a counting proxy.\n\
         Toklat's are toklat_sent_bytes_total: trail data, without QUIC and control traffic."
    );
    compare(plan, &title, ["seconds", "rows/s", "MB sent"], &plan.replicators, |&replicator| {
        let rig = Rig::start(replicator, pgbench::sites(plan));
        let source = &rig.sites()[0];
        let replay = (replicator == Replicator::BuiltIn).then(|| Replay::from_here(source));
        let rows = transactions * pgbench::ROWS_PER_TRANSACTION;
        let [seconds, rate] = drain(&rig, rows, |a| pgbench::write_backlog(a, transactions / 2));
        let bytes = match replay {
            Some(replay) => replay.bytes() as f64,
            None => rig.counter("toklat_sent_bytes_total"),
        };
        [seconds, rate, bytes / 1e6]
    });
}

pub fn bulk(plan: &Plan) {
    let rows = plan.scaled(1_000_000);
    let title = format!("Catch-up on {rows} inserts, 1000 to a transaction.");
    compare(plan, &title, COLUMNS, &plan.replicators, |&replicator| {
        drain_inserts(&Rig::start(replicator, database::sites(2, Engine::Postgres, |_| ())), rows)
    });
}

pub fn spread(plan: &Plan) {
    let (rows, updates) = (plan.scaled(1_000_000), plan.scaled(300_000));
    let title = format!("Catch-up on {updates} transactions that each update another row.");
    compare(plan, &title, COLUMNS, &plan.replicators, |&replicator| {
        let rig = Rig::start(replicator, sites_with_orders(rows));
        drain(&rig, updates, |source| update_scattered(source, updates, rows, "i", 1))
    });
}

pub fn conflicts(plan: &Plan) {
    const SHARED: &str = "1 row in 10 shared";
    let (rows, updates) = (plan.scaled(1_000_000), plan.scaled(150_000));
    let title = format!("Toklat: two sites catch up on each other's {updates} one-row updates.");
    let columns = ["seconds", "rows/s", "conflicts"];
    compare(plan, &title, columns, &["no row shared", SHARED], |&variant| {
        let rig = Rig::start(Replicator::Toklat, sites_with_orders(rows));
        let rows_of_b = match variant {
            SHARED => format!("case when i % 10 = 0 then i else {updates} + i end"),
            _ => format!("{updates} + i"),
        };
        rig.cut();
        let loads = [(&rig.sites()[0], "i", 1), (&rig.sites()[1], rows_of_b.as_str(), 2)];
        in_parallel(&loads, |&(site, nth, by)| update_scattered(site, updates, rows, nth, by));
        let seconds = rig.catch_up(rig.sites());
        rig.check();
        [seconds, 2.0 * updates as f64 / seconds, rig.counter("toklat_conflicts_total")]
    });
}

fn sites_with_orders(rows: u64) -> Vec<Site> {
    database::sites(2, Engine::Postgres, |site| {
        fill_orders(site, rows);
        site.sql("analyze");
    })
}
