//! Requests and answers, as JSON. What `--json` prints is these types, so fields are only added.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use toklat_cluster_config::Cluster;
pub use toklat_control::Pausable;
use toklat_converge::Conflict;
use toklat_protocol::{Clock, Origin};
use toklat_site::Finding;

use crate::apply::as_of::AsOfRequest;
use crate::copy::CopyStatus;
use crate::rejoin::{Proposal, RejoinRequest};
use crate::verify::api::{Ask, Record, VerifyRequest};

/// Each names its answer.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// [`Status`]
    Status,
    /// `bool`: whether the asked node has one.
    HasQuorum,
    /// [`NodeReport`]: what the asked node knows by itself.
    NodeReport,
    /// `bool`: whether that changed anything.
    SetPaused { target: Pausable, paused: bool },
    /// [`TrailPage`], from the asked node's copy of that life's trail.
    Trail { life: Origin, after: Clock },
    /// `Clock`: where the asked node's copy of that life's trail ends.
    TrailEnd { life: Origin },
    /// `Vec<Life>`: all that the cluster's sites have had.
    Lives,
    /// `Vec<Transition>`
    Transitions,
    /// [`Config`]
    Config,
    /// [`Settling`]. Refused if the cluster's configuration is no longer of version `based_on`.
    ApplyConfig { based_on: u64, cluster: Box<Cluster>, lost: Lost },
    /// [`Settling`]
    Drain { node: String, drained: bool },
    /// [`Settling`]. Without a node, the site's roles go where the configuration prefers.
    Assign { site: String, node: Option<String> },
    /// `bool`: whether that began a rejoin.
    Rejoin(Proposal),
    /// `()`. To be asked of a node that is kept.
    Recover { keep: Vec<String> },
    /// `()` if the node can use the site's database, else the reason as an error.
    TrySite { node: String, site: String },
    /// Comparisons of sites.
    Verify(VerifyRequest),
    /// Answered by the node that runs the site's roles.
    AtSite { site: String, request: SiteRequest },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SiteRequest {
    /// `Clock`: the site's last change, once all that was committed before is captured.
    AwaitCaptured,
    /// `u64`: the size of the error queue, once each life's changes up to its clock are
    /// applied or parked. Fails after a moment with what it waits for, to be asked again.
    AwaitApplied {
        changes: Vec<(Origin, Clock)>,
    },
    /// `()`, once the site's roles have obeyed a pause or its end.
    AwaitPaused {
        target: Pausable,
        paused: bool,
    },
    /// `()`, once the site is set up for this version of the configuration and its capture runs or
    /// is paused. Fails after a moment with what it waits for, to be asked again.
    AwaitReady {
        config_version: u64,
    },
    /// `Option<Clock>`: about when the site's first change after this clock was made.
    FirstChangeAfter {
        clock: Clock,
    },
    /// The site's part in the comparison `run`.
    Compare {
        run: u64,
        ask: Ask,
    },
    /// `Vec<ConflictEntry>`, the newest first.
    Conflicts {
        number: Option<u64>,
        table: Option<String>,
        limit: u64,
    },
    /// `u64`: how many entries went.
    PurgeConflicts {
        logged_before: Clock,
    },
    /// `Vec<ErrorEntry>`, the oldest first.
    Errors,
    /// [`ErrorDetail`]
    Error {
        id: ErrorId,
    },
    /// [`Retried`]. Without an id, the whole queue.
    Retry {
        id: Option<ErrorId>,
    },
    /// `()`
    Discard {
        id: ErrorId,
    },
    /// [`Retried`]: reverses the transaction at its origin, waits for that to arrive, and retries.
    Undo {
        id: ErrorId,
    },
    /// `()`: the origin's part of `Undo`, for its LCRs with these clocks.
    Reverse {
        clocks: Vec<Clock>,
    },
    AsOf(AsOfRequest),
    Rejoin(RejoinRequest),
}

impl Request {
    pub fn encode(&self) -> Bytes {
        serde_json::to_vec(self).expect("a request is plain data").into()
    }
}

