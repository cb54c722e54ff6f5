//! A running node: what its tasks share, and how it starts and stops.

mod data_dir;
pub mod documents;
mod held_site;
mod http;
mod listener;
mod preparation;
pub mod role;
mod trails;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use toklat_cluster_config::ConfigFile;
use toklat_protocol::Clock;
use toklat_site::SiteName;

pub use data_dir::trail_dir;
pub use held_site::{Applied, HeldSite};
pub use trails::{HeldTrail, TrailStore, trail_fault};

use crate::control::Control;
use crate::failure::Failure;
use crate::net::{Credentials, Endpoint, Holder, Peers};
use crate::{apply, capture, propagation, sites};

/// Nothing is lost by leaving earlier, so a role that hangs in its database is not waited for.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);

pub struct Node {
    pub name: String,
    pub control: Control,
    pub peers: Arc<Peers>,
    pub trails: TrailStore,
    sites: BTreeMap<String, Arc<HeldSite>>,
}

impl Node {
    /// A site whose roles run here.
    pub fn site(&self, name: &str) -> Option<Arc<HeldSite>> {
        self.sites.get(name).cloned()
    }

    pub fn sites(&self) -> Vec<Arc<HeldSite>> {
        self.sites.values().cloned().collect()
    }
}

pub fn now() -> Clock {
    Clock(SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_micros() as u64))
}

/// Runs until SIGINT or SIGTERM.
pub fn run(config: ConfigFile, name: &str) -> Result<(), Failure> {
    // A node that lost one of its tasks would look alive and do half its job.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));
    let runtime = tokio::runtime::Runtime::new()
        .map_err(|error| Failure::Failed(format!("cannot start threads: {error}")))?;
    let result = runtime.block_on(serve(config, name));
    runtime.shutdown_background();
    result
}

async fn serve(config: ConfigFile, name: &str) -> Result<(), Failure> {
    let own = config.cluster.node(name).cloned();
    let own = own.ok_or_else(|| Failure::Usage(format!("there is no node \"{name}\"")))?;
    let credentials = Credentials::load(&config.dir, &Holder::Node(name.to_owned()))?;
    let data_dir = data_dir::DataDir::open(config.dir.join(&own.data_dir), &config.cluster, name)?;
    let metrics = http::install_recorder();
    let node = Arc::new(assemble(&config, name, &data_dir)?);
    let endpoint = Endpoint::for_node(&own, &credentials)?;
    let stop_signal = stop_signal()?;
    if let Some(address) = &own.http {
        tokio::spawn(http::serve(http::bind(address).await?, node.clone(), metrics));
    }
    tokio::spawn(listener::serve(endpoint.clone(), node.clone()));
    for peer in config.cluster.nodes.iter().filter(|peer| peer.name != name) {
        tokio::spawn(node.peers.clone().keep_connected(endpoint.clone(), peer.clone()));
    }
    tokio::spawn(trails::keep_purging(node.clone()));
    for trail in node.trails.all() {
        tokio::spawn(trail.clone().keep_synced());
        if node.site(&trail.site).is_none() {
            tokio::spawn(propagation::follow(node.clone(), trail));
        }
    }
    let stop = CancellationToken::new();
    let mut roles = Vec::new();
    for site in node.sites() {
        roles.push(role::spawn("prepare", &node, &site, &stop, preparation::keep_prepared));
        roles.push(role::spawn("capture", &node, &site, &stop, capture::run));
        roles.push(role::spawn("heartbeat", &node, &site, &stop, capture::keep_beating));
        roles.push(role::spawn("apply", &node, &site, &stop, apply::run));
    }
    tracing::info!(cluster = config.cluster.name, node = name, peer = own.peer, "started");

    stop_signal.await;
    tracing::info!("stopping");
    stop.cancel();
    tokio::time::timeout(SHUTDOWN_GRACE, futures_util::future::join_all(roles)).await.ok();
    endpoint.close().await;
    Ok(())
}

fn assemble(
    config: &ConfigFile,
    name: &str,
    data_dir: &data_dir::DataDir,
) -> Result<Node, Failure> {
    let control = Control::open(config.cluster.clone(), &data_dir.path)?;
    let plan = control.plan();
    let trails = TrailStore::open(&data_dir.path, &plan)?;
    let mut held = BTreeMap::new();
    for site in plan.sites_on(name).filter_map(|site| plan.cluster.site(site)) {
        let site_name = SiteName { cluster: plan.cluster.name.clone(), site: site.name.clone() };
        let database = sites::open(site_name, &site.url, &config.dir)
            .map_err(|fault| Failure::Usage(format!("site {}: {fault}", site.name)))?;
        let trail = trails.of_site(&site.name).expect("every site has a trail");
        held.insert(site.name.clone(), Arc::new(HeldSite::new(database, trail)));
    }
    Ok(Node { name: name.to_owned(), control, peers: Arc::default(), trails, sites: held })
}

fn stop_signal() -> Result<impl Future<Output = ()>, Failure> {
    let listen = |kind| {
        signal(kind).map_err(|error| Failure::Failed(format!("cannot handle signals: {error}")))
    };
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
