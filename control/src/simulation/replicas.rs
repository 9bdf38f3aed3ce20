//! A model of the replicas' hosts. A copy has no data, only the epoch that it has promised.

use anyhow::Result;
use tercet_protocol::{RunId, VolumeId};

use super::World;
use crate::catalog::{Phase, VolumeRecord};
use crate::config::{ReplicaAddress, VolumeName};
use crate::rpc::{FoundCopy, ProbeReply, ReplicaRequest};
use crate::support::refusal::require;

pub(super) struct Image {
    pub host: usize,
    pub name: VolumeName,
    pub copy: FoundCopy,
    /// 0 until a relay has used the copy.
    pub epoch: u64,
    /// It was made after its creation had been given up.
    pub is_late: bool,
}

impl World {
    pub(super) fn host_at(&self, address: &ReplicaAddress) -> usize {
        self.addresses.iter().position(|other| other == address).expect("a known address")
    }

    pub(super) fn answer(
        &self,
        host: usize,
        name: &VolumeName,
        request: ReplicaRequest,
    ) -> Result<Vec<u8>> {
        let mut images = self.images.borrow_mut();
        let held = images.iter().position(|image| image.host == host && image.name == *name);
        let used = held.map(|at| &images[at]).filter(|it| it.epoch > 0).map(|it| it.copy);
        match request {
            ReplicaRequest::Probe => {
                let id = RunId([host as u8; 16]);
                let reply = ProbeReply { host: id, disk: id, copy: used };
                return Ok(serde_json::to_vec(&reply)?);
            }
            ReplicaRequest::Create { identity, replica, .. } => {
                require!(used.is_none(), ReplicaRefused, "it holds a volume named {name}");
                let phase = self.etcd.borrow().volume(identity.id).map(|record| record.phase);
                let is_late = !matches!(phase, Some(Phase::Creating { .. }));
                self.log(format_args!("host {host} makes {}, late: {is_late}", identity.id));
                if let Some(at) = held {
                    self.check_replacement(&images.remove(at), is_late);
                }
                let copy = FoundCopy { identity, replica, cluster: None };
                images.push(Image { host, name: name.clone(), copy, epoch: 0, is_late });
            }
            ReplicaRequest::Delete { id, if_unused } => {
                match held.filter(|&at| images[at].copy.identity.id == id) {
                    Some(_) if if_unused && used.is_some() => self.reach("used copy spared"),
                    Some(at) => self.check_erasure(&images.remove(at)),
                    None => {}
                }
            }
            other => unreachable!("{other:?} needs a change of members, or a real term"),
        }
        Ok(Vec::new())
    }

    /// The epochs of the volume's copies on the hosts in reach.
    pub(super) fn epochs(&self, id: VolumeId, is_in_reach: impl Fn(usize) -> bool) -> Vec<u64> {
        let images = self.images.borrow();
        let copies = images.iter().filter(|it| it.copy.identity.id == id && is_in_reach(it.host));
        copies.map(|image| image.epoch).collect()
    }

    pub(super) fn promise(
        &self,
        record: &VolumeRecord,
        epoch: u64,
        is_in_reach: impl Fn(usize) -> bool,
    ) {
        for image in self.images.borrow_mut().iter_mut() {
            if image.copy.identity.id == record.id && is_in_reach(image.host) {
                image.epoch = epoch;
            }
        }
    }
}
