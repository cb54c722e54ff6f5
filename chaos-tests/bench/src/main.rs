//! The benchmark's command line.

mod built_in;
mod counting_proxy;
mod database;
mod machine;
mod pgbench;
mod plan;
mod rig;
mod scenarios;
mod table;

use std::num::NonZeroUsize;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Instant;
use std::{env, panic};

use clap::{Parser, ValueEnum};

use crate::plan::Plan;
use crate::rig::Replicator;
use crate::scenarios::Scenario;

const DEFAULT_BINARY: &str = "target/release/toklat";
const CANNOT_START: u8 = 2;

/// Measures Toklat beside PostgreSQL's built-in logical replication, on loopback.
///
/// $TOKLAT names the binary (default: target/release/toklat), and $PG_BIN the folder of
/// PostgreSQL's programs. The exit status is 1 if a run fails or leaves sites with different rows.
#[derive(Parser)]
struct Arguments {
    /// [default: all]
    #[arg(value_name = "SCENARIO")]
    scenarios: Vec<Scenario>,
    /// Multiplies every row count and duration
    #[arg(long, value_name = "F", default_value_t = 1.0, value_parser = parse_scale)]
    scale: f64,
    /// How often to repeat each run. Several rounds are interleaved, and end in medians
    #[arg(long, value_name = "N", default_value = "1")]
    rounds: NonZeroUsize,
}

fn parse_scale(text: &str) -> Result<f64, &'static str> {
    let scale = text.parse().ok().filter(|scale| (0.001..=10.0).contains(scale));
    scale.ok_or("give a number from 0.001 to 10")
}

fn main() -> ExitCode {
    let Arguments { mut scenarios, scale, rounds } = Arguments::parse();
    let Some(binary) = env::var_os("TOKLAT") else { return start_again_with_default_binary() };
    let binary = Path::new(&binary);
    if !binary.is_file() {
        eprintln!(
            "There is no binary at {}: run `cargo build --release -p toklat`, \
             or set TOKLAT to its path.",
            binary.display()
        );
        return CANNOT_START.into();
    }

    let postgres = toklat_servers::Postgres::start().major_version();
    println!("{}", machine::describe());
    println!("PostgreSQL {postgres} with fsync on; SQLite {}", rusqlite::version());
    println!("{}; scale {scale}; rounds: {rounds}", binary.display());
    let mut replicators = vec![Replicator::Toklat];
    if postgres >= built_in::OLDEST_VERSION {
        replicators.insert(0, Replicator::BuiltIn);
    } else {
        let oldest = built_in::OLDEST_VERSION;
        println!("Built-in replication is left out: set PG_BIN to PostgreSQL {oldest} or later.");
    }
    let plan = Plan { scale, rounds: rounds.get(), replicators };

    if scenarios.is_empty() {
        scenarios = Scenario::value_variants().to_vec();
    }
    let failures = scenarios.into_iter().filter(|&scenario| !succeeds(scenario, &plan)).count();
    if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// The harness reads $TOKLAT, and safe code cannot change its own environment.
fn start_again_with_default_binary() -> ExitCode {
    let mut this = Command::new(env::current_exe().expect("a process knows its executable"));
    let error = this.args(env::args_os().skip(1)).env("TOKLAT", DEFAULT_BINARY).exec();
    eprintln!("The benchmark cannot start itself ({error}): set TOKLAT to the binary's path.");
    CANNOT_START.into()
}

/// Whatever goes wrong in a scenario panics with the cause, and the next one still runs.
fn succeeds(scenario: Scenario, plan: &Plan) -> bool {
    let name = scenario.to_possible_value().expect("no scenario is hidden");
    println!("\n== {} ==", name.get_name());
    let start = Instant::now();
    let is_ok = panic::catch_unwind(|| scenario.run(plan)).is_ok();
    let verdict = if is_ok { "The sites held the same rows" } else { "FAILED" };
    println!("{verdict} ({:.0?} with set-up).", start.elapsed());
    is_ok
}
