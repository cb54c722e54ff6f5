use toklat_protocol::{ColumnGroup, Handler};

use super::{names, schema};
use crate::derive_groups;

fn derive(constraints: &[&str], given: &[ColumnGroup]) -> (Vec<ColumnGroup>, Vec<Vec<String>>) {
    let mut table = schema("id,a,b,c,d,e");
    table.constraints = constraints.iter().map(|columns| names(columns)).collect();
    derive_groups(&table, given.to_vec())
}

fn group(columns: &str, handler: Handler) -> ColumnGroup {
    ColumnGroup { columns: names(columns), handler }
}

#[test]
fn overlapping_constraints_form_one_group_and_the_key_ties_nothing() {
    let derived = derive(&["d,c", "a,b", "b,c", "id,e", "id,a"], &[]);
    assert_eq!(derived, (vec![group("a,b,c,d", Handler::Latest)], vec![]));
}

#[test]
fn a_given_group_stays_and_the_constraints_that_it_cuts_are_named() {
    let given = group("a,e", Handler::Delta);
    let derived = derive(&["a,b,c", "a,e"], std::slice::from_ref(&given));
    assert_eq!(derived, (vec![given, group("b,c", Handler::Latest)], vec![names("a,b,c")]));
}
