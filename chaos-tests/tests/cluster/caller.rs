//! Calls node a with one of the cluster's own certificates.

use std::net::Ipv4Addr;
use std::sync::Arc;

use quinn::crypto::rustls::QuicClientConfig;
use quinn::{ClientConfig, Connection, ConnectionError, Endpoint};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use toklat_chaos_tests::Cluster;
use toklat_protocol::{ALPN, Frame, MAX_FRAME_BYTES};

/// `holder` is the stem of the files in tls/.
pub async fn connect(
    cluster: &Cluster,
    holder: &str,
    versions: &[&[u8]],
) -> Result<Connection, ConnectionError> {
    let tls_dir = cluster.folder().join("tls");
    let [authority, own] = ["ca", holder].map(|stem| {
        CertificateDer::from_pem_file(tls_dir.join(format!("{stem}.crt"))).expect("a PEM file")
    });
    let key = PrivateKeyDer::from_pem_file(tls_dir.join(format!("{holder}.key")));
    let mut roots = rustls::RootCertStore::empty();
    roots.add(authority).expect("a CA's certificate");
    #[expect(deprecated, reason = "only one provider is built in")]
    let tls = rustls::ClientConfig::builder().with_root_certificates(roots);
    let mut tls = tls.with_client_auth_cert(vec![own], key.expect("a PEM file")).expect("a pair");
    tls.alpn_protocols = versions.iter().map(|version| version.to_vec()).collect();
    let config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).expect("TLS 1.3")));
    let endpoint = Endpoint::client((Ipv4Addr::LOCALHOST, 0).into()).expect("a UDP socket");
    endpoint.connect_with(config, cluster.node("a").peer, "a-node.toklat").expect("valid").await
}

/// The answer to one frame, or why the node closed the connection instead.
pub async fn ask(cluster: &Cluster, holder: &str, frame: Frame) -> Result<String, String> {
    let connection = connect(cluster, holder, ALPN).await.expect("the handshake succeeds");
    let exchange = async {
        let (mut sender, mut receiver) = connection.open_bi().await.ok()?;
        let body = frame.encode();
        sender.write_all(&[&(body.len() as u32).to_be_bytes(), &*body].concat()).await.ok()?;
        sender.finish().ok()?;
        receiver.read_to_end(MAX_FRAME_BYTES).await.ok().filter(|answer| !answer.is_empty())
    };
    match exchange.await {
        Some(answer) => Ok(String::from_utf8_lossy(&answer).into_owned()),
        None => Err(connection.closed().await.to_string()),
    }
}
