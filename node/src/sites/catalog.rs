//! The rules of each table, from the configuration and the table's own constraints.

use toklat_cluster_config::{Cluster, Resolve, TableSettings};
use toklat_converge::{TableSchema, derive_groups};
use toklat_protocol::{Catalog, ColumnGroup, Handler, OnDelete, Origin, TableName, TableRules};
use toklat_site::{Finding, Severity};

pub fn settings<'a>(
    cluster: &Cluster,
    names: impl IntoIterator<Item = &'a TableName>,
) -> Option<TableSettings> {
    let names: Vec<_> = names.into_iter().map(|n| (n.schema.as_deref(), n.name.as_str())).collect();
    cluster.table_settings(&names)
}

pub fn derive(cluster: &Cluster, tables: &[TableSchema], findings: &mut Vec<Finding>) -> Catalog {
    let mut catalog = Catalog::default();
    for table in tables {
        let names = table.ancestors.iter().chain([&table.name]);
        let settings = settings(cluster, names).unwrap_or_default();
        catalog.tables.insert(table.name.clone(), rules(table, settings, findings));
        if !table.generated.is_empty() {
            catalog.generated.insert(table.name.clone(), table.generated.clone());
        }
    }
    catalog
}

fn rules(table: &TableSchema, settings: TableSettings, findings: &mut Vec<Finding>) -> TableRules {
    let mut report = |severity, problem: String, fix: &str| {
        findings.push(Finding::of_table(severity, &table.name, problem, fix));
    };
    if table.key.is_empty() {
        let problem = "it has no key, so no conflict handler applies: inserts always converge, \
                       but updates or deletes of equal rows at several sites may not";
        report(Severity::Warning, problem.to_owned(), "add a primary key, unless it only grows");
    }
    let mut given: Vec<ColumnGroup> = Vec::new();
    for rule in settings.conflict {
        let is_free = |name: &String| given.iter().all(|group| !group.columns.contains(name));
        let names = table.columns.iter().map(|column| column.name.clone());
        let columns = rule.columns.unwrap_or_else(|| names.filter(is_free).collect());
        for problem in misfits(table, &columns, &rule.resolve) {
            report(Severity::Blocker, problem, "correct its `conflict` entry in the configuration");
        }
        given.push(ColumnGroup { columns, handler: handler(rule.resolve) });
    }
    let (groups, cut_constraints) = derive_groups(table, given);
    for columns in cut_constraints {
        let columns = columns.join(", ");
        let problem = format!(
            "a constraint ties ({columns}), but they are resolved apart, so a merged row can \
             break it and be parked"
        );
        report(Severity::Warning, problem, "list these columns in one `conflict` entry");
    }
    let on_delete = match settings.on_delete {
        toklat_cluster_config::OnDelete::Wins => OnDelete::Wins,
        toklat_cluster_config::OnDelete::Latest => OnDelete::Latest,
    };
    TableRules { key: table.key.clone(), groups, on_delete }
}

/// Why a rule cannot work on this table. Falling back to the default instead could lose money.
fn misfits(table: &TableSchema, columns: &[String], resolve: &Resolve) -> Vec<String> {
    let misfit = |name: &String| match table.columns.iter().find(|column| column.name == *name) {
        None if table.generated.contains(name) => {
            Some(format!("column \"{name}\" is generated, so it has no conflicts of its own"))
        }
        None => {
            let known: Vec<&str> = table.columns.iter().map(|column| &*column.name).collect();
            Some(format!("it has no column \"{name}\", only {}", known.join(", ")))
        }
        Some(_) if *resolve != Resolve::Delta => None,
        Some(_) if table.key.iter().any(|key| key.name == *name) => {
            Some(format!("`delta` cannot add up \"{name}\", which is part of the key"))
        }
        Some(column) if !column.is_numeric => {
            Some(format!("`delta` needs numbers, and column \"{name}\" holds none"))
        }
        Some(_) => None,
    };
    let stray = resolve.by().filter(|by| columns.iter().all(|name| name != by));
    let stray = stray.map(|by| format!("`by` names \"{by}\", which is not a column of its group"));
    columns.iter().filter_map(misfit).chain(stray).collect()
}

fn handler(resolve: Resolve) -> Handler {
    match resolve {
        Resolve::Latest => Handler::Latest,
        Resolve::Earliest => Handler::Earliest,
        Resolve::Maximum { by } => Handler::Maximum { by },
        Resolve::Minimum { by } => Handler::Minimum { by },
        Resolve::Delta => Handler::Delta,
        Resolve::Priority { by, order } => Handler::Priority { by, order },
        Resolve::Home { site } => Handler::Home { site: Origin::of_site(&site) },
    }
}
