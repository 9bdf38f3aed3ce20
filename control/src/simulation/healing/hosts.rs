//! A model of the hosts: their disks, their answers, and the checks on each deletion.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use tercet_protocol::{Geometry, Origin, Rank, Record, ReplicaId, RunId, VolumeId};

use super::Ground;
use crate::catalog::{HostSpace, Presence, Registration};
use crate::config::{ReplicaAddress, VolumeName};
use crate::election::{Key, Snapshot};
use crate::placement::{Registrar, Step, judge};
use crate::rpc::{DiskReply, FoundCopy, History, Identity, ProbeReply, ReplicaRequest, Verdict};
use crate::simulation::{TICK, World};
use crate::support::refusal::{ErrorCode, require};

/// A host's lease is this much longer than the model of etcd takes it to be.
const LONGER_LEASE: Duration = Duration::from_secs(3);
const RENEW_EVERY_TICKS: usize = 6;

#[derive(Clone, Default)]
pub(super) struct Copy {
    pub replica: ReplicaId,
    pub rank: Rank,
    pub promised: u64,
    pub members: Rc<Vec<ReplicaId>>,
    pub origins: Rc<Vec<Origin>>,
    /// When its repair ends.
    pub ready_at: Option<Duration>,
    /// One block, the same in each copy, is bad.
    pub is_damaged: bool,
    /// It has flushed writes that the volume has lost.
    pub is_evidence: bool,
    /// It last took part as a move's target, and so has vouched for no write.
    pub was_target: bool,
    /// Since it last took part, the volume has had all its members current and without a bad block.
    pub is_superseded: bool,
}

pub(super) struct Host {
    zone: usize,
    /// Counts its changes of address.
    pub port: u16,
    disk: RunId,
    pub copies: BTreeMap<VolumeId, Copy>,
    names: BTreeMap<VolumeName, VolumeId>,
    pub process: Option<Process>,
}

pub(super) struct Process {
    registrar: Registrar,
    lease: Option<i64>,
    pub is_mounted: bool,
    /// Whether relays, and etcd, can reach it.
    pub is_reachable: bool,
    pub has_etcd: bool,
    /// What it last acted on: etcd's incarnation, its lease, its keys' revisions, and its copies.
    seen: (u32, i64, [i64; 3], usize),
}

pub(super) fn name_of(host: usize) -> String {
    format!("h{host:04}")
}

/// The host and the port.
pub(super) fn place_of(address: &ReplicaAddress) -> (usize, u16) {
    let ReplicaAddress::Fabric(tercet_fabric::Address::Tcp(place)) = address else {
        unreachable!("hosts have TCP addresses")
    };
    (place.host[1..].parse().expect("a host's name"), place.port)
}

impl Copy {
    fn record(&self, id: VolumeId) -> Record {
        let members = self.members.iter().copied().collect();
        let mut record = Record::new(id, self.replica, Geometry::standard(1 << 20), members);
        (record.rank, record.promise.epoch.0) = (self.rank, self.promised);
        record.committed = (self.rank != Rank::default()).then_some(self.rank.seq);
        record.lineage.origins.extend(self.origins.iter().copied());
        record
    }
}

impl Host {
    pub(super) fn new(world: &World, number: usize, zone: usize) -> Self {
        let (port, (copies, names)) = (7400 + number as u16 % 2, Default::default());
        Self { zone, port, disk: RunId(world.id()), copies, names, process: None }
    }

    /// Whether a relay that dials this port finds the host's disk.
    pub(super) fn serves(&self, port: u16) -> bool {
        self.port == port
            && self.process.as_ref().is_some_and(|it| it.is_mounted && it.is_reachable)
    }

    pub(super) fn add(&mut self, name: &VolumeName, id: VolumeId, copy: Copy) {
        self.names.insert(name.clone(), id);
        self.copies.insert(id, copy);
    }
}

impl Ground {
    pub(super) fn start_host(&self, number: usize, is_mounted: bool) {
        let (world, mut hosts) = (&self.world, self.hosts.borrow_mut());
        let (host, name) = (&mut hosts[number], name_of(number));
        let registration = Registration {
            zone: Some(format!("zone{}", host.zone)),
            address: format!("tcp:{name}:{}", host.port).parse().expect("a valid address"),
            disk: Some(if is_mounted { host.disk } else { RunId(world.id()) }),
            cluster: None,
            space: HostSpace::default(),
        };
        let presence =
            Presence { run: RunId(world.id()), since_unix_ms: 0, registration, fault: None };
        host.process = Some(Process {
            registrar: Registrar::new(name, presence),
            lease: None,
            is_mounted,
            is_reachable: true,
            has_etcd: true,
            seen: Default::default(),
        });
        self.awake.borrow_mut().extend(host.copies.keys());
    }

    pub(super) fn stop_host(&self, number: usize) {
        let host = &mut self.hosts.borrow_mut()[number];
        host.process = None;
        self.awake.borrow_mut().extend(host.copies.keys());
    }

