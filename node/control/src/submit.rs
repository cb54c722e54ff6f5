//! An operator's command: its way to the leader, and the checks that need to know who is well.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use toklat_cluster_config::Cluster;

use crate::ControlError::{self, NoQuorum, Refused};
use crate::leader::change_members;
use crate::member::Member;
use crate::membership::{Step, is_quorum};
use crate::message::Request;
use crate::peers::{Card, Health};
use crate::raft::Raft;
use crate::state::{Change, State};
use crate::{Command, Plan};

const LEADERLESS_LIMIT: Duration = Duration::from_millis(3700);
/// Removing a voter takes three commits, which is long on busy machines.
const SUBMIT_LIMIT: Duration = Duration::from_secs(15);
const RETRY_GAP: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
pub(crate) enum Outcome {
    Done {
        changed: bool,
        state: Arc<State>,
    },
    Refused(String),
    /// The node does not lead a quorum, and has not put the command in its log.
    NotTaken,
    /// The command is in a log, and may yet be committed.
    Unknown,
}

impl Member {
    pub async fn submit(self: &Arc<Self>, command: Command) -> Result<bool, ControlError> {
        if let Command::ApplyConfig { cluster, .. } = &command {
            let checked =
                Cluster::parse(&cluster.to_toml_without_secrets(), "the new configuration");
            checked.map_err(|error| Refused(error.to_string()))?;
        }
        let token = fastrand::u64(..);
        let mut may_be_taken = false;
        let attempts = async {
            loop {
                if let Some(leader) = self.card().leader {
                    let before = std::mem::replace(&mut may_be_taken, true);
                    let request = Request::Submit { token, command: command.clone() };
                    tokio::select! {
                        answer = self.ask(&leader, request, SUBMIT_LIMIT) => match answer {
                            Ok(Outcome::Done { changed, state }) => return Ok((changed, state)),
                            Ok(Outcome::Refused(reason)) => return Err(Refused(reason)),
                            Ok(Outcome::NotTaken) => may_be_taken = before,
                            Ok(Outcome::Unknown) | Err(_) => {}
                        },
                        () = self.leader_replaced(&leader) => {}
                    }
                }
                sleep(RETRY_GAP).await;
            }
        };
        let Some(outcome) = self.while_there_is_hope(attempts).await else {
            if self.board.state().is_some_and(|state| state.tokens.contains(&token)) {
                return Ok(true);
            }
            return Err(NoQuorum(if may_be_taken {
                "the leader did not confirm the command, which may still take effect".into()
            } else {
                format!(
                    "{} knows no leader that has most voters, so nothing was changed",
                    self.name
                )
            }));
        };
        let (changed, state) = outcome?;
        self.board.offer(&state).await?;
        Ok(changed)
    }

