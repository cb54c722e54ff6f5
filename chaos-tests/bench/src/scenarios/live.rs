//! Replication runs under a steady load, or under none.

use std::thread;

use toklat_chaos_tests::{Cluster, Engine};

use crate::plan::Plan;
use crate::rig::{Replicator, Rig};
use crate::table::{compare, quantiles};
use crate::{database, machine, pgbench};

pub const LAG_COLUMNS: [&str; 3] = ["median ms", "p99 ms", "actual tps"];
pub const RATE: u32 = 500;
const CONTENDED_RATE: u32 = 300;
const BALANCES_ADD_UP: &str = "
[[table]]
name = 'pgbench_accounts'
conflict = [{ columns = ['abalance'], resolve = 'delta' }]
[[table]]
name = 'pgbench_tellers'
conflict = [{ columns = ['tbalance'], resolve = 'delta' }]
[[table]]
name = 'pgbench_branches'
conflict = [{ columns = ['bbalance'], resolve = 'delta' }]
";

/// Returns [`LAG_COLUMNS`].
pub fn lag_under_pgbench(plan: &Plan, rig: &Rig) -> [f64; 3] {
    let (a, b) = (&rig.sites()[0], &rig.sites()[1]);
    let (load, [median, tail]) = rig.lag_during(a, b, || pgbench::at_rate(plan, a, RATE));
    rig.check();
    [median, tail, load.milliseconds.len() as f64 / plan.duration().as_secs_f64()]
}

pub fn lag(plan: &Plan) {
    let title = format!("From commit to visible, under {RATE} pgbench transactions a second.");
    compare(plan, &title, LAG_COLUMNS, &plan.replicators, |&replicator| {
        lag_under_pgbench(plan, &Rig::start(replicator, pgbench::sites(plan)))
    });
}

pub fn source(plan: &Plan) {
    let title = "pgbench with 4 clients at full speed. The other site shares the machine.";
    compare(plan, title, ["tps", "drain after, s"], &plan.replicators, |&replicator| {
        let rig = Rig::start(replicator, pgbench::sites(plan));
        let figures = [pgbench::throughput(plan, &rig.sites()[0]), rig.converge()];
        rig.check();
        figures
    });
}

pub fn contention(plan: &Plan) {
    const BUSY: &str = "peer writes too";
    let title = format!(
        "Toklat: pgbench at {CONTENDED_RATE} transactions a second, with delta on the balances.\n\
         Apply keeps up if the lag from the peer and the drain after the load stay short."
    );
    let columns = ["median ms", "p99 ms", "failures", "lag p99 ms", "drain after, s"];
    compare(plan, &title, columns, &["peer is quiet", BUSY], |&variant| {
        let rig = Rig::of_cluster(Cluster::new(pgbench::sites(plan), BALANCES_ADD_UP));
        let (site, peer) = (&rig.sites()[0], &rig.sites()[1]);
        let writers = if variant == BUSY { rig.sites() } else { &rig.sites()[..1] };
        let load = || database::in_parallel(writers, |w| pgbench::at_rate(plan, w, CONTENDED_RATE));
        let (mut loads, [_, lag]) = rig.lag_during(peer, site, load);
        let drain = rig.converge();
        rig.check();
        let total = |column, table| site.rows(&format!("select sum({column}) from {table}"));
        let history = total("delta", "pgbench_history");
        assert_eq!(total("bbalance", "pgbench_branches"), history, "an update was lost");

        let local = loads.swap_remove(0);
        let [median, tail] = quantiles(local.milliseconds, [0.5, 0.99]);
        [median, tail, local.failures as f64, lag, drain]
    });
}

pub fn idle(plan: &Plan) {
    const POSTGRES: &str = "PostgreSQL";
    let title = format!("Toklat: the greater of two idle nodes, over {:?}.", plan.duration());
    compare(plan, &title, ["resident MiB", "% of a core"], &[POSTGRES, "SQLite"], |&variant| {
        let engine = if variant == POSTGRES { Engine::Postgres } else { Engine::Sqlite };
        let rig = Rig::start(Replicator::Toklat, database::sites(2, engine, |_| ()));
        let ((), cpu) = machine::with_cpu_share(rig.nodes(), || thread::sleep(plan.duration()));
        let memory = rig.nodes().iter().map(machine::resident_mebibytes).fold(0.0, f64::max);
        rig.check();
        [memory, cpu]
    });
}
