//! The trail of a life that is over: agreeing on where it ends, and having it up to there.

use std::convert::Infallible;
use std::sync::Arc;

use tokio::task::block_in_place;
use toklat_control::{Census, Command, LifeState};
use toklat_protocol::Clock;

use super::follow::{fetch_from, fetch_missing};
use crate::daemon::role::Backoff;
use crate::daemon::{HeldTrail, Node};

/// This node's part in one round of a [`Census`]. Nothing else may add to the trail meanwhile.
pub async fn close(node: &Arc<Node>, held: &HeldTrail, round: u64) -> Infallible {
    let (mut plans, mut backoff) = (node.control.watch(), Backoff::new());
    loop {
        let plan = plans.borrow_and_update().clone();
        if let Some(LifeState::Closing(census)) = plan.life_of(held.origin).map(|life| &life.state)
            && census.round == round
            && let Err(problem) = take_part(node, held, census).await
        {
            tracing::warn!(site = held.site, "the site's trail cannot be closed yet: {problem}");
        }
        tokio::select! {
            _ = plans.changed() => {}
            () = backoff.wait() => {}
        }
    }
}

async fn take_part(node: &Node, held: &HeldTrail, census: &Census) -> Result<(), String> {
    let last_change = block_in_place(|| held.sync_all()).map_err(|error| error.to_string())?;
    if census.held.get(&node.name) != Some(&last_change) {
        let (life, round) = (held.origin, census.round);
        let report = Command::Holds { life, round, node: node.name.clone(), last_change };
        return node.control.submit(report).await.map(drop).map_err(|error| error.to_string());
    }
    for (peer, &theirs) in &census.held {
        if theirs > held.last_change() {
            fetch_from(node, held, peer, |end| end.last_change >= theirs).await;
        }
    }
    Ok(())
}

/// Fetches what a node lacks that was away when the life ended, or has lost its copy since.
pub async fn complete(node: &Arc<Node>, held: &Arc<HeldTrail>, end: Clock) -> Infallible {
    let mut backoff = Backoff::new();
    loop {
        match block_in_place(|| held.sync_all()) {
            Ok(last_change) if last_change >= end => held.damaged().await,
            Ok(_) if fetch_missing(node.clone(), held.clone()).await => {}
            _ => backoff.wait().await,
        }
    }
}