    /// Gives up soon without a quorum, but waits for one that is only slow.
    async fn while_there_is_hope<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let leaderless = async {
            sleep(LEADERLESS_LIMIT).await;
            while self.card().leader.is_some() || self.can_elect() {
                sleep(RETRY_GAP).await;
            }
        };
        tokio::select! {
            outcome = work => Some(outcome),
            _ = timeout(SUBMIT_LIMIT, leaderless) => None,
        }
    }

    /// Most voters answer, so a missing leader is only an election that is under way.
    fn can_elect(&self) -> bool {
        let Some(running) = self.running() else { return false };
        let members = running.raft.metrics().borrow().membership_config.clone();
        let live = self.live_members(&self.card()).into_values().collect();
        is_quorum(members.membership().get_joint_config(), &live)
    }

    async fn leader_replaced(&self, leader: &str) {
        while self.card().leader.is_none_or(|current| current == leader) {
            sleep(RETRY_GAP).await;
        }
    }

    pub async fn carry_out(self: &Arc<Self>, token: u64, command: Command) -> Outcome {
        let work = async {
            let changed = self.commit(token, command).await?;
            Ok(Outcome::Done { changed, state: self.board.state().ok_or(Outcome::Unknown)? })
        };
        self.while_there_is_hope(work)
            .await
            .unwrap_or(Err(Outcome::Unknown))
            .unwrap_or_else(|outcome| outcome)
    }

    async fn commit(self: &Arc<Self>, token: u64, command: Command) -> Result<bool, Outcome> {
        let _changing = self.changing.lock().await;
        let own = self.card();
        let raft = self.running().filter(|_| self.leads(&own)).ok_or(Outcome::NotTaken)?.raft;
        // A leader that was just cut off must not log what could take effect much later.
        raft.ensure_linearizable().await.map_err(|_| Outcome::NotTaken)?;
        let state = self.board.state().ok_or(Outcome::NotTaken)?;
        if state.tokens.contains(&token) {
            return Ok(true);
        }
        let plan = state.plan.after(&command).map_err(Outcome::Refused)?;
        if plan == state.plan {
            return Ok(false);
        }
        match &command {
            Command::ApplyConfig { cluster, .. } => {
                self.drop_leaving_voters(&raft, &own, cluster).await?
            }
            Command::Drain { node, drained: true } => self.check_drain(&plan, &own, node).await?,
            Command::Pin { site, node: Some(node) } => self.check_pin(&own, site, node).await?,
            _ => {}
        }
        let written = raft.client_write(Change::Command { token, command }).await;
        written.map_err(|_| Outcome::Unknown)?.data.map_err(Outcome::Refused)
    }

    /// This comes before the configuration, since peers refuse a node once that has removed it,
    /// and changing the voters may need its vote. If the configuration then fails, they are restored.
    async fn drop_leaving_voters(
        &self,
        raft: &Raft,
        own: &Card,
        new: &Cluster,
    ) -> Result<(), Outcome> {
        let members = raft.metrics().borrow().membership_config.clone();
        let voters: BTreeSet<_> = members.voter_ids().collect();
        let staying = members
            .nodes()
            .filter(|(id, node)| voters.contains(id) && new.node(&node.name).is_some());
        let (staying, names): (BTreeSet<_>, Vec<_>) =
            staying.map(|(id, node)| (*id, node.name.as_str())).unzip();
        if staying == voters {
            return Ok(());
        }
        if !is_quorum(
            std::slice::from_ref(&staying),
            &self.live_members(own).into_values().collect(),
        ) {
            return Err(Outcome::Refused(format!(
                "the voters that would remain ({}) have no majority that is up; start them, or add \
                 the new nodes before removing the old",
                if names.is_empty() { "none".to_owned() } else { names.join(", ") }
            )));
        }
        change_members(raft, Step::SetVoters(staying)).await.then_some(()).ok_or(Outcome::NotTaken)
    }

    fn is_well(&self, own: &Card, node: &str) -> bool {
        self.observe(own).get(node).is_some_and(|it| it.health == Health::Up && it.can_store)
    }

    /// `plan` has the node drained.
    async fn check_drain(
        self: &Arc<Self>,
        plan: &Plan,
        own: &Card,
        node: &str,
    ) -> Result<(), Outcome> {
        let sites = plan.cluster.sites.iter();
        let moving =
            sites.filter(|site| plan.holder(&site.name) == Some(node) && !plan.is_fixed(site));
        let checks = moving.map(|site| async move {
            let rivals = plan.candidates(site).into_iter().filter(|rival| self.is_well(own, rival));
            let answers: Vec<_> = rivals.map(|rival| self.reaches(rival, &site.name)).collect();
            if join_all(answers).await.contains(&true) {
                return Ok(());
            }
            Err(Outcome::Refused(format!(
                "{node} is the last node that can run {}: no other is up, undrained and able to \
                 reach the database; provide one first",
                site.name
            )))
        });
        try_join_all(checks.collect::<Vec<_>>()).await.map(drop)
    }

    async fn check_pin(
        self: &Arc<Self>,
        own: &Card,
        site: &str,
        node: &str,
    ) -> Result<(), Outcome> {
        if !self.is_well(own, node) {
            return Err(Outcome::Refused(format!(
                "{node} is down, or cannot write to its disk; mend it first"
            )));
        }
        if !self.reaches(node, site).await {
            let reason =
                format!("{node} cannot reach the database of {site}; run `toklat check` there");
            return Err(Outcome::Refused(reason));
        }
        Ok(())
    }
}
