//! Reaches any node: directly, or through others where links are left out or broken.
//!
//! Only requests travel this way. Trails are stored at each node that passes them on.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use quinn::Connection;
use toklat_cluster_config::Cluster;
use toklat_protocol::Frame;

use super::{Channel, FrameReceiver, FrameSender, LinkError, Peers, open_stream};

pub struct Routes {
    own_name: String,
    peers: Arc<Peers>,
    /// Per node, which detour to take. It changes when one fails.
    detours: Mutex<BTreeMap<String, usize>>,
}

impl Routes {
    pub fn new(own_name: &str, peers: Arc<Peers>) -> Routes {
        Routes { own_name: own_name.to_owned(), peers, detours: Mutex::default() }
    }

    pub async fn call(
        &self,
        cluster: &Cluster,
        to: &str,
        channel: Channel,
        request: Bytes,
    ) -> Result<Bytes, String> {
        let problem = match self.peers.connection(to) {
            Ok(direct) => {
                let call = async { channel.call(open_stream(&direct).await?, request).await };
                return call.await.map_err(|error| error.to_string());
            }
            Err(problem) => problem,
        };
        // Moved on beforehand, since a call that hangs is dropped and never reports back.
        let turn = self.set_detour(to, |turn| turn.wrapping_add(1));
        let Some(first_hop) = self.detour(cluster, to, turn) else { return Err(problem) };
        let call = async {
            channel.call(self.open_through(&first_hop, cluster, to).await?, request).await
        };
        let answer = call.await.map_err(|error| match cluster.are_linked(&self.own_name, to) {
            true => problem,
            false => error.to_string(),
        })?;
        self.set_detour(to, |_| turn);
        Ok(answer)
    }

    /// A stream for a request with many answers. Each call that finds no direct connection tries
    /// the next detour.
    pub async fn open(
        &self,
        cluster: &Cluster,
        to: &str,
    ) -> Result<(FrameSender, FrameReceiver), LinkError> {
        let problem = match self.peers.connection(to) {
            Ok(direct) => return open_stream(&direct).await,
            Err(problem) => problem,
        };
        let turn = self.set_detour(to, |turn| turn.wrapping_add(1));
        let first_hop = self.detour(cluster, to, turn).ok_or(LinkError::Broken(problem))?;
        self.open_through(&first_hop, cluster, to).await
    }

    async fn open_through(
        &self,
        first_hop: &Connection,
        cluster: &Cluster,
        to: &str,
    ) -> Result<(FrameSender, FrameReceiver), LinkError> {
        let (from, hops_left) = (self.own_name.clone(), most_hops(cluster));
        let mut stream = open_stream(first_hop).await?;
        stream.0.send(&Frame::Route { from, to: to.to_owned(), hops_left }).await?;
        Ok(stream)
    }

    /// Returns the turn from before.
    fn set_detour(&self, to: &str, change: impl FnOnce(usize) -> usize) -> usize {
        let mut detours = self.detours.lock().expect("no holder panics");
        let turn = detours.entry(to.to_owned()).or_default();
        std::mem::replace(turn, change(*turn))
    }

    /// The connected nodes take turns, the nearest to `to` first.
    fn detour(&self, cluster: &Cluster, to: &str, turn: usize) -> Option<Connection> {
        let mut connected = self.peers.connected();
        connected.sort_by_key(|(name, _)| cluster.distance(name, to));
        connected.get(turn % connected.len().max(1)).map(|(_, connection)| connection.clone())
    }

    /// Passes a stream on towards `to`, and the answer back.
    pub async fn pass_on(
        &self,
        cluster: &Cluster,
        (from, to, hops_left): (String, String, u8),
        (mut back, mut incoming): (FrameSender, FrameReceiver),
    ) -> Result<(), LinkError> {
        let next = cluster.next_hop(&self.own_name, &to).filter(|_| hops_left > 0);
        let next = next.ok_or_else(|| "there is no route".to_owned());
        let connection = match next.and_then(|next| self.peers.connection(next)) {
            Ok(connection) => connection,
            Err(problem) => {
                let reason = format!("node {} cannot reach it: {problem}", self.own_name);
                back.send(&Frame::Refusal(reason)).await?;
                back.finish();
                return Ok(());
            }
        };
        let (mut onward, mut answers) = open_stream(&connection).await?;
        onward.send(&Frame::Route { from, to, hops_left: hops_left - 1 }).await?;
        copy(&mut incoming, &mut onward).await?;
        // What the next node sends is no fault of the one that asked.
        copy(&mut answers, &mut back).await.map_err(LinkError::broken)
    }
}

fn most_hops(cluster: &Cluster) -> u8 {
    u8::try_from(cluster.nodes.len()).unwrap_or(u8::MAX)
}

async fn copy(from: &mut FrameReceiver, to: &mut FrameSender) -> Result<(), LinkError> {
    loop {
        let frame = tokio::select! {
            frame = from.receive() => frame?,
            () = to.abandoned() => return Ok(()),
        };
        let Some(frame) = frame else {
            to.finish();
            return Ok(());
        };
        to.send(&frame).await?;
    }
}
