//! Raft's state machine. After a restart it replays from its snapshot, which the board does not show.

use std::sync::Arc;

use openraft::storage::RaftStateMachine;
use openraft::{
    EntryPayload, RaftSnapshotBuilder, Snapshot, SnapshotMeta, StorageIOError, StoredMembership,
};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::{Board, FileError, Folder, Stored};
use crate::raft::{Entry, LogId, Named, RaftId, Types};
use crate::state::{State, Verdict};

const SNAPSHOT: &str = "snapshot";

/// The machine as of one entry of the log. Only before the first has it no state.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Image {
    pub meta: SnapshotMeta<RaftId, Named>,
    pub state: Option<State>,
}

impl Image {
    pub fn into_snapshot(self) -> Snapshot<Types> {
        Snapshot { meta: self.meta, snapshot: Box::new(self.state) }
    }

    pub(super) fn apply(&mut self, entry: &Entry) -> Verdict {
        self.meta.last_log_id = Some(entry.log_id);
        match (&entry.payload, &mut self.state) {
            (EntryPayload::Normal(change), Some(state)) => return state.apply(change),
            (EntryPayload::Membership(members), _) => {
                self.meta.last_membership =
                    StoredMembership::new(Some(entry.log_id), members.clone());
            }
            _ => {}
        }
        Ok(false)
    }
}

pub(super) struct Images {
    pub applied: Image,
    saved: Image,
}

#[derive(Clone)]
pub(crate) struct Machine {
    folder: Folder,
    board: Arc<Board>,
    pub(super) images: Arc<Mutex<Images>>,
}

impl Machine {
    pub(super) async fn create(folder: &Folder, image: &Image) -> Result<(), FileError> {
        folder.write(SNAPSHOT, image).await
    }

    pub(super) async fn open(folder: &Folder, board: Arc<Board>) -> Result<Machine, FileError> {
        let saved: Image = folder.require(SNAPSHOT).await?;
        if let Some(state) = &saved.state {
            board.offer(state).await?;
        }
        let images = Arc::new(Mutex::new(Images { applied: saved.clone(), saved }));
        Ok(Machine { folder: folder.clone(), board, images })
    }

    async fn publish(&self, image: &Image) -> Stored<()> {
        let Some(state) = &image.state else { return Ok(()) };
        Ok(self
            .board
            .offer(state)
            .await
            .map_err(|error| StorageIOError::write_state_machine(&error))?)
    }

    async fn save(&self, image: &Image) -> Stored<()> {
        let written = self.folder.write(SNAPSHOT, image).await;
        Ok(written.map_err(|error| StorageIOError::write_snapshot(None, &error))?)
    }
}

impl RaftSnapshotBuilder<Types> for Machine {
    async fn build_snapshot(&mut self) -> Stored<Snapshot<Types>> {
        let mut images = self.images.lock().await;
        let mut image = images.applied.clone();
        image.meta.snapshot_id =
            image.meta.last_log_id.map(|id| id.to_string()).unwrap_or_default();
        self.save(&image).await?;
        images.saved = image.clone();
        Ok(image.into_snapshot())
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotBuilder = Machine;

    async fn applied_state(&mut self) -> Stored<(Option<LogId>, StoredMembership<RaftId, Named>)> {
        let meta = &self.images.lock().await.applied.meta;
        Ok((meta.last_log_id, meta.last_membership.clone()))
    }

    async fn apply<I>(&mut self, entries: I) -> Stored<Vec<Verdict>>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let applied = &mut self.images.lock().await.applied;
        let verdicts = entries.into_iter().map(|entry| applied.apply(&entry)).collect();
        self.publish(applied).await?;
        Ok(verdicts)
    }

    async fn get_snapshot_builder(&mut self) -> Machine {
        self.clone()
    }

    async fn begin_receiving_snapshot(&mut self) -> Stored<Box<Option<State>>> {
        Ok(Box::new(None))
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMeta<RaftId, Named>,
        state: Box<Option<State>>,
    ) -> Stored<()> {
        let mut images = self.images.lock().await;
        let image = Image { meta: meta.clone(), state: *state };
        self.save(&image).await?;
        *images = Images { applied: image.clone(), saved: image };
        self.publish(&images.applied).await
    }

    async fn get_current_snapshot(&mut self) -> Stored<Option<Snapshot<Types>>> {
        let saved = &self.images.lock().await.saved;
        Ok(saved.meta.last_log_id.map(|_| saved.clone().into_snapshot()))
    }
}
