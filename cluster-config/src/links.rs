//! Which nodes talk to each other, and the ways between those that do not.

use std::collections::VecDeque;

use crate::{Cluster, Node};

impl Cluster {
    /// Whether these are two nodes, and the `links` of neither leaves the other out.
    pub fn are_linked(&self, a: &str, b: &str) -> bool {
        self.node(a).zip(self.node(b)).is_some_and(|(a, b)| are_linked(a, b))
    }

    /// How many links the shortest chain has. `None` if either is not a node.
    pub fn distance(&self, a: &str, b: &str) -> Option<usize> {
        distances(&self.nodes, self.position(a)?)[self.position(b)?]
    }

    /// The node after `from` on a shortest chain to `to`: of several, the first in the file.
    /// `None` if they are the same, or either is not a node.
    pub fn next_hop(&self, from: &str, to: &str) -> Option<&str> {
        let from = self.position(from)?;
        let remaining = distances(&self.nodes, self.position(to)?);
        let nearer = remaining[from]?.checked_sub(1)?;
        let (hop, _) = std::iter::zip(&self.nodes, remaining)
            .find(|(hop, left)| *left == Some(nearer) && are_linked(&self.nodes[from], hop))?;
        Some(&hop.name)
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.nodes.iter().position(|node| node.name == name)
    }
}

fn are_linked(a: &Node, b: &Node) -> bool {
    let admits = |a: &Node, b: &Node| a.links.as_ref().is_none_or(|links| links.contains(&b.name));
    a.name != b.name && admits(a, b) && admits(b, a)
}

/// Each node's distance from `nodes[start]`, or `None` where no chain leads.
pub(crate) fn distances(nodes: &[Node], start: usize) -> Vec<Option<usize>> {
    let mut distances = vec![None; nodes.len()];
    let mut unreached: Vec<_> = (0..nodes.len()).filter(|&index| index != start).collect();
    let mut queue = VecDeque::from([(start, 0)]);
    while let Some((index, distance)) = queue.pop_front() {
        distances[index] = Some(distance);
        let linked = unreached.extract_if(.., |other| are_linked(&nodes[index], &nodes[*other]));
        queue.extend(linked.map(|other| (other, distance + 1)));
    }
    distances
}
