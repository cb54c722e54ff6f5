//! A running node: what its tasks share, and how it starts and stops.

mod data_dir;
mod departure;
mod held_site;
mod host;
mod http;
mod listener;
mod measures;
mod membership;
mod placement;
mod preparation;
mod retention;
pub mod role;
pub mod rush;
mod trails;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use toklat_cluster_config::{ConfigFile, Site};
use toklat_control::{Control, ControlError, Plan};
use toklat_converge::Roster;
use toklat_protocol::Clock;

pub use data_dir::{trail_dir, trails_in};
pub use held_site::{Applied, HeldSite};
pub use host::{open_site, try_site};
pub use retention::disk_warning;
pub use trails::{HeldTrail, TrailStore, trail_fault};

use crate::failure::Failure;
use crate::net::{Credentials, Endpoint, Holder, Peers, Routes};

/// Nothing is lost by leaving earlier, so a role that hangs in its database is not waited for.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);

pub struct Node {
    pub name: String,
    /// This node's own file, which supplies paths and secrets. In all else the plan rules.
    pub file: watch::Sender<Arc<ConfigFile>>,
    pub data_dir: PathBuf,
    pub control: Control,
    pub peers: Arc<Peers>,
    pub routes: Routes,
    pub trails: TrailStore,
    /// Where tasks that need several threads run.
    pub runtime: tokio::runtime::Handle,
    pub departures: departure::Obstacles,
    pub verifier: crate::verify::Verifier,
    sites: Mutex<BTreeMap<String, Arc<HeldSite>>>,
    /// Entries that have left the file, whose passwords a removal still needs.
    former_entries: Mutex<BTreeMap<String, Site>>,
}

impl Node {
    /// A site whose roles run here.
    pub fn site(&self, name: &str) -> Option<Arc<HeldSite>> {
        self.sites.lock().expect("no holder panics").get(name).cloned()
    }

    pub fn sites(&self) -> Vec<Arc<HeldSite>> {
        self.sites.lock().expect("no holder panics").values().cloned().collect()
    }

    /// The trail of a site's present life.
    pub fn trail_of(&self, site: &str) -> Option<Arc<HeldTrail>> {
        self.trails.of(self.control.plan().origin(site)?)
    }

    /// The site as this node's own file has it, or last had it.
    fn own_entry(&self, site: &str) -> Option<Site> {
        let in_file = self.file.borrow().cluster.site(site).cloned();
        in_file.or_else(|| self.former_entries.lock().expect("no holder panics").get(site).cloned())
    }
}

pub fn roster(plan: &Plan) -> Roster {
    let lives = || plan.lives.iter();
    Roster {
        sites: lives().map(|life| (life.origin(), life.site.clone())).collect(),
        ends: lives().filter_map(|life| Some((life.origin(), life.end()?))).collect(),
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
    let stop_signal = stop_signal()?;
    host::check_own_urls(&config, name)?;
    let credentials = Credentials::load(&config.dir, &Holder::Node(name.to_owned()))?;
    let data_dir = data_dir::DataDir::open(config.dir.join(&own.data_dir), &config.cluster, name)?;
    let endpoint = Endpoint::for_node(&own, &credentials)?;
    let http = match &own.http {
        Some(address) => Some(http::bind(address).await?),
        None => None,
    };
    let metrics = measures::install_recorder();
    let node = assemble(config, name, &data_dir, &endpoint).await?;
    if let Some(listener) = http {
        tokio::spawn(http::serve(listener, node.clone(), metrics));
    }
    tokio::spawn(listener::serve(endpoint.clone(), node.clone()));
    tokio::spawn(membership::follow_members(node.clone()));
    tokio::spawn(membership::watch_own_files(node.clone(), endpoint.clone(), credentials));
    tokio::spawn(retention::keep_purging(node.clone()));
    tokio::spawn(departure::keep_uninstalling(node.clone()));
    tokio::spawn(crate::verify::keep_verifying(node.clone()));
    let stop = CancellationToken::new();
    let mut placement = tokio::spawn(placement::run(node.clone(), stop.clone()));
    tracing::info!(node = name, peer = own.peer, "started");

    tokio::select! {
        () = stop_signal => tracing::info!("stopping"),
        Ok(Err(failure)) = &mut placement => return Err(failure),
        failure = membership::watch_standing(&node) => return Err(failure),
    }
    stop.cancel();
    let ended = async { tokio::join!(placement, node.control.shutdown()) };
    tokio::time::timeout(SHUTDOWN_GRACE, ended).await.ok();
    endpoint.close().await;
    Ok(())
}

async fn assemble(
    config: ConfigFile,
    name: &str,
    data_dir: &data_dir::DataDir,
    endpoint: &Endpoint,
) -> Result<Arc<Node>, Failure> {
    let host = Arc::new(host::NodeHost::default());
    let (dir, seed) = (data_dir.path.join("control"), config.cluster.clone());
    let control = Control::start(&dir, name, seed, host.clone(), host.clone()).await;
    let control = control.map_err(|error| match error {
        ControlError::Foreign(_) => Failure::Usage(error.to_string()),
        _ => Failure::Failed(error.to_string()),
    })?;
    let peers = Arc::new(Peers::new(endpoint.clone()));
    let node = Arc::new(Node {
        name: name.to_owned(),
        file: watch::Sender::new(config.into()),
        data_dir: data_dir.path.clone(),
        control,
        routes: Routes::new(name, peers.clone()),
        peers,
        trails: TrailStore::default(),
        runtime: tokio::runtime::Handle::current(),
        departures: Default::default(),
        verifier: Default::default(),
        sites: Mutex::default(),
        former_entries: Mutex::default(),
    });
    host.attach(node.clone());
    Ok(node)
}

fn stop_signal() -> Result<impl Future<Output = ()>, Failure> {
    /// SIGXFSZ. Unless it is handled, a limit on file size kills the process instead of failing
    /// one write.
    const FILE_TOO_LARGE: i32 = 25;
    let listen = |kind| {
        signal(kind).map_err(|error| Failure::Failed(format!("cannot handle signals: {error}")))
    };
    drop(listen(SignalKind::from_raw(FILE_TOO_LARGE))?);
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
