//! Takes a request, and answers it here or at the node that can.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use tokio::task::block_in_place;
use toklat_control::Command;
use toklat_protocol::Origin;

use super::api::{AdminError, Request, SiteRequest, decode_answer};
use super::{cluster_requests, reconfigure, site_requests, status, transitions, view};
use crate::daemon::{HeldTrail, Node, try_site};
use crate::net::{Channel, Holder};
use crate::rejoin::Proposal;
use crate::verify::{self, api::VerifyRequest};

pub async fn handle(node: &Arc<Node>, caller: &Holder, request: Bytes) -> Bytes {
    let answer = match serde_json::from_slice(&request) {
        Ok(request) if may_ask(caller, &request) => {
            // What a node passes on is never passed on again, even if their plans differ.
            answer(node, request, *caller == Holder::Operator).await
        }
        Ok(_) => Err(AdminError::Failed(format!("{caller} may not ask that"))),
        Err(error) => Err(AdminError::Failed(format!(
            "node {} does not understand the request ({error}); it may need an upgrade",
            node.name
        ))),
    };
    serde_json::to_vec(&answer).expect("answers are plain data").into()
}

/// Only operators change the cluster. Nodes ask what they need to answer an operator.
fn may_ask(caller: &Holder, request: &Request) -> bool {
    match request {
        Request::AtSite { request: SiteRequest::Reverse { .. } | SiteRequest::AsOf(_), .. } => {
            *caller != Holder::Operator
        }
        Request::AtSite { .. }
        | Request::NodeReport
        | Request::Verify(VerifyRequest::Share(_))
        | Request::TrailEnd { .. }
        | Request::TrySite { .. } => true,
        _ => *caller == Holder::Operator,
    }
}

pub fn json(answer: impl Serialize) -> Json {
    serde_json::to_value(answer).expect("answers are plain data")
}

async fn answer(node: &Arc<Node>, request: Request, may_forward: bool) -> Result<Json, AdminError> {
    let addressee = match &request {
        Request::AtSite { site, .. } => holder_of(node, site)?,
        Request::TrySite { node, .. } => node.clone(),
        _ => node.name.clone(),
    };
    if addressee != node.name && may_forward {
        return ask(node, &addressee, &request).await;
    }
    match request {
        Request::Status => Ok(json(status::of_cluster(node).await)),
        Request::HasQuorum => Ok(json(node.control.status().has_quorum)),
        Request::NodeReport => Ok(json(status::of_node(node))),
        Request::Trail { life, after } => {
            let held = trail_of(node, life)?;
            let page = block_in_place(|| view::trail_page(&held.trail, &held.site, after));
            page.map(json).map_err(AdminError::Failed)
        }
        Request::TrailEnd { life } => Ok(json(trail_of(node, life)?.trail.extent().end())),
        Request::Lives => Ok(json(&cluster_requests::formed_plan(node)?.lives)),
        Request::Transitions => transitions::ask_around(node).await.map(json),
        Request::TrySite { site, .. } => {
            try_site(node, &site).await.map(json).map_err(AdminError::Failed)
        }
        Request::Config => cluster_requests::config(node).map(json),
        Request::ApplyConfig { based_on, cluster, lost } => {
            reconfigure::apply(node, based_on, *cluster, lost).await.map(json)
        }
        Request::SetPaused { target, paused } => {
            cluster_requests::set_paused(node, target, paused).await.map(json)
        }
        Request::Drain { node: name, drained } => {
            cluster_requests::drain(node, name, drained).await.map(json)
        }
        Request::Assign { site, node: name } => {
            cluster_requests::assign(node, site, name).await.map(json)
        }
        Request::Rejoin(Proposal { life, from, winner, lacking, .. }) => {
            Ok(json(node.control.submit(Command::Rejoin { life, from, winner, lacking }).await?))
        }
        Request::Recover { keep } => Ok(json(node.control.recover(&keep).await?)),
        Request::Verify(request) => verify::answer(node, request).await,
        Request::AtSite { site, request } => {
            let elsewhere = || {
                AdminError::Unavailable(format!("node {} does not run site {site} now", node.name))
            };
            let held = node.site(&site).ok_or_else(elsewhere)?;
            let answer = site_requests::answer(node, &held, request);
            held.given_up.run_until_cancelled(answer).await.ok_or_else(elsewhere)?
        }
    }
}

/// Why there is nothing to tell of a site.
fn unknown(node: &Node, site: &str) -> AdminError {
    let plan = node.control.plan();
    match plan.cluster.site(site) {
        None if plan.config_version > 0 => {
            AdminError::Invalid(format!("the cluster has no site \"{site}\""))
        }
        _ => cluster_requests::unformed(node),
    }
}

fn trail_of(node: &Node, life: Origin) -> Result<Arc<HeldTrail>, AdminError> {
    let site = cluster_requests::formed_plan(node)?.name_of(life);
    node.trails.of(life).ok_or_else(|| {
        AdminError::Unavailable(format!("node {} has no trail of site {site}", node.name))
    })
}

pub(super) fn holder_of(node: &Node, site: &str) -> Result<String, AdminError> {
    node.control.plan().holder(site).map(str::to_owned).ok_or_else(|| unknown(node, site))
}

/// Asks a node, which may be this one.
pub async fn ask<T: DeserializeOwned>(
    node: &Arc<Node>,
    name: &str,
    request: &Request,
) -> Result<T, AdminError> {
    if name == node.name {
        let answer = answer_boxed(node.clone(), request.clone()).await?;
        return Ok(serde_json::from_value(answer).expect("a request names its answer"));
    }
    let plan = node.control.plan();
    let answer = node.routes.call(&plan.cluster, name, Channel::Admin, request.encode()).await;
    decode_answer(&answer.map_err(|cause| {
        AdminError::Unavailable(format!("node {name} does not answer: {cause}"))
    })?)
}

/// Boxed, because answering one request can mean asking another.
fn answer_boxed(node: Arc<Node>, request: Request) -> BoxFuture<'static, Result<Json, AdminError>> {
    Box::pin(async move { answer(&node, request, false).await })
}

pub async fn ask_site<T: DeserializeOwned>(
    node: &Arc<Node>,
    site: &str,
    request: SiteRequest,
) -> Result<T, AdminError> {
    ask(node, &holder_of(node, site)?, &Request::AtSite { site: site.to_owned(), request }).await
}
