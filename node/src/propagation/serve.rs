//! The sending end of a subscription.

use toklat_protocol::{Clock, Frame, Origin};
use toklat_trail::TrailError;

use super::{REPORT_INTERVAL, Reporter, is_small, learn, on_disk};
use crate::daemon::{HeldTrail, Node};
use crate::net::{FrameReceiver, FrameSender, LinkError};

pub async fn serve(
    node: &Node,
    peer: &str,
    (cluster, origin, after): (u64, Origin, Clock),
    (mut sender, mut receiver): (FrameSender, FrameReceiver),
) -> Result<(), LinkError> {
    let refusal = match node.trails.of(origin) {
        None => "it has not joined the cluster yet, or not heard of the site".to_owned(),
        Some(_) if node.control.cluster_id() != Some(cluster) => {
            "the two nodes' data directories belong to different clusters; stop the one that is \
             wrong, and give it an empty one"
                .to_owned()
        }
        Some(held) => tokio::select! {
            refusal = send_trail(node, peer, &held, after, &mut sender) => refusal?.to_string(),
            result = take_reports(node, peer, &held, &mut receiver) => return result,
        },
    };
    sender.send(&Frame::Refusal(refusal)).await?;
    sender.finish();
    Ok(())
}

/// Ends only if the trail cannot be read.
async fn send_trail(
    node: &Node,
    peer: &str,
    held: &HeldTrail,
    after: Clock,
    sender: &mut FrameSender,
) -> Result<TrailError, LinkError> {
    let labels = [("origin", held.site.clone()), ("peer", peer.to_owned())];
    let sent = metrics::counter!("toklat_sent_bytes_total", &labels);
    let mut extent = held.trail.watch();
    // What is purged lies below every site's watermark, so nobody needs it.
    let mut reader = held.trail.reader(after.max(held.trail.extent().start));
    let (mut reporter, mut reports) = (Reporter::default(), tokio::time::interval(REPORT_INTERVAL));
    reports.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut is_current = false;
    loop {
        let position = reader.position();
        let has_more = async { extent.wait_for(|extent| extent.end() > position).await.is_ok() };
        let frame = tokio::select! {
            _ = reports.tick() => reporter.news(node, held),
            true = has_more => match on_disk(is_current, || reader.next_chunk()) {
                Ok(chunk) => {
                    is_current = chunk.as_ref().is_some_and(is_small)
                        && reader.position() >= held.trail.extent().end();
                    sent.increment(chunk.as_ref().map_or(0, |chunk| chunk.as_bytes().len() as u64));
                    chunk.map(Frame::Chunk)
                }
                Err(error) => {
                    tracing::error!(site = held.site, "the trail cannot be sent: {error}");
                    held.report(&error);
                    return Ok(error);
                }
            },
        };
        if let Some(frame) = frame {
            sender.send(&frame).await?;
        }
    }
}

async fn take_reports(
    node: &Node,
    peer: &str,
    held: &HeldTrail,
    receiver: &mut FrameReceiver,
) -> Result<(), LinkError> {
    while let Some(frame) = receiver.receive().await? {
        let Frame::Progress { copies, watermarks } = frame else {
            return Err(LinkError::violation("a subscriber sent more than its progress"));
        };
        learn(node, held, peer, copies, &watermarks);
    }
    Ok(())
}
