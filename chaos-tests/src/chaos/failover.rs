//! Measures how long a site's changes stop flowing when its node is killed.

use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::load::{Load, Pace};
use super::stage::Stage;
use super::{LineUp, verdict};
use crate::PATIENCE;
use crate::session::Session;

const POLL: Duration = Duration::from_millis(10);

/// Under load, kills the leader and a follower in turn. Each time runs from the kill until a write
/// that is made after it, at the dead node's site, is visible at another. Returns the median.
pub fn measure_failover(kills: usize) -> Duration {
    let (stage, mut rng) = (Stage::new(LineUp::Postgres), Rng::with_seed(0));
    let cluster = &stage.cluster;
    let load = Load::on_all(cluster, Pace::STEADY, &mut rng);
    let mut times = Vec::new();
    for kill in 0..kills {
        let (leader, of_leader) = (cluster.status()["leader"].clone(), kill % 2 == 0);
        let mut sites: Vec<_> = cluster.sites.iter().collect();
        rng.shuffle(&mut sites);
        let victim = sites.iter().position(|site| (leader == site.name) == of_leader);
        let victim = sites.remove(victim.expect("a whole cluster has a leader and followers"));
        let [writer, reader] =
            [victim, sites[0]].map(|site| Session::open(&site.url).expect("the server runs"));
        let page = 1000 + kill;

        let start = Instant::now();
        cluster.node(&victim.name).kill();
        writer.execute(&format!("insert into pages values ({page})")).expect("the server runs");
        let query = format!("select id from pages where id = {page}");
        while reader.rows(&query).expect("the server runs").is_empty() {
            assert!(start.elapsed() < PATIENCE, "site {} was not taken over", victim.name);
            sleep(POLL);
        }
        times.push(start.elapsed());

        let role = if of_leader { "the leader" } else { "a follower" };
        println!("node {}, {role}: {:.2?}", victim.name, times[kill]);
        cluster.start();
        stage.await_whole();
        cluster.sites.iter().for_each(|site| stage.send_home(&site.name));
        stage.await_whole();
    }
    let acknowledged: Vec<_> = load.into_iter().flat_map(Load::finish).collect();
    verdict::check_data(cluster, &acknowledged);
    times.sort();
    (times[(kills - 1) / 2] + times[kills / 2]) / 2
}
