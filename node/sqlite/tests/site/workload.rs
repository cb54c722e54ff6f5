//! Random statements, whose LCRs must rebuild the tables when they are replayed strictly.

use std::collections::BTreeMap;

use toklat_protocol::{Equality, Lcr, Row, Value};

use crate::fixture::{Fixture, describe};

const TABLES: [&str; 6] = [
    "t (id INTEGER PRIMARY KEY, u UNIQUE, w, n, touched); \
     CREATE UNIQUE INDEX i ON t (lower(w) DESC) WHERE t.n % 2 = 0",
    "t (id TEXT COLLATE NOCASE PRIMARY KEY, u UNIQUE, w, n, touched, UNIQUE (w COLLATE NOCASE, u))",
    "t (id COLLATE NOCASE, u NOT NULL ON CONFLICT REPLACE DEFAULT 1 UNIQUE ON CONFLICT REPLACE, w, n, touched, \
     PRIMARY KEY (id)) WITHOUT ROWID",
    "t (id UNIQUE, u, w, n, touched, g AS (u || upper(w))); CREATE UNIQUE INDEX i ON t (g)",
    "t (id INTEGER PRIMARY KEY, u INT REFERENCES t ON DELETE SET NULL ON UPDATE CASCADE, \
     w TEXT UNIQUE, n INT, touched ANY) STRICT",
    "t (id INT PRIMARY KEY ON CONFLICT REPLACE, u REAL UNIQUE ON CONFLICT IGNORE, w, n, touched)",
];

const CHILD: &str = "CREATE TABLE child (id, parent REFERENCES t (id) ON DELETE CASCADE \
                     ON UPDATE CASCADE)";

const TRIGGERS: [&str; 5] = [
    "",
    "CREATE TRIGGER a AFTER UPDATE OF id, u, w, n ON t BEGIN
       UPDATE t SET touched = NEW.n WHERE n = NEW.n; END;
     CREATE TRIGGER b AFTER INSERT ON t BEGIN UPDATE t SET touched = -NEW.n WHERE n = NEW.n; END",
    "CREATE TRIGGER a AFTER INSERT ON t WHEN NEW.n % 3 = 0 BEGIN DELETE FROM t WHERE n = NEW.n; END",
    "CREATE TRIGGER a AFTER UPDATE OF n ON t BEGIN UPDATE t SET touched = NEW.n WHERE n = NEW.n; END;
     CREATE TRIGGER b AFTER UPDATE OF touched ON t WHEN NEW.n % 4 = 0 BEGIN
       DELETE FROM t WHERE n = NEW.n; END",
    "CREATE TRIGGER a BEFORE INSERT ON t BEGIN UPDATE t SET touched = NEW.n WHERE u = NEW.u; END",
];

struct Dice {
    state: u64,
    serial: u64,
}

impl Dice {
    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        self.state = self.state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        choices[(self.state >> 33) as usize % choices.len()]
    }

    fn statement(&mut self) -> String {
        let ids = ["1", "2", "3", "4", "5", "-1", "'k'", "'K'", "NULL"];
        let (id, other) = (self.pick(&ids), self.pick(&ids));
        let u = self.pick(&["1", "2", "3", "4", "2.0", "NULL"]);
        let w = self.pick(&["'x'", "'X'", "'y'", "'z'", "NULL"]);
        let or = self.pick(&["", "OR REPLACE", "OR REPLACE", "OR IGNORE", "OR FAIL"]);
        self.serial += 3;
        let n = self.serial + self.pick(&["0", "1"]).parse::<u64>().unwrap();
        let insert = format!("INSERT {or} INTO t (id, u, w, n) VALUES ({id}, {u}, {w}, {n})");
        let statements: [&str; 16] = [
            &insert,
            &insert,
            &insert,
            &format!("{insert}, ({other}, 3, 'y', {n} + 1)"),
            &format!("{insert} ON CONFLICT DO UPDATE SET w = excluded.w, n = excluded.n"),
            &format!("{insert} ON CONFLICT DO NOTHING"),
            &format!("UPDATE {or} t SET id = {other}, n = {n} WHERE id = {id}"),
            &format!("UPDATE {or} t SET u = {u}, w = {w}, n = {n} WHERE id = {id}"),
            &format!("UPDATE {or} t SET u = {u} WHERE id > {id}"),
            &format!("UPDATE {or} t SET n = {n} WHERE id = {id}"),
            &format!("UPDATE {or} t SET rowid = {other} WHERE id = {id}"),
            &format!("DELETE FROM t WHERE id = {id}"),
            &format!("INSERT INTO child VALUES ({u}, {id})"),
            "BEGIN",
            "COMMIT",
            "ROLLBACK",
        ];
        self.pick(&statements).to_owned()
    }
}