    pub(super) fn step_hosts(&self) {
        let (now, mut etcd) = (self.world.now(), self.world.etcd.borrow_mut());
        let turn = now.div_duration_f64(TICK) as usize % RENEW_EVERY_TICKS;
        let mut hosts = self.hosts.borrow_mut();
        for (number, host) in hosts.iter_mut().enumerate().skip(turn).step_by(RENEW_EVERY_TICKS) {
            let Some(process) = host.process.as_mut().filter(|it| it.has_etcd) else { continue };
            let lease =
                *process.lease.insert(etcd.renew_or_grant(process.lease, now + LONGER_LEASE));
            let keys = [Key::Cluster, Key::Host(name_of(number)), Key::Presence(name_of(number))];
            let snapshot: Snapshot = etcd.list_only(&keys);
            let count = if process.is_mounted { host.copies.len() } else { 0 };
            let seen = (etcd.incarnation, lease, keys.map(|key| snapshot.revision_of(&key)), count);
            if std::mem::replace(&mut process.seen, seen) == seen {
                continue;
            }
            let (capacity_bytes, promised_bytes) =
                (self.assumed.disk_bytes, count as u64 * self.assumed.volume_bytes);
            process.registrar.own.registration.space = HostSpace {
                free_bytes: capacity_bytes.saturating_sub(promised_bytes / 3),
                promised_bytes,
                capacity_bytes,
                limit_bytes: 2 * capacity_bytes,
            };
            if let Step::Commit(change) = process.registrar.next_step(&snapshot, lease) {
                _ = etcd.commit(change, now);
            }
        }
    }

    pub(super) fn answer(
        &self,
        address: &ReplicaAddress,
        name: &VolumeName,
        request: ReplicaRequest,
    ) -> Result<Vec<u8>> {
        let ((number, port), mut hosts) = (place_of(address), self.hosts.borrow_mut());
        let host = &mut hosts[number];
        let process = host.process.as_ref().filter(|it| it.is_reachable && host.port == port);
        let process = process.ok_or_else(|| ErrorCode::ReplicaUnreachable.with("no answer"))?;
        let (is_mounted, own) = (process.is_mounted, process.registrar.own.registration.clone());
        let id = host.names.get(name).copied().filter(|_| is_mounted);
        let held = id.and_then(|id| Some((id, host.copies.get(&id)?.clone())));
        let disk = own.disk.expect("it has one");
        let used = held.as_ref().filter(|(_, copy)| copy.promised > 0);
        Ok(match request {
            ReplicaRequest::Probe => {
                let found = |(id, copy): &(VolumeId, Copy)| FoundCopy {
                    identity: Identity { id: *id, size_bytes: self.assumed.volume_bytes },
                    replica: copy.replica,
                    cluster: None,
                };
                serde_json::to_vec(&ProbeReply { host: disk, disk, copy: used.map(found) })?
            }
            ReplicaRequest::Disk => {
                serde_json::to_vec(&DiskReply { disk, usable_bytes: own.space.usable_bytes() })?
            }
            ReplicaRequest::History { .. } => {
                let (id, copy) = used.context("it holds no copy")?;
                serde_json::to_vec(&History::of(&copy.record(*id)))?
            }
            ReplicaRequest::Create { identity, replica, members, .. } => {
                require!(used.is_none(), ReplicaRefused, "it holds a volume named {name}");
                // A host may restart just after a relay has checked its disk. The copy is lost then.
                if is_mounted {
                    let copy = Copy { replica, members: members.into(), ..Copy::default() };
                    host.add(name, identity.id, copy);
                }
                Vec::new()
            }
            ReplicaRequest::Delete { id, if_unused } => {
                assert!(if_unused, "nobody has deleted {name}");
                if held.is_some() && used.is_none() {
                    host.copies.remove(&id);
                }
                Vec::new()
            }
            ReplicaRequest::Discard(order) => {
                let verdict =
                    judge(&order, held.as_ref().map(|(id, copy)| copy.record(*id)).as_ref());
                let verdict = verdict.map_err(ErrorCode::ReplicaRefused.wrap())?;
                let (id, copy) = held.expect("it has been judged");
                self.world
                    .log(format_args!("host {number} has {} of {id}: {verdict:?}", copy.rank));
                if verdict == Verdict::Expendable && !order.is_question {
                    self.world.log(format_args!("host {number} deletes {name}"));
                    host.copies.remove(&id);
                    self.check_deletion(&hosts, id, &copy);
                } else if verdict != Verdict::Expendable {
                    self.world.reach(if copy.is_evidence {
                        "evidence kept"
                    } else {
                        "old copy kept"
                    });
                }
                serde_json::to_vec(&verdict)?
            }
            other => unreachable!("{other:?} is no part of healing"),
        })
    }

    fn check_deletion(&self, hosts: &[Host], id: VolumeId, copy: &Copy) {
        let volume = &self.volumes.borrow()[&id];
        assert!(!volume.members.contains(&copy.replica), "a member of {id} is deleted");
        assert!(!copy.is_evidence, "the evidence of a fork of {id} is deleted");
        assert!(copy.is_superseded, "a copy of {id} is deleted that the volume may still need");
        let mut others = volume.hosts.iter().filter_map(|&host| hosts[host].copies.get(&id));
        assert!(others.any(|it| it.rank == volume.rank), "the last good copy of {id} is deleted");
        self.world.reach("copy deleted");
    }
}
