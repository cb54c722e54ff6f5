//! Runs the chaos tests for as long as asked, or measures failover.

use std::num::NonZeroUsize;

use clap::Parser;
use toklat_chaos_tests::chaos::{self, Fault, LineUp};

/// Seeded faults against real nodes and databases, on loopback.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    measurement: Option<Measurement>,
    /// The first seed
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 1)]
    seeds: usize,
    /// How many faults for each seed
    #[arg(long, default_value_t = 50)]
    faults: usize,
    /// [default: postgres for odd seeds, mixed for even ones]
    #[arg(long)]
    line_up: Option<LineUp>,
    /// Inject only these kinds of fault
    #[arg(long, value_name = "KINDS", value_delimiter = ',')]
    only: Option<Vec<Fault>>,
}

#[derive(clap::Subcommand)]
enum Measurement {
    /// Time how soon a site's changes flow again after a kill -9 of its node
    Failover {
        #[arg(long, default_value = "9")]
        kills: NonZeroUsize,
    },
}

fn main() {
    let Arguments { measurement, seed, seeds, faults, line_up, only } = Arguments::parse();
    if let Some(Measurement::Failover { kills }) = measurement {
        return println!("median of {kills}: {:.2?}", chaos::measure_failover(kills.get()));
    }
    for seed in (seed..=u64::MAX).take(seeds) {
        let by_seed = if seed % 2 == 1 { LineUp::Postgres } else { LineUp::Mixed };
        let kinds = only.as_deref().unwrap_or(Fault::all());
        chaos::run(seed, line_up.unwrap_or(by_seed), kinds, faults);
    }
}
