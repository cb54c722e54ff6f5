//! Brings a file's triggers in line with a catalog, and takes everything out again.

use std::collections::{BTreeMap, HashSet};

use toklat_converge::Fault;
use toklat_protocol::{Catalog, Origin, Stored, TableRules};
use toklat_site::Removal;

use crate::changes::{self, CATALOG};
use crate::database::{Connection, Database, PATIENCE};
use crate::failure::{Failure, Result};
use crate::layout::{self, StoredShape, numbered};
use crate::schema::{Object, Schema};
use crate::seal;
use crate::sql::{self, literal, quoted};
use crate::table::Table;
use crate::triggers::{Triggers, shape_of};

/// Without a `catalog`, only the tables of the site's newest one are seen to.
pub(crate) fn plan(
    database: &Database,
    connection: &Connection,
    catalog: Option<&Catalog>,
) -> Result<Vec<String>> {
    connection.read(|connection| statements(database, connection, catalog))
}

/// One transaction, so no write falls between the old triggers and the new.
pub(crate) fn prepare(
    database: &Database,
    connection: &Connection,
    catalog: Option<&Catalog>,
) -> Result<()> {
    match plan(database, connection, catalog) {
        Err(Failure(Fault::Gap(_))) => seal::enforce(connection)?,
        Ok(statements) if statements.is_empty() => return Ok(()),
        statements => drop(statements?),
    }
    connection.write(PATIENCE, |c| run_all(c, &statements(database, c, catalog)?))?;
    database.news.notify_one();
    Ok(())
}

/// Starts the log again, with new triggers, in one transaction.
pub(crate) fn renew(
    database: &Database,
    connection: &Connection,
    origin: Origin,
    catalog: &Catalog,
) -> Result<()> {
    let life = origin.0.cast_signed();
    connection.write(PATIENCE, |c| {
        let is_first = layout::identity(database, c)?.is_none();
        let is_due = is_first || c.number("SELECT life IS NOT ?1 FROM _toklat_site", [life])? > 0;
        if is_due && !is_first {
            run_all(c, &reset(c)?)?;
        }
        run_all(c, &statements(database, c, Some(catalog))?)?;
        if is_due {
            c.run("DELETE FROM _toklat_gaps", [])?;
            c.run("UPDATE _toklat_site SET life = ?1", [life])?;
        }
        Ok(())
    })
}

fn reset(connection: &Connection) -> Result<Vec<String>> {
    let objects = Object::all(connection)?;
    let triggers = objects.iter().filter(|o| o.is_ours() && o.kind == "trigger").map(dropping);
    let others = [
        seal::FORGET,
        "DELETE FROM _toklat_changes",
        "DELETE FROM sqlite_sequence WHERE name = '_toklat_changes'",
        "UPDATE _toklat_site SET identity = random(), gap = NULL",
        &changes::signal(CATALOG, "(SELECT max(number) FROM _toklat_catalogs)"),
    ];
    Ok(triggers.chain(others.map(str::to_owned)).collect())
}

fn run_all(connection: &Connection, statements: &[String]) -> Result<()> {
    Ok(statements.iter().try_for_each(|statement| connection.execute_batch(statement))?)
}

/// Call it inside a transaction.
pub(crate) fn statements(
    database: &Database,
    connection: &Connection,
    given: Option<&Catalog>,
) -> Result<Vec<String>> {
    let is_first = layout::identity(database, connection)?.is_none();
    if !is_first && let Some(gap) = seal::audit(connection)? {
        return Err(Failure(Fault::Gap(gap)));
    }
    let schema = database.schema(connection)?;
    let ((number, newest), shapes) = match is_first {
        true => Default::default(),
        false => (layout::catalog(connection, i64::MAX)?, StoredShape::all(connection)?),
    };
    let catalog = given.unwrap_or(&newest);
    let tables = tables_of(catalog, &schema);
    for table in &tables {
        check_rules(table, &catalog.tables[&table.describe().name])?;
    }
    let mut plan = Plan { connection, schema: &schema, shapes, is_first, statements: Vec::new() };
    plan.make_room(database, &tables)?;
    if is_first || *catalog != newest {
        let (number, bytes) = (number + 1, hex::encode(catalog.to_bytes()));
        plan.statements.push(format!("INSERT INTO _toklat_catalogs VALUES ({number}, x'{bytes}')"));
        plan.statements.push(changes::signal(CATALOG, &number.to_string()));
    }
    if given.is_some() {
        let captured: HashSet<String> =
            tables.iter().map(|t| t.name.to_ascii_lowercase()).collect();
        let ours = schema.objects.iter().filter(|o| o.kind == "trigger" && o.is_ours());
        let spare = ours.filter(|trigger| !captured.contains(&trigger.table.to_ascii_lowercase()));
        plan.statements.extend(spare.map(dropping));
    }
    tables.iter().try_for_each(|table| plan.capture(table))?;
    if !plan.statements.is_empty() {
        plan.statements.extend([seal::FORGET, seal::NOTE].map(str::to_owned));
    }
    if !is_first && !plan.statements.is_empty() {
        // Has apply read the schema again.
        plan.statements.push("UPDATE _toklat_progress SET version = version + 1".to_owned());
    }
    Ok(plan.statements)
}

pub(crate) fn tables_of<'a>(catalog: &Catalog, schema: &'a Schema) -> Vec<&'a Table> {
    let names = catalog.tables.keys().filter(|name| name.schema.is_none());
    names.filter_map(|name| schema.table(&name.name)).collect()
}

