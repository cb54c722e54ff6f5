//! A process that cleans up after a test, also after one that died.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

/// Runs its script when it is dropped, or when this process ends.
#[derive(Debug)]
pub struct Janitor(Child);

impl Janitor {
    /// `script` finds `arguments` as `$1` and so on.
    pub fn hire(script: &str, arguments: &[&dyn AsRef<OsStr>]) -> Janitor {
        Janitor::hire_in(Command::new("sh"), script, arguments)
    }

    pub(crate) fn hire_in(
        mut shell: Command,
        script: &str,
        arguments: &[&dyn AsRef<OsStr>],
    ) -> Janitor {
        shell.args(["-c", &format!("read -r _; {script}"), "janitor"]).args(arguments);
        // An interrupt from the terminal must not reach it.
        shell.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Janitor(shell.spawn().expect("sh starts"))
    }

    /// Ends it without running its script.
    pub fn dismiss(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        // Waiting closes its input first.
        self.0.wait().ok();
    }
}
