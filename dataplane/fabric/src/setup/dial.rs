//! The side that opens a connection.

use tokio::net::{TcpStream, UnixStream};

use super::channel::Channel;
use super::handshake::{prove_as_dialer, receive_acceptance};
use super::{ByteStream, CONNECT_TIMEOUT, Encryption, Pass, Secrets, in_time};
use crate::endpoint::Established;
use crate::error::During;
use crate::{Address, Connection, EndpointContext, Error, shm};

/// Connects, proves the secret, sends `request` and waits for the listener's answer. A current
/// secret that is a [`VolumeKey`](crate::VolumeKey) is proved as one.
pub async fn dial(
    address: &Address,
    secrets: &Secrets,
    encryption: Encryption,
    request: &[u8],
) -> Result<Offer, Error> {
    let (channel, reached) = connect_to_any(address).await?;
    let mut channel =
        in_time("proving the secret", prove_as_dialer(channel, secrets, encryption)).await?;
    let answer = in_time("waiting for the reply to a request", async {
        channel.send(&[request]).await?;
        receive_acceptance(&mut channel).await
    })
    .await?;
    let (&pass, reply) = answer.split_first_chunk().ok_or(Error::Malformed("a short answer"))?;
    Ok(Offer { channel, reached, pass, reply: reply.to_vec() })
}

/// Also returns the place that answered.
async fn connect_to_any(address: &Address) -> Result<(Channel, Address), Error> {
    let mut result = Err(Error::Unreachable);
    for found in address.discover().await? {
        let attempt = tokio::time::timeout(CONNECT_TIMEOUT, connect(&found));
        let channel = attempt.await.unwrap_or(Err(Error::Unreachable));
        result = channel.map(|channel| (channel, found));
        if result.is_ok() {
            break;
        }
    }
    result
}

async fn connect(address: &Address) -> Result<Channel, Error> {
    match address {
        Address::Shm(path) => {
            UnixStream::connect(path).await.during("connecting").map(Channel::Shm)
        }
        Address::Tcp(place) => {
            let addresses = place.resolve().await?;
            Channel::over_tcp(TcpStream::connect(&addresses[..]).await.during("connecting")?)
        }
        #[cfg(feature = "verbs")]
        Address::Rdma(place) => {
            crate::verbs::Bootstrap::connect(place.resolve().await?[0]).await.map(Channel::Verbs)
        }
        #[cfg(not(feature = "verbs"))]
        Address::Rdma(_) => Err(Error::Rdma("this tercet was built without verbs".into())),
    }
}

/// A request that the listener said yes to.
#[derive(Debug)]
pub struct Offer {
    channel: Channel,
    reached: Address,
    #[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only verbs connects twice"))]
    pass: Pass,
    reply: Vec<u8>,
}

impl Offer {
    /// The place that answered, with its name resolved.
    pub fn reached(&self) -> &Address {
        &self.reached
    }

    pub fn reply(&self) -> &[u8] {
        &self.reply
    }

    pub fn is_encrypted(&self) -> bool {
        self.channel.is_encrypted()
    }

    /// The stream itself, for a protocol that stays on the control thread. `None` unless it is TCP.
    pub fn into_tcp_stream(self) -> Option<Box<dyn ByteStream>> {
        self.channel.into_byte_stream()
    }

    /// Only if the listener used [`accept`](crate::ConnectRequest::accept).
    pub async fn open(self, endpoint_context: &EndpointContext) -> Result<Connection, Error> {
        Ok(Connection(match self.channel {
            Channel::Shm(stream) => Established::Shm(
                in_time("opening the data connection", shm::join(stream, endpoint_context)).await?,
            ),
            channel @ (Channel::Tcp(_) | Channel::Tls(_)) => {
                Established::Tcp(channel.into_data_socket(endpoint_context, None)?)
            }
            #[cfg(feature = "verbs")]
            Channel::Verbs(bootstrap) => Established::Verbs(
                in_time(
                    "opening the data connection",
                    bootstrap.dial_data(&self.pass, endpoint_context),
                )
                .await?,
            ),
        }))
    }
}
