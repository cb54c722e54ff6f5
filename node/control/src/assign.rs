//! Decides where each site runs: observations and the time go in, moves and questions come out.

use std::collections::BTreeMap;
use std::time::Duration;

use toklat_cluster_config::Site;

use crate::peers::Health;
use crate::state::Move;
use crate::{Assignment, Plan, Trouble};

/// A trouble that passes sooner costs no other node a connection.
const TROUBLE_PATIENCE: Duration = Duration::from_secs(1);
/// How long another node must reach the database while the holder has trouble. After an outage
/// for everyone, this is the holder's time to connect again.
const RIVAL_LEAD: Duration = Duration::from_secs(2);
const RETURN_WAIT: Duration = Duration::from_secs(10);
const MAX_DOUBLINGS: u32 = 6;
/// A node that fails a site again within this time is flapping. Longer than the longest wait.
const FLAP_MEMORY: Duration = Duration::from_secs(30 * 60);
/// An older answer is asked for again before anything rests on it.
const ANSWER_LIFE: Duration = Duration::from_secs(2);
/// Answers further apart than this say nothing of the time between them.
const ANSWER_GAP: Duration = Duration::from_secs(6);

pub(crate) struct Observation {
    pub health: Health,
    /// A node that cannot store a plan cannot take a site.
    pub can_store: bool,
    pub troubles: BTreeMap<String, Trouble>,
}

/// Whether this node can reach this site's database.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Question {
    pub node: String,
    pub site: String,
}

#[derive(Debug, Default)]
pub(crate) struct Decision {
    pub moves: Vec<Move>,
    pub questions: Vec<Question>,
}

struct Answer {
    at: Duration,
    reaches_since: Option<Duration>,
}

struct Failure {
    at: Duration,
    epoch: u64,
    doublings: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Reason {
    Down,
    Trouble,
    Planned,
    Return,
}

#[derive(Default)]
pub(crate) struct Assigner {
    answers: BTreeMap<Question, Answer>,
    failures: BTreeMap<Question, Failure>,
    /// By site: the epoch whose holder has trouble, and since when.
    troubled: BTreeMap<String, (u64, Duration)>,
}

impl Assigner {
    pub fn answer(&mut self, question: Question, reaches: bool, now: Duration) {
        let last = self.answers.get(&question).filter(|last| now - last.at < ANSWER_GAP);
        let since = last.and_then(|last| last.reaches_since).unwrap_or(now);
        self.answers.insert(question, Answer { at: now, reaches_since: reaches.then_some(since) });
    }

    pub fn weigh(
        &mut self,
        plan: &Plan,
        nodes: &BTreeMap<String, Observation>,
        now: Duration,
    ) -> Decision {
        self.answers
            .retain(|it, _| nodes.get(&it.node).is_some_and(|it| it.health != Health::Down));
        let mut decision = Decision::default();
        // Each move counts towards the load that the next site sees.
        let mut moved = None;
        for site in &plan.cluster.sites {
            let plan = moved.as_ref().unwrap_or(plan);
            if let Some(step) = self.weigh_site(plan, site, nodes, now, &mut decision.questions) {
                moved = Some(plan.after_move(&step));
                decision.moves.push(step);
            }
        }
        decision
    }

