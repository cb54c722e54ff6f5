//! PostgreSQL's own logical replication, in both directions between two sites.

use toklat_chaos_tests::{Outcome, Site, eventually};

use crate::counting_proxy::bytes_exchanged;

/// The first with `origin = none`, without which changes travel back.
pub const OLDEST_VERSION: u32 = 16;
const OPTIONS: [&str; 3] = ["binary=true", "streaming=parallel", "origin=none"];

pub fn create(sites: &[Site]) {
    let [a, b] = sites else { panic!("built-in replication is set up for two sites") };
    for site in sites {
        site.sql("create publication bench for all tables");
    }
    for (Site { url, .. }, subscriber) in [(a, b), (b, a)] {
        subscriber.sql(&format!(
            "create subscription bench connection '{url}' publication bench
             with (copy_data = false, {})",
            OPTIONS.join(", ")
        ));
    }
}

pub fn disable(sites: &[Site]) {
    sites.iter().for_each(|site| site.sql("alter subscription bench disable"));
    for site in sites {
        let senders = || site.rows("select pid from pg_stat_replication");
        eventually("the subscription to stop", senders, Vec::is_empty);
    }
}

pub fn enable(sites: &[Site]) {
    // The backlog waits at the first site, so the last one's subscription goes first.
    sites.iter().rev().for_each(|site| site.sql("alter subscription bench enable"));
}

/// A copy of a subscription's slot, which lets its stream be read again outside the timed run.
pub struct Replay<'a>(&'a Site);

impl Replay<'_> {
    pub fn from_here(source: &Site) -> Replay<'_> {
        source.sql("select pg_copy_logical_replication_slot('bench', 'replay')");
        Replay(source)
    }

    /// The TCP payload of all that was committed since, with the subscription's options.
    pub fn bytes(self) -> u64 {
        let Replay(source) = self;
        let end = format!("--endpos={}", source.rows("select pg_current_wal_flush_lsn()")[0]);
        let database = format!("--dbname={}", source.rows("select current_database()")[0]);
        bytes_exchanged(source.server().port(), |port| {
            let mut reader = source.program("pg_recvlogical");
            reader.env("PGPORT", port.to_string());
            reader.args(["--start", "--no-loop", "--slot=replay", &database, &end]);
            reader.args(["--file=/dev/null", "--fsync-interval=0"]);
            let options = ["proto_version=4", "publication_names=bench"].iter().chain(&OPTIONS);
            Outcome::of(reader.args(options.map(|option| format!("--option={option}")))).exits(0);
        })
    }
}
