//! The assigner against nodes whose health and reach the test sets, on a made-up clock.

use std::collections::BTreeSet;

use super::*;
use crate::Command;
use crate::plan::tests::cluster;

const POSTGRES: &str = "url = 'postgres://h/d'";

struct World {
    plan: Plan,
    nodes: BTreeMap<String, Observation>,
    cut_off: BTreeSet<&'static str>,
    assigner: Assigner,
    now: Duration,
    asked: usize,
}

impl World {
    fn new(east: &str) -> World {
        let plan = Plan::first(&cluster(3, east));
        let well =
            || Observation { health: Health::Up, can_store: true, troubles: BTreeMap::new() };
        let nodes = plan.cluster.nodes.iter().map(|node| (node.name.clone(), well())).collect();
        let assigner = Assigner::default();
        World { plan, nodes, cut_off: BTreeSet::new(), assigner, now: Duration::ZERO, asked: 0 }
    }

    fn node(&mut self, name: &str) -> &mut Observation {
        self.nodes.get_mut(name).unwrap()
    }

    fn trouble(&mut self, node: &str, trouble: Option<Trouble>) {
        self.node(node).troubles = trouble.map(|it| ("east".to_owned(), it)).into_iter().collect();
    }

    fn command(&mut self, command: Command) {
        self.plan = self.plan.after(&command).unwrap();
    }

    /// Where `east` is, and its epoch, this many seconds on.
    fn after(&mut self, seconds: u64) -> (&str, u64) {
        for _ in 0..seconds * 4 {
            self.now += Duration::from_millis(250);
            let decision = self.assigner.weigh(&self.plan, &self.nodes, self.now);
            for step in &decision.moves {
                self.plan = self.plan.after_move(step);
            }
            for question in decision.questions {
                let reaches = !self.cut_off.contains(question.node.as_str());
                self.assigner.answer(question, reaches, self.now);
                self.asked += 1;
            }
        }
        let held = &self.plan.assignments["east"];
        (&held.node, held.epoch)
    }
}

#[test]
fn nothing_is_asked_or_moved_short_of_a_failure() {
    let mut world = World::new(POSTGRES);
    world.node("n1").health = Health::Unsure;
    assert_eq!(world.after(60), ("n1", 1));
    assert_eq!(world.asked, 0);
}

#[test]
fn a_site_returns_after_a_wait_that_doubles() {
    let mut world = World::new(POSTGRES);
    world.cut_off.insert("n2");
    for (wait, epoch) in [(10, 2), (20, 4), (40, 6)] {
        world.node("n1").health = Health::Down;
        assert_eq!(world.after(1), ("n3", epoch));
        world.node("n1").health = Health::Up;
        assert_eq!(world.after(wait - 1), ("n3", epoch));
        assert_eq!(world.after(2), ("n1", epoch + 1));
    }
}

#[test]
fn the_sites_of_a_dead_node_are_spread() {
    let west = "[[site]]\nname = 'west'\nnode = 'n1'\nurl = 'postgres://h/w'";
    let mut world = World::new(&format!("{POSTGRES}\n{west}"));
    world.node("n1").health = Health::Down;
    assert_eq!(world.after(1), ("n2", 2));
    assert_eq!(world.plan.holder("west"), Some("n3"));
}

#[test]
fn a_database_that_is_down_for_everyone_moves_nothing() {
    let mut world = World::new(POSTGRES);
    world.trouble("n1", Some(Trouble::Unreachable));
    world.cut_off.extend(["n1", "n2", "n3"]);
    assert_eq!(world.after(61), ("n1", 1));
    world.cut_off.clear();
    assert_eq!(world.after(2), ("n1", 1));
    world.trouble("n1", None);
    assert_eq!(world.after(60), ("n1", 1));
}

#[test]
fn a_lasting_trouble_moves_a_site_to_a_node_that_can_store() {
    let mut world = World::new(POSTGRES);
    world.trouble("n1", Some(Trouble::Unreachable));
    world.cut_off.insert("n1");
    world.node("n2").can_store = false;
    assert_eq!(world.after(2), ("n1", 1));
    assert_eq!(world.after(2), ("n3", 2));
    world.trouble("n1", None);
    assert_eq!(world.after(60), ("n3", 2));
}

#[test]
fn full_disks_everywhere_pass_a_site_round_ever_more_slowly() {
    let mut world = World::new(POSTGRES);
    for node in ["n1", "n2", "n3"] {
        world.trouble(node, Some(Trouble::CannotStore));
    }
    let (_, early) = world.after(600);
    let (_, late) = world.after(600);
    assert!(early < 20 && late - early < 5, "{early} {late}");
}

#[test]
fn planned_moves_do_not_wait() {
    let mut world = World::new(POSTGRES);
    world.node("n1").health = Health::Down;
    assert_eq!(world.after(1), ("n2", 2));
    world.node("n1").health = Health::Up;
    let pin = |node: Option<&str>| Command::Pin { site: "east".into(), node: node.map(Into::into) };
    let drain = |drained| Command::Drain { node: "n1".into(), drained };
    for (command, expected) in [
        (pin(Some("n3")), ("n3", 3)),
        (pin(None), ("n1", 4)),
        (drain(true), ("n2", 5)),
        (drain(false), ("n1", 6)),
    ] {
        world.command(command);
        assert_eq!(world.after(1), expected);
    }
}

#[test]
fn a_file_stays_with_its_node_but_its_epoch_can_rise() {
    for east in ["url = 'sqlite:east.db'", "url = '${URL}'"] {
        let mut world = World::new(east);
        world.node("n1").health = Health::Down;
        world.command(Command::Drain { node: "n1".into(), drained: true });
        assert_eq!(world.after(60), ("n1", 1));
        world.node("n1").health = Health::Up;
        world.trouble("n1", Some(Trouble::Superseded { epoch: 7 }));
        assert_eq!(world.after(60), ("n1", 8));
    }
}
