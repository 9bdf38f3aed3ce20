//! What both ends of a TLS handshake with certificates need, above all its failures in plain words.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow};
use humantime::format_rfc3339_seconds;
use rustls::pki_types::{ServerName, UnixTime};
use rustls::{AlertDescription, CertificateError, ClientConfig, PeerIncompatible};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

/// How long a refused peer has to read why.
const LINGER: Duration = Duration::from_secs(1);

/// A connection with or without TLS.
pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Starts TLS if there is a config. The server's certificate must name `host`.
pub(crate) async fn connect(
    stream: TcpStream,
    host: &str,
    config: Option<Arc<ClientConfig>>,
) -> Result<Box<dyn Stream>> {
    let Some(config) = config else { return Ok(Box::new(stream)) };
    let name =
        ServerName::try_from(host.to_owned()).context("no certificate can name this host")?;
    let secured = TlsConnector::from(config).connect(name, stream).await;
    Ok(Box::new(secured.map_err(|cause| anyhow!("TLS failed: {}", cause_of(&cause)))?))
}

/// Closes a connection whose peer is still to read why. Closing with unread bytes would send a
/// reset, which can overtake the reason.
pub(crate) async fn linger(stream: &mut TcpStream) {
    _ = stream.shutdown().await;
    _ = tokio::time::timeout(LINGER, tokio::io::copy(stream, &mut tokio::io::sink())).await;
}

/// The innermost cause of an error, explained if it comes from TLS.
pub(crate) fn cause_of(error: &(dyn Error + 'static)) -> String {
    if let Some(error) = error.downcast_ref() {
        return explain(error);
    }
    // The source of an `io::Error` skips the error that it wraps.
    let wrapped =
        error.downcast_ref().and_then(io::Error::get_ref).map(|inner| inner as &dyn Error);
    wrapped.or_else(|| error.source()).map_or_else(|| error.to_string(), cause_of)
}

pub(crate) fn explain(error: &rustls::Error) -> String {
    use rustls::Error::*;
    match error {
        InvalidCertificate(fault) => explain_certificate(fault),
        NoCertificatesPresented => "it has shown no certificate".into(),
        AlertReceived(alert) => {
            let meaning = match alert {
                AlertDescription::CertificateExpired => "this side's certificate has expired",
                AlertDescription::CertificateRequired => "it wants a certificate from this side",
                AlertDescription::UnknownCA => "it does not trust this side's authority",
                AlertDescription::BadCertificate | AlertDescription::CertificateUnknown => {
                    "it does not accept this side's certificate, or misses one"
                }
                _ => "it has ended the handshake",
            };
            format!("{meaning} (alert {alert:?})")
        }
        PeerIncompatible(
            self::PeerIncompatible::SupportedVersionsExtensionRequired
            | self::PeerIncompatible::Tls12NotOfferedOrEnabled
            | self::PeerIncompatible::Tls12NotOffered,
        ) => "it does not offer TLS 1.3".into(),
        InvalidMessage(rustls::InvalidMessage::InvalidContentType) => {
            "it does not speak TLS".into()
        }
        error => error.to_string(),
    }
}

fn explain_certificate(fault: &CertificateError) -> String {
    let date = |time: &UnixTime| {
        format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time.as_secs())).to_string()
    };
    // rustls has no variants of its own for the last two.
    let text = fault.to_string();
    match fault {
        CertificateError::ExpiredContext { not_after, .. } => {
            format!("its certificate expired at {}", date(not_after))
        }
        CertificateError::Expired => "its certificate has expired".into(),
        CertificateError::NotValidYetContext { not_before, .. } => {
            format!("its certificate is not valid before {}", date(not_before))
        }
        CertificateError::UnknownIssuer | CertificateError::BadSignature => {
            "its certificate is from an unknown authority".into()
        }
        _ if text.contains("CaUsedAsEndEntity") => {
            "its certificate is an authority's; make one with basicConstraints=CA:FALSE".into()
        }
        _ if text.contains("UnsupportedCertVersion") => {
            "the certificate is X.509 version 1; make one with extensions, such as a subjectAltName"
                .into()
        }
        _ => format!("invalid certificate: {}", text.replace(char::is_control, " ")),
    }
}
