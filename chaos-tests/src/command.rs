//! Finding the `toklat` binary, and running a command to its end.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value as Json;

/// `toklat`, for the cluster.toml in `folder`. It is `$TOKLAT`, or else what cargo last built in
/// this executable's profile.
pub fn toklat(folder: &Path) -> Command {
    let mut command = Command::new(binary());
    command.env("TOKLAT_CONFIG", folder.join("cluster.toml")).stdin(Stdio::null());
    command
}

fn binary() -> PathBuf {
    if let Some(path) = std::env::var_os("TOKLAT") {
        return path.into();
    }
    let executable = std::env::current_exe().expect("a process knows its executable");
    // A binary lies in the profile's folder, and a test one level below.
    let mut candidates = executable.ancestors().skip(1).take(2).map(|dir| dir.join("toklat"));
    candidates
        .find(|path| path.is_file())
        .expect("toklat is not built: run `cargo build -p toklat`, or set TOKLAT to its path")
}

/// How a command ended.
#[derive(Debug)]
pub struct Outcome {
    pub command: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Outcome {
        let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Outcome {
            command: format!("{command:?}"),
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Outcome {
        assert_eq!(self.code, Some(code), "{}\n{}{}", self.command, self.stdout, self.stderr);
        self
    }

    /// On either stream.
    pub fn mentions(&self, text: &str) -> bool {
        self.stdout.contains(text) || self.stderr.contains(text)
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Outcome {
        let Outcome { command, stdout, stderr, .. } = &self;
        assert!(self.mentions(text), "{command} does not say {text:?}:\n{stdout}{stderr}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Json {
        match serde_json::from_str(&self.stdout) {
            Ok(json) => json,
            Err(error) => panic!("{error} in the output of {self:#?}"),
        }
    }
}
