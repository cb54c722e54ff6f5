//! Who runs what, under which configuration. Roles learn this from a [`Plan`] and nowhere else.
//!
//! The plan comes from the node's own configuration file: each site's roles run on its `node`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use toklat_cluster_config::Cluster;
use toklat_protocol::Origin;

use crate::admin::api::Pausable;
use crate::daemon::documents;
use crate::failure::Failure;

pub const FIRST_CONFIG_VERSION: u64 = 1;

#[derive(Debug, Clone)]
pub struct Plan {
    pub config_version: u64,
    pub cluster: Cluster,
    pub paused: BTreeSet<Pausable>,
}

impl Plan {
    /// The node that runs this site's capture and apply.
    pub fn holder(&self, site: &str) -> Option<&str> {
        self.cluster.site(site).map(|site| site.node.as_str())
    }

    pub fn sites_on<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a str> {
        let sites = self.cluster.sites.iter().map(|site| site.name.as_str());
        sites.filter(move |site| self.holder(site) == Some(node))
    }

    pub fn origins(&self) -> BTreeMap<Origin, String> {
        let names = self.cluster.sites.iter().map(|site| site.name.clone());
        names.map(|name| (Origin::of_site(&name), name)).collect()
    }

    pub fn is_link_paused(&self, from: &str, to: &str) -> bool {
        !self.paused.is_empty()
            && self.paused.contains(&Pausable::Link { from: from.to_owned(), to: to.to_owned() })
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Pauses {
    paused: BTreeSet<Pausable>,
}

pub struct Control {
    plan: watch::Sender<Arc<Plan>>,
    /// Locked while it is written.
    pauses_file: Mutex<PathBuf>,
}

impl Control {
    pub fn open(cluster: Cluster, data_dir: &Path) -> Result<Control, Failure> {
        let pauses_file = data_dir.join("paused.json");
        let Pauses { paused } = documents::read(&pauses_file)?.unwrap_or_default();
        let plan = Plan { config_version: FIRST_CONFIG_VERSION, cluster, paused };
        Ok(Control { plan: watch::Sender::new(plan.into()), pauses_file: pauses_file.into() })
    }

    pub fn plan(&self) -> Arc<Plan> {
        self.plan.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Arc<Plan>> {
        self.plan.subscribe()
    }

    /// Lasts across restarts. Returns whether that changed anything. Blocks on the disk.
    pub fn set_paused(&self, target: Pausable, is_paused: bool) -> Result<bool, Failure> {
        let file = self.pauses_file.lock().expect("no holder panics");
        let mut plan = Plan::clone(&self.plan());
        let changed =
            if is_paused { plan.paused.insert(target) } else { plan.paused.remove(&target) };
        documents::write(&file, &Pauses { paused: plan.paused.clone() })?;
        self.plan.send_replace(plan.into());
        Ok(changed)
    }
}
