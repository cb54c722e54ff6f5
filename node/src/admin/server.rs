//! Takes a request, and answers it here or at the node that can.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use tokio::task::block_in_place;

use super::api::{AdminError, Pausable, Request, RoleState, SiteRequest};
use super::{exchange, site_requests, status, view};
use crate::daemon::Node;
use crate::daemon::role::Role;
use crate::net::{FrameReceiver, FrameSender, Holder, LinkError};

const PAUSE_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn serve(
    node: &Arc<Node>,
    caller: &Holder,
    first: Bytes,
    mut sender: FrameSender,
    mut receiver: FrameReceiver,
) -> Result<(), LinkError> {
    let request = exchange::receive(&mut receiver, first, exchange::MOST_REQUEST_BYTES).await?;
    // What a node passes on is never passed on again, even if configurations differ.
    let may_forward = *caller == Holder::Operator;
    let answer = tokio::select! {
        answer = answer(node, request, may_forward) => answer,
        () = sender.abandoned() => return Ok(()),
    };
    exchange::send(&mut sender, &answer).await
}

pub(super) fn json(answer: impl Serialize) -> Json {
    serde_json::to_value(answer).expect("answers are plain data")
}

async fn answer(node: &Arc<Node>, request: Request, may_forward: bool) -> Result<Json, AdminError> {
    let site_concerned = match &request {
        Request::AtSite { site, .. } => Some(site),
        Request::SetPaused { target, .. } => Some(match target {
            Pausable::Capture { site } | Pausable::Apply { site } => site,
            Pausable::Link { from, to } if from == to => {
                return Err(AdminError::Invalid("a link joins two different sites".to_owned()));
            }
            Pausable::Link { from, to } => holder_of(node, from).map(|_| to)?,
        }),
        _ => None,
    };
    if let Some(site) = site_concerned {
        let holder = holder_of(node, site)?;
        if holder != node.name && may_forward {
            return ask(node, &holder, &request).await;
        }
    }
    let held = |site: &str| {
        node.site(site).ok_or_else(|| {
            AdminError::Unavailable(format!("node {} does not run site {site}", node.name))
        })
    };
    match request {
        Request::Status => Ok(json(status::of_cluster(node).await)),
        Request::NodeReport => Ok(json(status::of_node(node))),
        Request::Trail { site, after } => {
            let held = node.trails.of_site(&site).ok_or_else(|| unknown_site(&site))?;
            let page = block_in_place(|| view::trail_page(&held.trail, &site, after));
            page.map(json).map_err(AdminError::Failed)
        }
        Request::SetPaused { target, paused } => {
            let (site, role) = match &target {
                Pausable::Capture { site } => (held(site)?, Some(Role::Capture)),
                Pausable::Apply { site } => (held(site)?, Some(Role::Apply)),
                Pausable::Link { to, .. } => (held(to)?, None),
            };
            let changed = block_in_place(|| node.control.set_paused(target, paused));
            let changed = changed.map_err(|failure| AdminError::Failed(failure.to_string()))?;
            let mut health = site.health.subscribe();
            let obeyed = health.wait_for(|health| {
                role.is_none_or(|role| (role.status(health).state == RoleState::Paused) == paused)
            });
            if tokio::time::timeout(PAUSE_TIMEOUT, obeyed).await.is_err() {
                let problem = "it is recorded, but the role is still busy; see `toklat status`";
                return Err(AdminError::Failed(problem.to_owned()));
            }
            Ok(json(changed))
        }
        Request::AtSite { site, request } => {
            site_requests::answer(node, &held(&site)?, request).await
        }
    }
}

fn unknown_site(site: &str) -> AdminError {
    AdminError::Invalid(format!("the cluster has no site \"{site}\""))
}

fn holder_of(node: &Node, site: &str) -> Result<String, AdminError> {
    node.control.plan().holder(site).map(str::to_owned).ok_or_else(|| unknown_site(site))
}

/// Asks a node, which may be this one.
pub(super) async fn ask<T: DeserializeOwned>(
    node: &Arc<Node>,
    name: &str,
    request: &Request,
) -> Result<T, AdminError> {
    if name == node.name {
        let answer = answer_boxed(node.clone(), request.clone()).await?;
        return Ok(serde_json::from_value(answer).expect("a request names its answer"));
    }
    let unreachable =
        |cause: String| AdminError::Unavailable(format!("node {name} does not answer: {cause}"));
    let connection = node.peers.connection(name).map_err(unreachable)?;
    exchange::call(&connection, request).await.map_err(|error| unreachable(error.to_string()))?
}

/// Boxed, because answering one request can mean asking another.
fn answer_boxed(
    node: Arc<Node>,
    request: Request,
) -> futures_util::future::BoxFuture<'static, Result<Json, AdminError>> {
    Box::pin(async move { answer(&node, request, false).await })
}

pub(super) async fn ask_site<T: DeserializeOwned>(
    node: &Arc<Node>,
    site: &str,
    request: SiteRequest,
) -> Result<T, AdminError> {
    ask(node, &holder_of(node, site)?, &Request::AtSite { site: site.to_owned(), request }).await
}
