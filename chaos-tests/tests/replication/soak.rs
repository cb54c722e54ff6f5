//! All sites write the same few rows while nodes are killed and servers crash.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use toklat_chaos_tests::{Cluster, Engine, Site};

use crate::story::{LineUp, setting, with_settings};

const PURSES: u32 = 8;
const PAGES: u32 = 12;
const WRITERS_PER_SITE: usize = 2;
const SCHEMA: &str = "
    create table t (id int primary key, coins bigint);
    create table pages (id int primary key, title int, body int);
    create table receipts (id text primary key);
    insert into t values (0, 0), (1, 0), (2, 0), (3, 0), (4, 0), (5, 0), (6, 0), (7, 0)";

/// Moves coins, does something to a page, and leaves a receipt.
fn transaction(rng: &mut Rng, receipt: &str) -> String {
    let (payer, coins) = (rng.u32(..PURSES - 1), rng.i32(-3..=3));
    let payee = rng.u32(payer + 1..PURSES);
    let (page, value) = (rng.u32(..PAGES), rng.u32(..4));
    let edit = match rng.u32(..5) {
        0 => format!("update pages set title = {value} where id = {page}"),
        1 => format!("update pages set body = {value} where id = {page}"),
        2 => format!("delete from pages where id = {page}"),
        _ => format!("insert into pages values ({page}, {value}, {value}) on conflict do nothing"),
    };
    format!(
        "begin;
         update t set coins = coins - ({coins}) where id = {payer};
         update t set coins = coins + ({coins}) where id = {payee};
         {edit};
         insert into receipts values ('{receipt}');
         commit"
    )
}

/// Returns the receipts whose commit was acknowledged.
fn keep_writing(site: &Site, mut rng: Rng, end: Instant) -> Vec<String> {
    let mut acknowledged = Vec::new();
    while Instant::now() < end {
        let receipt = format!("{}-{}", site.name, rng.u64(..));
        match site.try_sql(&transaction(&mut rng, &receipt)) {
            Ok(()) => acknowledged.push(receipt),
            // Only a server is crashed under its writers.
            Err(error) => assert_eq!(site.engine(), Engine::Postgres, "{error}"),
        }
        // SQLite's lock is not fair: writers that never rest would shut the node out.
        thread::sleep(Duration::from_millis(rng.u64(..20)));
    }
    acknowledged
}

fn keep_breaking(cluster: &Cluster, mut rng: Rng, end: Instant) {
    let mut servers = cluster.sites.iter().filter(|site| site.engine() == Engine::Postgres).cycle();
    for turn in (0..).take_while(|_| Instant::now() < end) {
        thread::sleep(Duration::from_millis(rng.u64(200..1000)));
        if let Some(site) = (turn % 3 == 1).then(|| servers.next()).flatten() {
            println!("crashing the server of site {}", site.name);
            site.server().crash();
            site.server().restart();
        } else {
            let node = rng.choice(&cluster.nodes).expect("there are nodes");
            println!("killing node {}", node.name);
            node.kill();
            thread::sleep(Duration::from_millis(rng.u64(..600)));
            node.start();
        }
    }
}

run_on!(sites_converge_and_keep_every_commit: sqlite, mixed);
fn sites_converge_and_keep_every_commit(line_up: LineUp) {
    let seed = setting("TOKLAT_SOAK_SEED", 1);
    println!("TOKLAT_SOAK_SEED={seed}");
    let mut rng = Rng::with_seed(seed);
    let delta = "conflict = [{ columns = ['coins'], resolve = 'delta' }]";
    let cluster = with_settings(&line_up, SCHEMA, delta);
    let end = Instant::now() + Duration::from_secs(setting("TOKLAT_SOAK_SECONDS", 8));

    let acknowledged: Vec<String> = thread::scope(|scope| {
        let sites = cluster.sites.iter().flat_map(|site| [site; WRITERS_PER_SITE]);
        let writers: Vec<_> = sites
            .map(|site| {
                let rng = rng.fork();
                scope.spawn(move || keep_writing(site, rng, end))
            })
            .collect();
        keep_breaking(&cluster, rng.fork(), end);
        writers.into_iter().flat_map(|writer| writer.join().expect("no write fails")).collect()
    });
    cluster.sync();

    println!("{} commits", acknowledged.len());
    cluster.agreed_rows("select * from t order by id");
    cluster.agreed_rows("select * from pages order by id");
    assert_eq!(cluster.agreed_rows("select sum(coins) from t"), ["0"]);
    let receipts = BTreeSet::from_iter(cluster.agreed_rows("select id from receipts order by id"));
    let lost: Vec<_> = acknowledged.iter().filter(|receipt| !receipts.contains(*receipt)).collect();
    assert!(lost.is_empty(), "acknowledged and lost: {lost:?}");
    for Site { name, .. } in &cluster.sites {
        assert!(
            acknowledged.iter().any(|receipt| receipt.starts_with(name)),
            "{name} wrote nothing"
        );
    }
    assert!(!cluster.list("conflicts list").is_empty(), "no writes collided");
}