pub fn decode_answer<T: DeserializeOwned>(json: &[u8]) -> Result<T, AdminError> {
    serde_json::from_slice(json).map_err(|error| {
        AdminError::Failed(format!(
            "the answer is not understood ({error}); use the node's release"
        ))
    })?
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum AdminError {
    /// It names something that the cluster's configuration does not have.
    #[error("{0}")]
    Invalid(String),
    /// A node or a database cannot be reached or is not ready. Asking again may help.
    #[error("{0}")]
    Unavailable(String),
    /// The node knows no cluster yet, and has done nothing. Another may answer.
    #[error("{0}")]
    Unjoined(String),
    /// The node cannot commit a change. It may be cut off from others that can.
    #[error("{0}")]
    NoQuorum(String),
    #[error("{0}")]
    Failed(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Config {
    pub version: u64,
    /// Without literal passwords.
    pub cluster: Cluster,
}

/// What the operator gives up for good, with the changes that only it has.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Lost {
    pub sites: BTreeSet<String>,
    pub nodes: BTreeSet<String>,
}

/// A site that is joining or being removed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Transition {
    pub site: String,
    pub step: TransitionStep,
    /// A sentence that says what it waits for.
    pub detail: String,
    /// An operator must mend something.
    pub is_stopped: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TransitionStep {
    Copying,
    Adopting,
    Rejoining,
    Leaving,
    Closing,
    Uninstalling,
}

/// A change is committed; this says how far the cluster has come in carrying it out.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Settling {
    /// False if the cluster was in that state already.
    pub changed: bool,
    pub config_version: u64,
    /// Each site with the node that runs it.
    pub holders: Vec<(String, String)>,
    /// What was still not done when the node stopped waiting. It goes on by itself.
    pub pending: Vec<String>,
    /// What else the operator should know, such as a copy that is not waited for.
    pub remarks: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Status {
    pub cluster: String,
    /// 0 until the cluster has formed.
    pub config_version: u64,
    pub leader: Option<String>,
    /// Without one, roles go on where they are, but nothing can be moved or changed.
    pub has_quorum: bool,
    pub nodes: Vec<NodeStatus>,
    pub sites: Vec<SiteStatus>,
    pub links: Vec<LinkStatus>,
    pub transitions: Vec<Transition>,
    pub verify: Record,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeStatus {
    pub name: String,
    pub peer: String,
    pub reachable: bool,
    pub voter: bool,
    pub drained: bool,
    /// The size of all trails that it holds.
    pub trail_bytes: Option<u64>,
    pub problems: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SiteStatus {
    pub name: String,
    /// How often a site of this name has been removed or has rejoined.
    pub life: u16,
    /// `live`, or a step of joining or leaving.
    pub state: String,
    /// Where its roles run.
    pub node: String,
    /// Rises each time that they move.
    pub epoch: u64,
    /// `assign` has put them there.
    pub pinned: bool,
    /// The engine and its version, once known.
    pub server: Option<String>,
    pub capture: RoleStatus,
    pub apply: RoleStatus,
    /// Its comparison with the others, while it is rejoining.
    pub rejoin: Option<RoleStatus>,
    /// The size of the error queue, once known.
    pub parked: Option<u64>,
    /// What is not replicated, or may have been missed.
    pub findings: Vec<Finding>,
    /// The copy that fills it, or has filled it since its roles last moved.
    pub copy: Option<CopyStatus>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoleStatus {
    pub state: RoleState,
    pub detail: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RoleState {
    /// Its node does not answer.
    #[default]
    Unknown,
    Starting,
    Running,
    /// For another role, or for changes that others depend on.
    Waiting,
    Paused,
    /// The database cannot be reached; it is tried again with backoff.
    Retrying,
    /// An operator must mend something. It goes on by itself after that.
    Stopped,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LinkStatus {
    pub from: String,
    pub to: String,
    pub state: LinkState,
    pub detail: Option<String>,
    /// The age of the oldest captured change that is not applied yet. `None` if that is unknown.
    pub lag_seconds: Option<f64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkState {
    Unknown,
    Connected,
    /// The changes come from another node than the one that captures them.
    Relayed,
    Paused,
    Down,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeReport {
    pub trail_bytes: u64,
    pub problems: Vec<String>,
    /// Per life, the last change in this node's copy of its trail.
    pub trails: Vec<(Origin, Clock)>,
    /// By site, what holds up this node's part of its removal.
    pub removals: BTreeMap<String, String>,
    pub sites: Vec<SiteReport>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SiteReport {
    pub status: SiteStatus,
    /// The clock of its last captured change.
    pub last_change: Clock,
    /// Each link into the site, with the clock up to which it is applied.
    pub links: Vec<(LinkStatus, Option<Clock>)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ConflictEntry {
    /// `SITE/NUMBER`
    pub id: String,
    pub site: String,
    pub logged_at: String,
    #[serde(flatten)]
    pub conflict: Conflict,
}

/// `SITE/ORIGIN/CLOCK`: where a transaction is parked, and its stamp.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ErrorId {
    pub site: String,
    pub origin: String,
    pub clock: Clock,
}

impl fmt::Display for ErrorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.site, self.origin, self.clock.0)
    }
}

impl FromStr for ErrorId {
    type Err = String;

    fn from_str(text: &str) -> Result<ErrorId, String> {
        match text.trim().split('/').collect::<Vec<_>>()[..] {
            [site, origin, clock] if let Ok(clock) = clock.parse() => {
                Ok(ErrorId { site: site.into(), origin: origin.into(), clock: Clock(clock) })
            }
            _ => Err("an id has the form SITE/ORIGIN/CLOCK; see `toklat errors list`".to_owned()),
        }
    }
}

impl TryFrom<String> for ErrorId {
    type Error = String;

    fn try_from(text: String) -> Result<ErrorId, String> {
        text.parse()
    }
}

impl From<ErrorId> for String {
    fn from(id: ErrorId) -> String {
        id.to_string()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ErrorEntry {
    pub id: ErrorId,
    pub site: String,
    pub origin: String,
    pub stamped_at: String,
    pub parked_at: String,
    /// How many LCRs it has.
    pub changes: u64,
    pub error: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ErrorDetail {
    #[serde(flatten)]
    pub entry: ErrorEntry,
    /// The first thousand at most; `trail dump` has them all.
    pub lcrs: Vec<LcrView>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Retried {
    pub applied: u64,
    /// Those that were refused again, with the reason.
    pub still_parked: Vec<(ErrorId, String)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LcrView {
    pub origin: String,
    pub clock: Clock,
    pub transaction_id: u64,
    pub position: u64,
    pub commit_time: String,
    pub tag: Option<String>,
    pub table: String,
    pub operation: String,
    pub old: Json,
    pub new: Json,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TrailPage {
    pub lcrs: Vec<LcrView>,
    /// Where the next page starts. `None` at the end of the trail.
    pub next: Option<Clock>,
}
