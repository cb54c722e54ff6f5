//! The JSON Schema of the file, with which editors complete and check it.

use serde_json::{Value, json};

use crate::cluster::MAX_NAME_CHARS;
use crate::parse::{DEFAULT_MEMORY_BUDGET, DEFAULT_TRAIL_LIMIT};
use crate::quantity::{BYTES, MILLISECONDS};

pub fn json_schema() -> String {
    let mut schema = top();
    schema["$schema"] = json!("http://json-schema.org/draft-07/schema#");
    schema["title"] = json!("Toklat cluster.toml");
    format!("{schema:#}")
}

fn top() -> Value {
    let keys = json!({
        "name": name("The cluster's name"),
        "trail_copies": {
            "description": "How many nodes hold a change before its database may forget it",
            "type": "integer",
            "minimum": 1,
        },
        "trail_retention": {
            "description": "Trails are kept at least this long, as in 36h",
            "type": "string",
            "pattern": MILLISECONDS.pattern(),
        },
        "trail_limit": {
            "description": "The most that one node's trails may take",
            "type": "string",
            "pattern": BYTES.pattern(),
            "default": BYTES.format(DEFAULT_TRAIL_LIMIT),
        },
        "memory_budget": {
            "description": "What each node's apply may hold in memory before it spills to disk",
            "type": "string",
            "pattern": BYTES.pattern(),
            "default": BYTES.format(DEFAULT_MEMORY_BUDGET),
        },
        "verify_every": {
            "description": "How often the cluster compares its sites by itself, as in 24h",
            "type": "string",
            "pattern": MILLISECONDS.pattern(),
        },
        "verify_rate": {
            "description": "The most rows a second that a scheduled comparison reads at each site",
            "type": "integer",
            "minimum": 1,
        },
        "protection": choice("Whether a commit waits for other sites", &["performance"]),
        "node": { "description": "Toklat processes", "type": "array", "minItems": 1, "items": node() },
        "site": { "description": "Databases", "type": "array", "minItems": 1, "items": site() },
        "table": {
            "description": "What is replicated. Later entries refine earlier ones",
            "type": "array",
            "minItems": 1,
            "items": table(),
        },
    });
    object(&["name", "node", "site", "table"], keys)
}

fn node() -> Value {
    let keys = json!({
        "name": name("The name given to `toklat node NAME`"),
        "peer": text("host:port at which other nodes reach it"),
        "listen": text("host:port to bind, if that is not `peer`"),
        "http": text("host:port for metrics and health checks"),
        "data_dir": text("The folder for the node's own state; data/NAME by default"),
        "links": set("The only nodes that it talks to", json!("string")),
    });
    object(&["name", "peer"], keys)
}

fn site() -> Value {
    let keys = json!({
        "name": name("The site's name"),
        "url": text("postgres://USER@HOST/DATABASE or sqlite:FILE; ${VAR} is expanded"),
        "node": name("The node that runs its capture and apply"),
        "capture_on": set("Nodes to prefer to `node`, best first. Not for SQLite", json!("string")),
        "capture_url": text("A physical standby to read the log from. Not for SQLite"),
        "copy_from": name("The site to take schema and rows from, when this one is added"),
        "replace_rows": set("Tables whose rows the copy may throw away", json!("string")),
        "role": choice("Whether applications write to it", &["writable"]),
    });
    object(&["name", "url", "node"], keys)
}

fn table() -> Value {
    let keys = json!({
        "name": text("TABLE or SCHEMA.TABLE, with * and ? as wildcards"),
        "exclude": { "description": "Leaves the tables out, or brings them back", "type": "boolean" },
        "conflict": { "description": "Conflict rules", "type": "array", "items": rule() },
        "on_delete": choice("When a delete meets an update", &["wins", "latest"]),
        "on_unique": choice("When two rows take one unique value", &["error"]),
    });
    object(&["name"], keys)
}

fn rule() -> Value {
    let handlers: Vec<_> = crate::parse::tables::handler_names().collect();
    let keys = json!({
        "columns": set("The columns that are resolved together; all by default", json!("string")),
        "resolve": choice("The handler", &handlers),
        "by": text("The column whose value decides"),
        "order": set("Values of `by`, highest priority first", json!(["string", "integer"])),
        "site": name("The home site"),
    });
    object(&[], keys)
}

fn object(required: &[&str], keys: Value) -> Value {
    json!({ "type": "object", "additionalProperties": false, "required": required, "properties": keys })
}

fn name(description: &str) -> Value {
    let pattern = "^[A-Za-z0-9][A-Za-z0-9_-]*$";
    json!({ "description": description, "type": "string", "pattern": pattern, "maxLength": MAX_NAME_CHARS })
}

fn text(description: &str) -> Value {
    json!({ "description": description, "type": "string", "minLength": 1 })
}

fn choice(description: &str, words: &[&str]) -> Value {
    json!({ "description": description, "enum": words })
}

fn set(description: &str, kind: Value) -> Value {
    json!({ "description": description, "type": "array", "uniqueItems": true, "items": { "type": kind } })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::parse::{TOP, members, tables};

    #[test]
    fn the_schema_has_exactly_the_parsers_keys() {
        let schema: Value = serde_json::from_str(&json_schema()).unwrap();
        for (path, keys) in [
            ("", TOP),
            ("/properties/node/items", members::NODE),
            ("/properties/site/items", members::SITE),
            ("/properties/table/items", tables::TABLE),
            ("/properties/table/items/properties/conflict/items", tables::RULE),
        ] {
            let described = schema.pointer(path).unwrap()["properties"].as_object().unwrap();
            let described: BTreeSet<_> = described.keys().map(String::as_str).collect();
            assert_eq!(described, keys.known.iter().copied().collect(), "{}", keys.place);
        }
    }
}
