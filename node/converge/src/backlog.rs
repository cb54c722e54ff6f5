//! Peers' transactions that are read but not applied, and the choice of a batch among them.

use std::collections::VecDeque;
use std::rc::Rc;

use toklat_protocol::{Frontiers, Origin, TrailPosition, Transaction};

use crate::scratch::WEIGHT_OF_A_CHANGE;
use crate::{Fault, Progress, Trails};

#[derive(Debug)]
struct Queue {
    origin: Origin,
    transactions: VecDeque<(Rc<Transaction>, usize)>,
    weight: usize,
    read: TrailPosition,
}

impl Queue {
    fn push(&mut self, transaction: Transaction) {
        let weight = weigh(&transaction);
        self.weight += weight;
        match self.transactions.back_mut() {
            Some((last, its_weight)) if last.part.is_cut => {
                Rc::make_mut(last).go_on_with(transaction);
                *its_weight += weight;
            }
            // What follows a heartbeat says all that the heartbeat said. But it must not wait for
            // more: a new site's changes depend on its cut, which can be a heartbeat.
            Some(last) if last.0.lcrs.is_empty() && last.0.seen == transaction.seen => {
                *last = (Rc::new(transaction), weight);
            }
            _ => self.transactions.push_back((Rc::new(transaction), weight)),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Backlog {
    queues: Vec<Queue>,
    /// A batch ends at the first transaction that takes it past this weight.
    batch_weight: usize,
}

pub(crate) fn weigh(transaction: &Transaction) -> usize {
    let edits = transaction.lcrs.iter().map(|lcr| &lcr.edit);
    let rows = edits.flat_map(|edit| edit.before().into_iter().chain(edit.after()));
    transaction.lcrs.len() * WEIGHT_OF_A_CHANGE
        + rows.map(|row| row.as_bytes().len()).sum::<usize>()
}

impl Backlog {
    pub fn new(peers: &[Origin], progress: &Progress) -> Backlog {
        let queue = |&origin| {
            let read = progress.frontiers.get(origin).into();
            Queue { origin, transactions: VecDeque::new(), weight: 0, read }
        };
        Backlog { queues: peers.iter().map(queue).collect(), batch_weight: 0 }
    }

    /// Reads each trail until it has its share of a batch. A transaction stays cut only if it is
    /// larger than a batch, and then nothing is read after it.
    pub fn refill(&mut self, trails: &mut dyn Trails, batch_weight: usize) -> Result<(), Fault> {
        self.batch_weight = batch_weight;
        let share = (2 * self.batch_weight).div_ceil(self.queues.len() + 1);
        let wants_more = |queue: &Queue| match queue.transactions.back() {
            Some((last, weight)) if last.part.is_cut => *weight < self.batch_weight,
            _ => queue.weight < share,
        };
        for queue in &mut self.queues {
            while wants_more(queue) {
                let transactions = trails.read(queue.origin, queue.read)?;
                let Some(last) = transactions.last() else { break };
                queue.read = last.end();
                transactions.into_iter().for_each(|transaction| queue.push(transaction));
            }
        }
        Ok(())
    }

    /// The next batch, with at most `most` transactions that are no heartbeats: in stamp order,
    /// and each after all that its origin had seen.
    pub fn choose(&self, site: Origin, frontiers: &Frontiers, most: usize) -> Vec<Rc<Transaction>> {
        let mut frontiers = frontiers.clone();
        let mut taken = vec![0; self.queues.len()];
        let (mut batch, mut count, mut weight) = (Vec::new(), 0, 0);
        while count < most && weight < self.batch_weight {
            let heads = self.queues.iter().zip(&mut taken);
            let ready = heads
                .filter_map(|(queue, taken)| Some((queue.transactions.get(*taken)?, taken)))
                .filter(|((head, _), _)| lacking(head, site, &frontiers).is_none());
            let Some(((next, its_weight), taken)) = ready.min_by_key(|((head, _), _)| head.clock)
            else {
                break;
            };
            if next.part.is_cut {
                // It is applied alone.
                batch.extend((count == 0).then(|| next.clone()));
                break;
            }
            *taken += 1;
            count += usize::from(!next.lcrs.is_empty());
            weight += its_weight;
            frontiers.raise(next.origin, next.clock);
            batch.push(next.clone());
        }
        batch
    }

    /// Drops what has been applied or parked.
    pub fn advance(&mut self, frontiers: &Frontiers) {
        for queue in &mut self.queues {
            let frontier = frontiers.get(queue.origin);
            while let Some((_, weight)) = queue.transactions.pop_front_if(|t| t.0.clock <= frontier)
            {
                queue.weight -= weight;
            }
            queue.read = queue.read.max(frontier.into());
        }
    }

    /// The oldest waiting change of each origin that has one.
    pub fn heads(&self) -> impl Iterator<Item = &Transaction> {
        let heads = self.queues.iter().map(|queue| queue.transactions.iter().map(|(t, _)| &**t));
        heads.filter_map(|mut queue| queue.find(|transaction| !transaction.lcrs.is_empty()))
    }
}

/// An origin whose changes `transaction` depends on, and that are not here yet.
pub(crate) fn lacking(
    transaction: &Transaction,
    site: Origin,
    frontiers: &Frontiers,
) -> Option<Origin> {
    let mut seen = transaction.seen.iter();
    seen.find(|&(origin, clock)| origin != site && frontiers.get(origin) < clock).map(|seen| seen.0)
}
