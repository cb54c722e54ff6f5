//! `toklat config`

use std::path::Path;

use toklat_cluster_config::{ConfigFile, Difference, json_schema};

use super::confirm::Consent;
use super::output::{self, indented, say};
use super::remote::with_client;
use super::{block_on, load, placement};
use crate::admin::api::{Config, Request};
use crate::admin::client::Client;
use crate::failure::Failure;

#[derive(clap::Args)]
#[command(after_help = "\
The file seeds a new cluster. After that the cluster's own copy rules, and `apply` changes it.

Examples:
  toklat config diff
  toklat config apply
  toklat config show > cluster.new.toml")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print the cluster's configuration, without passwords
    Show {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Print what `apply` would change; exit 1 if there is anything
    Diff {
        /// Print one JSON array
        #[arg(long)]
        json: bool,
    },
    /// Make the file the cluster's configuration
    Apply {
        #[command(flatten)]
        consent: Consent,
    },
    /// Print a JSON Schema of the file, for editors
    Schema,
}

pub fn run(args: Args, path: &Path) -> Result<(), Failure> {
    match args.action {
        Action::Schema => {
            say!("{}", json_schema().trim_end());
            Ok(())
        }
        Action::Show { json } => against_cluster(path, async |_, current, _| {
            match json {
                true => output::json(&current),
                false => {
                    say!("# Version {}\n{}", current.version, current.cluster.to_toml().trim_end())
                }
            }
            Ok(())
        }),
        Action::Diff { json } => {
            against_cluster(path, async |_, current, file| diff(&current, file, json))
        }
        Action::Apply { consent } => against_cluster(path, async |client, current, file| {
            apply(client, &current, file, &consent).await
        }),
    }
}

fn against_cluster(
    path: &Path,
    work: impl AsyncFnOnce(&mut Client, Config, &ConfigFile) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let file = load(path)?;
    block_on(with_client(&file, async |client| {
        let current = client.call(&Request::Config).await?;
        work(client, current, &file).await
    }))
}

fn lines(differences: &[Difference]) -> Vec<String> {
    differences.iter().map(Difference::to_string).collect()
}

fn diff(current: &Config, file: &ConfigFile, json: bool) -> Result<(), Failure> {
    let lines = lines(&current.cluster.differences(&file.cluster));
    let (path, version) = (file.path.display(), current.version);
    if json {
        output::json(&lines);
    } else if lines.is_empty() {
        say!("{path} is the cluster's configuration, version {version}.");
    } else {
        say!("{}", lines.join("\n"));
    }
    match lines.is_empty() {
        true => Ok(()),
        false => Err(Failure::Failed(format!("{path} differs from version {version}"))),
    }
}

async fn apply(
    client: &mut Client,
    current: &Config,
    file: &ConfigFile,
    consent: &Consent,
) -> Result<(), Failure> {
    let differences = current.cluster.differences(&file.cluster);
    if differences.is_empty() {
        return diff(current, file, false);
    }
    current.cluster.check_change(&file.cluster).map_err(Failure::Usage)?;
    let changes = format!(
        "Changes to version {}:\n{}",
        current.version,
        indented(&lines(&differences).join("\n"))
    );
    if differences.iter().any(Difference::is_removal) {
        consent.obtain(&format!(
            "{changes}\nA removed node is refused from then on. Changes to a table that is no \
             longer listed are not replicated, so its rows come to differ between sites."
        ))?;
    } else {
        say!("{changes}");
    }
    // A node that leaves could not say how the change went.
    let stays = |name: &&String| current.cluster.node(name).is_some();
    let staying: Vec<String> =
        file.cluster.nodes.iter().map(|n| &n.name).filter(stays).cloned().collect();
    if !staying.is_empty() {
        client.restrict_to(&staying);
    }
    let cluster = Box::new(file.cluster.without_secrets());
    let settling =
        client.call(&Request::ApplyConfig { based_on: current.version, cluster }).await?;
    placement::show(
        &settling,
        &format!("The configuration is now version {}.", current.version + 1),
    )
}
