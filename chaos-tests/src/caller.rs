//! Calls node a over QUIC, with one of the cluster's own certificates or with none.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::rustls::QuicClientConfig;
use quinn::{ClientConfig, Connection, ConnectionError, Endpoint, TransportConfig};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use toklat_protocol::{ALPN, Frame, MAX_FRAME_BYTES};

use crate::{Cluster, PATIENCE};

/// `holder` is the stem of the files in tls/.
pub async fn connect(
    cluster: &Cluster,
    holder: Option<&str>,
    versions: &[&[u8]],
) -> Result<Connection, ConnectionError> {
    let file = |stem: &str, end| cluster.folder().join(format!("tls/{stem}.{end}"));
    let certificate = |stem| CertificateDer::from_pem_file(file(stem, "crt")).expect("a PEM file");
    let mut authority = rustls::RootCertStore::empty();
    authority.add(certificate("ca")).expect("a CA's certificate");
    #[expect(deprecated, reason = "only one provider is built in")]
    let tls = rustls::ClientConfig::builder().with_root_certificates(authority);
    let mut tls = match holder {
        Some(holder) => {
            let key = PrivateKeyDer::from_pem_file(file(holder, "key")).expect("a PEM file");
            tls.with_client_auth_cert(vec![certificate(holder)], key).expect("a matching key")
        }
        None => tls.with_no_client_auth(),
    };
    tls.alpn_protocols = versions.iter().map(|version| version.to_vec()).collect();
    let mut config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).expect("TLS 1.3")));
    let mut transport = TransportConfig::default();
    transport.keep_alive_interval(Some(Duration::from_millis(200)));
    config.transport_config(Arc::new(transport));
    let endpoint = Endpoint::client((Ipv4Addr::LOCALHOST, 0).into()).expect("a UDP socket");
    endpoint.connect_with(config, cluster.node("a").peer, "a-node.toklat").expect("valid").await
}

pub fn with_length(frame: &[u8]) -> Vec<u8> {
    [&(frame.len() as u32).to_be_bytes(), frame].concat()
}

/// Sends `bytes` on a new stream, and returns all that comes back.
pub async fn exchange(connection: &Connection, bytes: &[u8]) -> Option<String> {
    let (mut sender, mut receiver) = connection.open_bi().await.ok()?;
    sender.write_all(bytes).await.ok()?;
    sender.finish().ok()?;
    let answer = tokio::time::timeout(PATIENCE, receiver.read_to_end(MAX_FRAME_BYTES)).await;
    Some(String::from_utf8_lossy(&answer.expect("an answer or a refusal").ok()?).into_owned())
}

/// The answer to one frame, or why the node closed the connection instead.
pub async fn ask(cluster: &Cluster, holder: &str, frame: Frame) -> Result<String, String> {
    let connection = connect(cluster, Some(holder), ALPN).await.expect("the handshake succeeds");
    match exchange(&connection, &with_length(&frame.encode())).await {
        Some(answer) if !answer.is_empty() => Ok(answer),
        _ => Err(connection.closed().await.to_string()),
    }
}