fn key(lcr: &Lcr, row: &Row) -> Option<String> {
    let (key, value) = (lcr.shape.rules.key.first()?, row.values().next()?);
    let is_folded = key.equality == Equality::IgnoreAsciiCase;
    (value != Value::Null)
        .then(|| if is_folded { value.to_string().to_lowercase() } else { value.to_string() })
}

/// `None` if the LCR does not continue the rows.
fn replay(rows: &mut Vec<Row>, lcr: &Lcr) -> Option<()> {
    if let Some(old) = lcr.edit.before() {
        rows.swap_remove(rows.iter().position(|row| row == old)?);
    }
    if let Some(new) = lcr.edit.after() {
        let new_key = key(lcr, new);
        (new_key.is_none() || rows.iter().all(|row| key(lcr, row) != new_key)).then_some(())?;
        rows.push(new.clone());
    }
    Some(())
}

fn sorted(mut rows: Vec<Row>) -> Vec<Row> {
    rows.sort_by(|a, b| a.as_bytes().cmp(b.as_bytes()));
    rows
}

async fn run(seed: u64, table: &str, triggers: &str, are_newer: bool) {
    let mut dice = Dice { state: seed, serial: 0 };
    let settings = format!(
        "PRAGMA journal_mode = {}; PRAGMA recursive_triggers = {}; PRAGMA foreign_keys = ON",
        dice.pick(&["WAL", "DELETE"]),
        dice.pick(&["ON", "OFF"])
    );
    let (before, after) = if are_newer { ("", triggers) } else { (triggers, "") };
    let schema = format!("{settings}; CREATE TABLE {table}; {CHILD}; {before}");
    let site = Fixture::new(&schema).await;
    site.run(after);
    let mut capture = site.capture().await;
    let mut model: BTreeMap<String, Vec<Row>> = BTreeMap::new();
    let (mut all, mut story) = (Vec::new(), Vec::new());
    let case = format!("seed {seed}: {settings}; {table}; {triggers}; newer: {are_newer}");
    for _ in 0..300 {
        let statement = dice.statement();
        // Many break a constraint, which is part of the workload.
        let outcome = site.app.execute_batch(&statement);
        let excuses = ["constraint failed", "mismatch", "cannot store", "transaction", ": rowid"];
        let error = outcome.as_ref().err().map(ToString::to_string);
        let is_excused = |error: &String| excuses.iter().any(|excuse| error.contains(excuse));
        assert!(error.as_ref().is_none_or(is_excused), "{case}\n{statement}: {error:?}");
        story.push(format!("{statement}: {}", outcome.is_ok()));
        if !site.app.is_autocommit() {
            continue;
        }
        let lcrs = capture.lcrs().await;
        story.extend(lcrs.iter().map(describe));
        let recent = &story[story.len().saturating_sub(20)..];
        for lcr in &lcrs {
            let replayed = replay(model.entry(lcr.shape.table.name.clone()).or_default(), lcr);
            assert!(replayed.is_some(), "{case}\n{} breaks {recent:#?}", describe(lcr));
        }
        for (name, columns) in [("t", "id, u, w, n, touched"), ("child", "*")] {
            let stored = sorted(site.rows(&format!("SELECT {columns} FROM {name}")));
            let replayed = sorted(model.get(name).cloned().unwrap_or_default());
            assert_eq!(replayed, stored, "{case}\n{recent:#?}");
        }
        all.extend(lcrs);
    }
    assert!(all.len() > 10, "{case}");
    assert_eq!(site.capture().await.lcrs().await, all, "{case}: a second capture differs");
}

async fn run_all(are_newer: bool) {
    let mut seed = 0;
    for table in TABLES {
        for triggers in TRIGGERS.repeat(2) {
            seed += 1;
            run(seed, table, triggers, are_newer).await;
        }
    }
}

#[tokio::test]
async fn replay_equals_the_tables() {
    run_all(false).await;
}

#[tokio::test]
async fn replay_equals_the_tables_when_the_applications_triggers_fire_first() {
    run_all(true).await;
}
