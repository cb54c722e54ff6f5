//! The newest committed state that this node knows, from Raft or from a peer.
//!
//! A plan is shown only once it is on disk, so that it never goes backwards, not even by a restart.

use std::sync::Arc;

use tokio::sync::{Mutex, watch};
use toklat_cluster_config::Cluster;

use super::{FileError, Folder};
use crate::Plan;
use crate::state::{Position, State};

const PLAN: &str = "plan";

pub(crate) struct Board {
    folder: Folder,
    writing: Mutex<()>,
    state: watch::Sender<Option<Arc<State>>>,
    plan: watch::Sender<Arc<Plan>>,
}

impl Board {
    pub async fn open(folder: Folder, seed: &Cluster) -> Result<Board, FileError> {
        let state: Option<State> = match folder.read(PLAN).await {
            Err(error @ FileError::Damaged(_)) => {
                tracing::warn!(
                    "{error}; it is set aside, and the plan is taken from Raft or a peer"
                );
                folder.set_aside(PLAN).await?;
                None
            }
            read => read?,
        };
        let plan = state.as_ref().map_or_else(|| Plan::unformed(seed), |state| state.plan.clone());
        let (state, plan) =
            (watch::Sender::new(state.map(Arc::new)), watch::Sender::new(plan.into()));
        Ok(Board { folder, writing: Mutex::new(()), state, plan })
    }

    pub fn state(&self) -> Option<Arc<State>> {
        self.state.borrow().clone()
    }

    pub fn position(&self) -> Option<Position> {
        self.state.borrow().as_ref().map(|state| state.position)
    }

    pub fn plan(&self) -> Arc<Plan> {
        self.plan.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Arc<Plan>> {
        self.plan.subscribe()
    }

    /// Takes a committed state if it is a later one of the same cluster.
    pub async fn offer(&self, state: &State) -> Result<(), FileError> {
        let _writing = self.writing.lock().await;
        let offered = state.position;
        if self
            .position()
            .is_some_and(|own| own >= offered || own.lineage.cluster != offered.lineage.cluster)
        {
            return Ok(());
        }
        self.folder.write(PLAN, state).await?;
        self.state.send_replace(Some(Arc::new(state.clone())));
        if *self.plan() != state.plan {
            self.plan.send_replace(Arc::new(state.plan.clone()));
        }
        Ok(())
    }
}
