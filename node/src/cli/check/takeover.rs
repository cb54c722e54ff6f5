//! Whether the cluster would survive the loss of a node.

use std::time::Duration;

use toklat_cluster_config::{Cluster, ConfigFile, Site};
use toklat_control::{Plan, voters_of};
use toklat_site::{Finding, Severity};

use crate::admin::api::{AdminError, Config, Request};
use crate::admin::client::Client;

/// `check` is mostly run before any node is, and should not keep the operator waiting for that.
const CONTACT_TIMEOUT: Duration = Duration::from_secs(2);

pub fn quorum(cluster: &Cluster) -> Option<Finding> {
    let voters = voters_of(cluster);
    let problem = match voters.len() {
        1 => "there is one node, so nothing takes over when it fails".to_owned(),
        2 => format!(
            "losing {} costs the quorum: roles then go on where they are, but none moves until \
             `toklat recover`",
            voters.join(" or ")
        ),
        _ => {
            let cuts_off_a_majority =
                |lost: &&String| largest_part(cluster, &voters, lost) <= voters.len() / 2;
            let lost = cluster.nodes.iter().map(|node| &node.name).find(cuts_off_a_majority)?;
            let problem =
                format!("losing {lost} costs the quorum, as the others are linked through it");
            return Some(Finding::of_site(
                Severity::Warning,
                problem,
                "add `links` that go round it",
            ));
        }
    };
    Some(Finding::of_site(Severity::Warning, problem, "have three nodes; a node needs no site"))
}

/// The most voters that can still reach each other without the node `lost`.
fn largest_part(cluster: &Cluster, voters: &[String], lost: &str) -> usize {
    let mut rest = cluster.clone();
    rest.nodes.retain(|node| node.name != lost);
    let left = || voters.iter().filter(|voter| *voter != lost);
    let reached = |from: &String| left().filter(|to| rest.distance(from, to).is_some()).count();
    left().map(reached).max().unwrap_or_default()
}

/// Has each running node try the sites that it may have to take over. `None` if no node runs.
pub async fn trials(config: &ConfigFile, sites: &[Site]) -> Option<Vec<Finding>> {
    let mut client = Client::new(config).ok()?;
    let contact = tokio::time::timeout(CONTACT_TIMEOUT, client.call::<Config>(&Request::Config));
    let plan = Plan::first(&contact.await.ok()?.ok()?.cluster);
    let mut findings = Vec::new();
    for site in sites.iter().filter_map(|site| plan.cluster.site(&site.name)) {
        for node in plan.candidates(site) {
            let trial = Request::TrySite { node: node.to_owned(), site: site.name.clone() };
            let fix = "let it connect to the database, and give it the secrets of the site's URL";
            let (problem, fix) = match client.call::<()>(&trial).await {
                Ok(()) => continue,
                Err(AdminError::Unavailable(cause)) => (
                    format!("site {} was not tried from node {node}: {cause}", site.name),
                    "start that node",
                ),
                Err(cause) => {
                    (format!("node {node} could not run site {}: {cause}", site.name), fix)
                }
            };
            findings.push(Finding::of_site(Severity::Warning, problem, fix));
        }
    }
    client.close().await;
    Some(findings)
}
