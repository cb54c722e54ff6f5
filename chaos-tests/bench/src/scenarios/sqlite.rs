//! SQLite sites: what the triggers cost, how fast a site catches up, and clusters of many.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use rusqlite::Connection;
use toklat_chaos_tests::{Engine, Session, Site};

use super::catch_up;
use crate::database::{self, connect, in_parallel, insert_orders};
use crate::machine;
use crate::plan::Plan;
use crate::rig::{Replicator, Rig, seconds};
use crate::table::compare;

const INSERT: &str =
    "insert into orders values (?1, ?1 % 1000, ?1 / 100.0, '2025-01-01 00:00:00', 'order ' || ?1)";
const UPDATE: &str = "update orders set total = total + 1 where id = ?1";
const WRITES_PER_SECOND: u32 = 50;
const SHARED_ROWS: u32 = 100;

pub fn triggers_and_catch_up(plan: &Plan) {
    const TRIGGERS: &str = "triggers";
    for synchronous in ["full", "normal"] {
        let title = format!(
            "A writer's microseconds per row: WAL, synchronous = {synchronous}, node stopped."
        );
        let columns = ["one insert", "one update", "bulk insert", "bulk update"];
        compare(plan, &title, columns, &["no triggers", TRIGGERS], |&variant| {
            if variant != TRIGGERS {
                return time_writes(plan, &empty_files(1)[0], synchronous);
            }
            let rig = Rig::start(Replicator::Toklat, empty_files(2));
            rig.cut();
            let figures = time_writes(plan, &rig.sites()[0], synchronous);
            rig.cluster().start();
            rig.check();
            figures
        });
    }
    let rows = plan.scaled(1_000_000);
    let title = format!("Catch-up on {rows} inserts, 1000 to a transaction.");
    compare(plan, &title, catch_up::COLUMNS, &[Replicator::Toklat], |&replicator| {
        catch_up::drain_inserts(&Rig::start(replicator, empty_files(2)), rows)
    });
}

/// Runs a prepared statement for each row: first each on its own, then all in one transaction.
fn time_writes(plan: &Plan, site: &Site, synchronous: &str) -> [f64; 4] {
    let Session::Sqlite(connection) = connect(site) else { panic!("the site is a file") };
    connection.pragma_update(None, "synchronous", synchronous).expect("a known level");
    let [singles, bulk] = [5000, 100_000].map(|rows| plan.scaled(rows) as i64);
    let [insert, update] = [INSERT, UPDATE]
        .map(|sql| microseconds_each(0..singles, |ids| execute_each(&connection, sql, ids)));
    let [bulk_insert, bulk_update] = [INSERT, UPDATE].map(|sql| {
        microseconds_each(singles..singles + bulk, |ids| {
            let transaction = connection.unchecked_transaction().expect("none is open");
            execute_each(&transaction, sql, ids);
            transaction.commit().expect("a commit");
        })
    });
    [insert, update, bulk_insert, bulk_update]
}

fn microseconds_each(ids: Range<i64>, write: impl FnOnce(Range<i64>)) -> f64 {
    let rows = (ids.end - ids.start) as f64;
    1e6 * seconds(|| write(ids)) / rows
}

fn execute_each(connection: &Connection, sql: &str, ids: Range<i64>) {
    let mut statement = connection.prepare(sql).expect("the statement is valid");
    ids.for_each(|id| assert_eq!(statement.execute([id]).expect("a write"), 1));
}

pub fn many_sites(plan: &Plan) {
    let title = format!(
        "Toklat: this many SQLite sites each commit {WRITES_PER_SECOND} times a second: an insert, \
         and an update of\none of {SHARED_ROWS} shared rows. Memory and CPU are the greatest of \
         any node."
    );
    let columns =
        ["actual tps", "lag median ms", "lag p99 ms", "converge s", "peak MiB", "% of a core"];
    compare(plan, &title, columns, &[5, 10], |&count| {
        let rig = Rig::start(Replicator::Toklat, empty_files(count));
        let (first, last) = (&rig.sites()[0], &rig.sites()[usize::from(count) - 1]);
        first.sql(&insert_orders(Engine::Sqlite, "1", &SHARED_ROWS.to_string()));
        rig.converge();

        let writers: Vec<_> = (1..).zip(rig.sites()).collect();
        let load = || in_parallel(&writers, |&(number, site)| write_steadily(plan, site, number));
        let ((commits, [median, tail]), cpu) =
            machine::with_cpu_share(rig.nodes(), || rig.lag_during(first, last, load));
        let converge = rig.converge();
        rig.check();
        let rate = f64::from(commits.iter().sum::<u32>()) / plan.duration().as_secs_f64();
        let memory = rig.nodes().iter().map(machine::peak_mebibytes).fold(0.0, f64::max);
        [rate, median, tail, converge, memory, cpu]
    });
}

/// Returns how many transactions it committed.
fn write_steadily(plan: &Plan, site: &Site, site_number: u32) -> u32 {
    let (session, start, mut commits) = (connect(site), Instant::now(), 0);
    while start.elapsed() < plan.duration() {
        let own = (u64::from(site_number) << 32) + u64::from(commits);
        let shared = (commits * site_number) % SHARED_ROWS + 1;
        let transaction = format!(
            "begin immediate;
             insert into orders (id, customer) values ({own}, {site_number});
             update orders set total = total + {site_number} where id = {shared};
             commit"
        );
        session.execute(&transaction).expect("an application's write succeeds");
        commits += 1;
        let due = Duration::from_secs(1) * commits / WRITES_PER_SECOND;
        thread::sleep(due.saturating_sub(start.elapsed()));
    }
    commits
}

fn empty_files(count: u8) -> Vec<Site> {
    database::sites(count, Engine::Sqlite, |_| ())
}
