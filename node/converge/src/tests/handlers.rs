use toklat_protocol::{Handler, OnDelete};

use super::{Story, names, site};

/// East and then west update the columns `a,b` of one row. Both orders of arrival must agree.
#[track_caller]
fn race(handler: &Handler, [start, east, west]: [&str; 3], result: &str, log: &str) {
    let east = format!("east@10: 1,{start} -> 1,{east}");
    let west = format!("west@20: 1,{start} -> 1,{west}");
    for [first, second] in [[&east, &west], [&west, &east]] {
        let mut story =
            Story::new("id,a,b", &format!("1,{start}")).resolving("a,b", handler.clone());
        story.apply(first).apply(second).holds(&format!("1,{result}")).logged(log);
    }
}

const CHANGE: &str = "update_changed Change";
const ROW: &str = "update_changed Row";
const FALLBACK: &str = "update_changed Change by fallback";

#[test]
fn latest_and_earliest_go_by_stamp_and_take_a_group_whole() {
    race(&Handler::Latest, ["0,0", "1,0", "0,2"], "0,2", CHANGE);
    race(&Handler::Latest, ["0,0", "1,0", "NULL,0"], "NULL,0", CHANGE);
    race(&Handler::Earliest, ["0,0", "1,0", "0,2"], "1,0", ROW);
}

#[test]
fn equal_writes_and_writes_to_other_columns_lose_nothing() {
    race(&Handler::Earliest, ["0,0", "1.50,0", "1.5d,0"], "1.50,0", "");
    let mut story = Story::new("id,a,b", "1,0,0");
    story.apply("east@10: 1,0,0 -> 1,5,0").apply("west@20: 1,0,0 -> 1,0,6");
    story.holds("1,5,6").logged("");
}

#[test]
fn maximum_and_minimum_compare_numbers_by_value_and_text_by_bytes() {
    let (maximum, minimum) =
        (Handler::Maximum { by: "a".into() }, Handler::Minimum { by: "a".into() });
    race(&maximum, ["0,x", "10.0,ann", "9.5d,bob"], "10.0,ann", ROW);
    race(&minimum, ["0,x", "10.0,ann", "9.5d,bob"], "9.5d,bob", CHANGE);
    race(&maximum, ["0,x", "Infinity,ann", "9,bob"], "Infinity,ann", ROW);
    race(&maximum, ["x,x", "apple,ann", "Pear,bob"], "apple,ann", ROW);
}

#[test]
fn null_loses_to_any_value_and_what_cannot_be_ordered_falls_back() {
    for handler in [Handler::Maximum { by: "a".into() }, Handler::Minimum { by: "a".into() }] {
        race(&handler, ["0,x", "5,ann", "NULL,bob"], "5,ann", ROW);
        race(&handler, ["0,x", "NULL,ann", "5,bob"], "5,bob", CHANGE);
        race(&handler, ["0,x", "NULL,ann", "NULL,bob"], "NULL,bob", FALLBACK);
        race(&handler, ["0,x", "5,ann", "5.0,bob"], "5.0,bob", FALLBACK);
        race(&handler, ["0,x", "NaN,ann", "5,bob"], "5,bob", FALLBACK);
        race(&handler, ["0,x", "many,ann", "5,bob"], "5,bob", FALLBACK);
    }
}

#[test]
fn delta_counts_every_increment_exactly() {
    let delta = |values, sum| race(&Handler::Delta, values, sum, "");
    delta(["10,0", "11,0", "11,0"], "12,0");
    delta(["10,0", "11,0", "10,-3"], "11,-3");
    delta(["0.10,0", "0.30,0", "0.205,0"], "0.405,0");
    delta(["0d,0", "0.1d,0", "0.2d,0"], "0.3d,0");
    delta(["0f,0", "0.1f,0", "0.6f,0"], "0.7f,0");
    delta(["0,0", "9223372036854775807,0", "1,0"], "9223372036854775808,0");
}

#[test]
fn delta_falls_back_without_three_finite_numbers() {
    race(&Handler::Delta, ["NULL,0", "1,0", "1,0"], "1,0", FALLBACK);
    race(&Handler::Delta, ["0,0", "NaN,0", "2,0"], "2,0", FALLBACK);
    race(&Handler::Delta, ["0d,0", "1e308d,0", "1.5e308d,0"], "1.5e308d,0", FALLBACK);
}

#[test]
fn two_inserts_of_one_key_add_up_under_delta() {
    let mut story = Story::new("id,n,note", "-").resolving("n", Handler::Delta);
    story.apply("west@20: - -> 1,4,w").apply("east@10: - -> 1,3,e");
    story.holds("1,7,w").logged("insert_exists Change");
}

#[test]
fn priority_follows_its_list_and_ranks_the_rest_last() {
    let priority = Handler::Priority { by: "a".into(), order: names("hq,7,shop") };
    race(&priority, ["x,0", "hq  ,1", "shop,2"], "hq  ,1", ROW);
    race(&priority, ["x,0", "shop,1", "7.0,2"], "7.0,2", CHANGE);
    race(&priority, ["x,0", "shop,1", "NULL,2"], "shop,1", ROW);
    race(&priority, ["x,0", "van,1", "NULL,2"], "NULL,2", FALLBACK);
    race(&priority, ["x,0", "hq,1", "hq,2"], "hq,2", FALLBACK);
}

#[test]
fn only_the_home_site_wins_a_conflict() {
    let home = |name| Handler::Home { site: site(name) };
    race(&home("west"), ["0,0", "1,0", "2,0"], "2,0", CHANGE);
    race(&home("east"), ["0,0", "1,0", "2,0"], "1,0", ROW);
    race(&home("north"), ["0,0", "1,0", "2,0"], "1,0", ROW);
}

#[test]
fn a_delete_wins_in_either_order_unless_the_latest_is_to() {
    for (on_delete, after_update, log) in [
        (OnDelete::Wins, "-", "update_missing Row"),
        (OnDelete::Latest, "1,5", "update_missing Change"),
    ] {
        let story = || {
            let mut story = Story::new("id,a", "1,0");
            story.shape.rules.on_delete = on_delete;
            story
        };
        let update = "west@20: 1,0 -> 1,5";
        story().apply(update).apply("east@10: 1,0 -> -").holds(after_update).logged(log);
        story().apply(update).apply("east@30: 1,0 -> -").holds("-").logged("delete_changed Change");
    }
}
