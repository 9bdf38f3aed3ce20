//! The messages of the handshake, and what its proofs cover.

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use super::{KeyLabel, Secret, random};
use crate::Error;

type Proof = [u8; 32];

/// One for the current secret, and one for a retiring one. Each is a guess, so there are no more.
const PROOFS_MAX: usize = 2;

const SECRETS: u8 = 0;
const KEY: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Dialer,
    Acceptor,
}

/// What each side says in the clear.
pub(super) struct Greeting {
    nonce: [u8; 32],
    pub wants_encryption: bool,
}

impl Greeting {
    pub(super) fn new(wants_encryption: bool) -> Result<Self, Error> {
        Ok(Self { nonce: random()?, wants_encryption })
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        [&self.nonce[..], &[self.wants_encryption.into()]].concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, Error> {
        match bytes.split_first_chunk() {
            Some((&nonce, &[wish @ (0 | 1)])) => Ok(Self { nonce, wants_encryption: wish == 1 }),
            _ => Err(Error::Malformed("a malformed greeting")),
        }
    }
}

/// A hash of both greetings and of the TLS session, as one side has seen them. The nonces keep a
/// proof from being replayed, and the session keeps it from being passed on to another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Transcript([u8; 32]);

impl Transcript {
    pub(super) fn of(greetings: &[u8], channel_binding: &[u8]) -> Self {
        Self(Sha256::new().chain_update(greetings).chain_update(channel_binding).finalize().into())
    }

    /// The role keeps a proof from being reflected.
    fn mac(&self, role: Role, secret: &Secret) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(secret.as_ref()).expect("HMAC takes any key length");
        let role = if role == Role::Dialer { b"dialer  " } else { b"acceptor" };
        Mac::chain_update(Mac::chain_update(mac, role), self.0)
    }

    pub(super) fn prove(&self, role: Role, secret: &Secret) -> Proof {
        self.mac(role, secret).finalize().into_bytes().into()
    }

    pub(super) fn is_proved(&self, role: Role, secret: &Secret, proof: &[u8]) -> bool {
        self.mac(role, secret).verify_slice(proof).is_ok()
    }
}

/// What the dialer says that it has, with the proofs.
pub(super) struct Claim {
    pub transcript: Transcript,
    /// `None` for the listener's own secret.
    pub key: Option<KeyLabel>,
    pub proofs: Vec<Proof>,
}

impl Claim {
    pub(super) fn encode(&self) -> Vec<u8> {
        let credential = match &self.key {
            None => vec![SECRETS],
            Some(KeyLabel { volume, id }) => [&[KEY][..], volume, id].concat(),
        };
        [&self.transcript.0[..], &credential, self.proofs.as_flattened()].concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let decode = || {
            let (&transcript, rest) = bytes.split_first_chunk()?;
            let (key, rest) = match rest.split_first()? {
                (&SECRETS, rest) => (None, rest),
                (&KEY, rest) => {
                    let (&volume, rest) = rest.split_first_chunk()?;
                    let (&id, rest) = rest.split_first_chunk()?;
                    (Some(KeyLabel { volume, id }), rest)
                }
                _ => return None,
            };
            let (proofs, []) = rest.as_chunks() else { return None };
            let claim = Self { transcript: Transcript(transcript), key, proofs: proofs.to_vec() };
            (1..=PROOFS_MAX).contains(&proofs.len()).then_some(claim)
        };
        decode().ok_or(Error::Malformed("a malformed proof"))
    }
}