    fn weigh_site(
        &mut self,
        plan: &Plan,
        site: &Site,
        nodes: &BTreeMap<String, Observation>,
        now: Duration,
        questions: &mut Vec<Question>,
    ) -> Option<Move> {
        let held = plan.assignments.get(&site.name)?;
        let holder = nodes.get(&held.node)?;
        let was_displaced = plan.displaced.contains(&site.name);
        let step = |node: &str, above: u64, displaced| {
            let to = Assignment { node: node.to_owned(), epoch: above.saturating_add(1) };
            Some(Move { site: site.name.clone(), from_epoch: held.epoch, to, displaced })
        };

        let trouble = holder.troubles.get(&site.name);
        if let Some(&Trouble::Superseded { epoch }) = trouble
            && epoch > held.epoch
        {
            return step(&held.node, epoch, was_displaced);
        }
        if plan.is_fixed(site) {
            return None;
        }
        let is_troubled = matches!(trouble, Some(Trouble::Unreachable | Trouble::CannotStore));
        let reason = match self.troubled_for(&site.name, held.epoch, is_troubled, now) {
            _ if holder.health == Health::Down => Reason::Down,
            _ if plan.drained.contains(&held.node) => Reason::Planned,
            Some(lasted) if lasted >= TROUBLE_PATIENCE => Reason::Trouble,
            _ if was_displaced => Reason::Return,
            _ => Reason::Planned,
        };
        let has_failed = matches!(reason, Reason::Down | Reason::Trouble);
        let mut rivals = if has_failed || plan.drained.contains(&held.node) {
            plan.candidates(site)
        } else {
            plan.preferred(site).into_iter().take_while(|node| *node != held.node).collect()
        };
        rivals.retain(|&node| {
            let is_well = |it: &Observation| it.health == Health::Up && it.can_store;
            node != held.node && nodes.get(node).is_some_and(is_well)
        });

        let question = |node: &str| Question { node: node.to_owned(), site: site.name.clone() };
        let rivals: Vec<_> = rivals.into_iter().map(question).collect();
        let chosen = self.choose(&rivals, reason, now, questions)?;
        if has_failed {
            self.note_failure(question(&held.node), held.epoch, now);
        }
        let displaced = (has_failed || was_displaced) && chosen != plan.home(site);
        step(chosen, held.epoch, displaced)
    }

    fn troubled_for(
        &mut self,
        site: &str,
        epoch: u64,
        is_troubled: bool,
        now: Duration,
    ) -> Option<Duration> {
        let known = self.troubled.remove(site).filter(|(of, _)| *of == epoch);
        let since = is_troubled.then(|| known.map_or(now, |(_, since)| since))?;
        self.troubled.insert(site.to_owned(), (epoch, since));
        Some(now - since)
    }

    /// The first rival that has reached the database for long enough, once all before it have answered.
    fn choose<'a>(
        &self,
        rivals: &'a [Question],
        reason: Reason,
        now: Duration,
        questions: &mut Vec<Question>,
    ) -> Option<&'a str> {
        let mut awaits_answer = false;
        for rival in rivals {
            match self.answers.get(rival).filter(|answer| now - answer.at < ANSWER_LIFE) {
                None => {
                    questions.push(rival.clone());
                    awaits_answer = true;
                }
                Some(&Answer { at, reaches_since: Some(since) })
                    if at - since >= self.wait(rival, reason, now) =>
                {
                    return (!awaits_answer).then_some(&rival.node);
                }
                Some(_) => {}
            }
        }
        None
    }

    fn wait(&self, rival: &Question, reason: Reason, now: Duration) -> Duration {
        match (reason, self.recent_failure(rival, now)) {
            (Reason::Down | Reason::Planned, _) => Duration::ZERO,
            (_, Some(failure)) => RETURN_WAIT * (1 << failure.doublings),
            (Reason::Trouble, None) => RIVAL_LEAD,
            (Reason::Return, None) => RETURN_WAIT,
        }
    }

    fn recent_failure(&self, of: &Question, now: Duration) -> Option<&Failure> {
        self.failures.get(of).filter(|failure| now - failure.at < FLAP_MEMORY)
    }

    fn note_failure(&mut self, of: Question, epoch: u64, now: Duration) {
        let doublings = match self.recent_failure(&of, now) {
            // The same move is decided again until it is committed.
            Some(last) if last.epoch == epoch => last.doublings,
            Some(last) => (last.doublings + 1).min(MAX_DOUBLINGS),
            None => 0,
        };
        self.answers.remove(&of);
        self.failures.insert(of, Failure { at: now, epoch, doublings });
    }
}

#[cfg(test)]
mod tests;
