//! Runs any number of seeds, and prints what they reached or the first that fails.

use std::process::ExitCode;

use clap::Parser;
use toklat_simulator::{Options, Sabotage, run};

/// Seeded runs of Toklat's replication logic against simulated databases.
#[derive(Parser)]
struct Arguments {
    /// How many seeds to run
    #[arg(long, default_value_t = 10_000)]
    seeds: u64,
    /// The first of them
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// Withhold one mechanism, which should make a seed fail
    #[arg(long)]
    sabotage: Option<Sabotage>,
    /// Print the scenario, each commit and each step of apply
    #[arg(long)]
    verbose: bool,
}

fn main() -> ExitCode {
    let Arguments { seeds, first, sabotage, verbose } = Arguments::parse();
    match run((first..=u64::MAX).take(seeds as usize), Options { sabotage, verbose }) {
        Ok(tally) => {
            println!("{tally}{seeds} seeds passed");
            ExitCode::SUCCESS
        }
        Err(failure) => {
            println!("{failure}");
            ExitCode::FAILURE
        }
    }
}
