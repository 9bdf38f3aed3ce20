//! A cluster whose replicas' disks can lose their power.

use super::MIB;
use super::cluster::{Cluster, Fabric};
use super::failing_disk::FailingDisk;
use super::mount::{Mount, scratch_on};
use super::process::Process;

/// The least that `mkfs.xfs` takes. Only what is written takes memory.
const DISK_BYTES: usize = 320 * MIB;

pub(crate) struct Site {
    pub cluster: Cluster,
    pub mounts: Vec<Mount>,
    pub disks: Vec<FailingDisk>,
    durability: &'static str,
}

impl Site {
    pub(crate) fn start(
        count: usize,
        format: fn(&str) -> Mount,
        size: &str,
        durability: &'static str,
    ) -> Self {
        let disks: Vec<_> = (0..count).map(|_| FailingDisk::new(DISK_BYTES)).collect();
        let mounts: Vec<_> = disks.iter().map(|disk| format(&disk.device.path)).collect();
        let flags = [durability.into()];
        let cluster = Cluster::build(count, scratch_on(&mounts), Fabric::Shm, size, &flags);
        Self { cluster, mounts, disks, durability }
    }

    /// On every host, the relay's too. The disks are mounted again, and nothing runs.
    pub(crate) fn cut_power(&mut self, survival: f64) {
        self.cluster.relay.freeze();
        self.cut_power_of_replicas(survival);
        self.cluster.relay.kill();
    }

    pub(crate) fn cut_power_of_replicas(&mut self, survival: f64) {
        self.disks.iter().for_each(|disk| disk.cut_power(survival));
        self.cluster.replicas.iter_mut().for_each(Process::kill);
        for (disk, mount) in self.disks.iter().zip(&self.mounts) {
            mount.remount(&disk.device.path, || disk.restore_power());
        }
    }

    pub(crate) fn restart_replicas(&mut self) {
        (0..self.disks.len()).for_each(|index| self.cluster.restart_replica(index));
    }

    pub(crate) fn restart(&mut self) {
        self.restart_replicas();
        self.cluster.relay = self.cluster.spawn_relay("relay", &[self.durability]);
        self.cluster.relay.ready_line();
        self.cluster.await_all_current();
    }
}
