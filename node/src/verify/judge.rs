//! Says how a row differs, once every site has given it as of one clock.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};

use serde_json::Value as Json;
use toklat_converge::Counted;
use toklat_protocol::{Row, Value};
use toklat_site::compare::Mend;

use super::api::{Difference, Mends};
use super::canonical::Leeway;
use super::pass::Pass;

const LONGEST_SHOWN_VALUE: usize = 200;

/// A row at one site, in the selection's columns. Without copies, only its key counts.
#[derive(Debug, Clone)]
pub struct Version {
    pub row: Row,
    pub copies: u64,
    /// The row in the table is not what its changes give.
    pub is_astray: bool,
    /// What the site said of each form in which it stores the row.
    pub forms: Vec<Counted>,
}

/// A site, a column and a value.
pub type Transfer = (usize, usize, Row);

pub struct Judge<'a> {
    pub pass: &'a Pass,
    /// What a value would become at a site.
    pub stored: HashMap<Transfer, Row>,
}

impl Judge<'_> {
    /// The columns in which two sites' values are not plainly equal, with those values.
    fn odd_values<'v>(
        &self,
        versions: &'v [Version],
        (a, b): (usize, usize),
    ) -> impl Iterator<Item = (usize, Leeway, Value<'v>, Value<'v>)> {
        let (ours, theirs) = (&versions[a], &versions[b]);
        let is_comparable = ours.copies > 0 && theirs.copies > 0 && ours.row != theirs.row;
        let is_keyed = self.pass.selection().is_keyed(&ours.row);
        let values = ours.row.values().zip(theirs.row.values()).enumerate();
        values.take_while(move |_| is_comparable && is_keyed).filter_map(move |(column, (x, y))| {
            let leeway = Leeway::between(&[a, b].map(|site| &self.pass.columns[site][column]));
            (!leeway.equates(x, y)).then_some((column, leeway, x, y))
        })
    }

    /// What only the databases can tell: how each would store the other's value, and its own. A
    /// row that has changed since the clock is given as the origin of that change spells it.
    pub fn doubts(&self, versions: &[Version]) -> Vec<Transfer> {
        let mut doubts = Vec::new();
        for (a, b) in pairs(versions.len()) {
            for (column, leeway, x, y) in self.odd_values(versions, (a, b)) {
                let crossed = [(b, x), (a, y)].into_iter().filter(|_| !leeway.is_none());
                let transfers = [(a, x), (b, y)].into_iter().chain(crossed);
                doubts.extend(transfers.map(|(site, v)| (site, column, Row::from_iter([v]))));
            }
        }
        doubts
    }

    fn at<'v>(&'v self, site: usize, column: usize, value: Value<'v>) -> Option<Value<'v>> {
        self.stored.get(&(site, column, Row::from_iter([value])))?.values().next()
    }

    fn differing_columns(&self, versions: &[Version], (a, b): (usize, usize)) -> Vec<usize> {
        let odd = self.odd_values(versions, (a, b)).filter(|(column, leeway, x, y)| {
            let at = |site, value: &_| self.at(site, *column, *value);
            let (at_a, at_b) = (at(a, x).unwrap_or(*x), at(b, y).unwrap_or(*y));
            !leeway.equates(at_a, at_b) && at(b, x) != Some(at_b) && at(a, y) != Some(at_a)
        });
        odd.map(|(column, ..)| column).collect()
    }

    pub fn differs(&self, versions: &[Version]) -> bool {
        versions.iter().any(|version| version.is_astray || version.copies != versions[0].copies)
            || pairs(versions.len()).any(|pair| !self.differing_columns(versions, pair).is_empty())
    }

    /// Whether a repair from the site `source` writes to this one.
    pub fn needs_mending(&self, versions: &[Version], source: usize, site: usize) -> bool {
        versions[site].is_astray
            || versions[site].copies != versions[source].copies
            || !self.differing_columns(versions, (source, site)).is_empty()
    }

    pub fn describe(&self, key: &Row, versions: &[Version]) -> Difference {
        let (names, sites) = (&self.pass.selection().columns, &self.pass.sites);
        let pairs = pairs(versions.len());
        let mut columns: Vec<_> =
            pairs.flat_map(|it| self.differing_columns(versions, it)).collect();
        columns.sort_unstable();
        columns.dedup();
        let each = || sites.iter().cloned().zip(versions);
        let sites_where = |holds: fn(&Version) -> bool| {
            each().filter(|(_, version)| holds(version)).map(|(site, _)| site).collect()
        };
        let values = |(site, version): (String, &Version)| {
            let values = version.row.values().enumerate().filter(|(at, _)| columns.contains(at));
            (site, values.map(|(at, value)| (&names[at], shown(value))).collect())
        };
        let is_keyed = self.pass.selection().is_keyed(key);
        Difference {
            key: match is_keyed {
                true => key.to_json(names),
                false => names.iter().zip(key.values().map(shown)).collect(),
            },
            columns: columns.iter().map(|column| names[*column].clone()).collect(),
            values: each()
                .filter(|it| it.1.copies > 0 && !columns.is_empty())
                .map(values)
                .collect(),
            missing_at: sites_where(|version| version.copies == 0),
            copies: match is_keyed {
                true => BTreeMap::new(),
                false => each().map(|(site, version)| (site, version.copies)).collect(),
            },
            altered_at: sites_where(|version| version.is_astray),
        }
    }
}

