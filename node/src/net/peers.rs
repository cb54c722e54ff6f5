//! Keeps a connection open to every other node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use quinn::Connection;
use tokio::sync::{Notify, watch};
use toklat_cluster_config::Node;

use super::Endpoint;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(500);

/// Per node, the connection or why there is none.
pub type Connections = BTreeMap<String, Result<Connection, String>>;

#[derive(Default)]
pub struct Peers {
    connections: watch::Sender<Connections>,
    called: Notify,
}

impl Peers {
    pub fn connection(&self, node: &str) -> Result<Connection, String> {
        let known = self.connections.borrow().get(node).cloned();
        known.unwrap_or_else(|| Err("not connected yet".to_owned()))
    }

    pub fn watch(&self) -> watch::Receiver<Connections> {
        self.connections.subscribe()
    }

    /// A node has called us, so an attempt that began while it was down should start over.
    pub fn hurry(&self) {
        self.called.notify_waiters();
    }

    pub async fn keep_connected(self: Arc<Self>, endpoint: Endpoint, node: Node) {
        loop {
            let started = tokio::time::Instant::now();
            // A handshake that is under way gets the time to finish.
            let outdated = async {
                self.called.notified().await;
                tokio::time::sleep_until(started + PAUSE_AFTER_REFUSAL).await;
            };
            let result = tokio::select! {
                result = endpoint.connect(&node, CONNECT_TIMEOUT) => result,
                () = outdated => continue,
            };
            self.publish(&node.name, result.clone());
            if let Ok(connection) = result {
                self.publish(&node.name, Err(connection.closed().await.to_string()));
            }
            tokio::time::sleep_until(started + PAUSE_AFTER_REFUSAL).await;
        }
    }

    fn publish(&self, node: &str, state: Result<Connection, String>) {
        let gauge = metrics::gauge!("toklat_peer_connected", "peer" => node.to_owned());
        gauge.set(u8::from(state.is_ok()));
        self.connections.send_modify(|connections| {
            match (connections.get(node), &state) {
                (_, Ok(_)) => tracing::info!(node, "connected"),
                (Some(Err(before)), Err(problem)) if before == problem => {}
                (_, Err(problem)) => tracing::warn!(node, "not connected: {problem}"),
            }
            connections.insert(node.to_owned(), state);
        });
    }
}
