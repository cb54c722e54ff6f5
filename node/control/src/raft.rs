//! openraft's types and settings, and its calls to other nodes.

use std::sync::{Arc, Weak};
use std::time::Duration;

use openraft::error::{Fatal, RPCError, RaftError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::{AnyError, Config, RaftNetwork, RaftNetworkFactory, Snapshot, SnapshotPolicy};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::member::Member;
use crate::message::{RaftCall, Request};
use crate::peers::BEAT;
use crate::state::{Change, Lineage, State, Verdict};
use crate::storage::Image;

/// Drawn at random whenever a node starts without its Raft files: having forgotten its votes, it
/// must not pass for the member that cast them.
pub(crate) type RaftId = u64;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Named {
    pub name: String,
}

openraft::declare_raft_types!(
    pub(crate) Types: D = Change, R = Verdict, NodeId = RaftId, Node = Named, SnapshotData = Option<State>
);

pub(crate) type Raft = openraft::Raft<Types>;
pub(crate) type Entry = openraft::Entry<Types>;
pub(crate) type LogId = openraft::LogId<RaftId>;
pub(crate) type Vote = openraft::Vote<RaftId>;
pub(crate) type Membership = openraft::Membership<RaftId, Named>;
type CallError = RPCError<RaftId, Named, RaftError<RaftId>>;

pub(crate) fn settings() -> Arc<Config> {
    Arc::new(Config {
        // Cards tell who is alive, and the driver starts elections, only ones that can be won.
        enable_elect: false,
        // So these serve as the timeouts of appends and votes, and the last as the time for which
        // an append makes a follower refuse candidates. That must end before a leader is missed.
        heartbeat_interval: 1000,
        election_timeout_min: 1100,
        election_timeout_max: 1200,
        install_snapshot_timeout: 10_000,
        // An entry may hold a configuration of 1 MiB, and the log is rewritten whole.
        max_payload_entries: 6,
        snapshot_policy: SnapshotPolicy::LogsSinceLast(16),
        max_in_snapshot_log_to_keep: 4,
        ..Config::default()
    })
}

#[derive(Clone)]
pub(crate) struct Dialer {
    pub member: Weak<Member>,
    pub lineage: Lineage,
}

pub(crate) struct Line {
    dialer: Dialer,
    to: RaftId,
    name: String,
}

impl RaftNetworkFactory<Types> for Dialer {
    type Network = Line;

    async fn new_client(&mut self, to: RaftId, node: &Named) -> Line {
        Line { dialer: self.clone(), to, name: node.name.clone() }
    }
}

impl Line {
    async fn call<T: DeserializeOwned>(
        &self,
        call: RaftCall,
        limit: Duration,
    ) -> Result<T, Unreachable> {
        let request = Request::Raft { lineage: self.dialer.lineage, to: self.to, call };
        let answer = match self.dialer.member.upgrade() {
            Some(member) => member.ask(&self.name, request, limit).await,
            None => Err("this node has stopped".to_owned()),
        };
        answer.map_err(|cause| Unreachable::new(&AnyError::error(cause)))
    }
}

impl RaftNetwork<Types> for Line {
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Result<AppendEntriesResponse<RaftId>, CallError> {
        Ok(self.call(RaftCall::Append(request), option.hard_ttl()).await?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<RaftId>,
        option: RPCOption,
    ) -> Result<VoteResponse<RaftId>, CallError> {
        Ok(self.call(RaftCall::Vote(request), option.hard_ttl()).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot<Types>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<RaftId>, StreamingError<Types, Fatal<RaftId>>> {
        let call = RaftCall::Snapshot(
            vote,
            Image { meta: snapshot.meta, state: *snapshot.snapshot }.into(),
        );
        tokio::select! {
            closed = cancel => Err(closed.into()),
            answer = self.call(call, option.hard_ttl()) => Ok(answer?),
        }
    }

    fn backoff(&self) -> Backoff {
        Backoff::new(std::iter::repeat(BEAT))
    }
}
