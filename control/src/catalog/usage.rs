//! What the catalogue has on each host. It follows each change of a record, so nothing scans them all.

use std::collections::{BTreeMap, BTreeSet};

use tercet_protocol::VolumeId;

use super::VolumeRecord;
use crate::config::ReplicaAddress;

/// The copies on one host, or at one address.
#[derive(Clone, Debug, Default)]
pub(crate) struct Usage {
    /// The volumes that have a member here, or one that is joining.
    pub members: BTreeSet<VolumeId>,
    /// The volumes that have a former member here which the cluster is to delete, and those of them
    /// that only an operator may.
    pub leftovers: BTreeSet<VolumeId>,
    pub kept: BTreeSet<VolumeId>,
    /// The sizes of the members and of the copies that are ordered, and of the thick ones among them.
    pub bytes: u64,
    pub thick_bytes: u64,
    /// How many of all those copies the records have at each address.
    pub addresses: BTreeMap<String, usize>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Index {
    /// The copies that the cluster has placed.
    pub by_host: BTreeMap<String, Usage>,
    /// The copies that an operator has placed.
    pub by_address: BTreeMap<String, Usage>,
    /// The volumes with an open move.
    pub moving: BTreeSet<VolumeId>,
    /// The placed volumes that have more copies than they should, or fewer.
    pub miscounted: BTreeSet<VolumeId>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Member,
    Ordered,
    Leftover { is_kept: bool },
}

fn mark(set: &mut BTreeSet<VolumeId>, id: VolumeId, is_in: bool) {
    _ = if is_in { set.insert(id) } else { set.remove(&id) };
}

impl Index {
    /// Counts a record in, or out again.
    pub(super) fn count(&mut self, record: &VolumeRecord, is_in: bool) {
        for replica in &record.replicas {
            self.count_copy(record, replica.host.as_ref(), &replica.address, Role::Member, is_in);
        }
        let ordered = record.open_move().and_then(|order| order.to.as_ref());
        if let Some(to) = ordered.filter(|to| record.addresses().all(|used| *used != to.address)) {
            self.count_copy(record, to.host.as_ref(), &to.address, Role::Ordered, is_in);
        }
        for (address, cleanup) in record.cleanups() {
            let role = Role::Leftover { is_kept: cleanup.kept_because.is_some() };
            self.count_copy(record, Some(&cleanup.host), address, role, is_in);
        }
        let is_miscounted = record.copies.is_some_and(|copies| copies != record.replicas.len());
        mark(&mut self.moving, record.id, is_in && record.open_move().is_some());
        mark(&mut self.miscounted, record.id, is_in && record.is_at_rest() && is_miscounted);
    }

    fn count_copy(
        &mut self,
        record: &VolumeRecord,
        host: Option<&String>,
        address: &ReplicaAddress,
        role: Role,
        is_in: bool,
    ) {
        let address = address.to_string();
        let (all, key) = match host {
            Some(host) => (&mut self.by_host, host),
            None => (&mut self.by_address, &address),
        };
        let usage = all.entry(key.clone()).or_default();
        if let Role::Leftover { is_kept } = role {
            mark(&mut usage.leftovers, record.id, is_in);
            mark(&mut usage.kept, record.id, is_in && is_kept);
        } else {
            let bytes = record.promised_bytes();
            let change = if is_in { bytes } else { bytes.wrapping_neg() };
            usage.bytes = usage.bytes.wrapping_add(change);
            usage.thick_bytes = usage.thick_bytes.wrapping_add(change * u64::from(record.is_thick));
        }
        if role == Role::Member {
            mark(&mut usage.members, record.id, is_in);
        }
        let count = usage.addresses.remove(&address).unwrap_or(0);
        match if is_in { count + 1 } else { count - 1 } {
            0 if usage.addresses.is_empty() => _ = all.remove(key),
            0 => {}
            count => _ = usage.addresses.insert(address, count),
        }
    }
}
