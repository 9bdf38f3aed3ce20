//! What a listener admits, and what a dialer proves.

use std::fmt;

use super::{KeyLabel, VolumeKey};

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
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Secret(..)")
    }
}

/// A secret and, while it is being changed, the one before it. Both are offered and accepted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Secrets {
    current: Secret,
    retiring: Option<Secret>,
}

impl Secrets {
    pub fn new(current: Secret, retiring: Option<Secret>) -> Self {
        Self { current, retiring }
    }

    pub fn current(&self) -> &Secret {
        &self.current
    }

    /// The current one comes first.
    pub fn iter(&self) -> impl Iterator<Item = &Secret> {
        std::iter::once(&self.current).chain(&self.retiring)
    }
}

impl From<Secret> for Secrets {
    fn from(current: Secret) -> Self {
        Self::new(current, None)
    }
}

/// Whom a listener admits. It is asked at each handshake, when the dialer's proof has come.
pub trait Keyring {
    fn secrets(&self) -> Secrets;

    /// The key with this label, or the reason that the dialer is given.
    fn key(&self, _label: KeyLabel) -> Result<VolumeKey, String> {
        Err("wrong secret: a volume's key opens only a relay's --native listener".into())
    }
}

/// A function that gives the secrets as they are at present.
impl<F: Fn() -> Secrets> Keyring for F {
    fn secrets(&self) -> Secrets {
        self()
    }
}

impl Keyring for Secrets {
    fn secrets(&self) -> Secrets {
        self.clone()
    }
}
