//! Raft's vote and log. Compaction keeps the log to a few dozen entries, so it is one small file.

use std::fmt::Debug;
use std::ops::RangeBounds;
use std::sync::Arc;

use openraft::storage::{LogFlushed, RaftLogStorage};
use openraft::{LogState, RaftLogReader, StorageIOError};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::{FileError, Folder, Stored};
use crate::raft::{Entry, LogId, Types, Vote};

const VOTE: &str = "vote";
const LOG: &str = "log";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Content {
    pub purged: Option<LogId>,
    pub entries: Vec<Entry>,
}

#[derive(Clone)]
pub(crate) struct Log {
    folder: Folder,
    pub(super) content: Arc<Mutex<Content>>,
}

impl Log {
    pub(super) async fn create(folder: &Folder, purged: Option<LogId>) -> Result<(), FileError> {
        folder.write(VOTE, &None::<Vote>).await?;
        folder.write(LOG, &Content { purged, entries: Vec::new() }).await
    }

    pub(super) async fn open(folder: &Folder) -> Result<Log, FileError> {
        read_vote(folder).await?;
        Ok(Log {
            folder: folder.clone(),
            content: Arc::new(Mutex::new(folder.require(LOG).await?)),
        })
    }

    /// Fails if the disk still takes no writes.
    pub(super) async fn rewrite(&self) -> Result<(), FileError> {
        self.folder.write(VOTE, &read_vote(&self.folder).await?).await?;
        self.folder.write(LOG, &*self.content.lock().await).await
    }

    async fn change(&self, edit: impl FnOnce(&mut Content)) -> Stored<()> {
        let mut content = self.content.lock().await;
        let mut edited = content.clone();
        edit(&mut edited);
        self.folder
            .write(LOG, &edited)
            .await
            .map_err(|error| StorageIOError::write_logs(&error))?;
        *content = edited;
        Ok(())
    }
}

async fn read_vote(folder: &Folder) -> Result<Option<Vote>, FileError> {
    folder.require(VOTE).await
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> Stored<Vec<Entry>> {
        let content = self.content.lock().await;
        Ok(content.entries.iter().filter(|it| range.contains(&it.log_id.index)).cloned().collect())
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Log;

    async fn get_log_state(&mut self) -> Stored<LogState<Types>> {
        let content = self.content.lock().await;
        let last_log_id = content.entries.last().map(|entry| entry.log_id).or(content.purged);
        Ok(LogState { last_purged_log_id: content.purged, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Log {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> Stored<()> {
        Ok(self
            .folder
            .write(VOTE, vote)
            .await
            .map_err(|error| StorageIOError::write_vote(&error))?)
    }

    async fn read_vote(&mut self) -> Stored<Option<Vote>> {
        Ok(read_vote(&self.folder).await.map_err(|error| StorageIOError::read_vote(&error))?)
    }

    async fn append<I>(&mut self, entries: I, flushed: LogFlushed<Types>) -> Stored<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        self.change(|content| {
            for entry in entries {
                let index = entry.log_id.index;
                content.entries.retain(|old| old.log_id.index != index);
                content.entries.push(entry);
            }
            content.entries.sort_by_key(|entry| entry.log_id.index);
        })
        .await?;
        flushed.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, from: LogId) -> Stored<()> {
        self.change(|content| content.entries.retain(|it| it.log_id.index < from.index)).await
    }

    async fn purge(&mut self, through: LogId) -> Stored<()> {
        self.change(|content| {
            content.entries.retain(|entry| entry.log_id.index > through.index);
            content.purged = content.purged.max(Some(through));
        })
        .await
    }
}
