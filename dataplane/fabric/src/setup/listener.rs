//! The side that takes connections. Each is a one-shot request, which an answer consumes.

use std::net::IpAddr;
use std::time::Duration;

use tokio::net::TcpListener;

use super::channel::Channel;
use super::handshake::{prove_as_acceptor, say_no, say_yes};
use super::{
    ByteStream, Encryption, KeyLabel, Keyring, Pass, PrivateUnixListener, Secrets, bind_tcp,
    in_time,
};
use crate::endpoint::Established;
use crate::error::During;
use crate::{Address, Connection, EndpointContext, Error, shm};

/// Whoever accepts sends heartbeats and answers, so a dialer that takes none for this long is gone
/// or stuck. The reverse does not hold: a slow disk rightly keeps requests waiting.
const DIALER_TIMEOUT: Duration = Duration::from_millis(1500);

#[derive(Debug)]
pub struct Listener {
    transport: Transport,
    address: Address,
    encryption: Encryption,
}

#[derive(Debug)]
enum Transport {
    Shm(PrivateUnixListener),
    Tcp(TcpListener),
    #[cfg(feature = "verbs")]
    Verbs(crate::verbs::Listener),
}

impl Listener {
    /// Refuses to face other hosts without a secret. It keeps none: each handshake is given them.
    pub async fn bind(
        address: &Address,
        secrets: &Secrets,
        encryption: Encryption,
    ) -> Result<Self, Error> {
        let secret = secrets.current();
        let needs_secret = |who| Error::Refused(format!("{who} needs --secret-file"));
        let (transport, address) = match address {
            Address::Shm(path) => {
                (Transport::Shm(PrivateUnixListener::bind(path)?), address.clone())
            }
            Address::Tcp(place) => {
                let wanted = place.resolve().await?[0];
                if secret.is_empty() && !wanted.ip().to_canonical().is_loopback() {
                    return Err(needs_secret("off loopback, a listener"));
                }
                let listener = bind_tcp(wanted)?;
                let bound = listener.local_addr().during("listening")?;
                (Transport::Tcp(listener), Address::Tcp(bound.into()))
            }
            // RDMA has no loopback: the kernel treats 127.0.0.1 as a wildcard over all devices.
            Address::Rdma(_) if secret.is_empty() => {
                return Err(needs_secret("an RDMA listener always"));
            }
            #[cfg(feature = "verbs")]
            Address::Rdma(place) => {
                let (listener, bound) = crate::verbs::Listener::bind(place.resolve().await?[0])?;
                (Transport::Verbs(listener), Address::Rdma(bound.into()))
            }
            #[cfg(not(feature = "verbs"))]
            Address::Rdma(_) => {
                return Err(Error::Rdma("this tercet was built without verbs".into()));
            }
        };
        Ok(Self { transport, address, encryption })
    }

    /// With the real port, if 0 was asked for.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Waits for no peer's handshake. An error leaves the listener usable.
    pub async fn accept(&mut self) -> Result<Incoming, Error> {
        let (channel, peer, address) = match &mut self.transport {
            Transport::Shm(listener) => {
                let stream = listener.accept().await.during("accepting")?;
                let process = stream.peer_cred().ok().and_then(|peer| peer.pid()).unwrap_or(0);
                (Channel::Shm(stream), format!("process {process}"), None)
            }
            Transport::Tcp(listener) => {
                let (stream, peer) = listener.accept().await.during("accepting")?;
                (Channel::over_tcp(stream)?, peer.ip().to_string(), Some(peer.ip()))
            }
            #[cfg(feature = "verbs")]
            Transport::Verbs(listener) => {
                let bootstrap = listener.accept().await?;
                // Only a Unix socket may go without an address, since that admits its owner.
                let unknown = std::net::Ipv6Addr::UNSPECIFIED.into();
                let peer = bootstrap.peer().map_or(unknown, |peer| peer.ip());
                (Channel::Verbs(bootstrap), peer.to_string(), Some(peer))
            }
        };
        Ok(Incoming { channel, peer, address, encryption: self.encryption })
    }
}

/// A peer that has proved nothing yet.
#[derive(Debug)]
pub struct Incoming {
    channel: Channel,
    peer: String,
    address: Option<IpAddr>,
    encryption: Encryption,
}

