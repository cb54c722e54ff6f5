//! How long `verify` takes to find a few differences in a large table.

use std::process::Stdio;
use std::thread;

use toklat_chaos_tests::{Cluster, Engine, Outcome, Site};

use crate::database;
use crate::pgbench;
use crate::plan::Plan;
use crate::rig::{COARSE_POLL, Rig, seconds};
use crate::table::compare;

const TABLE: &str = "pgbench_accounts";
const ROWS_PER_SCALE: u64 = 100_000;
const TRANSACTIONS_A_SECOND: u32 = 500;
/// An increment keeps a difference, where an overwrite would mend it.
const RULES: &str = "[[table]]\nname = 'pgbench_accounts'\n\
    conflict = [{ columns = ['abalance'], resolve = 'delta' }]";

pub fn verify(plan: &Plan) {
    let scale = plan.scaled(100);
    let rows = scale * ROWS_PER_SCALE;
    let planted @ [changed, missing, extra] = [rows / 7, rows + 1, rows + 2].map(u64::cast_signed);
    let sites = database::sites(2, Engine::Postgres, |site| {
        let options = ["--initialize", "--quiet", &format!("--scale={scale}")];
        Outcome::of(site.program("pgbench").args(options)).exits(0);
        site.sql(&format!("insert into {TABLE} values ({missing}, 1, 0, '')"));
    });
    sites[1].sql(&format!(
        "update {TABLE} set abalance = 1 where aid = {changed};
         update {TABLE} set aid = {extra} where aid = {missing}"
    ));
    let rig = Rig::of_cluster(Cluster::new(sites, RULES));
    let title = format!(
        "Toklat: three differences in {rows} rows, beside one COPY TO of the table. The load is \
         {TRANSACTIONS_A_SECOND}\npgbench transactions a second, during both."
    );
    let measure = || {
        let copy = seconds(|| copy_out(&rig.sites()[0]));
        let verify = seconds(|| assert_eq!(differing_keys(rig.cluster()), planted));
        [copy, verify, verify / copy, rig.peak_mebibytes(0)]
    };
    let columns = ["COPY s", "verify s", "ratio", "peak MiB a"];
    compare(plan, &title, columns, &["idle", "under load"], |&variant| match variant {
        "idle" => measure(),
        _ => under_load(plan, &rig, measure),
    });
    rig.cluster().run(&format!("verify --table {TABLE} --repair --from a --yes")).exits(0);
    rig.check();
}

fn copy_out(site: &Site) {
    let mut psql = site.program("psql");
    psql.args(["--no-psqlrc", "--command", &format!("copy {TABLE} to stdout")]);
    Outcome::of(psql.stdout(Stdio::null())).exits(0);
}

fn differing_keys(cluster: &Cluster) -> Vec<i64> {
    let report = cluster.run(&format!("verify --table {TABLE} --json")).exits(1).json();
    let differences = report["tables"][0]["differences"].as_array().into_iter().flatten();
    let mut keys: Vec<i64> = differences.filter_map(|it| it["key"]["aid"].as_i64()).collect();
    keys.sort_unstable();
    keys
}

fn under_load<T: Send>(plan: &Plan, rig: &Rig, work: impl FnOnce() -> T + Send) -> T {
    let site = &rig.sites()[0];
    let history = || site.rows("select count(*) from pgbench_history");
    let before = history();
    let result = thread::scope(|scope| {
        let work = scope.spawn(|| {
            rig.poll("the load to begin", COARSE_POLL, || history() != before);
            work()
        });
        while !work.is_finished() {
            assert_eq!(pgbench::at_rate(plan, site, TRANSACTIONS_A_SECOND).failures, 0);
        }
        work.join().expect("the work succeeds")
    });
    rig.converge();
    result
}
