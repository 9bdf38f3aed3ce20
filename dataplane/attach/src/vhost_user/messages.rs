//! What each of the front end's messages does to the disk.

use std::fs::File;
use std::io;

use anyhow::{Context, anyhow, ensure};
use vhost::VhostUserMemoryRegionBase;
use vhost::vhost_user::message::{
    VHOST_USER_CONFIG_OFFSET, VhostTransferStateDirection, VhostTransferStatePhase,
    VhostUserConfigFlags, VhostUserInflight, VhostUserLog, VhostUserMemoryRegion,
    VhostUserShMemConfig, VhostUserSharedMsg, VhostUserSingleMemoryRegion, VhostUserVringAddrFlags,
    VhostUserVringState,
};
use vhost::vhost_user::{
    Error, GpuBackend, Result, VhostUserBackendReqHandlerMut, VhostUserProtocolFeatures,
    VhostUserVirtioFeatures,
};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueT};
use zerocopy::IntoBytes;

use super::command::{self, Config, QUEUES_MAX};
use super::disk::Disk;
use super::inflight::Inflight;
use super::memory::{Memory, REGIONS_MAX};
use super::queue::{QUEUE_SIZE_MAX, Virtqueue};

/// The vhost crate keeps this behind a lock. So it has the disk only during a message, and the data path
/// takes no lock.
#[derive(Default)]
pub(super) struct Handler {
    pub disk: Option<Box<Disk>>,
    /// A queue that the message has started, and the descriptor that its guest kicks.
    pub kick: Option<(usize, File)>,
}

impl Handler {
    fn disk(&mut self) -> &mut Disk {
        self.disk.as_mut().expect("it is lent for each message")
    }

    fn change<T>(&mut self, change: impl FnOnce(&mut Disk) -> anyhow::Result<T>) -> Result<T> {
        change(self.disk())
            .map_err(|cause| Error::ReqHandlerError(io::Error::other(format!("{cause:#}"))))
    }
}

impl Disk {
    fn queue(&mut self, index: u32) -> anyhow::Result<&mut Virtqueue> {
        let queue = self.queues.get_mut(index as usize);
        queue.with_context(|| format!("a disk has at most {QUEUES_MAX} queues"))
    }

    fn stopped_ring(&mut self, index: u32) -> anyhow::Result<&mut Queue> {
        let ring = &mut self.queue(index)?.ring;
        ensure!(!ring.ready(), "queue {index} cannot be changed while it runs");
        Ok(ring)
    }

    fn stop(&mut self, index: u32) -> anyhow::Result<u16> {
        self.queue(index)?;
        self.running.retain(|&other| other != index as usize);
        Ok(self.queues[index as usize].stop(&self.memory.map))
    }
}

fn unsupported<T>() -> Result<T> {
    Err(Error::InvalidOperation("its feature was not offered"))
}