impl Incoming {
    /// The peer's address or process, for the log.
    pub fn peer(&self) -> &str {
        &self.peer
    }

    /// `None` over shared memory.
    pub fn address(&self) -> Option<IpAddr> {
        self.address
    }

    pub async fn authenticate(self, keyring: &impl Keyring) -> Result<ConnectRequest, Error> {
        let Self { channel, encryption, .. } = self;
        in_time("proving the secret", async {
            let (mut channel, key) = prove_as_acceptor(channel, keyring, encryption).await?;
            Ok(ConnectRequest { body: channel.receive().await?, channel, key })
        })
        .await
    }
}

/// What a peer that has proved a secret or a key asks for.
#[derive(Debug)]
pub struct ConnectRequest {
    channel: Channel,
    body: Vec<u8>,
    key: Option<KeyLabel>,
}

impl ConnectRequest {
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// The key that the peer has proved. `None` if it has proved a secret.
    pub fn key(&self) -> Option<KeyLabel> {
        self.key
    }

    pub fn is_encrypted(&self) -> bool {
        self.channel.is_encrypted()
    }

    pub async fn reject(mut self, reason: &str) {
        _ = in_time("sending a reply", async {
            Ok(say_no(&mut self.channel, reason.into()).await)
        })
        .await;
    }

    /// Replies, and opens no connection.
    pub async fn answer(mut self, reply: &[u8]) -> Result<(), Error> {
        in_time("sending a reply", say_yes(&mut self.channel, &Pass::default(), reply)).await
    }

    /// Says yes, and gives the stream itself, as [`into_tcp_stream`](crate::Offer::into_tcp_stream) does.
    pub async fn accept_tcp_stream(mut self) -> Result<Box<dyn ByteStream>, Error> {
        in_time("sending a reply", say_yes(&mut self.channel, &Pass::default(), &[])).await?;
        let stream = self.channel.into_byte_stream();
        stream.ok_or_else(|| Error::Refused("this request needs a TCP listener".into()))
    }

    pub async fn accept(
        self,
        reply: &[u8],
        endpoint_context: &EndpointContext,
    ) -> Result<Connection, Error> {
        in_time("opening the data connection", establish(self.channel, reply, endpoint_context))
            .await
            .map(Connection)
    }
}

async fn establish(
    mut channel: Channel,
    reply: &[u8],
    endpoint_context: &EndpointContext,
) -> Result<Established, Error> {
    let preparation = match prepare(&channel, endpoint_context).await {
        Ok(preparation) => preparation,
        Err(error) => return Err(say_no(&mut channel, error.to_string()).await),
    };
    let pass = match &preparation {
        #[cfg(feature = "verbs")]
        Preparation::Verbs(expected) => expected.pass(),
        _ => Pass::default(),
    };
    say_yes(&mut channel, &pass, reply).await?;
    Ok(match (preparation, channel) {
        (Preparation::Shm(invitation), Channel::Shm(stream)) => {
            Established::Shm(invitation.send(stream, endpoint_context).await?)
        }
        (Preparation::Tcp, channel) => {
            Established::Tcp(channel.into_data_socket(endpoint_context, Some(DIALER_TIMEOUT))?)
        }
        #[cfg(feature = "verbs")]
        (Preparation::Verbs(expected), _open_until_done) => {
            Established::Verbs(expected.accept(endpoint_context).await?)
        }
        _ => unreachable!("prepared for this very channel"),
    })
}

/// Whatever can fail on this side, done before the peer is accepted.
enum Preparation {
    Shm(shm::Invitation),
    Tcp,
    #[cfg(feature = "verbs")]
    Verbs(crate::verbs::Expected),
}

#[cfg_attr(not(feature = "verbs"), allow(unused_variables, reason = "only verbs registers memory"))]
async fn prepare(
    channel: &Channel,
    endpoint_context: &EndpointContext,
) -> Result<Preparation, Error> {
    match channel {
        Channel::Shm(_) => shm::Invitation::new().map(Preparation::Shm),
        Channel::Tcp(_) | Channel::Tls(_) => Ok(Preparation::Tcp),
        #[cfg(feature = "verbs")]
        Channel::Verbs(bootstrap) => {
            bootstrap.expect_data(endpoint_context).await.map(Preparation::Verbs)
        }
    }
}
