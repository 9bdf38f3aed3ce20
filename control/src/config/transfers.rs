//! The values that name a clone's source and a mirror's listener.

use std::fmt;
use std::str::FromStr;

use serde::{Serialize, Serializer};
use tercet_fabric::HostPort;

use super::{SnapshotName, VolumeName};

/// `VOLUME/SNAPSHOT`.
#[derive(Clone, Debug, PartialEq)]
pub struct SnapshotPath {
    pub volume: VolumeName,
    pub snapshot: SnapshotName,
}

impl FromStr for SnapshotPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (volume, snapshot) =
            text.split_once('/').ok_or_else(|| format!("{text:?} is not VOLUME/SNAPSHOT"))?;
        Ok(Self { volume: volume.parse()?, snapshot: snapshot.parse()? })
    }
}

impl fmt::Display for SnapshotPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.volume, self.snapshot)
    }
}

impl Serialize for SnapshotPath {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}

/// `tcp:HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MirrorAddress(pub HostPort);

impl FromStr for MirrorAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let place = text.strip_prefix("tcp:");
        place.ok_or_else(|| format!("{text:?} is not tcp:HOST:PORT"))?.parse().map(Self)
    }
}

impl fmt::Display for MirrorAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "tcp:{}", self.0)
    }
}

impl Serialize for MirrorAddress {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}
