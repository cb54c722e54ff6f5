use toklat_protocol::Shape;

use super::{Story, names, row, schema};
use crate::Fault;

#[track_caller]
fn stops(alter: impl Fn(&mut Shape), values: &str, advice: &str) {
    let mut story = Story::new("id,a", "-");
    alter(&mut story.shape);
    match story.try_apply(&format!("east@10: - -> {values}")).err() {
        Some(Fault::Stopped(message)) => assert!(message.contains(advice), "{message}"),
        other => panic!("it ended in {other:?}"),
    }
    story.holds("-");
}

#[test]
fn changes_that_do_not_fit_stop_apply_and_say_what_to_do() {
    stops(|shape| shape.table.name = "other".into(), "1,2", "it is not replicated here");
    stops(|shape| shape.columns = names("id,a,b"), "1,2,3", "column \"b\" is missing here; add it");
    stops(|shape| shape.columns = names("id"), "1", "column \"a\" exists here but not in the");
    stops(|shape| shape.rules.key[0].name = "a".into(), "1,2", "key is (a) there and (id) here");
}

#[test]
fn columns_are_matched_by_name_and_a_new_one_gets_its_default() {
    let mut table = schema("id,added,a");
    table.columns[1].fill = row("none");
    let mut story = Story::at(table, "-");
    story.shape.columns = names("a,id");
    story.apply("east@10: - -> 5,1").holds("1,none,5");
}

#[test]
fn changes_from_before_the_table_had_a_key_find_their_row() {
    let mut story = Story::new("id,a", "1,0");
    story.shape.rules.key.clear();
    story.apply("east@10: 1,0 -> 1,5").holds("1,5").logged("");
}
