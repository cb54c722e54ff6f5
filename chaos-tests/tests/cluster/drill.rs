//! Stories with steps for single nodes and links, and an application that writes meanwhile.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use serde_json::Value as Json;
use toklat_chaos_tests::{Cluster, Engine, Site, eventually};

use crate::story::{NOTES, Story, sites};

pub const TWO_FILES: &[Engine] = &[Engine::Sqlite; 2];
pub const THREE_FILES: &[Engine] = &[Engine::Sqlite; 3];

/// `log` has no key, so a row that is applied twice shows.
pub fn stocked(engines: &[Engine]) -> Vec<Site> {
    sites(engines, &format!("{NOTES}; create table log (site text, n int)"))
}

/// Not started. `spare` are nodes without a site.
pub fn planned(engines: &[Engine], spare: &[&str]) -> Cluster {
    Cluster::with_nodes(stocked(engines), "", spare)
}

pub fn running(engines: &[Engine], spare: &[&str]) -> Cluster {
    let cluster = planned(engines, spare);
    cluster.play("form");
    cluster
}

pub trait Drill {
    /// Takes the steps of [`Story::tell`], and these.
    ///
    /// | Line | Step |
    /// |---|---|
    /// | `form` | `heal`, and wait until the first five nodes answer and vote |
    /// | `kill a b`, `stop a`, `start a`, `freeze a`, `thaw a`, `wipe a` | Do that to those nodes |
    /// | `sever a b`, `mend` | Cut that link both ways; restore all links |
    /// | `a runs on w` | Wait until that node captures the site |
    /// | `exit 1 ARGUMENTS => TEXT` | A command ends so, and says that |
    /// | `await exit 0 ARGUMENTS => TEXT` | Wait until it does |
    /// | `exchange a b` | A new row of each of these sites reaches the others |
    fn play(&self, story: &str);

    fn append(&self, entries: &str);

    /// Waits until `status --json` has this value at a JSON pointer.
    fn await_status(&self, pointer: &str, value: impl Into<Json>);

    /// The names of the nodes for which `status` shows this flag.
    fn nodes_that_are(&self, flag: &str) -> Vec<String>;

    /// Every site commits all through `events`. In the end every site has each commit once.
    fn under_writes(&self, events: impl FnOnce());
}

impl Drill for Cluster {
    #[track_caller]
    fn play(&self, story: &str) {
        for line in story.lines().map(str::trim) {
            let (step, text) = line.split_once(" => ").unwrap_or((line, ""));
            let code = |word: &str| word.parse().expect("an exit code");
            match step.split(' ').collect::<Vec<_>>()[..] {
                ["form"] => form(self),
                [
                    verb @ ("kill" | "stop" | "start" | "freeze" | "thaw" | "wipe"),
                    ref names @ ..,
                ] => {
                    for node in names.iter().map(|name| self.node(name)) {
                        match verb {
                            "kill" => node.kill(),
                            "stop" => node.stop(),
                            "start" => node.start(),
                            "freeze" => node.freeze(),
                            "thaw" => node.thaw(),
                            _ => node.wipe(),
                        }
                    }
                }
                ["sever", a, b] => {
                    self.network().cut(a, b);
                    self.network().cut(b, a);
                }
                ["mend"] => self.network().heal(),
                [site, "runs", "on", node] => {
                    let is_there =
                        |it: &Json| it["node"] == node && it["capture"]["state"] == "running";
                    eventually(line, || self.status_of(site), is_there);
                }
                ["exit", exit, ref arguments @ ..] => {
                    self.run(&arguments.join(" ")).exits(code(exit)).says(text);
                }
                ["await", "exit", exit, ref arguments @ ..] => {
                    self.await_answer(&arguments.join(" "), code(exit), text);
                }
                ["exchange", ref names @ ..] => exchange(self, names),
                _ => {
                    self.tell(line);
                    continue;
                }
            }
            println!("> {line}");
        }
    }

    fn append(&self, entries: &str) {
        self.edit_config(|text| format!("{text}\n{entries}\n"));
    }

    #[track_caller]
    fn await_status(&self, pointer: &str, value: impl Into<Json>) {
        let value = value.into();
        let what = format!("{pointer} to be {value}");
        eventually(&what, || self.status(), |status| status.pointer(pointer) == Some(&value));
    }

    fn nodes_that_are(&self, flag: &str) -> Vec<String> {
        let status = self.status();
        let nodes = status["nodes"].as_array().into_iter().flatten();
        let chosen = nodes.filter(|node| node[flag] == true);
        chosen.filter_map(|node| node["name"].as_str().map(str::to_owned)).collect()
    }

    #[track_caller]
    fn under_writes(&self, events: impl FnOnce()) {
        let (ongoing, ended) = channel::<()>();
        let commits = std::thread::scope(|scope| {
            let application = scope.spawn(move || {
                for n in 1.. {
                    let is_last = ended.recv_timeout(Duration::from_millis(100))
                        == Err(RecvTimeoutError::Disconnected);
                    for site in &self.sites {
                        site.sql(&format!("insert into log values ('{}', {n})", site.name));
                    }
                    if is_last {
                        return n;
                    }
                }
                unreachable!("the events end first")
            });
            // Dropped by a panic too.
            let ongoing = ongoing;
            events();
            drop(ongoing);
            application.join().expect("the application's writes never fail")
        });
        self.sync();
        let query = "select count(*), count(distinct n) from log where n > 0 group by site";
        assert_eq!(self.agreed_rows(query), vec![format!("{commits}|{commits}"); self.sites.len()]);
    }
}

#[track_caller]
fn form(cluster: &Cluster) {
    cluster.tell("heal");
    let voters: Vec<_> = cluster.nodes.iter().take(5).map(|node| node.name.clone()).collect();
    eventually("the voters", || cluster.nodes_that_are("voter"), |seen| *seen == voters);
    cluster.await_status("/has_quorum", true);
}

#[track_caller]
fn exchange(cluster: &Cluster, names: &[&str]) {
    let mark = -fastrand::i32(1..);
    for name in names {
        cluster.site(name).sql(&format!("insert into log values ('{name}', {mark})"));
    }
    for name in names {
        let query = format!("select site from log where n = {mark} order by site");
        let what = format!("rows of {names:?} at site {name}");
        eventually(&what, || cluster.site(name).rows(&query), |rows| rows == names);
    }
}
