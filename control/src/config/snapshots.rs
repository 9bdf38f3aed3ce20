//! The names of snapshots, and the settings of their schedule.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Serialize, Serializer};
use tercet_protocol::{SNAPSHOT_NAME_BYTES_MAX, SNAPSHOTS_MAX};

use super::ScrubPeriod;
use super::values::parse_name;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct SnapshotName(String);

impl SnapshotName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for SnapshotName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_name("snapshot", SNAPSHOT_NAME_BYTES_MAX, text).map(Self)
    }
}

impl fmt::Display for SnapshotName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// The time between two scheduled snapshots, or `never`. It is written as a scrub's period is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SnapshotPeriod(Option<ScrubPeriod>);

impl SnapshotPeriod {
    pub fn get(self) -> Option<Duration> {
        self.0?.get()
    }
}

impl FromStr for SnapshotPeriod {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let period: ScrubPeriod = text.parse()?;
        Ok(Self(period.get().map(|_| period)))
    }
}

impl Serialize for SnapshotPeriod {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Some(period) => period.serialize(output),
            None => output.serialize_str("never"),
        }
    }
}

/// How many of the schedule's snapshots are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct SnapshotCount(usize);

impl SnapshotCount {
    /// The schedule takes a snapshot before it deletes one, and a rollback may need one too.
    const MAX: usize = SNAPSHOTS_MAX - 12;

    pub fn get(self) -> usize {
        self.0
    }
}

impl Default for SnapshotCount {
    fn default() -> Self {
        Self(24)
    }
}

impl FromStr for SnapshotCount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let count = text.trim().parse().ok().filter(|count| (1..=Self::MAX).contains(count));
        count.map(Self).ok_or_else(|| {
            format!("a schedule keeps from 1 to {} snapshots, not {text:?}", Self::MAX)
        })
    }
}
