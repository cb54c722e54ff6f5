//! What a look at a database found.

use serde::{Deserialize, Serialize};
use toklat_converge::{Gap, TableSchema};
use toklat_protocol::TableName;

#[derive(Debug, Clone, Default)]
pub struct Survey {
    /// The engine and its version, for people.
    pub server: String,
    /// Toklat's own tables are there.
    pub is_set_up: bool,
    /// The tables that are wanted and can be replicated, sorted by name.
    pub tables: Vec<TableSchema>,
    pub findings: Vec<Finding>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// The site cannot be set up until this is mended.
    Blocker,
    /// Something that is wanted is not replicated; all else is.
    LeftOut,
    /// Something may have been missed, so sites may differ.
    Gap,
    /// Replication works, with a limit that the operator should know.
    Warning,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub severity: Severity,
    pub table: Option<String>,
    pub problem: String,
    /// The SQL, setting or step that mends it.
    pub fix: String,
}

impl Finding {
    /// The fix of a [`Severity::Gap`] in one table.
    pub const COMPARE_OR_COPY: &str = "run `toklat verify`, which clears this if the table is equal \
        at all sites; `toklat copy TABLE --from SITE` makes it so";

    pub fn of_site(severity: Severity, problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Finding { severity, table: None, problem: problem.into(), fix: fix.into() }
    }

    /// For a gap that has stopped the site.
    pub fn of_gap(gap: &Gap, site: &str) -> Self {
        Finding::of_site(Severity::Gap, gap.problem(), Gap::fix(site))
    }

    /// Whether something that is wanted does not replicate until an operator acts.
    pub fn is_problem(&self) -> bool {
        match self.severity {
            Severity::Blocker | Severity::LeftOut => true,
            Severity::Gap => self.table.is_none(),
            Severity::Warning => false,
        }
    }

    pub fn of_table(
        severity: Severity,
        table: &TableName,
        problem: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Finding { table: Some(table.to_string()), ..Finding::of_site(severity, problem, fix) }
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Some(table) = &self.table {
            write!(f, "table {table}: ")?;
        }
        write!(f, "{}. Fix: {}", self.problem, self.fix)
    }
}
