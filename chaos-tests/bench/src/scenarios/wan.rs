//! Toklat over a slow link that loses datagrams.

use std::time::Duration;

use toklat_chaos_tests::{Cluster, Engine, Site};

use super::{catch_up, live};
use crate::plan::Plan;
use crate::rig::Rig;
use crate::table::compare;
use crate::{database, pgbench};

const POOR: &str = "100 ms, 1% loss";
/// The clear link passes through the proxy too, so the two differ only in delay and loss.
const LINKS: [&str; 2] = ["clear link", POOR];
const ONE_WAY: Duration = Duration::from_millis(50);
const LOSS: f64 = 0.01;

pub fn wan(plan: &Plan) {
    let rows = plan.scaled(1_000_000);
    let title = format!("Toklat through a UDP proxy: catch-up on {rows} inserts.");
    compare(plan, &title, catch_up::COLUMNS, &LINKS, |link| {
        catch_up::drain_inserts(&over(link, database::sites(2, Engine::Postgres, |_| ())), rows)
    });
    let title = format!("From commit to visible, under {} transactions a second.", live::RATE);
    compare(plan, &title, live::LAG_COLUMNS, &LINKS, |link| {
        live::lag_under_pgbench(plan, &over(link, pgbench::sites(plan)))
    });
}

fn over(link: &str, sites: Vec<Site>) -> Rig {
    let cluster = Cluster::proxied(sites, "", &[]);
    if link == POOR {
        cluster.network().degrade("a", "b", LOSS, ONE_WAY);
        cluster.network().degrade("b", "a", LOSS, ONE_WAY);
    }
    Rig::of_cluster(cluster)
}
