//! Whether time per row and memory hold as transactions, backlogs and absences grow.

use toklat_chaos_tests::Engine;

use super::catch_up::drain_inserts;
use crate::database::{self, connect, fill_orders, insert_in_batches};
use crate::plan::Plan;
use crate::rig::{COARSE_POLL, Replicator, Rig, seconds};
use crate::table::compare;

const SAMPLED_ROWS: u64 = 20;

pub fn giant(plan: &Plan) {
    let rows = plan.scaled(10_000_000);
    let title = format!("One transaction of {rows} inserts, which must appear all at once.");
    let columns = ["write s", "then visible, s", "total s", "peak MiB a", "peak MiB b"];
    compare(plan, &title, columns, &plan.replicators, |&replicator| {
        let rig = empty_sites(replicator, 2);
        let write = seconds(|| fill_orders(&rig.sites()[0], rows));
        let visible = seconds(|| await_all_at_once(&rig, rows));
        rig.check();
        [write, visible, write + visible, rig.peak_mebibytes(0), rig.peak_mebibytes(1)]
    });
}

/// Watches rows from the first to the last through the index, since counting all would slow apply.
fn await_all_at_once(rig: &Rig, rows: u64) {
    let ids = (0..SAMPLED_ROWS).map(|nth| (1 + nth * (rows - 1) / (SAMPLED_ROWS - 1)).to_string());
    let query = format!("select id from orders where id in ({})", Vec::from_iter(ids).join(", "));
    let reader = connect(&rig.sites()[1]);
    reader.execute("set enable_seqscan = off").expect("the setting exists");
    rig.poll("the transaction", COARSE_POLL, || {
        let seen = reader.rows(&query).expect("orders can be read").len() as u64;
        assert!([0, SAMPLED_ROWS].contains(&seen), "only a part of the transaction is visible");
        seen > 0
    });
}

pub fn backlog(plan: &Plan) {
    let title = "Toklat: catch-up on this many inserts, 1000 to a transaction.";
    let columns = ["seconds", "us per row", "peak MiB a", "peak MiB b"];
    compare(plan, title, columns, &sizes(plan), |&rows| {
        let rig = empty_sites(Replicator::Toklat, 2);
        let [seconds, rate] = drain_inserts(&rig, rows);
        [seconds, 1e6 / rate, rig.peak_mebibytes(0), rig.peak_mebibytes(1)]
    });
}

pub fn away(plan: &Plan) {
    let title = "Toklat: c's database is down during this many inserts at a, and returns with \
                 its own version\nof one row in 1000. The time is from its return until all agree.";
    let columns = ["seconds", "us per row", "conflicts", "peak MiB a", "peak MiB b", "peak MiB c"];
    compare(plan, title, columns, &sizes(plan), |&rows| {
        let rig = empty_sites(Replicator::Toklat, 3);
        let cluster = rig.cluster();
        let absent = cluster.site("c");
        // The pause keeps these writes from leaving before the database stops.
        cluster.run("pause capture c").exits(0);
        cluster.await_role("c", "capture", "paused");
        absent.sql(&format!(
            "insert into orders (id, note) select generate_series(1, {rows}, 1000), 'from c'"
        ));
        absent.server().stop();
        cluster.run("resume capture c").exits(0);

        insert_in_batches(cluster.site("a"), rows);
        rig.converge_among(&rig.sites()[..2]);
        absent.server().restart();
        let seconds = rig.converge();
        rig.check();
        let [a, b, c] = [0, 1, 2].map(|site| rig.peak_mebibytes(site));
        [seconds, 1e6 * seconds / rows as f64, rig.counter("toklat_conflicts_total"), a, b, c]
    });
}

fn sizes(plan: &Plan) -> [u64; 2] {
    [1_000_000, 10_000_000].map(|rows| plan.scaled(rows))
}

fn empty_sites(replicator: Replicator, count: u8) -> Rig {
    Rig::start(replicator, database::sites(count, Engine::Postgres, |_| ()))
}
