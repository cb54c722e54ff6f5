//! Column types: what lies under a domain, and when two values are one key.

use std::collections::HashMap;

use tokio_postgres::Client;
use tokio_postgres::types::Type;
use toklat_converge::Fault;
use toklat_protocol::Equality;

use crate::sql;

/// A type that is no domain.
#[derive(Debug, Clone)]
pub(crate) struct BaseType {
    pub oid: u32,
    /// Without a length, so that a cast to it cuts nothing off.
    pub sql: String,
    /// Takes any text as it is.
    pub is_string: bool,
}

#[derive(Debug)]
struct Entry {
    base: BaseType,
    name: String,
    /// For a domain: the type under it, and that type's modifier.
    under: Option<(u32, i32)>,
    /// The types of an array's elements, a range's bounds or a composite's fields.
    parts: Vec<u32>,
}

pub(super) struct Types(HashMap<u32, Entry>);

const TYPES: &str = "
    WITH RECURSIVE used (oid, whole) AS (
        SELECT unnest($1), 0::oid
        UNION
        SELECT part, used.oid FROM used, LATERAL (
            SELECT unnest(ARRAY[typbasetype, CASE WHEN typlen = -1 THEN typelem END]
                || ARRAY(SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid))
                || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0))
            FROM pg_type t WHERE t.oid = used.oid) parts (part)
        WHERE part <> 0)
    SELECT t.oid, coalesce(format_type(t.oid, -1), ''), typname, typcategory = 'S', typbasetype,
        typtypmod, wholes
    FROM (SELECT oid, array_agg(whole) AS wholes FROM used GROUP BY oid) u JOIN pg_type t USING (oid)";

impl Types {
    /// Reads these types and all that they are made of.
    pub async fn read(client: &Client, oids: &[u32]) -> Result<Types, Fault> {
        let rows = sql::rows_for(client, TYPES, oids).await?;
        let mut types = HashMap::new();
        for row in &rows {
            let base = BaseType { oid: row.get(0), sql: row.get(1), is_string: row.get(3) };
            let under = Some((row.get(4), row.get(5))).filter(|(oid, _)| *oid != 0);
            types.insert(base.oid, Entry { base, name: row.get(2), under, parts: Vec::new() });
        }
        for row in &rows {
            for whole in row.get::<_, Vec<u32>>(6) {
                types.entry(whole).and_modify(|whole| whole.parts.push(row.get(0)));
            }
        }
        Ok(Types(types))
    }

    /// Looks through domains. Also returns the modifier that then applies.
    pub fn base(&self, oid: u32, modifier: i32) -> (&BaseType, i32) {
        match &self.0[&oid] {
            Entry { under: Some((under, modifier)), .. } => self.base(*under, *modifier),
            entry => (&entry.base, modifier),
        }
    }

    /// `None` if equal values can be spelled differently in a way that [`Equality`] cannot say.
    pub fn equality(&self, oid: u32) -> Option<Equality> {
        let entry = &self.0[&self.base(oid, -1).0.oid];
        match Type::from_oid(entry.base.oid) {
            Some(Type::BPCHAR) => Some(Equality::IgnoreTrailingSpaces),
            Some(Type::NUMERIC | Type::FLOAT4 | Type::FLOAT8) => Some(Equality::Exact),
            None if entry.name == "citext" => Some(Equality::IgnoreCase),
            _ => self.has_one_spelling(oid).then_some(Equality::Exact),
        }
    }

    fn has_one_spelling(&self, oid: u32) -> bool {
        const LOOSE: [Type; 6] =
            [Type::BPCHAR, Type::NUMERIC, Type::FLOAT4, Type::FLOAT8, Type::INTERVAL, Type::JSONB];
        let entry = &self.0[&oid];
        entry.name != "citext"
            && !LOOSE.iter().any(|loose| loose.oid() == oid)
            && entry.parts.iter().all(|part| self.has_one_spelling(*part))
    }
}
