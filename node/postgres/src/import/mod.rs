//! Reads what a database has of PostgreSQL's built-in logical replication. Changes nothing.

mod conninfo;

use std::collections::BTreeSet;

use tokio_postgres::{Client, Row};
use toklat_converge::Fault;
use toklat_protocol::TableName;

use crate::connect::Connector;
use crate::{schema, sql};

pub struct BuiltIn {
    /// The same for one database, whichever URL leads to it.
    pub identity: String,
    pub tables: BTreeSet<TableName>,
    pub publications: Vec<Publication>,
    pub subscriptions: Vec<Subscription>,
    /// The slots of subscribers and other readers.
    pub slots: Vec<String>,
}

pub struct Publication {
    pub name: String,
    pub has_all_tables: bool,
    pub schemas: Vec<String>,
    /// Those that it names one by one.
    pub listed: Vec<Listed>,
    /// All that it covers now.
    pub tables: BTreeSet<TableName>,
    /// Those of insert, update, delete and truncate that it leaves out.
    pub omitted: Vec<String>,
    pub is_via_root: bool,
}

pub struct Listed {
    pub name: TableName,
    pub row_filter: Option<String>,
    pub has_column_list: bool,
}

pub struct Subscription {
    pub name: String,
    pub is_enabled: bool,
    pub publications: Vec<String>,
    pub slot: Option<String>,
    /// Some table's first copy has not finished.
    pub is_syncing: bool,
    /// The publisher's, with its password. `None` if this role may not read it, or it names no host.
    pub url: Option<String>,
}

const DATABASE: &str = "
    SELECT concat_ws(' ', system_identifier, pg_postmaster_start_time(), current_database()),
        current_setting('server_version_num')::int / 10000,
        has_column_privilege('pg_subscription', 'subconninfo', 'SELECT'),
        ARRAY(SELECT slot_name::text FROM pg_replication_slots
            WHERE database = current_database() AND NOT temporary AND slot_name !~ '^toklat_' ORDER BY 1)
    FROM pg_control_system()";

pub async fn read(url: &str) -> Result<BuiltIn, Fault> {
    let client = &Connector::parse(url)?.connect("import").await?;
    let row = sql::row(client, DATABASE).await?;
    Ok(BuiltIn {
        identity: row.get(0),
        tables: schema::relations(client)
            .await?
            .into_iter()
            .map(|relation| relation.name)
            .collect(),
        publications: publications(client, row.get(1)).await?,
        subscriptions: subscriptions(client, row.get(2)).await?,
        slots: row.get(3),
    })
}

/// From the second and third column.
fn table_name(row: &Row) -> TableName {
    TableName { schema: Some(row.get(1)).filter(|schema| schema != "public"), name: row.get(2) }
}

async fn publications(client: &Client, version: i32) -> Result<Vec<Publication>, Fault> {
    let (schemas, limits) = match version {
        15.. => (
            "ARRAY(SELECT nspname::text FROM pg_publication_namespace \
             JOIN pg_namespace n ON n.oid = pnnspid WHERE pnpubid = p.oid ORDER BY 1)",
            "pg_get_expr(prqual, prrelid), prattrs IS NOT NULL",
        ),
        _ => ("'{}'::text[]", "NULL::text, false"),
    };
    let query = format!(
        "SELECT pubname, puballtables, {schemas}, pubviaroot, array_remove(ARRAY[
            CASE WHEN NOT pubinsert THEN 'insert' END, CASE WHEN NOT pubupdate THEN 'update' END,
            CASE WHEN NOT pubdelete THEN 'delete' END, CASE WHEN NOT pubtruncate THEN 'truncate' END], NULL)
        FROM pg_publication p WHERE pubname <> 'toklat' ORDER BY 1"
    );
    let listed = format!(
        "SELECT pubname, nspname, relname, {limits} FROM pg_publication_rel
        JOIN pg_publication p ON p.oid = prpubid JOIN pg_class c ON c.oid = prrelid
        JOIN pg_namespace n ON n.oid = relnamespace ORDER BY 2, 3"
    );
    let covered = "SELECT pubname, schemaname, tablename FROM pg_publication_tables WHERE schemaname <> 'toklat'";
    let (listed, covered) = (sql::rows(client, &listed).await?, sql::rows(client, covered).await?);
    let publication = |row: Row| {
        let name: String = row.get(0);
        let is_its = |row: &&Row| row.get::<_, &str>(0) == name;
        let entry = |row: &Row| Listed {
            name: table_name(row),
            row_filter: row.get(3),
            has_column_list: row.get(4),
        };
        Publication {
            has_all_tables: row.get(1),
            schemas: row.get(2),
            listed: listed.iter().filter(is_its).map(entry).collect(),
            tables: covered.iter().filter(is_its).map(table_name).collect(),
            is_via_root: row.get(3),
            omitted: row.get(4),
            name,
        }
    };
    Ok(sql::rows(client, &query).await?.into_iter().map(publication).collect())
}

async fn subscriptions(
    client: &Client,
    may_read_conninfo: bool,
) -> Result<Vec<Subscription>, Fault> {
    let query = format!(
        "SELECT subname, subenabled, subpublications, subslotname, {},
            EXISTS (SELECT FROM pg_subscription_rel WHERE srsubid = s.oid AND srsubstate <> 'r')
        FROM pg_subscription s
        WHERE subdbid = (SELECT oid FROM pg_database WHERE datname = current_database()) ORDER BY 1",
        if may_read_conninfo { "subconninfo" } else { "NULL::text" }
    );
    let subscription = |row: Row| Subscription {
        name: row.get(0),
        is_enabled: row.get(1),
        publications: row.get(2),
        slot: row.get(3),
        url: row.get::<_, Option<&str>>(4).and_then(conninfo::url),
        is_syncing: row.get(5),
    };
    Ok(sql::rows(client, &query).await?.into_iter().map(subscription).collect())
}
