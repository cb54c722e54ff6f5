//! Who may ask a node for what.

use std::fs;

use tokio::runtime::Handle;
use tokio::task::block_in_place;
use toklat_chaos_tests::caller::{ask, connect};
use toklat_chaos_tests::eventually;
use toklat_protocol::{ALPN, Clock, Frame, Origin};

use crate::drill::{Drill, TWO_FILES, running};

fn admin(request: &str) -> Frame {
    Frame::Admin(request.to_owned().into())
}

#[tokio::test(flavor = "multi_thread")]
async fn an_operator_cannot_subscribe_and_a_node_cannot_change_the_cluster() {
    let cluster = running(TWO_FILES, &[]);
    let subscribe =
        Frame::Subscribe { cluster: 0, origin: Origin::of_site("a"), after: Clock::ZERO };
    for frame in [subscribe, Frame::Control("{}".into())] {
        let reason = ask(&cluster, "operator", frame).await.expect_err("a refusal");
        assert!(reason.contains("may not send"), "{reason}");
    }
    let requests = [
        r#"{"drain": {"node": "a", "drained": true}}"#,
        r#"{"assign": {"site": "a", "node": null}}"#,
        r#"{"recover": {"keep": ["a"]}}"#,
        r#"{"set_paused": {"target": {"apply": {"site": "a"}}, "paused": true}}"#,
    ];
    for request in requests {
        let answer = ask(&cluster, "node-b", admin(request)).await.expect("an answer");
        assert!(answer.contains("node b may not ask that"), "{answer}");
    }
    assert!(cluster.nodes_that_are("drained").is_empty());
    cluster.play("exchange a b");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_removed_node_is_refused() {
    let cluster = running(TWO_FILES, &["w"]);
    assert!(ask(&cluster, "node-w", admin("\"node_report\"")).await.is_ok());
    cluster.remove_node_from_file("w");
    cluster.play("toklat config apply --yes");
    let ask_again = || {
        let answer = ask(&cluster, "node-w", admin("\"node_report\""));
        block_in_place(|| Handle::current().block_on(answer)).err().unwrap_or_default()
    };
    // Node a may hear of the change a moment after the node that was asked.
    eventually("a refusal", ask_again, |reason| reason.contains("no member"));
    cluster.play("exchange a b");
}

#[tokio::test(flavor = "multi_thread")]
async fn peers_need_a_protocol_version_in_common() {
    let cluster = running(TWO_FILES, &[]);
    let future: &[u8] = b"toklat/999";
    let refusal = connect(&cluster, Some("node-b"), &[future]).await;
    let refusal = refusal.expect_err("there is no common version").to_string();
    assert!(refusal.contains("protocol"), "{refusal}");
    connect(&cluster, Some("node-b"), &[future, ALPN[0]]).await.expect("one is common");
}

#[test]
fn certificates_are_renewed_without_a_restart() {
    let cluster = running(TWO_FILES, &[]);
    let certificate = || fs::read(cluster.folder().join("tls/node-a.crt")).expect("it is there");
    let before = certificate();
    cluster.under_writes(|| {
        cluster.play("toklat certs --renew");
        for node in &cluster.nodes {
            let is_renewed = |log: &String| log.contains("the renewed certificates are in use");
            eventually("the renewal", || node.log(), is_renewed);
        }
    });
    assert_ne!(certificate(), before);
    cluster.play("kill b\nstart b\nexchange a b");
}
