//! Runs rustls's handshake, and takes the traffic secrets from it.

use std::sync::{Arc, LazyLock, OnceLock};
use std::{fmt, io};

use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::cipher_suite;
use rustls::pki_types::ServerName;
use rustls::{
    ClientConfig, ClientConnection, Connection, KeyLog, ServerConfig, ServerConnection, Side,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::keys::{Keys, Suite};
use super::{HEADER_BYTES, Session, Stream};

const BINDING_LABEL: &[u8] = b"EXPORTER-Channel-Binding";

/// ring, with the cipher suites of TLS 1.3 and the fastest first.
pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let cipher_suites = vec![
            cipher_suite::TLS13_AES_128_GCM_SHA256,
            cipher_suite::TLS13_AES_256_GCM_SHA384,
            cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
        ];
        #[allow(deprecated, reason = "rustls warns that ring has no post-quantum key exchange")]
        let defaults = rustls::crypto::ring::default_provider();
        Arc::new(CryptoProvider { cipher_suites, ..defaults })
    });
    PROVIDER.clone()
}

/// Catches one connection's secrets. rustls's interface for kernel TLS gives only keys, and
/// allocates to update them.
#[derive(Default)]
struct TrafficSecrets {
    client: OnceLock<Vec<u8>>,
    server: OnceLock<Vec<u8>>,
}

impl KeyLog for TrafficSecrets {
    fn log(&self, label: &str, _client_random: &[u8], secret: &[u8]) {
        match label {
            "CLIENT_TRAFFIC_SECRET_0" => _ = self.client.set(secret.into()),
            "SERVER_TRAFFIC_SECRET_0" => _ = self.server.set(secret.into()),
            _ => {}
        }
    }
}

impl fmt::Debug for TrafficSecrets {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("TrafficSecrets(..)")
    }
}

fn invalid(cause: rustls::Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

/// The server's side, with no timeout. A failure of TLS itself is `InvalidData` around a
/// [`rustls::Error`], and the peer has been sent its alert.
pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
    stream: S,
    config: &ServerConfig,
) -> io::Result<Stream<S>> {
    let (mut config, secrets) = (config.clone(), Arc::<TrafficSecrets>::default());
    (config.key_log, config.enable_secret_extraction) = (secrets.clone(), true);
    // A resumed session would not show its certificate again, which may have expired since.
    config.send_tls13_tickets = 0;
    let connection = ServerConnection::new(config.into()).map_err(invalid)?;
    complete(stream, connection.into(), Side::Server, &secrets).await
}

/// The client's side of [`accept`].
pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
    stream: S,
    config: &ClientConfig,
    name: ServerName<'static>,
) -> io::Result<Stream<S>> {
    let (mut config, secrets) = (config.clone(), Arc::<TrafficSecrets>::default());
    (config.key_log, config.enable_secret_extraction) = (secrets.clone(), true);
    let connection = ClientConnection::new(config.into(), name).map_err(invalid)?;
    complete(stream, connection.into(), Side::Client, &secrets).await
}

async fn complete<S: AsyncRead + AsyncWrite + Unpin>(
    mut stream: S,
    mut connection: Connection,
    side: Side,
    secrets: &TrafficSecrets,
) -> io::Result<Stream<S>> {
    while connection.is_handshaking() {
        write_records(&mut stream, &mut connection).await?;
        if let Err(cause) = read_record(&mut stream, &mut connection).await {
            _ = write_records(&mut stream, &mut connection).await;
            return Err(cause);
        }
    }
    write_records(&mut stream, &mut connection).await?;
    let suite = connection.negotiated_cipher_suite().and_then(|suite| Suite::of(suite.suite()));
    let (Some(suite), Some(client), Some(server)) =
        (suite, secrets.client.get(), secrets.server.get())
    else {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "only TLS 1.3 is supported"));
    };
    let (mut client, mut server) = (Keys::new(suite, client), Keys::new(suite, server));
    let peer_certificates = connection.peer_certificates().unwrap_or_default().to_vec();
    let channel_binding = connection.export_keying_material([0; 32], BINDING_LABEL, None);
    let channel_binding = channel_binding.map_err(invalid)?;
    // The session must not use a nonce again that rustls has used.
    let used = connection.dangerous_extract_secrets().map_err(invalid)?;
    (client.sequence, server.sequence) =
        if side == Side::Client { (used.tx.0, used.rx.0) } else { (used.rx.0, used.tx.0) };
    let session = Session::new(side, client, server);
    Ok(Stream { inner: stream, session, peer_certificates, channel_binding, surplus_bytes: 0 })
}

async fn write_records(
    stream: &mut (impl AsyncWrite + Unpin),
    connection: &mut Connection,
) -> io::Result<()> {
    let mut records = Vec::new();
    while connection.wants_write() {
        connection.write_tls(&mut records)?;
    }
    stream.write_all(&records).await
}

/// Reads no further than one record, since all that follows the handshake belongs to the session.
async fn read_record(
    stream: &mut (impl AsyncRead + Unpin),
    connection: &mut Connection,
) -> io::Result<()> {
    let mut header = [0; HEADER_BYTES];
    stream.read_exact(&mut header).await?;
    // This refuses what is not TLS, without waiting for as many bytes as it seems to announce.
    feed(connection, &header)?;
    let mut body = vec![0; u16::from_be_bytes([header[3], header[4]]).into()];
    stream.read_exact(&mut body).await?;
    feed(connection, &body)
}

fn feed(connection: &mut Connection, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        if connection.read_tls(&mut bytes)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        connection.process_new_packets().map_err(invalid)?;
    }
    Ok(())
}
