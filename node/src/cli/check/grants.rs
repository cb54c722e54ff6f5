//! `toklat check --grants`

use futures_util::future::join_all;
use toklat_cluster_config::{ConfigFile, Site};
use toklat_protocol::TableName;

use super::lineages;
use crate::cli::output::{self, escaped, say};
use crate::cli::unless_any;
use crate::failure::Failure;
use crate::sites;

pub async fn print(config: &ConfigFile, chosen: &[Site]) -> Result<(), Failure> {
    let (cluster, is_wanted) = (&config.cluster, sites::is_wanted(&config.cluster));
    let open = |site| sites::open(&cluster.name, site, &config.dir);
    let all = join_all(cluster.sites.iter().map(async |site| lineages(&*open(site)?).await)).await;
    let mut problems = Vec::new();
    let mut tables: Vec<TableName> = Vec::new();
    for (site, found) in cluster.sites.iter().zip(all) {
        let is_needed =
            |other: &Site| other.name == site.name || other.copy_from.as_ref() == Some(&site.name);
        match found {
            Ok(found) => tables.extend(found.into_iter().filter(|names| is_wanted(names)).flatten()),
            Err(fault) if chosen.iter().any(is_needed) => problems.push(format!(
                "site {}: {fault}\nIts role must be able to log in first: CREATE ROLE name LOGIN PASSWORD '...'",
                site.name
            )),
            Err(_) => {}
        }
    }
    unless_any(problems)?;
    for site in chosen {
        let grants = async { open(site)?.grants(&is_wanted, &tables).await }.await;
        let grants =
            grants.map_err(|fault| Failure::Failed(format!("site {}: {fault}", site.name)))?;
        if grants.is_empty() {
            say!("-- Site {} needs no further grant.", site.name);
        } else {
            say!(
                "-- Site {}: run as a superuser in the database of {}",
                site.name,
                escaped(&site.url.to_string())
            );
            say!("BEGIN;\n{}\nCOMMIT;", output::statements(&grants));
        }
    }
    Ok(())
}
