//! A node's own folder: whose it is, and where things lie in it.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use toklat_cluster_config::Cluster;

use super::documents;
use crate::failure::Failure;

pub fn trail_dir(data_dir: &Path, site: &str) -> PathBuf {
    data_dir.join("trails").join(site)
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Owner {
    cluster: String,
    node: String,
}

/// No other process can open it while this lives.
pub struct DataDir {
    pub path: PathBuf,
    _lock: File,
}

impl DataDir {
    pub fn open(path: PathBuf, cluster: &Cluster, node: &str) -> Result<DataDir, Failure> {
        // Trails hold the rows themselves, so they are for this user alone.
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&path);
        let lock = created.and_then(|()| File::create(path.join("lock")));
        let lock = lock.map_err(|error| Failure::of_file("use", &path, error))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                Failure::of_file("use", &path, format!("is node {node} running already?"))
            }
            TryLockError::Error(error) => Failure::of_file("lock", &path, error),
        })?;
        let owner = Owner { cluster: cluster.name.clone(), node: node.to_owned() };
        let owner_file = path.join("node.json");
        match documents::read::<Owner>(&owner_file)? {
            None => documents::write(&owner_file, &owner)?,
            Some(found) if found == owner => {}
            Some(Owner { cluster, node }) => {
                return Err(Failure::Usage(format!(
                    "{} belongs to node {node} of cluster {cluster}; give this node a `data_dir` \
                     of its own",
                    path.display()
                )));
            }
        }
        Ok(DataDir { path, _lock: lock })
    }
}
