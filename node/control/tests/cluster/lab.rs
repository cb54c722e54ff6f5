//! Nodes in one process, on a network that can cut, drop and delay.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use tempfile::TempDir;
use toklat_cluster_config::Cluster;
use toklat_control::{Command, Control, ControlError, Host, Network, Pausable, Trouble};

const DEADLINE: Duration = Duration::from_secs(45);

/// These nodes, with the PostgreSQL site `east` on the first and the SQLite site `west` on the last.
pub fn file(nodes: &[&str]) -> Cluster {
    let mut text = "name = 'shop'\n[[table]]\nname = '*'\n".to_owned();
    for node in nodes {
        text += &format!("[[node]]\nname = '{node}'\npeer = '{node}.test:7401'\n");
    }
    let (first, last) = (nodes[0], nodes[nodes.len() - 1]);
    text +=
        &format!("[[site]]\nname = 'east'\nurl = 'postgres://u:s3cret@db/d'\nnode = '{first}'\n");
    text += &format!("[[site]]\nname = 'west'\nurl = 'sqlite:west.db'\nnode = '{last}'\n");
    Cluster::parse(&text, "test").unwrap()
}

pub fn pause(paused: bool) -> Command {
    Command::SetPaused { target: Pausable::Apply { site: "east".into() }, paused }
}

#[derive(Default)]
pub struct World {
    running: BTreeMap<String, Control>,
    /// Nothing passes between these pairs.
    pub cut: BTreeSet<[String; 2]>,
    /// The share of requests, and of answers, that is lost.
    pub loss: f64,
    pub max_delay: Duration,
    /// A message that holds this text is lost.
    pub censored: Option<&'static str>,
    pub snapshots_sent: usize,
    pub without_database: BTreeSet<String>,
    /// Each node's trouble with `east`.
    pub troubles: BTreeMap<String, Trouble>,
}

struct Port {
    node: String,
    world: Arc<Mutex<World>>,
}

impl Port {
    async fn travel(&self, other: &str, message: &[u8]) {
        let holds = |text| String::from_utf8_lossy(message).contains(text);
        let (is_lost, delay) = {
            let mut world = self.world.lock().unwrap();
            world.snapshots_sent += usize::from(holds("\"Snapshot\""));
            let is_lost = world.cut.contains(&[self.node.clone(), other.to_owned()])
                || world.censored.is_some_and(holds)
                || fastrand::f64() < world.loss;
            (is_lost, world.max_delay.mul_f64(fastrand::f64()))
        };
        if is_lost {
            std::future::pending::<()>().await;
        }
        tokio::time::sleep(delay).await;
    }
}

#[async_trait]
impl Network for Port {
    async fn call(&self, node: &str, message: Bytes) -> Result<Bytes, String> {
        self.travel(node, &message).await;
        let target = self.world.lock().unwrap().running.get(node).cloned().ok_or("it is down")?;
        // As between real nodes, one that was removed is refused.
        if target.plan().cluster.node(&self.node).is_none() {
            return Err("this node is not a member".into());
        }
        let answer = target.handle(&self.node, message).await;
        assert!(!String::from_utf8_lossy(&answer).contains("s3cret"));
        self.travel(node, &answer).await;
        Ok(answer)
    }
}

#[async_trait]
impl Host for Port {
    async fn can_reach(&self, _: &str) -> bool {
        !self.world.lock().unwrap().without_database.contains(&self.node)
    }

    fn troubles(&self) -> BTreeMap<String, Trouble> {
        let trouble = self.world.lock().unwrap().troubles.get(&self.node).copied();
        trouble.map(|trouble| ("east".to_owned(), trouble)).into_iter().collect()
    }
}

pub struct Lab {
    /// What the next node to start is given.
    pub seed: Cluster,
    dir: TempDir,
    world: Arc<Mutex<World>>,
}

impl Drop for Lab {
    fn drop(&mut self) {
        for control in std::mem::take(&mut self.world().running).into_values() {
            tokio::spawn(async move { control.shutdown().await });
        }
    }
}

