//! The coordinator's line to the station of each site.

use std::sync::Arc;

use futures_util::future::try_join_all;
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;

use super::descent::Outcome;
use super::station::Ask;
use crate::admin::api::SiteRequest;
use crate::admin::server::ask_site;
use crate::daemon::Node;

pub struct Crew {
    node: Arc<Node>,
    /// Tells this run from others.
    pub run: u64,
    _openings: JoinSet<Outcome<()>>,
}

impl Crew {
    pub fn open(node: &Arc<Node>, sites: &[String], rate: Option<u64>) -> Crew {
        let run = fastrand::u64(..);
        let opening = |site: &String| {
            let (node, site, ask) = (node.clone(), site.clone(), Ask::Open { rate });
            async move { ask_site(&node, &site, SiteRequest::Compare { run, ask }).await }
        };
        Crew { node: node.clone(), run, _openings: sites.iter().map(opening).collect() }
    }

    pub async fn ask<T: DeserializeOwned>(&self, site: &str, ask: Ask) -> Outcome<T> {
        ask_site(&self.node, site, SiteRequest::Compare { run: self.run, ask }).await
    }

    pub async fn ask_all<T: DeserializeOwned>(
        &self,
        sites: &[String],
        ask: Ask,
    ) -> Outcome<Vec<T>> {
        try_join_all(sites.iter().map(|site| self.ask(site, ask.clone()))).await
    }
}
