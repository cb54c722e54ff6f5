//! Founds a cluster: one round of Paxos among the nodes of the file chooses the charter.
//!
//! However many nodes try at once, and wherever they crash, a majority accepts only one charter.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use crate::member::{CALL_LIMIT, Member};
use crate::message::Request;
use crate::raft::RaftId;
use crate::state::Charter;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Ballot {
    round: u64,
    lot: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Promise {
    id: RaftId,
    /// The highest that the node has seen, which may be a rival's.
    ballot: Ballot,
    accepted: Option<(Ballot, Charter)>,
}

impl Member {
    /// Promises to take no lower ballot, or with a `charter`, accepts that.
    pub async fn take_ballot(
        &self,
        ballot: Ballot,
        charter: Option<Charter>,
    ) -> Result<Promise, String> {
        let mut slot = self.identity.lock().await;
        let mut identity = slot.clone().ok_or("the node cannot write to its disk")?;
        if identity.charter.is_some() || self.board.position().is_some() {
            return Err(format!("{} knows a cluster", self.name));
        }
        let highest = identity.promised.map_or(ballot, |promised| promised.max(ballot));
        match charter {
            Some(_) if highest > ballot => {
                return Err("another node is founding the cluster".into());
            }
            Some(charter) => identity.accepted = Some((ballot, charter)),
            None => {}
        }
        identity.promised = Some(highest);
        let promise =
            Promise { id: identity.id, ballot: highest, accepted: identity.accepted.clone() };
        self.keep(&mut slot, identity).await.map_err(|error| error.to_string())?;
        Ok(promise)
    }

    /// Tries once with `nodes`, all of which must take part. They are a majority of the file's.
    pub async fn propose_charter(self: &Arc<Self>, nodes: &[String]) -> Result<Charter, String> {
        let seen = self.identity.lock().await.as_ref().and_then(|identity| identity.promised);
        let ballot = Ballot {
            round: seen.map_or(1, |it| it.round.saturating_add(1)),
            lot: fastrand::u64(..),
        };
        let asked = nodes.iter().map(|node| self.ask(node, Request::Prepare(ballot), CALL_LIMIT));
        let promises: Vec<Promise> = join_all(asked).await.into_iter().collect::<Result<_, _>>()?;
        if let Some(rival) = promises.iter().map(|it| it.ballot).max().filter(|it| *it != ballot) {
            // The next try must go above it.
            self.take_ballot(rival, None).await?;
            return Err("another node is founding the cluster".into());
        }

        let ids = promises.iter().map(|promise| promise.id);
        let members: BTreeMap<_, _> = nodes.iter().cloned().zip(ids).collect();
        let earlier =
            promises.into_iter().filter_map(|it| it.accepted).max_by_key(|(ballot, _)| *ballot);
        let charter =
            earlier.map_or_else(|| Charter::first(&self.seed, members), |(_, charter)| charter);
        let accept = |node| {
            self.ask::<()>(node, Request::Accept(ballot, charter.clone().into()), CALL_LIMIT)
        };
        join_all(nodes.iter().map(String::as_str).map(accept))
            .await
            .into_iter()
            .collect::<Result<(), _>>()?;
        Ok(charter)
    }
}
