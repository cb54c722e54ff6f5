//! From a site's entry in the configuration to its database and its catalog.

mod catalog;

use std::path::Path;
use std::sync::Arc;

use toklat_cluster_config::{Cluster, Location, SiteUrl};
use toklat_converge::Fault;
use toklat_postgres::PostgresSite;
use toklat_protocol::{Catalog, TableName};
use toklat_site::{Description, Finding, Severity, Site, SiteName, Survey};
use toklat_sqlite::SqliteSite;

/// Expands the URLs, but does not connect. `dir` is the folder of the configuration file.
pub fn open(
    cluster: &str,
    entry: &toklat_cluster_config::Site,
    dir: &Path,
) -> Result<Arc<dyn Site>, Fault> {
    let name = SiteName { cluster: cluster.to_owned(), site: entry.name.clone() };
    open_at(name, &entry.url, entry.capture_url.as_ref(), dir, None)
}

/// With an `epoch`, for the node that runs the site's roles under it.
pub fn open_at(
    name: SiteName,
    url: &SiteUrl,
    capture_url: Option<&SiteUrl>,
    dir: &Path,
    epoch: Option<u64>,
) -> Result<Arc<dyn Site>, Fault> {
    let resolve =
        |url: &SiteUrl| url.resolve(dir).map_err(|error| Fault::Stopped(error.to_string()));
    Ok(match (resolve(url)?, capture_url.map(resolve).transpose()?) {
        (Location::Sqlite(path), None) => Arc::new(SqliteSite::new(path, name)),
        (Location::Postgres(url), None) => {
            Arc::new(PostgresSite::new(&url, name)?.held_under(epoch))
        }
        (Location::Postgres(url), Some(Location::Postgres(standby))) => {
            Arc::new(PostgresSite::new(&url, name)?.reading_log_at(&standby)?.held_under(epoch))
        }
        _ => {
            return Err(Fault::Stopped("capture_url is only for PostgreSQL; remove it".to_owned()));
        }
    })
}

/// Says, given a table's ancestors and name, whether the cluster replicates it.
pub fn is_wanted(cluster: &Cluster) -> impl Fn(&[TableName]) -> bool {
    |names| catalog::settings(cluster, names).is_some()
}

/// Surveys a site and derives the catalog that it should have. The survey's findings include
/// those about the configuration's fit to the tables, and are sorted by severity.
pub async fn examine(site: &dyn Site, cluster: &Cluster) -> Result<(Survey, Catalog), Fault> {
    let mut survey = site.survey(&is_wanted(cluster)).await?;
    let catalog = catalog::derive(cluster, &survey.tables, &mut survey.findings);
    survey.findings.sort_by_key(|finding| finding.severity);
    Ok((survey, catalog))
}

/// Describes the tables that a site replicates.
pub async fn describe(site: &dyn Site, cluster: &Cluster) -> Result<Description, Fault> {
    let (_, catalog) = examine(site, cluster).await?;
    site.describe(&Vec::from_iter(catalog.tables.into_keys())).await
}

/// Fails with those of the findings that are blockers.
pub fn refuse(findings: &[Finding]) -> Result<(), Fault> {
    let blockers = findings.iter().filter(|finding| finding.severity == Severity::Blocker);
    let blockers: Vec<String> = blockers.map(Finding::to_string).collect();
    if blockers.is_empty() { Ok(()) } else { Err(Fault::Stopped(blockers.join("\n"))) }
}
