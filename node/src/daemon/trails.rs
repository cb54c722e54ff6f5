//! The trails that this node holds, one per site, with their fsync and their purging.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::block_in_place;
use toklat_converge::Fault;
use toklat_protocol::{Chunk, Clock, Frontiers, Origin};
use toklat_trail::{Appender, Trail, TrailError};

use super::{Node, trail_dir};
use crate::control::Plan;
use crate::failure::Failure;
use crate::propagation::Source;

/// Nobody waits for an fsync but the database's log, so one can serve many records.
const SYNC_INTERVAL: Duration = Duration::from_millis(50);
const PURGE_INTERVAL: Duration = Duration::from_secs(5);

pub struct HeldTrail {
    pub site: String,
    pub origin: Origin,
    pub trail: Trail,
    /// Where its records come from, unless they are captured here.
    pub source: watch::Sender<Source>,
    /// Set by a reader that met a corrupt record: everything above this must be fetched again.
    pub damaged_after: watch::Sender<Option<Clock>>,
    /// How much of it each other node has reported as fsynced.
    copies: Mutex<BTreeMap<String, Clock>>,
    sync_problem: Mutex<Option<String>>,
    grew: watch::Sender<()>,
}

pub struct TrailStore {
    trails: BTreeMap<Origin, Arc<HeldTrail>>,
    /// The highest committed watermark that is known of each site.
    watermarks: Mutex<Frontiers>,
    grew: watch::Sender<()>,
}

impl TrailStore {
    pub fn open(data_dir: &Path, plan: &Plan) -> Result<TrailStore, Failure> {
        let (mut trails, grew) = (BTreeMap::new(), watch::Sender::new(()));
        for (origin, site) in plan.origins() {
            let trail = Trail::open(&trail_dir(data_dir, &site), origin)
                .map_err(|error| Failure::Failed(format!("the trail of site {site}: {error}")))?;
            let (source, damaged_after, copies, sync_problem) = Default::default();
            let grew = grew.clone();
            let held = HeldTrail {
                site,
                origin,
                trail,
                source,
                damaged_after,
                copies,
                sync_problem,
                grew,
            };
            trails.insert(origin, Arc::new(held));
        }
        Ok(TrailStore { trails, watermarks: Mutex::default(), grew })
    }

    pub fn of(&self, origin: Origin) -> Option<Arc<HeldTrail>> {
        self.trails.get(&origin).cloned()
    }

    pub fn of_site(&self, site: &str) -> Option<Arc<HeldTrail>> {
        self.of(Origin::of_site(site))
    }

    pub fn all(&self) -> Vec<Arc<HeldTrail>> {
        self.trails.values().cloned().collect()
    }

    /// Changes whenever any trail gains a record.
    pub fn watch_growth(&self) -> watch::Receiver<()> {
        self.grew.subscribe()
    }

    pub fn watermarks(&self) -> Frontiers {
        self.watermarks.lock().expect("no holder panics").clone()
    }

    pub fn learn_watermarks(&self, news: impl IntoIterator<Item = (Origin, Clock)>) {
        let mut watermarks = self.watermarks.lock().expect("no holder panics");
        for (site, watermark) in news.into_iter().filter(|(site, _)| self.of(*site).is_some()) {
            watermarks.raise(site, watermark);
        }
    }
}

impl HeldTrail {
    /// Blocks on the disk.
    pub fn append(&self, appender: &mut Appender, chunk: &Chunk) -> Result<(), TrailError> {
        appender.append(chunk)?;
        if chunk.checkpoint().is_some() {
            self.grew.send_replace(());
        }
        Ok(())
    }

    /// The clock of the last transaction that is no heartbeat.
    pub fn last_change(&self) -> Clock {
        self.trail.extent().written.map_or(Clock::ZERO, |end| end.last_change)
    }

    /// About when the first change above `clock` was made. Blocks on the disk.
    pub fn first_change_after(&self, clock: Clock) -> Result<Option<Clock>, TrailError> {
        if self.last_change() <= clock {
            return Ok(None);
        }
        let mut reader = self.trail.reader(clock.max(self.trail.extent().start));
        while let Some(chunk) = reader.next_chunk()? {
            if let Some(end) = chunk.checkpoint().filter(|end| end.last_change > clock) {
                return Ok(Some(end.last_change));
            }
        }
        Ok(None)
    }

    /// Has a corrupt record fetched again.
    pub fn report(&self, error: &TrailError) {
        if let TrailError::Corrupt { good_through, .. } = error {
            self.damaged_after.send_replace(Some(*good_through));
        }
    }

    pub fn note_copy(&self, node: &str, durable: Clock) {
        self.copies.lock().expect("no holder panics").insert(node.to_owned(), durable);
    }

    /// The clock up to which `count` other nodes have it fsynced.
    pub fn copied_through(&self, count: usize) -> Clock {
        let copies = self.copies.lock().expect("no holder panics");
        let mut clocks: Vec<Clock> = copies.values().copied().chain([Clock(u64::MAX)]).collect();
        clocks.sort_unstable_by(|a, b| b.cmp(a));
        clocks.get(count).copied().unwrap_or_default()
    }

    pub fn sync_problem(&self) -> Option<String> {
        self.sync_problem.lock().expect("no holder panics").clone()
    }

    pub async fn keep_synced(self: Arc<Self>) {
        let mut extent = self.trail.watch();
        while extent.wait_for(|extent| extent.durable_end() < extent.end()).await.is_ok() {
            let problem = block_in_place(|| self.trail.sync()).err().map(|error| error.to_string());
            if let Some(problem) = problem.as_ref().filter(|_| problem != self.sync_problem()) {
                tracing::error!(site = self.site, "the trail cannot be made durable: {problem}");
            }
            *self.sync_problem.lock().expect("no holder panics") = problem;
            tokio::time::sleep(SYNC_INTERVAL).await;
        }
    }
}

pub fn trail_fault(error: TrailError) -> Fault {
    match error {
        TrailError::Corrupt { .. } | TrailError::Purged { .. } | TrailError::Gap { .. } => {
            Fault::Stopped(error.to_string())
        }
        _ => Fault::Unavailable(error.to_string()),
    }
}

/// Drops what lies below every site's watermark: no site will read it again.
pub async fn keep_purging(node: Arc<Node>) {
    loop {
        tokio::time::sleep(PURGE_INTERVAL).await;
        let (trails, watermarks) = (node.trails.all(), node.trails.watermarks());
        let lowest = trails.iter().map(|trail| watermarks.get(trail.origin)).min();
        for held in &trails {
            // A site without peers applies nothing, and so has no watermark.
            let through = lowest.filter(|_| trails.len() > 1);
            let through = through.unwrap_or_else(|| held.trail.extent().durable_end());
            if let Err(error) = block_in_place(|| held.trail.purge(through)) {
                tracing::error!(site = held.site, "the trail cannot be purged: {error}");
            }
        }
    }
}
