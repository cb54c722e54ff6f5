//! Takes connections, and hands each stream to what it asks for.

use std::sync::Arc;
use std::time::Duration;

use quinn::{Connection, Incoming, VarInt};
use toklat_protocol::Frame;

use super::Node;
use crate::net::{Endpoint, FrameReceiver, FrameSender, Holder, LinkError, accept_stream};
use crate::{admin, propagation};

const FIRST_FRAME_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn serve(endpoint: Endpoint, node: Arc<Node>) {
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(serve_connection(incoming, node.clone()));
    }
}

async fn serve_connection(incoming: Incoming, node: Arc<Node>) {
    let address = incoming.remote_address();
    let connection = match incoming.await {
        Ok(connection) => connection,
        Err(error) => {
            if matches!(error, quinn::ConnectionError::TransportError(_)) {
                metrics::counter!("toklat_refused_connections_total").increment(1);
            }
            return tracing::debug!(%address, "a handshake failed: {error}");
        }
    };
    let Some(caller) = identify(&connection, &node) else {
        metrics::counter!("toklat_refused_connections_total").increment(1);
        let reason = b"the certificate names no node of this node's configuration";
        return connection.close(VarInt::from_u32(1), reason);
    };
    if caller != Holder::Operator {
        node.peers.hurry();
    }
    while let Ok((sender, receiver)) = accept_stream(&connection).await {
        let (node, caller, connection) = (node.clone(), caller.clone(), connection.clone());
        tokio::spawn(async move {
            if let Err(error) = serve_stream(&node, &caller, sender, receiver).await {
                error.enforce(&connection);
            }
        });
    }
}

fn identify(connection: &Connection, node: &Node) -> Option<Holder> {
    let certificate = Endpoint::certificate_of(connection)?;
    let plan = node.control.plan();
    let nodes = plan.cluster.nodes.iter().map(|node| Holder::Node(node.name.clone()));
    nodes.chain([Holder::Operator]).find(|holder| holder.is_named_by(&certificate))
}

async fn serve_stream(
    node: &Arc<Node>,
    caller: &Holder,
    sender: FrameSender,
    mut receiver: FrameReceiver,
) -> Result<(), LinkError> {
    let first = tokio::time::timeout(FIRST_FRAME_TIMEOUT, receiver.receive()).await;
    match (first.map_err(LinkError::broken)??, caller) {
        (Some(Frame::Subscribe { origin, after }), Holder::Node(peer)) => {
            propagation::serve(node, peer, origin, after, sender, receiver).await
        }
        (Some(Frame::Admin(first)), _) => {
            admin::server::serve(node, caller, first, sender, receiver).await
        }
        (None, _) => Ok(()),
        (Some(_), _) => Err(LinkError::violation("a stream began with a frame that opens none")),
    }
}
