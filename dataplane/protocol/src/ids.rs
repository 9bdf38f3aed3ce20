//! Identities, positions in the stream, and time.

use std::fmt;
use std::ops::{Add, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

macro_rules! identity {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
        #[repr(transparent)]
        pub struct $name(#[serde(with = "hex")] pub [u8; 16]);

        impl std::str::FromStr for $name {
            type Err = hex::FromHexError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                hex::FromHex::from_hex(text).map(Self)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(&hex::encode(self.0))
            }
        }
    };
}

identity! {
    /// The relays and copies that share one catalogue. Random, chosen with the first volume.
    ClusterId
}
identity! {
    /// Tells apart volumes that share a name. Random, chosen at creation.
    VolumeId
}
identity! {
    /// One copy of one volume. Random, chosen at creation.
    ReplicaId
}
identity! {
    /// A relay, across its restarts. Random, kept in its directory.
    RelayName
}
identity! {
    /// One life of a relay process. Random at each start.
    RunId
}

impl VolumeId {
    /// The half that a recovered volume keeps, since the markers in its image name it.
    pub(crate) fn heritage(self) -> [u8; 8] {
        *self.0.last_chunk().expect("it is longer")
    }

    /// The id of a volume that is recovered from a copy of this one.
    #[must_use]
    pub fn successor(self, mut random: [u8; 16]) -> Self {
        random[8..].copy_from_slice(&self.heritage());
        Self(random)
    }
}

/// One relay's term of service. Replicas obey only the highest that they have promised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch(pub u64);

/// The number of a write or zeroing within its epoch. The first is 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seq(pub u64);

impl Seq {
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// A point in a volume's history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub epoch: Epoch,
    pub seq: Seq,
}

impl fmt::Display for Rank {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "write {} of epoch {}", self.seq.0, self.epoch.0)
    }
}

/// Nanoseconds since any fixed moment. Only timeouts use it; safety never does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(pub u64);

impl Instant {
    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// The first later instant on a grid that every volume of a core shares, so that they wake it
    /// together.
    #[must_use]
    pub fn next_multiple_of(self, period: Duration) -> Self {
        Self((self.0 + 1).next_multiple_of(period.as_nanos() as u64))
    }
}

impl Sub<Duration> for Instant {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}