impl VhostUserBackendReqHandlerMut for Handler {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        self.change(|disk| (0..QUEUES_MAX as u32).try_for_each(|index| disk.stop(index).map(drop)))
    }

    fn get_features(&mut self) -> Result<u64> {
        Ok(command::features(&self.disk().volume)
            | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits())
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        // A guest that was started on a read-only volume still has that bit.
        let unknown = features & !self.get_features()? & !command::READ_ONLY;
        self.change(|disk| {
            ensure!(unknown == 0, "the features {unknown:#x} were not offered");
            disk.features = features;
            Ok(())
        })
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        Ok(VhostUserProtocolFeatures::MQ
            | VhostUserProtocolFeatures::CONFIG
            | VhostUserProtocolFeatures::BACKEND_REQ
            | VhostUserProtocolFeatures::INFLIGHT_SHMFD
            | VhostUserProtocolFeatures::CONFIGURE_MEM_SLOTS)
    }

    fn set_protocol_features(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn get_queue_num(&mut self) -> Result<u64> {
        Ok(QUEUES_MAX as u64)
    }

    fn get_max_mem_slots(&mut self) -> Result<u64> {
        Ok(REGIONS_MAX as u64)
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _: Option<bool>,
    ) -> Result<Option<Vec<VhostUserMemoryRegionBase>>> {
        self.change(|disk| {
            disk.memory = Memory::default();
            regions
                .iter()
                .zip(files)
                .try_for_each(|(region, file)| disk.memory.add(region, file))?;
            Ok(None)
        })
    }

    fn add_mem_region(
        &mut self,
        region: &VhostUserSingleMemoryRegion,
        file: File,
        _: Option<bool>,
    ) -> Result<Option<VhostUserMemoryRegionBase>> {
        self.change(|disk| disk.memory.add(region, file).map(|()| None))
    }

    fn remove_mem_region(&mut self, region: &VhostUserSingleMemoryRegion) -> Result<()> {
        self.change(|disk| disk.memory.remove(region))
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        self.change(|disk| {
            disk.stopped_ring(index)?.try_set_size(size.try_into().unwrap_or(0)).map_err(|_| {
                anyhow!("a queue's size is a power of two, up to {QUEUE_SIZE_MAX}; not {size}")
            })
        })
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _: VhostUserVringAddrFlags,
        descriptors: u64,
        used: u64,
        available: u64,
        _: u64,
    ) -> Result<()> {
        self.change(|disk| {
            let [descriptors, used, available] =
                [descriptors, used, available].map(|address| disk.memory.translate(address));
            let ring = disk.stopped_ring(index)?;
            ring.try_set_desc_table_address(descriptors?)?;
            ring.try_set_used_ring_address(used?)?;
            Ok(ring.try_set_avail_ring_address(available?)?)
        })
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        self.change(|disk| disk.stopped_ring(index).map(|ring| ring.set_next_avail(base as u16)))
    }

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        self.change(|disk| Ok(VhostUserVringState::new(index, disk.stop(index)?.into())))
    }

    fn set_vring_kick(&mut self, index: u8, kick: Option<File>) -> Result<()> {
        let index = usize::from(index);
        self.kick = Some(self.change(|disk| {
            let (queue, kick) = (&mut disk.queues[index], kick.context("a queue has no kick")?);
            if !queue.ring.ready() {
                queue.ring.set_event_idx(disk.features & 1 << VIRTIO_RING_F_EVENT_IDX != 0);
                queue.start(&disk.memory.map, index, disk.inflight.as_ref())?;
                disk.running.push(index);
            }
            Ok((index, kick))
        })?);
        Ok(())
    }

    fn set_vring_call(&mut self, index: u8, call: Option<File>) -> Result<()> {
        let queue = &mut self.disk().queues[usize::from(index)];
        (queue.call, queue.owes_call) = (call, true);
        Ok(())
    }

    fn set_vring_err(&mut self, _: u8, _: Option<File>) -> Result<()> {
        Ok(())
    }

    fn set_vring_enable(&mut self, index: u32, is_enabled: bool) -> Result<()> {
        self.change(|disk| disk.queue(index).map(|queue| queue.is_enabled = is_enabled))
    }

    /// Cloud Hypervisor before version 51 counts from where virtio's MMIO transport has the configuration.
    fn get_config(&mut self, offset: u32, size: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        let offset = offset.checked_sub(VHOST_USER_CONFIG_OFFSET).unwrap_or(offset);
        let config = Config::new(self.disk().volume.size_bytes);
        let bytes = config.as_bytes().iter().copied().chain(std::iter::repeat(0));
        Ok(bytes.skip(offset as usize).take(size as usize).collect())
    }

    /// The only field that a driver may write needs a feature that is not offered.
    fn set_config(&mut self, _: u32, _: &[u8], _: VhostUserConfigFlags) -> Result<()> {
        Ok(())
    }

    fn get_inflight_fd(&mut self, wanted: &VhostUserInflight) -> Result<(VhostUserInflight, File)> {
        self.change(|_| Inflight::create(wanted))
    }

    fn set_inflight_fd(&mut self, region: &VhostUserInflight, file: File) -> Result<()> {
        self.change(|disk| Inflight::open(region, &file).map(|opened| disk.inflight = Some(opened)))
    }

    fn reset_device(&mut self) -> Result<()> {
        unsupported()
    }

    fn set_gpu_socket(&mut self, _: GpuBackend) -> Result<()> {
        unsupported()
    }

    fn get_shared_object(&mut self, _: VhostUserSharedMsg) -> Result<File> {
        unsupported()
    }

    fn set_device_state_fd(
        &mut self,
        _: VhostTransferStateDirection,
        _: VhostTransferStatePhase,
        _: File,
    ) -> Result<Option<File>> {
        unsupported()
    }

    fn check_device_state(&mut self) -> Result<()> {
        unsupported()
    }

    fn get_shmem_config(&mut self) -> Result<VhostUserShMemConfig> {
        unsupported()
    }

    fn set_log_base(&mut self, _: &VhostUserLog, _: File) -> Result<()> {
        unsupported()
    }
}
