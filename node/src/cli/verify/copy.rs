//! `toklat copy`

use toklat_cluster_config::{ConfigFile, TablePattern};

use super::{Manner, check_sites, compare, follow};
use crate::cli::remote::with_client;
use crate::failure::Failure;
use crate::verify::api::{Ending, Task};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  toklat copy invoices invoice_lines --from east
  toklat copy prices --from east --to west --yes")]
pub struct Args {
    /// Names or globs
    #[arg(value_name = "TABLE", required = true)]
    tables: Vec<TablePattern>,
    /// The site that has the rows
    #[arg(long, value_name = "SITE")]
    from: String,
    /// The sites that get them [default: all others]
    #[arg(long, value_name = "SITE", num_args = 1..)]
    to: Vec<String>,
    #[command(flatten)]
    manner: Manner,
}

pub async fn run(
    Args { tables, from, to, manner }: Args,
    config: &ConfigFile,
) -> Result<(), Failure> {
    check_sites(config, &from, &to)?;
    let order = |replaces_rows| {
        manner.order(Task::Copy { from: from.clone(), replaces_rows }, tables.clone(), to.clone())
    };
    with_client(config, async |client| match follow(client, order(false)).await? {
        Ending::Report(report) => manner.conclude(&report),
        Ending::HoldsRows(filled) => {
            let lines = filled.iter().map(|(site, table)| format!("\n  {table} at site {site}"));
            manner.obtain_consent(&format!(
                "These tables hold rows already:{}\nRows that differ from those of site {from} are \
                 replaced, and rows that it lacks are deleted. Both are kept in the conflict log.",
                lines.collect::<String>()
            ))?;
            manner.conclude(&compare(client, order(true)).await?)
        }
    })
    .await
}
