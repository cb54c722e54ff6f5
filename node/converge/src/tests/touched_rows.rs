//! Which rows a site that went back in time takes from the others.

use toklat_protocol::{Clock, Edit, Equality, KeyColumn, Lcr, Shape, TableName, TableRules};

use super::{encoded, names};
use crate::TouchedRows;

/// Table `t` has the columns `a`, `b` and `note`.
fn touched(key: &[&str], edit: Edit<&str>) -> impl Fn(&str, &str) -> bool + use<> {
    let column = |name: &&str| KeyColumn { name: name.to_string(), equality: Equality::IgnoreCase };
    let rules = TableRules { key: key.iter().map(column).collect(), ..TableRules::default() };
    let table = TableName::in_default_schema("t");
    let shape = Shape { table: table.clone(), columns: names("a,b,note"), rules }.into();
    let mut touched = TouchedRows::default();
    touched.note(&Lcr { clock: Clock(2), shape, edit: edit.map(|row| encoded(row)) });
    assert!(!touched.may_hold(&TableName::in_default_schema("u"), &names("a"), &encoded("1")));
    move |columns, values| touched.may_hold(&table, &names(columns), &encoded(values))
}

#[test]
fn both_keys_of_a_move_count_however_they_are_spelt() {
    let holds = touched(&["a", "b"], Edit::Update { old: "1.50,x,old", new: "2,y,new" });
    assert!(holds("a,b", "1.5d,X") && holds("b,a", "y,2"));
    assert!(!holds("a,b", "2,x"));
}

#[test]
fn a_row_without_a_key_counts_whole() {
    for key in [&[][..], &["a"]] {
        let holds = touched(key, Edit::Insert { new: "NULL,x,one" });
        assert!(holds("a,b,note", "NULL,x,one") && !holds("a,b,note", "NULL,x,two"));
    }
}

#[test]
fn all_rows_count_after_a_truncate_or_a_change_of_the_key() {
    assert!(touched(&["a"], Edit::Truncate)("a", "7"));
    assert!(touched(&["a"], Edit::Delete { old: "1,x,one" })("b", "y"));
}
