//! Gives a table the FULL replica identity, and later the one that it had.

use std::collections::HashMap;

use tokio_postgres::Client;
use toklat_converge::Fault;

use super::step::Step;
use crate::schema::{self, Publication, Relation};
use crate::sql;

pub(super) fn make_full(relation: &Relation) -> [String; 2] {
    let table = relation.sql();
    [
        format!(
            "INSERT INTO toklat.identities SELECT oid, relreplident, (SELECT i.relname \
             FROM pg_index, pg_class i WHERE indrelid = c.oid AND indisreplident \
             AND i.oid = indexrelid) FROM pg_class c WHERE oid = {}::regclass \
             ON CONFLICT (relation) DO UPDATE \
             SET identity = excluded.identity, index_name = excluded.index_name",
            sql::literal(&table)
        ),
        format!("ALTER TABLE ONLY {table} REPLICA IDENTITY FULL"),
    ]
}

/// The index is NULL unless it can still be an identity.
const FORMER: &str = "
    SELECT relation::oid, identity = 'n', (SELECT i.relname FROM pg_index, pg_class i
            WHERE indrelid = relation AND i.oid = indexrelid AND i.relname = index_name
            AND indisunique AND indimmediate AND indisvalid AND indpred IS NULL
            AND indexprs IS NULL AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = relation
                AND attnum = ANY (indkey[0:indnkeyatts - 1]) AND NOT attnotnull)),
        EXISTS (SELECT FROM pg_index WHERE indrelid = relation AND indisprimary AND indimmediate)
    FROM toklat.identities ORDER BY 1";

struct Former {
    is_nothing: bool,
    index: Option<String>,
    has_primary_key: bool,
}

impl Former {
    /// `None` if another publication has come to need FULL: without it, updates would fail.
    fn clause(&self, relation: &Relation, publications: &[Publication]) -> Option<String> {
        let (clause, names_rows) = match &self.index {
            Some(index) => (format!("USING INDEX {}", sql::quote(index)), true),
            None if self.is_nothing => ("NOTHING".to_owned(), false),
            None => ("DEFAULT".to_owned(), self.has_primary_key),
        };
        let needs_full = |publication: &Publication| {
            publication.covers(relation) && (!names_rows || publication.filters_rows_of(relation))
        };
        (!publications.iter().any(needs_full)).then_some(clause)
    }
}

/// The steps that restore all tables but those that `is_kept`. They must run after those tables
/// have left Toklat's publication.
pub(super) async fn restore(
    client: &Client,
    version: i32,
    relations: &[Relation],
    is_kept: impl Fn(&Relation) -> bool,
) -> Result<Vec<Step>, Fault> {
    let by_oid: HashMap<u32, &Relation> = relations.iter().map(|r| (r.oid, r)).collect();
    let mut rows = sql::rows(client, FORMER).await?;
    rows.retain(|row| !by_oid.get(&row.get(0)).is_some_and(|relation| is_kept(relation)));
    if rows.is_empty() {
        return Ok(Vec::new());
    }
    let publications = schema::other_publications(client, version).await?;
    let step = |row: &tokio_postgres::Row| {
        let oid: u32 = row.get(0);
        let former =
            Former { is_nothing: row.get(1), index: row.get(2), has_primary_key: row.get(3) };
        let forget = format!("DELETE FROM toklat.identities WHERE relation::oid = {oid}");
        if let Some(relation) = by_oid.get(&oid).filter(|relation| relation.has_full_identity)
            && let Some(clause) = former.clause(relation, &publications)
        {
            let alter = format!("ALTER TABLE ONLY {} REPLICA IDENTITY {clause}", relation.sql());
            return Step::on_table(relation, [alter, forget]);
        }
        Step::new([forget])
    };
    Ok(rows.iter().map(step).collect())
}
