//! The client of one endpoint of etcd, with TLS and a login if the config has them.

use std::error::Error as _;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use etcd_client::{Client, ConnectOptions, Error, Identity, TlsOptions};
use tercet_fabric::HostPort;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::{TIMEOUT, asks_for_login};
use crate::config::EtcdCredentials;
use crate::support::tls::{self, cause_of};

const LOGINS_ARE_OFF: &str = "authentication is not enabled";

pub(super) struct Channel {
    /// Its clones share the token.
    pub client: Client,
    pub credentials: EtcdCredentials,
    endpoint: (String, SocketAddr),
    /// When the last login ended. It is held during one, since each costs etcd about 0.1 s of CPU.
    logged_in_at: Mutex<Option<Instant>>,
}

pub(super) async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, Error>>,
) -> Result<T> {
    timeout(limit, call).await.map_err(|_| anyhow!("no answer within {limit:?}"))?.map_err(
        |error| match error {
            // Its own message is as bare as "transport error".
            Error::GRpcStatus(status) => match status.source() {
                Some(cause) => anyhow!("{}: {}", status.message(), cause_of(cause)),
                None => anyhow!("{}", status.message()),
            },
            error => error.into(),
        },
    )
}

/// Why etcd's TLS refuses this side, if it does. TLS 1.3 says so only after the handshake, and etcd's
/// client then mostly reports a closed connection.
async fn refusal_of_certificate(
    host: &str,
    address: SocketAddr,
    credentials: &EtcdCredentials,
    limit: Duration,
) -> Option<anyhow::Error> {
    let config = credentials.tls_config()?;
    let listen = async {
        let stream = TcpStream::connect(address).await.ok()?;
        tls::connect(stream, host, Some(config)).await.ok()?.read_u8().await.err()
    };
    let error = timeout(limit, listen).await.ok()??;
    (error.kind() == ErrorKind::InvalidData).then(|| anyhow!("TLS failed: {}", cause_of(&error)))
}

impl Channel {
    /// Sends nothing yet. `address` is one of those of `host`, which etcd's certificate must name.
    pub(super) async fn new(
        host: &str,
        address: SocketAddr,
        credentials: EtcdCredentials,
        connect_timeout: Duration,
    ) -> Result<Rc<Self>> {
        credentials.check_dates()?;
        // Otherwise a member that is cut off from the rest would keep a watch open, and silent.
        let mut options =
            ConnectOptions::new().with_require_leader(true).with_connect_timeout(connect_timeout);
        if let Some(authorities) = &credentials.authorities {
            let anchors = authorities.roots.roots.clone();
            let mut tls = TlsOptions::new().domain_name(host).trust_anchors(anchors);
            if let Some([chain, key]) = credentials.identity.as_ref().map(|own| &own.pem) {
                tls = tls.identity(Identity::from_pem(chain, key));
            }
            options = options.with_tls(tls);
        }
        let scheme = if credentials.authorities.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", HostPort::from(address));
        let client = within(TIMEOUT, Client::connect([url], Some(options))).await?;
        let endpoint = (host.into(), address);
        Ok(Rc::new(Self { client, credentials, endpoint, logged_in_at: Mutex::default() }))
    }

    /// Makes the first request, which shows whether etcd takes this side's certificate.
    pub(super) async fn begin<T>(
        &self,
        limit: Duration,
        first: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let began = Instant::now();
        let error = match first.await {
            Err(error) => error,
            success => return success,
        };
        let (host, address) = &self.endpoint;
        let left = limit.saturating_sub(began.elapsed());
        Err(refusal_of_certificate(host, *address, &self.credentials, left).await.unwrap_or(error))
    }

    /// Gets a token, if there is a user and it has had none since `since`.
    pub(super) async fn log_in(&self, since: Instant) -> Result<()> {
        let Some(login) = &self.credentials.login else { return Ok(()) };
        let mut logged_in_at = self.logged_in_at.lock().await;
        if logged_in_at.is_some_and(|at| at >= since) {
            return Ok(());
        }
        match within(TIMEOUT, self.client.clone().update_user(Some(login.clone()))).await {
            // So processes can be given their password before etcd asks for it.
            Err(error) if error.to_string().contains(LOGINS_ARE_OFF) => {}
            outcome => outcome.with_context(|| format!("logging in as {}", login.0))?,
        }
        *logged_in_at = Some(Instant::now());
        Ok(())
    }

    /// Makes a request, and once more after a login if etcd asks for one. etcd has not carried out a
    /// request that it has refused so.
    pub(super) async fn call<T>(
        &self,
        limit: Duration,
        request: impl AsyncFn(Client) -> Result<T, Error>,
    ) -> Result<T> {
        let began = Instant::now();
        match within(limit, request(self.client.clone())).await {
            Err(error) if asks_for_login(&error) => {
                if self.credentials.login.is_none() {
                    return Err(anyhow!("it needs `etcd_user` and `etcd_password_file`: {error}"));
                }
                self.log_in(began).await?;
                within(limit, request(self.client.clone())).await
            }
            outcome => outcome,
        }
    }
}
