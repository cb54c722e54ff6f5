//! A new site gets a table that another has, with its primary key.

use toklat_chaos_tests::{Cluster, Engine, Site};

use super::catch_up::COLUMNS;
use crate::database::{self, assert_same_rows, connect, fill_orders};
use crate::plan::Plan;
use crate::rig::{COARSE_POLL, Replicator, Rig, seconds};
use crate::table::compare;

pub fn copy(plan: &Plan) {
    let rows = plan.scaled(5_000_000);
    let title = format!(
        "A new site gets {rows} rows.\n\
         Built-in's is a subscription's first sync in binary, into a table that has its key.\n\
         Toklat's is from `config apply` until the site, on a node of its own, captures and applies."
    );
    compare(plan, &title, COLUMNS, &plan.replicators, |&replicator| {
        let sites = database::sites(2, Engine::Postgres, |site| match (&*site.name, replicator) {
            ("a", _) => {
                fill_orders(site, rows);
                site.sql("vacuum analyze");
            }
            (_, Replicator::Toklat) => site.sql("drop table marks, orders"),
            (_, Replicator::BuiltIn) => {}
        });
        let seconds = match replicator {
            Replicator::BuiltIn => first_sync(sites),
            Replicator::Toklat => join(sites),
        };
        [seconds, rows as f64 / seconds]
    });
}

fn first_sync(sites: Vec<Site>) -> f64 {
    let rig = Rig::BuiltIn(sites);
    let (donor, newcomer) = (&rig.sites()[0], connect(&rig.sites()[1]));
    donor.sql("create publication bench for all tables");
    let subscribe = format!(
        "create subscription bench connection '{}' publication bench with (binary = true)",
        donor.url
    );
    let unsynced = "select 1 from pg_subscription_rel where srsubstate not in ('s', 'r')";
    let seconds = seconds(|| {
        newcomer.execute(&subscribe).expect("the subscription is made");
        let is_synced = || newcomer.rows(unsynced).expect("the site is up").is_empty();
        rig.poll("the first sync", COARSE_POLL, is_synced);
    });
    assert_same_rows(rig.sites());
    seconds
}

fn join(mut sites: Vec<Site>) -> f64 {
    let newcomer = sites.pop().expect("there are two sites");
    let watcher = connect(&newcomer);
    let mut cluster = Cluster::with_nodes(sites, "", &["b"]);
    cluster.start();
    cluster.sync();
    cluster.add_site(newcomer, "b", "copy_from = 'a'");
    let rig = Rig::Toklat(cluster);
    let applies = "select 1 from pg_stat_activity where application_name like '% apply'
        and to_regnamespace('toklat_copy') is null";
    let seconds = seconds(|| {
        rig.cluster().begin_apply("");
        let has_joined = || !watcher.rows(applies).expect("the site is up").is_empty();
        rig.poll("the site to join", COARSE_POLL, has_joined);
    });
    rig.check();
    seconds
}
