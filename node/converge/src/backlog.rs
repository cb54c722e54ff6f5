//! Peers' transactions that are read but not applied, and the choice of a batch among them.

use std::collections::VecDeque;
use std::rc::Rc;

use toklat_protocol::{Clock, Frontiers, Origin, Transaction};

use crate::{Fault, Progress, Trails};

/// A batch ends at the first transaction that takes it past this weight. That keeps its locks
/// short and its memory small: about 25,000 narrow rows, or 12 MiB of wide ones.
const BATCH_WEIGHT: usize = 12 << 20;
const WEIGHT_OF_AN_LCR: usize = 400;

#[derive(Debug)]
struct Queue {
    origin: Origin,
    transactions: VecDeque<(Rc<Transaction>, usize)>,
    weight: usize,
    read_through: Clock,
}

#[derive(Debug)]
pub(crate) struct Backlog {
    queues: Vec<Queue>,
}

fn weigh(transaction: &Transaction) -> usize {
    let edits = transaction.lcrs.iter().map(|lcr| &lcr.edit);
    let rows = edits.flat_map(|edit| edit.before().into_iter().chain(edit.after()));
    transaction.lcrs.len() * WEIGHT_OF_AN_LCR + rows.map(|row| row.as_bytes().len()).sum::<usize>()
}

impl Backlog {
    pub fn new(peers: &[Origin], progress: &Progress) -> Backlog {
        let queue = |&origin| {
            let read_through = progress.frontiers.get(origin);
            Queue { origin, transactions: VecDeque::new(), weight: 0, read_through }
        };
        Backlog { queues: peers.iter().map(queue).collect() }
    }

    /// Reads each trail until there is enough of it for a batch.
    pub fn refill(&mut self, trails: &mut dyn Trails) -> Result<(), Fault> {
        for queue in &mut self.queues {
            while queue.weight < BATCH_WEIGHT {
                let transactions = trails.read(queue.origin, queue.read_through)?;
                let Some(last) = transactions.last() else { break };
                queue.read_through = last.clock;
                for transaction in transactions {
                    // What follows a heartbeat says all that the heartbeat said.
                    queue.transactions.pop_back_if(|(last, _)| last.lcrs.is_empty());
                    let weight = weigh(&transaction);
                    queue.weight += weight;
                    queue.transactions.push_back((Rc::new(transaction), weight));
                }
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
        while count < most && weight < BATCH_WEIGHT {
            let heads = self.queues.iter().zip(&mut taken);
            let ready = heads
                .filter_map(|(queue, taken)| Some((queue.transactions.get(*taken)?, taken)))
                .filter(|((head, _), _)| lacking(head, site, &frontiers).is_none());
            let Some(((next, its_weight), taken)) = ready.min_by_key(|((head, _), _)| head.clock)
            else {
                break;
            };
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
        }
    }

    /// The oldest waiting change of each origin that has one.
    pub fn heads(&self) -> impl Iterator<Item = &Transaction> {
        let heads = self.queues.iter().filter_map(|queue| queue.transactions.front());
        heads.map(|(head, _)| &**head).filter(|head| !head.lcrs.is_empty())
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