impl Lab {
    pub fn new(nodes: &[&str]) -> Lab {
        Lab { seed: file(nodes), dir: tempfile::tempdir().unwrap(), world: Arc::default() }
    }

    pub async fn formed(nodes: &[&str]) -> Lab {
        let lab = Lab::new(nodes);
        lab.start(nodes).await;
        lab.settled(&nodes[..nodes.len().min(5)]).await;
        lab
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap()
    }

    pub fn dir(&self, node: &str) -> PathBuf {
        self.dir.path().join(node)
    }

    /// One of the files of the node's Raft group.
    pub fn raft_file(&self, node: &str, name: &str) -> PathBuf {
        self.dir(node).join("raft-1-0").join(name)
    }

    pub fn node(&self, name: &str) -> Control {
        self.world().running[name].clone()
    }

    pub fn running(&self) -> Vec<String> {
        self.world().running.keys().cloned().collect()
    }

    pub async fn start_in(&self, dir: &str, node: &str) -> Result<Control, ControlError> {
        let port = Arc::new(Port { node: node.to_owned(), world: self.world.clone() });
        Control::start(&self.dir(dir), node, self.seed.clone(), port.clone(), port).await
    }

    pub async fn start(&self, nodes: &[&str]) {
        for &node in nodes {
            let control = self.start_in(node, node).await.unwrap();
            self.world().running.insert(node.to_owned(), control);
        }
    }

    pub async fn stop(&self, nodes: &[&str]) {
        let stopped: Vec<_> =
            nodes.iter().map(|&node| self.world().running.remove(node).unwrap()).collect();
        for control in stopped {
            control.shutdown().await;
        }
    }

    pub async fn wipe(&self, node: &str) {
        self.stop(&[node]).await;
        std::fs::remove_dir_all(self.dir(node)).unwrap();
    }

    pub fn cut(&self, a: &str, others: &[&str]) {
        for &b in others {
            self.world().cut.extend([[a.to_owned(), b.to_owned()], [b.to_owned(), a.to_owned()]]);
        }
    }

    pub async fn until(&self, what: &str, is_so: impl Fn() -> bool) {
        let start = Instant::now();
        while !is_so() {
            if start.elapsed() > DEADLINE {
                let show = |name| {
                    (self.node(name).status(), self.node(name).plan().assignments.clone(), name)
                };
                let running = self.running();
                panic!(
                    "never {what}: {:#?}",
                    running.iter().map(String::as_str).map(show).collect::<Vec<_>>()
                );
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        println!("{what} after {:?}", start.elapsed());
    }

    /// Waits until all running nodes have one plan and leader, these voters, and the rest as
    /// learners. Returns the leader.
    pub async fn settled(&self, voters: &[&str]) -> String {
        let (running, leader) = (self.running(), Mutex::new(None));
        let learners: Vec<_> =
            running.iter().filter(|it| !voters.contains(&it.as_str())).cloned().collect();
        self.until("settled", || {
            let (first, plan) = (self.node(&running[0]).status(), self.node(&running[0]).plan());
            leader.lock().unwrap().clone_from(&first.leader);
            first.leader.as_ref().is_some_and(|leader| running.contains(leader))
                && (first.voters == voters && first.learners == learners && first.problem.is_none())
                && running
                    .iter()
                    .all(|it| self.node(it).status() == first && self.node(it).plan() == plan)
        })
        .await;
        leader.into_inner().unwrap().unwrap()
    }

    pub async fn east_is_on(&self, node: &str) {
        let shows = |name: &String| self.node(name).plan().holder("east") == Some(node);
        self.until("moved", || self.running().iter().all(shows)).await;
    }

    pub async fn refusal(&self, node: &str, command: Command) -> String {
        match self.node(node).submit(command).await {
            Err(ControlError::Refused(reason)) => reason,
            other => panic!("not refused: {other:?}"),
        }
    }
}
