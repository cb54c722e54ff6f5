//! TLS with libpq's levels of verification, and the hash that binds SCRAM to a channel.

use std::path::Path;
use std::sync::Arc;

use ring::digest;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use toklat_converge::Fault;
use x509_cert::Certificate;
use x509_cert::der::oid::db::rfc5912;
use x509_cert::der::{Decode, Encode};

use super::url::{Roots, Settings, SslMode};

/// Reads the files anew each time, so that renewed certificates need no restart.
pub(super) fn configuration(settings: &Settings) -> Result<Arc<ClientConfig>, Fault> {
    #[expect(deprecated, reason = "ring is the provider that builds with a C compiler alone")]
    let provider = Arc::new(crypto::ring::default_provider());
    let trusted = match &settings.roots {
        None => None,
        Some(Roots::System) => Some(rustls_native_certs::load_native_certs().certs),
        Some(Roots::File(path)) => Some(read_certificates("sslrootcert", path)?),
    };
    let verifier = Verifier {
        trusted,
        checks_name: settings.ssl_mode == SslMode::VerifyFull,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let Some((certificate, key_file)) = &settings.identity else {
        return Ok(Arc::new(builder.with_no_client_auth()));
    };
    let chain = read_certificates("sslcert", certificate)?;
    let key = PrivateKeyDer::from_pem_file(key_file);
    let key = key.map_err(|error| unusable("sslkey", key_file, &error))?;
    let configuration = builder.with_client_auth_cert(chain, key);
    configuration.map(Arc::new).map_err(|error| unusable("sslcert", certificate, &error))
}

fn read_certificates(parameter: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, Fault> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(certificates) if certificates.is_empty() => {
            Err(unusable(parameter, path, &"it holds no certificate"))
        }
        read => read.map_err(|error| unusable(parameter, path, &error)),
    }
}

fn unusable(parameter: &str, path: &Path, cause: &dyn std::fmt::Display) -> Fault {
    Fault::Stopped(format!(
        "{parameter} {} cannot be used: {cause}. Fix: name a readable, unencrypted PEM file",
        path.display()
    ))
}

/// `tls-server-end-point` of RFC 5929. Some signature algorithms define none.
pub(super) fn channel_binding(certificate: &CertificateDer<'_>) -> Option<Vec<u8>> {
    let hash = match Certificate::from_der(certificate).ok()?.signature_algorithm.oid {
        rfc5912::SHA_1_WITH_RSA_ENCRYPTION
        | rfc5912::SHA_256_WITH_RSA_ENCRYPTION
        | rfc5912::ECDSA_WITH_SHA_256 => &digest::SHA256,
        rfc5912::SHA_384_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_384 => &digest::SHA384,
        rfc5912::SHA_512_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_512 => &digest::SHA512,
        _ => return None,
    };
    Some(digest::digest(hash, certificate).as_ref().to_vec())
}

#[derive(Debug)]
struct Verifier {
    /// With `None`, the connection is encrypted but any certificate will do.
    trusted: Option<Vec<CertificateDer<'static>>>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(trusted) = &self.trusted else { return Ok(ServerCertVerified::assertion()) };
        let parsed = ParsedCertificate::try_from(certificate)?;
        if trusted.contains(certificate) {
            // A self-signed certificate as its own root, which path building would reject.
            let validity = decode(certificate)?.tbs_certificate.validity;
            let [from, until] = [validity.not_before, validity.not_after];
            let period = from.to_unix_duration().as_secs()..=until.to_unix_duration().as_secs();
            if !period.contains(&now.as_secs()) {
                return Err(CertificateError::Expired.into());
            }
        } else {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(trusted.iter().cloned());
            let all = self.algorithms.all;
            verify_server_cert_signed_by_trust_anchor(&parsed, &roots, intermediates, now, all)?;
        }
        if self.checks_name {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    /// Goes by the bare key, because rustls does not parse the version 1 certificates that
    /// `openssl x509 -req` has long made.
    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = decode(certificate)?.tbs_certificate.subject_public_key_info.to_der();
        let key = key.map_err(|_| CertificateError::BadEncoding)?.into();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn decode(certificate: &CertificateDer<'_>) -> Result<Certificate, CertificateError> {
    Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)
}
