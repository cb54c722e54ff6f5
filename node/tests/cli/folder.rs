//! A temporary folder to run commands in, and the processes started there.

use std::fs;
use std::net::UdpSocket;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rusqlite::Connection;
use serde_json::Value as Json;

pub const SCHEMA: &str = "create table items (id integer primary key, name text unique, note text)";

pub struct Folder(tempfile::TempDir);

pub struct Printed {
    pub out: String,
    pub err: String,
}

/// Killed when dropped.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Folder {
    pub fn empty() -> Folder {
        Folder(tempfile::tempdir().unwrap())
    }

    /// The sites `east` and `west` on the nodes `n1` and `n2`, without credentials.
    pub fn with_sites() -> Folder {
        let folder = Folder::empty();
        folder.run("init sqlite:east.db sqlite:west.db", 0);
        let sockets = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        let mut config = folder.read("cluster.toml").replace("\nhttp =", "\n# http =");
        for (socket, peer) in sockets.iter().zip(["127.0.0.1:7401", "127.0.0.1:7402"]) {
            config = config.replace(peer, &socket.local_addr().unwrap().to_string());
        }
        folder.write("cluster.toml", &config);
        for site in ["east", "west"] {
            folder.sql(site, &format!("pragma journal_mode = wal; {SCHEMA}"));
        }
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    pub fn mode(&self, name: &str) -> u32 {
        fs::metadata(self.path(name)).unwrap().permissions().mode() & 0o777
    }

    pub fn names_in(&self, dir: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(dir)).unwrap().map(|entry| entry.unwrap().file_name());
        let mut names: Vec<_> = entries.map(|name| name.into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// `line` is split at spaces. Temporary files go into this folder too.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_toklat"));
        command.args(line.split_whitespace()).current_dir(&self.0).stdin(Stdio::null());
        command.env_remove("TOKLAT_CONFIG").env("TMPDIR", self.0.path());
        command
    }

    #[track_caller]
    pub fn run(&self, line: &str, status: i32) -> Printed {
        let output = self.command(line).output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
        assert_eq!(output.status.code(), Some(status), "toklat {line}\n{out}\n{err}");
        Printed { out, err }
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Json {
        serde_json::from_str(&self.run(&format!("{line} --json"), 0).out).unwrap()
    }

    pub fn spawn(&self, line: &str) -> Process {
        Process(self.command(line).env("TOKLAT_LOG", "error").spawn().unwrap())
    }

    /// Returns both nodes once they replicate.
    pub fn start(&self) -> [Process; 2] {
        self.run("certs", 0);
        let nodes = ["node n1", "node n2"].map(|line| self.spawn(line));
        self.run("wait", 0);
        nodes
    }

    pub fn sql(&self, site: &str, sql: &str) {
        self.open(site).execute_batch(sql).unwrap();
    }

    /// The first column, which must hold text.
    pub fn query(&self, site: &str, sql: &str) -> Vec<String> {
        let database = self.open(site);
        let mut query = database.prepare(sql).unwrap();
        query.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
    }

    fn open(&self, site: &str) -> Connection {
        let database = Connection::open(self.path(&format!("{site}.db"))).unwrap();
        database.busy_timeout(Duration::from_secs(30)).unwrap();
        database
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
