//! Sites joined by either replicator, and the timing of changes between them.

use std::fmt::{self, Display};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use toklat_chaos_tests::{Cluster, Node, Session, Site};

use crate::database::{assert_same_rows, checkpoint, connect};
use crate::table::{ABSENT, quantiles};
use crate::{built_in, machine};

const LONGEST_WAIT: Duration = Duration::from_secs(30 * 60);
const LIVENESS_INTERVAL: Duration = Duration::from_secs(1);
pub const COARSE_POLL: Duration = Duration::from_millis(10);
const FINE_POLL: Duration = Duration::from_micros(200);
const BETWEEN_PROBES: Duration = Duration::from_millis(20);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Replicator {
    BuiltIn,
    Toklat,
}

impl Display for Replicator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Replicator::BuiltIn => "built-in",
            Replicator::Toklat => "Toklat",
        })
    }
}

#[derive(Debug)]
pub enum Rig {
    BuiltIn(Vec<Site>),
    Toklat(Cluster),
}

impl Rig {
    /// Returns once changes flow in all directions.
    pub fn start(replicator: Replicator, sites: Vec<Site>) -> Rig {
        match replicator {
            Replicator::Toklat => Rig::of_cluster(Cluster::new(sites, "")),
            Replicator::BuiltIn => {
                built_in::create(&sites);
                let rig = Rig::BuiltIn(sites);
                rig.converge();
                rig
            }
        }
    }

    /// As [`Self::start`].
    pub fn of_cluster(cluster: Cluster) -> Rig {
        cluster.start();
        cluster.sync();
        let rig = Rig::Toklat(cluster);
        rig.converge();
        rig
    }

    pub fn sites(&self) -> &[Site] {
        match self {
            Rig::BuiltIn(sites) => sites,
            Rig::Toklat(cluster) => &cluster.sites,
        }
    }

    pub fn nodes(&self) -> &[Node] {
        match self {
            Rig::BuiltIn(_) => &[],
            Rig::Toklat(cluster) => &cluster.nodes,
        }
    }

    #[track_caller]
    pub fn cluster(&self) -> &Cluster {
        let Rig::Toklat(cluster) = self else { panic!("built-in replication has no cluster") };
        cluster
    }

    /// Of the node beside the site with this index.
    pub fn peak_mebibytes(&self, site: usize) -> f64 {
        self.nodes().get(site).map_or(ABSENT, machine::peak_mebibytes)
    }

    /// The sum over all nodes, since they last started.
    pub fn counter(&self, name: &str) -> f64 {
        self.nodes().iter().filter_map(|node| node.metric(name, &[])).fold(0.0, |sum, n| sum + n)
    }

    /// Stops replication. The databases stay up.
    pub fn cut(&self) {
        match self {
            Rig::BuiltIn(sites) => built_in::disable(sites),
            Rig::Toklat(cluster) => cluster.kill(),
        }
    }

    /// Ends a [`Self::cut`]. Returns the seconds, start-up included, until all that `writers`
    /// committed is visible everywhere.
    pub fn catch_up(&self, writers: &[Site]) -> f64 {
        let marks: Vec<_> = writers.iter().map(|site| mark(&connect(site))).collect();
        self.sites().iter().for_each(checkpoint);
        seconds(|| {
            match self {
                Rig::BuiltIn(sites) => built_in::enable(sites),
                Rig::Toklat(cluster) => cluster.start(),
            }
            self.await_marks(self.sites(), &marks);
        })
    }

    /// Returns the seconds until all that is committed now is visible everywhere.
    pub fn converge(&self) -> f64 {
        self.converge_among(self.sites())
    }

    pub fn converge_among(&self, sites: &[Site]) -> f64 {
        seconds(|| {
            let marks: Vec<_> = sites.iter().map(|site| mark(&connect(site))).collect();
            self.await_marks(sites, &marks);
        })
    }

    /// Runs `load`, and meanwhile probes the delay from a commit at one site until it is visible
    /// at another. Returns the median and the 99th percentile in milliseconds.
    pub fn lag_during<T: Send>(
        &self,
        from: &Site,
        to: &Site,
        load: impl FnOnce() -> T + Send,
    ) -> (T, [f64; 2]) {
        let (writer, reader) = (connect(from), connect(to));
        thread::scope(|scope| {
            let (load, mut delays) = (scope.spawn(load), Vec::new());
            while !load.is_finished() {
                let mark = mark(&writer);
                let wait = || self.poll("a probe", FINE_POLL, || has_mark(&reader, mark));
                delays.push(1000.0 * seconds(wait));
                thread::sleep(BETWEEN_PROBES);
            }
            (load.join().expect("the load succeeds"), quantiles(delays, [0.5, 0.99]))
        })
    }

    /// Panics unless the sites come to hold the same rows, with nothing parked.
    pub fn check(&self) {
        self.converge();
        if let Rig::Toklat(cluster) = self {
            cluster.sync();
        }
        assert_same_rows(self.sites());
    }

    /// Looks at a fixed interval, since a growing one would blur the time. Gives up early if a
    /// node has ended.
    pub fn poll(&self, what: &str, interval: Duration, mut is_done: impl FnMut() -> bool) {
        let start = Instant::now();
        let mut last_check = start;
        while !is_done() {
            if last_check.elapsed() > LIVENESS_INTERVAL {
                assert!(start.elapsed() < LONGEST_WAIT, "waited {LONGEST_WAIT:?} for {what}");
                self.nodes().iter().for_each(machine::assert_alive);
                last_check = Instant::now();
            }
            thread::sleep(interval);
        }
    }

    fn await_marks(&self, sites: &[Site], marks: &[u64]) {
        for site in sites {
            let (reader, what) = (connect(site), format!("changes to reach site {}", site.name));
            self.poll(&what, COARSE_POLL, || marks.iter().all(|&mark| has_mark(&reader, mark)));
        }
    }
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

fn mark(session: &Session) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let mark = NEXT.fetch_add(1, Ordering::Relaxed);
    session.execute(&format!("insert into marks values ('{mark}')")).expect("a mark is written");
    mark
}

fn has_mark(session: &Session, mark: u64) -> bool {
    let rows = session.rows(&format!("select 1 from marks where id = '{mark}'"));
    !rows.expect("marks can be read").is_empty()
}
