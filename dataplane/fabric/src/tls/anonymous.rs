//! TLS between peers that have no certificates. The listener shows a raw public key (RFC 7250) that
//! its process has made up, and the dialer takes any. So this proves nothing by itself: the fabric's
//! handshake follows inside it, and ties its proofs to the session.

use std::io;
use std::sync::{Arc, LazyLock};

use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::ring::sign::any_eddsa_type;
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    ClientConfig, DigitallySignedStruct, Error, PeerIncompatible, ServerConfig, SignatureScheme,
};
use tokio::net::TcpStream;

use super::{Stream, provider};

pub(crate) async fn accept(stream: TcpStream) -> io::Result<Stream<TcpStream>> {
    static CONFIG: LazyLock<Result<ServerConfig, Error>> = LazyLock::new(server_config);
    super::accept(stream, CONFIG.as_ref().map_err(io::Error::other)?).await
}

pub(crate) async fn connect(stream: TcpStream) -> io::Result<Stream<TcpStream>> {
    static CONFIG: LazyLock<Result<ClientConfig, Error>> = LazyLock::new(client_config);
    let name = stream.peer_addr()?.ip().into();
    super::connect(stream, CONFIG.as_ref().map_err(io::Error::other)?, name).await
}

pub(super) fn server_config() -> Result<ServerConfig, Error> {
    let pair = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new());
    let key = any_eddsa_type(&pair.map_err(|_| Error::FailedToGetRandomBytes)?.as_ref().into())?;
    let public = key.public_key().expect("ring's keys give it").to_vec();
    let key = Arc::new(CertifiedKey::new(vec![public.into()], key));
    Ok(ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key))))
}

fn client_config() -> Result<ClientConfig, Error> {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyRawKey))
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    Ok(config)
}

#[derive(Debug)]
pub(super) struct AnyRawKey;

impl ServerCertVerifier for AnyRawKey {
    fn verify_server_cert(
        &self,
        _key: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp_response: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _message: &[u8],
        _key: &CertificateDer<'_>,
        _signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = provider().signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &key[..].into(), signature, &algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
