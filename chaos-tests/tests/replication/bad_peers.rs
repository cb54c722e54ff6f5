//! Callers that a node must turn away, while it goes on serving the others.

use std::fs;
use std::path::Path;

use quinn::Connection;
use toklat_chaos_tests::caller::{connect, exchange, with_length};
use toklat_chaos_tests::{Cluster, Engine, Outcome, eventually, toklat};
use toklat_protocol::{ALPN, Frame, MAX_FRAME_BYTES};

use crate::story::{NOTES, Story, two_sites};

fn cluster() -> Cluster {
    two_sites([Engine::Sqlite; 3], NOTES)
}

async fn status(connection: &Connection) -> Option<String> {
    exchange(connection, &with_length(&Frame::Admin("\"status\"".into()).encode())).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_frame_closes_its_own_connection_only() {
    let cluster = cluster();
    let bystander = connect(&cluster, Some("operator"), ALPN).await.expect("an operator is let in");
    let cases = [
        ((MAX_FRAME_BYTES as u32 + 1).to_be_bytes().to_vec(), "a frame of over"),
        (u32::MAX.to_be_bytes().to_vec(), "a frame of over"),
        (with_length(&[]), "corrupt"),
        (with_length(&[0xee, 1, 2]), "corrupt"),
        // A chunk whose checksum is wrong.
        (with_length(&[2, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]), "corrupt"),
    ];
    for (bytes, reason) in &cases {
        let connection = connect(&cluster, Some("node-b"), ALPN).await.expect("a node is let in");
        assert_eq!(exchange(&connection, bytes).await, None);
        let ending = connection.close_reason().expect("it is closed").to_string();
        assert!(ending.contains(reason), "{bytes:?} ended with: {ending}");
    }

    // A request in sound frames may only be from a later release.
    let unknown = exchange(&bystander, &with_length(&Frame::Admin("{".into()).encode())).await;
    assert!(unknown.is_some_and(|answer| answer.contains("does not understand")));
    assert!(status(&bystander).await.is_some_and(|answer| answer.contains("sites")));
    cluster.tell("a: delete from t where id = 1\nsync\nall: select id from t => 2");
    let violations = cluster.node("a").metric("toklat_protocol_violations_total", &[]);
    assert_eq!(violations, Some(cases.len() as f64));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_caller_without_a_certificate_gets_no_answer() {
    let cluster = cluster();
    // In TLS 1.3 a client's handshake can end before the server has judged it.
    if let Ok(connection) = connect(&cluster, None, ALPN).await {
        assert_eq!(status(&connection).await, None);
    }
    await_refusal(&cluster);
}

fn await_refusal(cluster: &Cluster) {
    let refused = || cluster.node("a").metric("toklat_refused_connections_total", &[]);
    eventually("node a to refuse a connection", refused, |refused| *refused > Some(0.0));
}

fn copy(from: &Path, to: &Path, files: &[&str]) {
    for file in files {
        fs::copy(from.join(file), to.join(file)).expect("both folders are ours");
    }
}

#[test]
fn a_node_with_a_certificate_from_another_ca_gets_and_gives_nothing() {
    let cluster = cluster();
    cluster.tell("cut\na: delete from t where id = 1\nb: delete from t where id = 2");
    let stranger = tempfile::tempdir().expect("a temporary directory");
    copy(cluster.folder(), stranger.path(), &["cluster.toml"]);
    Outcome::of(toklat(stranger.path()).arg("certs")).exits(0);
    // It still trusts the cluster's CA, so only node a can end the handshake.
    let pair = ["tls/node-b.crt", "tls/node-b.key"];
    copy(stranger.path(), cluster.folder(), &pair);

    cluster.start();
    await_refusal(&cluster);
    cluster.run("wait --timeout 2s").exits(1);
    cluster.tell("a: select id from t => 2\nb: select id from t => 1");
    assert_eq!(cluster.node("b").metric("toklat_received_bytes_total", &[]).unwrap_or(0.0), 0.0);

    cluster.kill();
    for file in pair {
        fs::remove_file(cluster.folder().join(file)).expect("it was copied there");
    }
    cluster.tell("toklat certs\nheal\nall: select id from t =>");
}
