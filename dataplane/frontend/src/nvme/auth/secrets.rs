//! The two secrets that a volume's key stands for, and the responses that prove them.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::{digest, hmac};
use tercet_fabric::VolumeKey;

/// The texts for `nvme connect`: `--dhchap-secret`, and `--dhchap-ctrl-secret`.
pub fn dhchap_secrets(key: &VolumeKey) -> (String, String) {
    // "00" says that the secret is used as it is, with no transformation.
    let text = |secret: [u8; 32]| {
        let checked = [&secret[..], &crc32fast::hash(&secret).to_le_bytes()].concat();
        format!("DHHC-1:00:{}:", STANDARD.encode(checked))
    };
    let Secrets { host, controller } = Secrets::of(key);
    (text(host), text(controller))
}

pub(super) struct Secrets {
    pub host: [u8; 32],
    pub controller: [u8; 32],
}

impl Secrets {
    pub(super) fn of(key: &VolumeKey) -> Self {
        Self { host: key.derive("nvme host"), controller: key.derive("nvme controller") }
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Secrets(..)")
    }
}

/// Each is its identifier in the specification.
#[derive(Clone, Copy, Debug)]
pub(super) enum Hash {
    Sha256 = 1,
    Sha384 = 2,
    Sha512 = 3,
}

impl Hash {
    /// Prefers the hash that is as long as the secrets.
    pub(super) fn choose(offered: &[u8]) -> Option<Self> {
        let all = [Self::Sha256, Self::Sha384, Self::Sha512];
        all.into_iter().find(|&hash| offered.contains(&(hash as u8)))
    }

    pub(super) fn bytes(self) -> usize {
        self.hmac().digest_algorithm().output_len()
    }

    pub(super) fn key(self, secret: &[u8]) -> hmac::Key {
        hmac::Key::new(self.hmac(), secret)
    }

    /// Ties a challenge to the Diffie-Hellman exchange, if there was one.
    pub(super) fn augment(self, challenge: &[u8], shared: Option<&[u8]>) -> Vec<u8> {
        let Some(shared) = shared else { return challenge.into() };
        let hashed = digest::digest(self.hmac().digest_algorithm(), shared);
        hmac::sign(&self.key(hashed.as_ref()), challenge).as_ref().into()
    }

    fn hmac(self) -> hmac::Algorithm {
        match self {
            Self::Sha256 => hmac::HMAC_SHA256,
            Self::Sha384 => hmac::HMAC_SHA384,
            Self::Sha512 => hmac::HMAC_SHA512,
        }
    }
}

/// What one side's response is the HMAC of.
pub(super) struct Statement<'a> {
    /// Augmented.
    pub challenge: &'a [u8],
    pub sequence: u32,
    pub transaction: u16,
    /// "HostHost" or "Controller".
    pub role: &'a str,
    pub own_nqn: &'a str,
    pub peer_nqn: &'a str,
}

impl Statement<'_> {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        const NO_SECURE_CHANNEL: u8 = 0;
        [
            self.challenge,
            &self.sequence.to_le_bytes(),
            &self.transaction.to_le_bytes(),
            &[NO_SECURE_CHANNEL],
            self.role.as_bytes(),
            self.own_nqn.as_bytes(),
            &[0],
            self.peer_nqn.as_bytes(),
        ]
        .concat()
    }
}
