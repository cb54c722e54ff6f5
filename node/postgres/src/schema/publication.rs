//! Other people's publications, which limit the replica identity that a table may have.

use std::collections::HashSet;

use tokio_postgres::Client;
use toklat_converge::Fault;

use super::Relation;
use crate::sql;

/// One that publishes updates or deletes.
#[derive(Debug)]
pub(crate) struct Publication {
    /// Quoted.
    pub name: String,
    /// Whether it rules out a FULL identity on a table with generated columns.
    pub omits_generated: bool,
    has_all_tables: bool,
    schemas: HashSet<u32>,
    tables: HashSet<u32>,
    with_column_list: HashSet<u32>,
    with_row_filter: HashSet<u32>,
}

impl Publication {
    pub fn covers(&self, relation: &Relation) -> bool {
        let mut schemas = relation.lineage.iter().map(|member| member.schema_oid);
        self.has_all_tables
            || names(&self.tables, relation)
            || schemas.any(|schema| self.schemas.contains(&schema))
    }

    pub fn lists_columns_of(&self, relation: &Relation) -> bool {
        names(&self.with_column_list, relation)
    }

    pub fn filters_rows_of(&self, relation: &Relation) -> bool {
        names(&self.with_row_filter, relation)
    }
}

fn names(tables: &HashSet<u32>, relation: &Relation) -> bool {
    relation.lineage.iter().any(|member| tables.contains(&member.oid))
}

pub(crate) async fn other_publications(
    client: &Client,
    version: i32,
) -> Result<Vec<Publication>, Fault> {
    let tables = |condition: &str| {
        format!("ARRAY(SELECT prrelid FROM pg_publication_rel WHERE prpubid = p.oid {condition})")
    };
    let since_15 = match version {
        15.. => format!(
            "ARRAY(SELECT pnnspid FROM pg_publication_namespace WHERE pnpubid = p.oid), {}, {}",
            tables("AND prattrs IS NOT NULL"),
            tables("AND prqual IS NOT NULL")
        ),
        _ => "'{}'::oid[], '{}'::oid[], '{}'::oid[]".to_owned(),
    };
    let omits_generated = if version >= 18 { "pubgencols <> 's'" } else { "false" };
    let query = format!(
        "SELECT quote_ident(pubname), {omits_generated}, puballtables, {}, {since_15} \
         FROM pg_publication p WHERE pubname <> 'toklat' AND (pubupdate OR pubdelete) ORDER BY 1",
        tables("")
    );
    let publication = |row: tokio_postgres::Row| {
        let set = |index: usize| row.get::<_, Vec<u32>>(index).into_iter().collect();
        Publication {
            name: row.get(0),
            omits_generated: row.get(1),
            has_all_tables: row.get(2),
            tables: set(3),
            schemas: set(4),
            with_column_list: set(5),
            with_row_filter: set(6),
        }
    };
    Ok(sql::rows(client, &query).await?.into_iter().map(publication).collect())
}