/// Changes whose rules name a column that they lack could never be applied.
fn check_rules(table: &Table, rules: &TableRules) -> Result<()> {
    let grouped = rules.groups.iter().flat_map(|group| &group.columns);
    let mut named = rules.key.iter().map(|key| &key.name).chain(grouped);
    match named.find(|name| table.column(name).is_none()) {
        Some(name) => Err(Failure(Fault::Stopped(format!(
            "table {} no longer has the column \"{name}\" that its rules name; the node reads \
             the schema again within seconds",
            table.name
        )))),
        None => Ok(()),
    }
}

struct Plan<'a> {
    connection: &'a Connection,
    schema: &'a Schema,
    shapes: BTreeMap<i64, StoredShape>,
    is_first: bool,
    statements: Vec<String>,
}

impl Plan<'_> {
    fn make_room(&mut self, database: &Database, tables: &[&Table]) -> Result<()> {
        let columns = tables.iter().map(|table| table.columns.len()).fold(1, usize::max);
        let uniques = tables.iter().flat_map(|table| &table.uniques);
        let terms = uniques.map(|unique| unique.terms.len()).fold(1, usize::max);
        let changes: Vec<String> = numbered('v', 2 * columns).collect();
        let displaced: Vec<String> = numbered('k', terms).chain(numbered('v', columns)).collect();
        if self.is_first {
            self.statements = layout::creation(&database.name, &changes, &displaced);
            return Ok(());
        }
        for (table, needed) in [("_toklat_changes", changes), ("_toklat_displaced", displaced)] {
            let listing = "SELECT name FROM pragma_table_info(?1)";
            let present: Vec<String> = self.connection.list(listing, [table], |r| Ok(r.get(0)?))?;
            let missing = needed.iter().filter(|column| !present.contains(column));
            self.statements.extend(missing.map(|c| format!("ALTER TABLE {table} ADD COLUMN {c}")));
        }
        Ok(())
    }

    fn capture(&mut self, table: &Table) -> Result<()> {
        let present = self.schema.triggers_on(&table.name);
        let ours: Vec<&Object> = present.iter().copied().filter(|t| t.is_ours()).collect();
        let from_ours = present.iter().skip_while(|trigger| !trigger.is_ours());
        let ahead: Vec<&&Object> = from_ours.filter(|trigger| !trigger.is_ours()).collect();
        let old = ours.first().and_then(|trigger| shape_of(&trigger.name));
        let old = old.and_then(|number| Some((number, self.shapes.get(&number)?.clone())));
        let wanted = StoredShape {
            table: table.name.clone(),
            columns: table.column_names(),
            key: table.key_columns(),
        };
        let shape = match &old {
            Some((number, shape)) if *shape == wanted => *number,
            _ => {
                let number = self.shapes.keys().last().map_or(1, |last| last + 1);
                self.statements.push(wanted.insertion(number)?);
                self.shapes.insert(number, wanted);
                number
            }
        };
        let triggers = Triggers { table, shape };
        let creations: Vec<String> = (triggers.lasting().iter())
            .map(|trigger| format!("CREATE TRIGGER {} {}", trigger.name, trigger.definition))
            .collect();
        if ahead.is_empty() && creations.iter().eq(ours.iter().map(|trigger| &trigger.sql)) {
            return Ok(());
        }
        let is_whole = ours.len() == creations.len();
        self.statements.extend(ours.into_iter().map(dropping));
        self.statements.extend(creations);
        // While triggers name every column, columns can be renamed and added but not dropped.
        match old.filter(|_| is_whole).map(|(_, shape)| shape.columns.len()) {
            None => return self.note_gap(table, "it held rows before it had Toklat's triggers"),
            Some(known) if known < table.columns.len() => {
                self.statements.push(triggers.backfill(known));
            }
            Some(_) => {}
        }
        if let Some(trigger) = ahead.iter().find(|trigger| can_hide_changes(trigger)) {
            let cause = format!("for a time, the trigger {} fired before Toklat's", trigger.name);
            self.note_gap(table, &cause)?;
        }
        Ok(())
    }

    fn note_gap(&mut self, table: &Table, cause: &str) -> Result<()> {
        if !self.is_first && seal::has_rows(self.connection, &table.name)? {
            let (table, cause) = (literal(&table.name), literal(cause));
            self.statements.push(format!(
                "INSERT OR REPLACE INTO _toklat_gaps VALUES ({table}, datetime('now'), {cause})"
            ));
        }
        Ok(())
    }
}

/// An AFTER trigger that fires ahead of ours can keep them from firing, or disturb their copies
/// by inserting into the same table.
fn can_hide_changes(trigger: &Object) -> bool {
    let tokens = sql::tokens(&trigger.sql);
    let is_after = tokens.iter().take_while(|token| !token.is("ON")).any(|t| t.is("AFTER"));
    is_after
        && tokens.windows(3).any(|three| {
            three[0].is("RAISE") && (three[2].is("IGNORE") || three[2].is("FAIL"))
                || three[0].is("INTO") && three[1].names(&trigger.table)
        })
}

pub(crate) fn dropping(object: &Object) -> String {
    format!("DROP {} {}", object.kind.to_ascii_uppercase(), quoted(&object.name))
}

pub(crate) fn removal(connection: &Connection) -> Result<Removal> {
    let objects = Object::all(connection)?;
    let is_ours = |object: &&Object| object.is_ours() || crate::copy::is_guard(object);
    let ours = |kind| objects.iter().filter(is_ours).filter(move |o| o.kind == kind).map(dropping);
    let parked = match layout::has_table(connection, "_toklat_errors")? {
        true => connection.number("SELECT count(*) FROM _toklat_errors", [])?,
        false => 0,
    };
    Ok(Removal { statements: ours("trigger").chain(ours("table")).collect(), parked })
}

pub(crate) fn uninstall(connection: &Connection) -> Result<()> {
    connection.write(PATIENCE, |connection| run_all(connection, &removal(connection)?.statements))
}
