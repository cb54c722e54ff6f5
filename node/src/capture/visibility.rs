//! A commit can be in the log before other sessions see it. Apply may rely on a point of the log
//! only once every commit before it is visible.

use std::collections::VecDeque;
use std::time::Duration;

use toklat_converge::Settled;

#[derive(Debug, Default)]
pub struct Visibility {
    /// Points that capture has reached, each with the transactions before it that were hidden.
    waiting: VecDeque<(Settled, Vec<u64>)>,
    looks: u32,
}

impl Visibility {
    /// `invisible` are all captured transactions that are hidden now. Returns the furthest point
    /// that this settles.
    pub fn look(&mut self, reached: Settled, invisible: &[u64]) -> Option<Settled> {
        for (_, hidden) in &mut self.waiting {
            hidden.retain(|id| invisible.contains(id));
        }
        // Two points that wait for the same commits settle together.
        self.waiting.pop_back_if(|(_, hidden)| hidden.len() == invisible.len());
        self.waiting.push_back((reached, invisible.to_vec()));
        let clear = self.waiting.iter().take_while(|(_, hidden)| hidden.is_empty()).count();
        self.looks = if clear == 0 { self.looks.saturating_add(1) } else { 0 };
        self.waiting.drain(..clear).next_back().map(|(settled, _)| settled)
    }

    /// How soon to look again: at once for a commit in passing, less often for one that is held.
    pub fn next_look(&self) -> Option<Duration> {
        (!self.waiting.is_empty()).then(|| Duration::from_micros(200) * self.looks.max(1))
    }
}

#[cfg(test)]
mod tests {
    use toklat_converge::Mark;

    use super::*;

    fn point(mark: u64) -> Settled {
        Settled { mark: Mark(mark), ..Settled::default() }
    }

    #[test]
    fn a_point_settles_when_the_commits_before_it_are_visible_whatever_follows() {
        let mut visibility = Visibility::default();
        assert_eq!(visibility.look(point(1), &[]), Some(point(1)));
        assert_eq!(visibility.look(point(2), &[70]), None);
        assert_eq!(visibility.look(point(3), &[70, 71]), None);
        assert_eq!(visibility.look(point(4), &[71, 72]), Some(point(2)));
        assert!(visibility.next_look().is_some());
        assert_eq!(visibility.look(point(4), &[]), Some(point(4)));
        assert_eq!(visibility.next_look(), None);
    }

    #[test]
    fn a_commit_that_stays_hidden_costs_no_memory() {
        let mut visibility = Visibility::default();
        (1..1000).for_each(|mark| assert_eq!(visibility.look(point(mark), &[70]), None));
        assert_eq!(visibility.waiting.len(), 1);
    }
}
