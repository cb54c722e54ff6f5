use serde_json::json;

use super::{Story, row};

#[test]
fn an_entry_holds_both_rows_both_sites_and_the_result() {
    let mut story = Story::new("id,a,b", "1,0,0");
    story.apply("west@2000000: 1,0,0 -> 1,2.50,0").apply("east@10: 1,0,0 -> 1,NULL,x");
    let expected = json!([{
        "table": "t",
        "kind": "update_changed",
        "key": { "id": 1 },
        "row": { "id": 1, "a": null, "b": "x" },
        "row_origins": ["east"],
        "change_origin": "west",
        "change_time": "1970-01-01T00:00:02.000000Z",
        "change_old": { "id": 1, "a": 0, "b": 0 },
        "change_new": { "id": 1, "a": "2.50", "b": 0 },
        "decisions": [{ "columns": ["a"], "handler": "latest", "fell_back": false, "kept": "change" }],
        "result": { "id": 1, "a": "2.50", "b": "x" },
    }]);
    assert_eq!(json!(story.log), expected);
}

#[test]
fn without_history_every_site_that_the_change_had_not_seen_is_named() {
    let mut story = Story::new("id,a", "1,0");
    story.apply("east@10: 1,0 -> 1,1").apply("north@20: 1,1 -> 1,2").forget();
    story.apply("west@30: 1,0 -> 1,3").logged("update_changed Change");
    assert_eq!(story.log[0].row_origins, ["east", "north"]);
}

#[test]
fn a_rewind_logs_a_conflict_again_only_if_it_now_loses_something_else() {
    let mut story = Story::new("id,a,b", "1,0,0");
    story.apply("east@10: 1,0,0 -> 1,1,0").apply("west@40: 1,0,0 -> 1,4,0");
    story.apply("north@20: 1,1,0 -> 1,1,9").logged("update_changed Change");
    story.apply("north@30: 1,1,9 -> 1,3,9").holds("1,4,9");
    let overwritten: Vec<_> = story.log.iter().map(|conflict| &conflict.row["a"]).collect();
    assert_eq!(overwritten, [1, 3]);
}

#[test]
fn a_write_that_a_truncate_overtook_is_logged() {
    let mut story = Story::new("id,a", "1,0");
    story
        .apply("east@20: truncate")
        .apply("west@10: 1,0 -> 1,5")
        .holds("-")
        .logged("truncated Row");
    assert_eq!(story.log[0].row_origins, ["east"]);
    story.apply("west@30: - -> 1,6").holds("1,6").logged("truncated Row");
}

#[test]
fn a_row_that_changed_behind_captures_back_is_drift_and_is_put_right() {
    let mut story = Story::new("id,a,b", "1,0,0");
    story.apply("east@10: 1,0,0 -> 1,1,0").row = row("1,1,99");
    story.apply("east@20: 1,1,0 -> 1,2,0").holds("1,2,0").logged("drift Change");
    assert_eq!(story.log[0].row["b"], 99);
}
