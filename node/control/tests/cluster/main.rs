//! Whole clusters in one process, through the public API.

mod commands;
mod failures;
mod forming;
mod lab;

const THREE: &[&str] = &["n1", "n2", "n3"];

/// Runs the scenarios side by side: they mostly wait for timers.
macro_rules! scenarios {
    ($($scenario:ident),* $(,)?) => {
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn scenarios() {
            let mut failed = Vec::new();
            for (name, task) in [$((stringify!($scenario), tokio::spawn($scenario()))),*] {
                failed.extend(task.await.is_err().then_some(name));
            }
            assert!(failed.is_empty(), "{failed:?}");
        }
    };
}
use scenarios;
