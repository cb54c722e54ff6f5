//! Finds what a database can replicate, and what stands in the way.

mod availability;
mod grants;
mod server;
mod tables;

use tokio_postgres::Client;
use toklat_converge::Fault;
use toklat_site::{Finding, Severity, SiteName, Survey, TableFilter};

use crate::connect::Connector;
use crate::setup::{Server, seal};
use crate::{schema, sql};
pub(crate) use grants::grants;
pub(crate) use tables::sift;

const OLDEST_VERSION: i32 = 14;

pub(crate) async fn survey(
    connector: &Connector,
    name: &SiteName,
    is_wanted: TableFilter<'_>,
) -> Result<Survey, Fault> {
    let client = &connector.connect("survey").await?;
    let query = "SELECT split_part(current_setting('server_version'), ' ', 1), \
         current_setting('server_version_num')::int / 10000";
    let row = sql::row(client, query).await?;
    let product = format!("PostgreSQL {}", row.get::<_, &str>(0));
    if row.get::<_, i32>(1) < OLDEST_VERSION {
        let fix = format!("upgrade to PostgreSQL {OLDEST_VERSION} or later");
        let finding = Finding::of_site(Severity::Blocker, format!("{product} is too old"), fix);
        return Ok(Survey { server: product, findings: vec![finding], ..Survey::default() });
    }
    let server = Server::read(client).await?;
    let mut findings = server::findings(connector, client, &server, name).await?;
    // A holder surveys every few seconds, and once it captures, capture tells it all of this.
    if server.rival(name).is_none() && (connector.epoch.is_none() || !server.has_started()) {
        findings.extend(availability::findings(connector, client, &server, name).await?);
    }
    match server.rival(name) {
        Some(rival) => findings.push(rival),
        None if server.installation.is_some() => {
            let breach = seal::audit(client).await?;
            findings.extend(breach.map(|breach| Finding::of_gap(&breach.gap, &name.site)));
            findings.extend(gaps(client).await?);
        }
        None => {}
    }
    let tables = sql::in_snapshot(client, async {
        let mut relations = schema::relations(client).await?;
        relations.retain(|relation| relation.is_candidate && is_wanted(&relation.lineage_names()));
        let (tables, left_out) = sift(client, server.version, relations).await?;
        findings.extend(left_out);
        findings.extend(tables::warnings(client, &tables).await?);
        Ok(tables)
    })
    .await?;
    findings.sort_by_key(|finding| finding.severity);
    let tables = schema::schemas(client, &tables).await?;
    Ok(Survey { server: product, is_set_up: server.installation.is_some(), tables, findings })
}

async fn gaps(client: &Client) -> Result<Vec<Finding>, Fault> {
    let query =
        "SELECT table_name, date_trunc('second', found_at)::text FROM toklat.gaps ORDER BY 1";
    let finding = |row: tokio_postgres::Row| Finding {
        severity: Severity::Gap,
        table: Some(row.get(0)),
        problem: format!(
            "it already held rows when its capture began at {}, and those were not sent",
            row.get::<_, &str>(1)
        ),
        fix: Finding::COMPARE_OR_COPY.to_owned(),
    };
    Ok(sql::rows(client, query).await?.into_iter().map(finding).collect())
}
