//! The receiving end: keeps this node's copy of another node's trail growing.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use quinn::Connection;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep};
use toklat_protocol::{Clock, Frame};
use toklat_trail::TrailError;

use super::{REPORT_INTERVAL, Reporter};
use crate::control::Plan;
use crate::daemon::role::Backoff;
use crate::daemon::{HeldTrail, Node};
use crate::net::{LinkError, open_stream};

/// A relay that has had nothing new for this long gives way to the next, which may have more.
const RELAY_PATIENCE: Duration = Duration::from_secs(1);

/// Where a trail's records come from.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Source {
    #[default]
    NoneYet,
    Capture,
    /// Another node than the one that captures it, which cannot be reached.
    Relay(String),
    Paused,
    Lost(String),
}

enum Ending {
    /// The link to that node failed, or it cannot serve the trail.
    Failed(String),
    /// Time to choose a source again.
    Reconsider,
}

impl From<LinkError> for Ending {
    fn from(error: LinkError) -> Ending {
        Ending::Failed(error.to_string())
    }
}

impl From<TrailError> for Ending {
    fn from(error: TrailError) -> Ending {
        Ending::Failed(format!("it cannot be stored here: {error}"))
    }
}

pub async fn follow(node: Arc<Node>, held: Arc<HeldTrail>) -> Infallible {
    let (mut connections, mut plans) = (node.peers.watch(), node.control.watch());
    let mut damage = held.damaged_after.subscribe();
    let (mut backoff, mut turn) = (Backoff::new(), 0);
    loop {
        turn += 1;
        let choice = choose(&node, &node.control.plan(), &held.site, turn);
        let outdated = async {
            loop {
                tokio::select! {
                    _ = connections.changed() => {}
                    _ = plans.changed() => {}
                    _ = damage.wait_for(Option::is_some) => return,
                }
                if choose(&node, &node.control.plan(), &held.site, turn).0 != choice.0 {
                    return;
                }
            }
        };
        let receiving = async {
            cut_off_damage(&held)?;
            match &choice {
                (source, Some(connection)) => receive(&node, &held, source, connection).await,
                (source, None) => {
                    held.source.send_replace(source.clone());
                    std::future::pending().await
                }
            }
        };
        let Err(ending) = tokio::select! {
            biased;
            ending = receiving => ending,
            () = outdated => Err(Ending::Reconsider),
        };
        if let Ending::Failed(problem) = ending {
            let lost = Source::Lost(problem.clone());
            if held.source.send_replace(lost.clone()) != lost {
                tracing::warn!(site = held.site, "the site's changes do not arrive: {problem}");
            }
            tokio::select! {
                () = backoff.wait() => {}
                _ = connections.changed() => {}
            }
        }
    }
}

/// The node that captures the site, or else the others in turn.
fn choose(node: &Node, plan: &Plan, site: &str, turn: usize) -> (Source, Option<Connection>) {
    let mut readers = plan.sites_on(&node.name).peekable();
    if readers.peek().is_some() && readers.all(|reader| plan.is_link_paused(site, reader)) {
        return (Source::Paused, None);
    }
    let holder = plan.holder(site).unwrap_or_default();
    let problem = match node.peers.connection(holder) {
        Ok(connection) => return (Source::Capture, Some(connection)),
        Err(problem) => problem,
    };
    let nodes = plan.cluster.nodes.iter();
    let relays: Vec<_> = nodes
        .filter_map(|peer| Some((&peer.name, node.peers.connection(&peer.name).ok()?)))
        .collect();
    match relays.get(turn % relays.len().max(1)) {
        Some((name, connection)) => (Source::Relay((*name).clone()), Some(connection.clone())),
        None => (Source::Lost(format!("node {holder}: {problem}")), None),
    }
}

fn cut_off_damage(held: &HeldTrail) -> Result<(), TrailError> {
    let Some(good_through) = held.damaged_after.send_replace(None) else { return Ok(()) };
    tracing::warn!(site = held.site, "this copy of the trail is damaged; fetching it again");
    block_in_place(|| held.trail.cut_back(good_through))
}

async fn receive(
    node: &Node,
    held: &HeldTrail,
    source: &Source,
    connection: &Connection,
) -> Result<Infallible, Ending> {
    let received = metrics::counter!("toklat_received_bytes_total", "origin" => held.site.clone());
    let violated = |error: LinkError| {
        error.enforce(connection);
        Ending::from(error)
    };
    let mut appender = held.trail.appender()?;
    let (mut sender, mut receiver) = open_stream(connection).await?;
    sender
        .send(&Frame::Subscribe { origin: held.origin, after: held.trail.extent().end() })
        .await?;
    let mut reporter = Reporter::default();
    let mut next_report = std::pin::pin!(sleep(Duration::ZERO));
    let mut last_chunk = Instant::now();
    loop {
        let frame = tokio::select! {
            frame = receiver.receive() => frame.map_err(violated)?,
            () = &mut next_report => {
                if matches!(source, Source::Relay(_)) && last_chunk.elapsed() >= RELAY_PATIENCE {
                    return Err(Ending::Reconsider);
                }
                if let Some(report) = reporter.news(node, held) {
                    sender.send(&report).await?;
                }
                next_report.as_mut().reset(Instant::now() + REPORT_INTERVAL);
                continue;
            }
        };
        match frame {
            Some(Frame::Chunk(chunk)) if chunk.origin() == held.origin => {
                received.increment(chunk.as_bytes().len() as u64);
                match block_in_place(|| held.append(&mut appender, &chunk)) {
                    // The sender has purged what lies between, so no site needs it or what we hold.
                    Err(TrailError::Gap { .. }) => {
                        drop(appender);
                        block_in_place(|| held.trail.cut_back(Clock::ZERO))?;
                        return Err(Ending::Reconsider);
                    }
                    result => result?,
                }
                last_chunk = Instant::now();
            }
            Some(Frame::Progress { watermarks, .. }) => {
                node.trails.learn_watermarks(watermarks.iter());
                held.source.send_replace(source.clone());
            }
            Some(Frame::Refusal(reason)) => {
                return Err(Ending::Failed(format!("the sending node refuses: {reason}")));
            }
            Some(_) => {
                return Err(violated(LinkError::violation("a frame that was not asked for")));
            }
            None => return Err(Ending::Failed("the sending node ended the stream".to_owned())),
        }
    }
}
