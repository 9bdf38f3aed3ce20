//! When a process wants its TCP connections encrypted.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

/// When one side wants a `tcp:` connection encrypted. It is encrypted unless neither side wants that.
/// RDMA and shared memory are never encrypted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encryption {
    /// Unless the peer has a loopback address.
    #[default]
    Auto,
    /// On loopback too.
    Always,
    /// Only if the peer wants it.
    Off,
}

impl Encryption {
    pub(super) fn is_wanted_with(self, peer: Option<IpAddr>) -> bool {
        match self {
            Self::Auto => !peer.is_some_and(|peer| peer.to_canonical().is_loopback()),
            Self::Always => true,
            Self::Off => false,
        }
    }
}

impl FromStr for Encryption {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let known = [Self::Auto, Self::Always, Self::Off];
        let found = known.into_iter().find(|known| known.to_string() == text);
        found.ok_or_else(|| format!("encryption is `auto`, `always` or `off`, not {text:?}"))
    }
}

impl fmt::Display for Encryption {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Auto => "auto",
            Self::Always => "always",
            Self::Off => "off",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn by_default_only_a_loopback_peer_is_spared() {
        let is_wanted = |peer: &str| Encryption::default().is_wanted_with(peer.parse().ok());
        for peer in ["127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1"] {
            assert!(!is_wanted(peer), "{peer}");
        }
        for peer in ["10.0.0.1", "::ffff:10.0.0.1", "fe80::1", "unknown"] {
            assert!(is_wanted(peer), "{peer}");
        }
    }
}