fn pairs(count: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..count).flat_map(|b| (0..b).map(move |a| (a, b)))
}

fn shown(value: Value<'_>) -> Json {
    match value.to_json() {
        Json::String(text) if text.chars().count() > LONGEST_SHOWN_VALUE => {
            text.chars().take(LONGEST_SHOWN_VALUE).chain(['…']).collect::<String>().into()
        }
        short => short,
    }
}

/// What takes a site from its `present` row to the `wanted` one.
pub fn mend(present: &Counted, wanted: &Counted) -> Mend {
    let (copies, there) = (wanted.copies.abs_diff(present.copies), present.copies);
    match wanted.copies.cmp(&there) {
        Ordering::Greater => Mend::Insert { row: wanted.row.clone(), present: there, copies },
        Ordering::Less => Mend::Delete { row: present.row.clone(), present: there, copies },
        Ordering::Equal => Mend::Update { old: present.row.clone(), new: wanted.row.clone() },
    }
}

impl From<&Mend> for Mends {
    fn from(mend: &Mend) -> Mends {
        match *mend {
            Mend::Insert { copies, .. } => Mends { inserts: copies, ..Mends::default() },
            Mend::Update { .. } => Mends { updates: 1, ..Mends::default() },
            Mend::Delete { copies, .. } => Mends { deletes: copies, ..Mends::default() },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verify::pass::Passes;
    use crate::verify::pass::tests::side;

    fn version(x: Value<'_>) -> Version {
        let row = Row::from_iter([Value::Integer(1), x]);
        Version { row, copies: 1, is_astray: false, forms: Vec::new() }
    }

    #[test]
    fn each_pair_of_sites_is_held_to_its_own_standard() {
        let sides = [("a", "server"), ("b", "file"), ("c", "server")];
        let passes = Passes::new(&sides.map(|(site, engine)| side(site, engine, &["k", "x"])), 0);
        let mut judge = Judge { pass: &passes.passes[0], stored: HashMap::new() };
        let (short, long) = (Value::Decimal(b"1.0"), Value::Decimal(b"1.00"));
        assert!(!judge.differs(&[short, Value::Integer(1), short].map(version)));

        let versions = [short, Value::Integer(1), long].map(version);
        assert_eq!(judge.describe(&versions[0].row, &versions).columns, ["x"]);
        assert_eq!(
            [0, 1, 2].map(|site| judge.needs_mending(&versions, 0, site)),
            [false, false, true]
        );

        let versions = [short, Value::Text(b"1e0"), short].map(version);
        assert!(judge.differs(&versions));
        let doubts = judge.doubts(&versions).into_iter().filter(|(site, ..)| *site != 1);
        judge.stored = doubts.map(|doubt| (doubt, Row::from_iter([short]))).collect();
        assert!(!judge.differs(&versions));

        // Site a has a later change from b, and so gives the row as b spells it.
        let versions = [Value::Text(b"1e0"), Value::Text(b"1e0"), short].map(version);
        assert!(!judge.differs(&versions));
    }
}
