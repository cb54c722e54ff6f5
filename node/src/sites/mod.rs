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

/// Expands the URL, but does not connect. `dir` is the folder of the configuration file.
pub fn open(name: SiteName, url: &SiteUrl, dir: &Path) -> Result<Arc<dyn Site>, Fault> {
    open_as_holder(name, url, dir, None)
}

/// With an `epoch`, for the node that runs the site's roles under it.
pub fn open_as_holder(
    name: SiteName,
    url: &SiteUrl,
    dir: &Path,
    epoch: Option<u64>,
) -> Result<Arc<dyn Site>, Fault> {
    Ok(match url.resolve(dir).map_err(|error| Fault::Stopped(error.to_string()))? {
        Location::Postgres(url) => Arc::new(PostgresSite::new(&url, name)?.held_under(epoch)),
        Location::Sqlite(path) => Arc::new(SqliteSite::new(path, name)),
    })
}

/// Surveys a site and derives the catalog that it should have. The survey's findings include
/// those about the configuration's fit to the tables, and are sorted by severity.
pub async fn examine(site: &dyn Site, cluster: &Cluster) -> Result<(Survey, Catalog), Fault> {
    let is_wanted = |names: &[TableName]| catalog::settings(cluster, names).is_some();
    let mut survey = site.survey(&is_wanted).await?;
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
