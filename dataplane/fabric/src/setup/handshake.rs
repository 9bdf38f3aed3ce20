//! Challenge and response. Each side proves that it knows the secret without sending it.
//!
//! ```text
//! dialer    magic, version, nonce    acceptor    yes, nonce
//! dialer    proof                    acceptor    yes, proof
//! dialer    request                  acceptor    yes, pass, reply
//! ```
//! In place of any "yes" the acceptor may say no and give a reason. That form, the magic and the
//! place of the version never change, so that any two versions can tell each other why they part.
//! The dialer goes first, so an unauthenticated peer learns nothing to guess the secret from.

use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::channel::Channel;
use super::random;
use crate::Error;

const MAGIC: &[u8; 8] = b"tercet\r\n";
/// Covers this handshake and the framing of every provider.
const VERSION: u32 = 1;

const NO: u8 = 0;
const YES: u8 = 1;

type Nonce = [u8; 32];

/// What peers must share. Having none is a secret too, and matches only none.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secret(Vec<u8>);

impl AsRef<[u8]> for Secret {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Secret {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self(bytes.into())
    }

    /// A byte-order mark and white space at either end do not count, so that a file means the same
    /// from any editor.
    pub fn from_text(text: &[u8]) -> Self {
        Self::new(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The role keeps a proof from being reflected; the nonces keep it from being replayed.
    fn proof(&self, role: &[u8; 8], dialer: &Nonce, acceptor: &Nonce) -> Hmac<Sha256> {
        let mut mac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes any key length");
        for part in [&MAGIC[..], &VERSION.to_le_bytes(), role, dialer, acceptor] {
            mac.update(part);
        }
        mac
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Secret(..)")
    }
}

pub(super) async fn say_yes(
    channel: &mut Channel,
    first: &[u8],
    second: &[u8],
) -> Result<(), Error> {
    channel.send(&[&[YES], first, second]).await
}

/// Tells the dialer why, as far as it listens, and gives the same reason back for our own log.
pub(super) async fn say_no(channel: &mut Channel, reason: String) -> Error {
    _ = channel.send(&[&[NO], reason.as_bytes()]).await;
    Error::Refused(reason)
}

pub(super) async fn receive_acceptance(channel: &mut Channel) -> Result<Vec<u8>, Error> {
    match channel.receive().await?.split_first() {
        Some((&YES, rest)) => Ok(rest.to_vec()),
        Some((&NO, reason)) => {
            Err(Error::Rejected(String::from_utf8_lossy(reason).replace(char::is_control, " ")))
        }
        _ => Err(Error::Malformed("something that is not a tercet handshake")),
    }
}

pub(super) async fn prove_as_dialer(channel: &mut Channel, secret: &Secret) -> Result<(), Error> {
    let ours: Nonce = random()?;
    channel.send(&[MAGIC, &VERSION.to_le_bytes(), &ours]).await?;
    let theirs = Nonce::try_from(receive_acceptance(channel).await?);
    let theirs = theirs.map_err(|_| Error::Malformed("a challenge of the wrong size"))?;
    channel.send(&[&secret.proof(b"dialer  ", &ours, &theirs).finalize().into_bytes()]).await?;
    let proof = receive_acceptance(channel).await?;
    (secret.proof(b"acceptor", &ours, &theirs).verify_slice(&proof)).map_err(|_| {
        Error::Refused("wrong secret: the peer could not prove that it has ours".into())
    })
}

pub(super) async fn prove_as_acceptor(channel: &mut Channel, secret: &Secret) -> Result<(), Error> {
    let hello = channel.receive().await?;
    let Some((&version, theirs)) = hello.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk)
    else {
        return Err(Error::Malformed("something that is not a tercet handshake"));
    };
    let version = u32::from_le_bytes(version);
    if version != VERSION {
        let reason = format!(
            "wrong version: the dialer speaks fabric version {version}, the listener {VERSION}"
        );
        return Err(say_no(channel, reason).await);
    }
    let theirs =
        Nonce::try_from(theirs).map_err(|_| Error::Malformed("a nonce of the wrong size"))?;
    let ours: Nonce = random()?;
    say_yes(channel, &ours, &[]).await?;
    let proof = channel.receive().await?;
    if secret.proof(b"dialer  ", &theirs, &ours).verify_slice(&proof).is_err() {
        let reason = "wrong secret: both sides need the same --secret-file";
        return Err(say_no(channel, reason.into()).await);
    }
    say_yes(channel, &secret.proof(b"acceptor", &theirs, &ours).finalize().into_bytes(), &[]).await
}
