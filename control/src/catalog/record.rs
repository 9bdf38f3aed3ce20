//! The one definition of a volume, and the changes that it can go through.

use serde::{Deserialize, Serialize};
use tercet_protocol::{LINKS_MAX, MEMBERS_MAX, ReplicaId, RunId, VolumeId};

use super::settings::is_default;
use super::{Cleanup, Grant, Mirror, Move, ScrubRecord, Settings, Upstream};
use crate::config::{Import, ReplicaAddress, VolumeConfig, VolumeName, check_volume_size};
use crate::rpc::Identity;

/// Beyond this many former members, the oldest is forgotten, and its copy outlives the volume.
const SPARE_COPIES_MAX: usize = 64;
/// No record gets this far by counting.
const REVISION_MAX: u64 = 1 << 62;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct VolumeRecord {
    pub id: VolumeId,
    pub name: VolumeName,
    /// Counts the changes to this record.
    pub revision: u64,
    /// Counts the changes of members, which need a majority and so cannot come from a stale relay.
    pub member_changes: u64,
    pub phase: Phase,
    pub origin: Origin,
    /// The size may lag behind the replicas', which have the last word on it.
    pub size_bytes: u64,
    pub settings: Settings,
    /// Where the members are, and the one that is joining. All addresses are absolute.
    pub replicas: Vec<Replica>,
    /// The replica that is to be repaired and made a member.
    pub joining: Option<ReplicaAddress>,
    /// The member that is to be removed after that.
    pub leaving: Option<ReplicaId>,
    /// Copies that no member uses, and that are to go with the volume.
    pub spare_copies: Vec<SpareCopy>,
    /// How far the scrubs have got, for the next relay. It lags behind the serving relay's own.
    pub scrub: Option<ScrubRecord>,
    /// How often an operator has accepted that members went back in time. Each time voids the floors
    /// that any relay has kept.
    pub rollbacks_accepted: u64,
    /// How many copies the cluster places and keeps. `None` if an operator has placed them by address.
    #[serde(default)]
    pub copies: Option<usize>,
    /// Each copy has the space for the whole volume reserved.
    #[serde(default)]
    pub is_thick: bool,
    /// The size that a placed volume is being given, so that its hosts' room is not promised twice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub growing_to: Option<u64>,
    /// The move that the cluster has ordered. It stays only while it is open, or if it has failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_move: Option<Box<Move>>,
    /// The import that has yet to finish. Until it has, the volume takes no clients.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub import: Option<Box<Import>>,
    /// The volume that fills this one, as its clone or its mirror.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upstream: Option<Box<Upstream>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mirror: Option<Box<Mirror>>,
    /// The `VOLUME/SNAPSHOT` that it was created from, so that a repeated request knows its clone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cloned_from: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub grants: Vec<Grant>,
    /// Counts the changes of who may use it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub access_revision: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    /// This run of a relay is making the copies. Nobody serves the volume yet.
    Creating {
        creator: RunId,
    },
    /// The creation has failed, and its blank copies are being removed.
    Abandoned {
        unix_ms: u64,
    },
    Active,
    /// The volume is gone, and its copies are being removed.
    Deleted {
        unix_ms: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Origin {
    Config,
    Command,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Replica {
    pub address: ReplicaAddress,
    /// The member that was last seen there, so that a dead one can be named by its address.
    pub id: Option<ReplicaId>,
    /// The host on which the cluster has placed it. `None` if an operator has placed it by address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SpareCopy {
    pub address: ReplicaAddress,
    /// Its host has not yet been told to close it.
    pub may_be_open: bool,
    /// `None` if the copy stays until the volume is deleted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cleanup: Option<Box<Cleanup>>,
}

impl Replica {
    pub(super) fn at(address: &ReplicaAddress) -> Self {
        Self { address: address.absolute(), id: None, host: None }
    }
}

impl VolumeRecord {
    pub(crate) fn new(
        Identity { id, size_bytes }: Identity,
        name: VolumeName,
        origin: Origin,
        addresses: &[ReplicaAddress],
        settings: Settings,
    ) -> Self {
        Self {
            id,
            name,
            revision: 1,
            member_changes: 0,
            phase: Phase::Active,
            origin,
            size_bytes,
            settings,
            replicas: addresses.iter().map(Replica::at).collect(),
            joining: None,
            leaving: None,
            spare_copies: Vec::new(),
            scrub: None,
            rollbacks_accepted: 0,
            copies: None,
            is_thick: false,
            growing_to: None,
            last_move: None,
            import: None,
            upstream: None,
            mirror: None,
            cloned_from: None,
            grants: Vec::new(),
            access_revision: 0,
        }
    }

    /// Stands in for a config's volume that the catalogue has yet to take in.
    pub(crate) fn unplaced(config: &VolumeConfig) -> Self {
        let identity = Identity { id: VolumeId::default(), size_bytes: 0 };
        Self::new(identity, config.name.clone(), Origin::Config, &[], config.into())
    }

    /// Refuses a record from a file or from etcd that no relay could have written.
    pub(crate) fn check(&self) -> anyhow::Result<()> {
        check_volume_size(self.size_bytes)?;
        self.growing_to.map_or(Ok(()), check_volume_size)?;
        anyhow::ensure!(
            self.copies.is_none_or(|copies| (1..=MEMBERS_MAX).contains(&copies)),
            "a volume has 1 to {MEMBERS_MAX} copies"
        );
        self.mirror.as_deref().map_or(Ok(()), Mirror::check)?;
        self.check_grants()?;
        let counts = [self.revision, self.member_changes, self.access_revision];
        anyhow::ensure!(
            counts.iter().all(|&count| count < REVISION_MAX),
            "its revision is not plausible"
        );
        let count = self.replicas.len();
        anyhow::ensure!(
            self.is_gone() || (1..=LINKS_MAX).contains(&count),
            "it has {count} replicas"
        );
        Ok(())
    }

    pub(crate) fn identity(&self) -> Identity {
        Identity { id: self.id, size_bytes: self.size_bytes }
    }

    /// What each copy may come to hold.
    pub(crate) fn promised_bytes(&self) -> u64 {
        self.size_bytes.max(self.growing_to.unwrap_or(0))
    }

    /// What this state asks of each host beyond the one before, as a creation or a growth.
    pub(crate) fn promise_beyond(&self, before: Option<&Self>) -> u64 {
        match before {
            _ if self.copies.is_none() => 0,
            None => self.size_bytes,
            Some(before) => self.growing_to.unwrap_or(0).saturating_sub(before.promised_bytes()),
        }
    }

    pub(crate) fn is_active(&self) -> bool {
        self.phase == Phase::Active
    }

    /// Whether it has given up its name, and is kept only until its copies are removed.
    pub(crate) fn is_gone(&self) -> bool {
        matches!(self.phase, Phase::Abandoned { .. } | Phase::Deleted { .. })
    }

    /// Whether this is a later state of the volume than `other`. No clock has a say.
    pub(crate) fn is_newer_than(&self, other: &Self) -> bool {
        let age = |record: &Self| {
            let phase = match record.phase {
                Phase::Creating { .. } => 0,
                Phase::Abandoned { .. } => 1,
                Phase::Active => 2,
                Phase::Deleted { .. } => 3,
            };
            (phase, record.member_changes, record.revision)
        };
        age(self) > age(other)
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = &ReplicaAddress> {
        self.replicas.iter().map(|replica| &replica.address)
    }

    pub(crate) fn majority(&self) -> usize {
        let members = self.addresses().filter(|&address| Some(address) != self.joining.as_ref());
        members.count() / 2 + 1
    }

    pub(crate) fn is_changing_members(&self) -> bool {
        self.joining.is_some() || self.leaving.is_some()
    }

    pub(crate) fn id_at(&self, address: &ReplicaAddress) -> Option<ReplicaId> {
        let address = address.absolute();
        self.replicas.iter().find(|replica| replica.address == address)?.id
    }

    pub(crate) fn note_id(&mut self, address: &ReplicaAddress, id: ReplicaId) {
        let address = address.absolute();
        for replica in &mut self.replicas {
            replica.id = if replica.address == address {
                Some(id)
            } else {
                replica.id.filter(|&other| other != id)
            };
        }
    }

    pub(crate) fn add_address(&mut self, address: &ReplicaAddress) {
        let address = address.absolute();
        self.spare_copies.retain(|copy| copy.address != address);
        if self.addresses().all(|other| *other != address) {
            self.replicas.push(Replica::at(&address));
        }
    }

    /// Drops an address at which no copy is left.
    pub(crate) fn drop_address(&mut self, address: &ReplicaAddress) {
        let address = address.absolute();
        self.replicas.retain(|replica| replica.address != address);
    }

    /// Drops an address, and remembers that it has a copy.
    pub(crate) fn retire_address(&mut self, address: &ReplicaAddress) {
        let address = address.absolute();
        let replica = self.replicas.iter().find(|replica| replica.address == address);
        let cleanup = self.cleanup_on(replica.and_then(|replica| replica.host.clone()));
        self.drop_address(&address);
        // Cleaning closes it, and waits for its host without asking again and again.
        self.add_spare_copy(address, cleanup.is_none(), cleanup);
    }

    pub(crate) fn note_spare_copy(&mut self, address: &ReplicaAddress, may_be_open: bool) {
        let address = address.absolute();
        let cleanup = self.cleanup_on(self.host_ordered_at(&address));
        self.add_spare_copy(address, may_be_open, cleanup);
    }

    fn add_spare_copy(
        &mut self,
        address: ReplicaAddress,
        may_be_open: bool,
        cleanup: Option<Box<Cleanup>>,
    ) {
        self.spare_copies.retain(|copy| copy.address != address);
        if self.addresses().all(|other| *other != address) {
            self.spare_copies.push(SpareCopy { address, may_be_open, cleanup });
        }
        if self.spare_copies.len() > SPARE_COPIES_MAX {
            self.spare_copies.remove(0);
        }
    }

    /// Writes down a change of members before its first step.
    pub(crate) fn begin_change(
        &mut self,
        joining: Option<&ReplicaAddress>,
        leaving: Option<ReplicaId>,
    ) {
        joining.into_iter().for_each(|address| self.add_address(address));
        (self.joining, self.leaving) = (joining.map(ReplicaAddress::absolute), leaving);
        let ordered = self.last_move.as_ref().and_then(|order| order.to.as_ref());
        for (to, replica) in ordered.into_iter().cycle().zip(&mut self.replicas) {
            if replica.address == to.address {
                replica.host.clone_from(&to.host);
            }
        }
        self.note_step();
    }

    /// The replica that was joining has become the member with this id.
    pub(crate) fn finish_join(&mut self, id: Option<ReplicaId>) {
        if let Some((address, id)) = self.joining.take().zip(id) {
            self.note_id(&address, id);
        }
        // The newcomer may be the very member that was to go, if that has come back at its address.
        self.leaving.take_if(|leaving| Some(*leaving) == id);
        self.note_step();
    }

    /// The address of the member that is leaving, unless its replacement has that address too.
    pub(crate) fn leavers_address(&self) -> Option<ReplicaAddress> {
        let leaver = self
            .replicas
            .iter()
            .find(|replica| replica.id.is_some() && replica.id == self.leaving)?;
        Some(leaver.address.clone()).filter(|address| Some(address) != self.joining.as_ref())
    }

    /// The member that was leaving has been removed.
    pub(crate) fn finish_leave(&mut self) {
        if let Some(address) = self.leavers_address() {
            self.retire_address(&address);
        }
        self.leaving = None;
        self.note_step();
    }

    /// Ends the volume. Every copy that it has ever had is then to be removed.
    pub(crate) fn end(&mut self, phase: Phase) {
        let spare = |Replica { address, host, .. }| SpareCopy {
            address,
            may_be_open: false,
            cleanup: host.map(|host| Cleanup::new(host, None).into()),
        };
        self.spare_copies.extend(std::mem::take(&mut self.replicas).into_iter().map(spare));
        (self.phase, self.joining, self.leaving, self.last_move) = (phase, None, None, None);
    }
}
