//! A row that may differ: what each site is asked about it, and what the answers come to.
//!
//! A row without a key can exist in several spellings. A site that respells it has them all as one
//! row, while the changes in its history keep the spelling of their origins.

use std::collections::HashSet;

use toklat_converge::Counted;
use toklat_protocol::{Row, Value};

use super::canonical::{Leeway, digits};
use super::judge::Version;
use super::pass::Pass;

const NO_SITE: usize = usize::MAX;

/// A key, as each site that listed it spells it.
#[derive(Debug, Clone, Default)]
pub struct Suspect(pub Vec<(usize, Row)>);

/// What a site says of one spelling.
pub struct Answer {
    pub as_of: Counted,
    /// The copies now.
    pub present: u64,
    pub is_astray: bool,
}

/// Apply takes rows for one if they agree in this, so one request cannot ask for both.
pub fn by_value(row: &Row) -> Vec<u8> {
    let mut bytes = Vec::new();
    for value in row.values() {
        let digits = digits(value);
        digits.as_deref().map_or(value, |it| Value::Decimal(it.as_bytes())).encode(&mut bytes);
    }
    bytes
}

impl Suspect {
    pub fn any(&self) -> &Row {
        &self.0[0].1
    }

    /// Takes in a spelling that no site listed. Returns whether it is new.
    pub fn learn(&mut self, spelling: Row) -> bool {
        let is_new = self.0.iter().all(|(_, known)| by_value(known) != by_value(&spelling));
        self.0.extend(is_new.then_some((NO_SITE, spelling)));
        is_new
    }

    /// The site's own first. For a key, one is enough.
    pub fn spellings(&self, pass: &Pass, site: usize) -> Vec<&Row> {
        let mut listed = Vec::from_iter(&self.0);
        listed.sort_by_key(|(lister, _)| *lister != site);
        let rows = listed.into_iter().map(|(_, row)| row);
        if pass.selection().is_keyed(self.any()) {
            return rows.take(1).collect();
        }
        let mut met = HashSet::new();
        rows.filter(|row| met.insert(by_value(row))).collect()
    }
}

/// Takes a site's answers for [`Suspect::spellings`].
pub fn version(pass: &Pass, site: usize, mut answers: Vec<Answer>) -> Version {
    let added_since =
        |answer: &Answer| answer.present.cast_signed() - answer.as_of.copies.cast_signed();
    let added_since: i64 = answers.iter().map(added_since).sum();
    // Spellings that the site stores alike have counted the same rows.
    if answers.len() > 1 {
        let (mut met, numbers) = (HashSet::new(), Leeway::of_numbers());
        answers.retain(|answer| {
            let mut stored = Vec::new();
            let values = answer.as_of.row.values().filter(|_| !pass.respells(site));
            values.for_each(|value| numbers.encode(value, &mut stored));
            met.insert(stored)
        });
    }
    let present: u64 = answers.iter().map(|answer| answer.present).sum();
    Version {
        row: answers[0].as_of.row.clone(),
        copies: present.saturating_add_signed(-added_since),
        is_astray: answers[0].is_astray,
        forms: answers.into_iter().map(|answer| answer.as_of).collect(),
    }
}

/// Pairs of what a site has as of the clock and what it is to have, to come to the `wanted` version.
pub fn steps(present: &Version, wanted: &Version, is_keyed: bool) -> Vec<(Counted, Counted)> {
    let with = |form: &Counted, copies| (form.clone(), Counted { row: form.row.clone(), copies });
    let first = &present.forms[0];
    if is_keyed && wanted.copies > 0 {
        return vec![(first.clone(), wanted.forms[0].clone())];
    } else if wanted.copies >= present.copies {
        return vec![with(first, first.copies + wanted.copies - present.copies)];
    }
    let mut surplus = present.copies - wanted.copies;
    let removals = present.forms.iter().filter_map(|form| {
        let removed = surplus.min(form.copies);
        surplus -= removed;
        (removed > 0).then(|| with(form, form.copies - removed))
    });
    removals.collect()
}

#[cfg(test)]
mod tests {
    use toklat_site::compare::Family;

    use super::*;
    use crate::verify::pass::Passes;
    use crate::verify::pass::tests::side;

    #[test]
    fn two_spellings_of_a_row_are_counted_and_removed_as_one() {
        let mut sides = [side("a", "server", &["at"]), side("b", "file", &["at"])];
        sides[0].1.columns[0].family = Family::Moment;
        let pass = &Passes::new(&sides, 0).passes[0];
        let answer = |(text, copies, present): (&str, u64, u64)| {
            let row = Row::from_iter([Value::Text(text.as_bytes())]);
            Answer { as_of: Counted { row, copies }, present, is_astray: false }
        };
        // There were two and three of them, and then came one and two more.
        let (long, short) = ("2024-01-02 00:00:00", "2024-01-02");
        let at_a = version(pass, 0, [(long, 7, 8), (short, 6, 8)].map(answer).into());
        let at_b = version(pass, 1, [(long, 2, 3), (short, 3, 5)].map(answer).into());
        assert_eq!((at_a.copies, at_b.copies), (5, 5));

        let one = Version { copies: 1, ..at_a.clone() };
        let left = |at| Vec::from_iter(steps(at, &one, false).iter().map(|(_, left)| left.copies));
        assert_eq!((left(&at_a), left(&at_b)), (vec![3], vec![0, 1]));
    }
}
