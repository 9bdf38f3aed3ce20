//! What a volume's record says of clones and mirrors.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tercet_protocol::{RunId, Snapshot, Snapshots, VolumeId};

use super::{Catalog, VolumeRecord};
use crate::config::{MirrorAddress, Rate, Span, VolumeName};
use crate::support::refusal::require;

const ADDRESSES_MAX: usize = 16;
const MAX_LAG: RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(30 * 24 * 3600);

/// Names a snapshot on every volume that has it. Its id does not, since each volume counts its own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Moment {
    pub name: String,
    pub created_ns: u64,
}

impl Moment {
    pub(crate) fn of(snapshot: &Snapshot) -> Self {
        Self { name: snapshot.name.clone(), created_ns: snapshot.created_ns }
    }

    pub(crate) fn find<'a>(&self, table: &'a Snapshots) -> Option<&'a Snapshot> {
        table.named(&self.name).filter(|snapshot| snapshot.created_ns == self.created_ns)
    }
}

/// Where a volume is mirrored to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Mirror {
    /// The listeners of the far cluster's relays.
    pub to: Vec<MirrorAddress>,
    pub target: VolumeId,
    pub target_name: VolumeName,
    pub max_lag: Span,
    pub rate: Rate,
    /// When `mirror add` last ran, in nanoseconds since 1970.
    pub added_ns: u64,
    /// When the newest snapshot that is known to have arrived was taken.
    pub arrived_ns: Option<u64>,
}

impl Mirror {
    pub(crate) fn check_max_lag(lag: Span) -> Result<()> {
        require!(MAX_LAG.contains(&lag.0), InvalidArgument, "--max-lag must be from 1s to 30d");
        Ok(())
    }

    pub(crate) fn check_addresses(addresses: &[MirrorAddress]) -> Result<()> {
        require!(
            (1..=ADDRESSES_MAX).contains(&addresses.len()),
            InvalidArgument,
            "a mirror has 1 to {ADDRESSES_MAX} addresses"
        );
        Ok(())
    }

    pub(super) fn check(&self) -> Result<()> {
        Self::check_max_lag(self.max_lag).and(Self::check_addresses(&self.to))
    }
}

/// The volume from which a volume is filled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Upstream {
    pub id: VolumeId,
    pub name: VolumeName,
    pub kind: UpstreamKind,
    pub checkpoint: Option<Checkpoint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum UpstreamKind {
    /// The volume is a clone of this snapshot, and is not full yet.
    Clone(Moment),
    Mirror {
        max_lag: Span,
        /// An operator has allowed one transfer that needs no common snapshot.
        may_send_all: bool,
    },
}

/// How much of a difference is flushed on the volume that receives it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    /// Each attempt draws its own, so that an earlier one cannot move the offset.
    pub attempt: RunId,
    pub base: Option<Moment>,
    pub snapshot: Moment,
    pub offset: u64,
}

impl VolumeRecord {
    pub(crate) fn fill_from(&mut self, upstream: Upstream) {
        if let UpstreamKind::Clone(moment) = &upstream.kind {
            self.cloned_from = Some(format!("{}/{}", upstream.name, moment.name));
        }
        self.upstream = Some(upstream.into());
    }

    /// The volume and the snapshot from which this clone has yet to be filled.
    pub(crate) fn clone_source(&self) -> Option<(VolumeId, &Moment)> {
        match self.upstream.as_deref()? {
            Upstream { id, kind: UpstreamKind::Clone(moment), .. } => Some((*id, moment)),
            _ => None,
        }
    }
}

impl Catalog {
    /// The clones that are still being filled from this volume, each with its snapshot.
    pub(crate) fn clones_of(&self, id: VolumeId) -> impl Iterator<Item = (&VolumeName, &Moment)> {
        let records = self.entries().map(|entry| &entry.record).filter(|record| !record.is_gone());
        records.filter_map(move |record| {
            let (source, moment) = record.clone_source()?;
            (source == id).then_some((&record.name, moment))
        })
    }
}
