//! An operator's way into the cluster: whichever node answers first.

use std::time::Duration;

use futures_util::future::select_ok;
use serde::de::DeserializeOwned;
use toklat_cluster_config::{ConfigFile, Node};

use super::api::{AdminError, Request, SiteRequest, decode_answer};
use crate::failure::Failure;
use crate::net::{Channel, Credentials, Endpoint, Holder, open_stream};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Client {
    endpoint: Endpoint,
    nodes: Vec<Node>,
    /// With the name of the node.
    connection: Option<(String, quinn::Connection)>,
}

impl Client {
    /// Needs a tokio runtime. Connects at the first call, and again after a connection is lost.
    pub fn new(config: &ConfigFile) -> Result<Client, Failure> {
        let credentials = Credentials::load(&config.dir, &Holder::Operator)?;
        let endpoint = Endpoint::for_client(&credentials)?;
        Ok(Client { endpoint, nodes: config.cluster.nodes.clone(), connection: None })
    }

    /// Passes over nodes that have not joined the cluster, such as one that is about to be added.
    pub async fn call<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T, AdminError> {
        let mut unjoined = Vec::new();
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.connect(&unjoined).await?,
        };
        loop {
            let stream = open_stream(&connection.1);
            let call = async { Channel::Admin.call(stream.await?, request.encode()).await };
            let answer = call.await.map_err(|error| {
                AdminError::Unavailable(format!("the node stopped answering: {error}"))
            })?;
            match decode_answer(&answer) {
                Err(AdminError::Unjoined(reason)) => {
                    unjoined.push(connection.0);
                    let next = self.connect(&unjoined).await;
                    connection = next.map_err(|_| AdminError::Unavailable(reason))?;
                }
                answer => {
                    self.connection = Some(connection);
                    return answer;
                }
            }
        }
    }

    /// Talks to these nodes only from now on.
    pub fn restrict_to(&mut self, names: &[String]) {
        self.nodes.retain(|node| names.contains(&node.name));
        self.connection = None;
    }

    pub async fn at_site<T: DeserializeOwned>(
        &mut self,
        site: &str,
        request: SiteRequest,
    ) -> Result<T, AdminError> {
        self.call(&Request::AtSite { site: site.to_owned(), request }).await
    }

    async fn connect(&self, except: &[String]) -> Result<(String, quinn::Connection), AdminError> {
        let problems = std::sync::Mutex::new(Vec::new());
        let attempts = self.nodes.iter().filter(|node| !except.contains(&node.name)).map(|node| {
            Box::pin(async {
                let connection = self.endpoint.connect(&node.name, &node.peer, CONNECT_TIMEOUT);
                connection.await.map(|connection| (node.name.clone(), connection)).map_err(
                    |error| {
                        let problem = format!("{} at {}: {error}", node.name, node.peer);
                        problems.lock().expect("no holder panics").push(problem);
                    },
                )
            })
        });
        let attempts: Vec<_> = attempts.collect();
        if !attempts.is_empty()
            && let Ok((connection, _)) = select_ok(attempts).await
        {
            return Ok(connection);
        }
        let problems = problems.lock().expect("no holder panics").join("; ");
        let advice = "start one with `toklat node NAME`";
        Err(AdminError::Unavailable(format!("no node answers ({problems}); {advice}")))
    }

    /// Tells the node that we are gone, so that it does not wait for a timeout.
    pub async fn close(self) {
        self.endpoint.close().await;
    }
}
