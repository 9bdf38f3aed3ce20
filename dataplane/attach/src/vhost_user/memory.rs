//! The guest's memory, as the front end has described it.

use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use vhost::vhost_user::message::VhostUserMemoryRegion;
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap};

/// As many as KVM has long given a guest.
pub(super) const REGIONS_MAX: usize = 509;

#[derive(Default)]
pub(super) struct Memory {
    pub map: GuestMemoryMmap,
    regions: Vec<VhostUserMemoryRegion>,
}

impl Memory {
    pub(super) fn add(&mut self, region: &VhostUserMemoryRegion, file: File) -> Result<()> {
        ensure!(self.regions.len() < REGIONS_MAX, "a guest has at most {REGIONS_MAX} regions");
        // Touching a page past the file's end would raise SIGBUS.
        let (metadata, end) =
            (file.metadata()?, region.mmap_offset.checked_add(region.memory_size));
        ensure!(
            !metadata.is_file() || end.is_some_and(|end| end <= metadata.len()),
            "a memory region is longer than its file"
        );
        let mapped = region.mmap_region(file).context("mapping the guest's memory")?;
        let mapped = GuestRegionMmap::new(mapped, GuestAddress(region.guest_phys_addr));
        self.map = self.map.insert_region(Arc::new(mapped.context("a region's end overflows")?))?;
        self.regions.push(*region);
        Ok(())
    }

    pub(super) fn remove(&mut self, region: &VhostUserMemoryRegion) -> Result<()> {
        let start = region.guest_phys_addr;
        self.map = self.map.remove_region(GuestAddress(start), region.memory_size)?.0;
        self.regions.retain(|other| other.guest_phys_addr != start);
        Ok(())
    }

    /// The front end names a queue's parts by its own addresses.
    pub(super) fn translate(&self, address: u64) -> Result<GuestAddress> {
        let inside = |region: &VhostUserMemoryRegion| {
            let offset = address.checked_sub(region.user_addr)?;
            (offset < region.memory_size).then(|| GuestAddress(region.guest_phys_addr + offset))
        };
        self.regions.iter().find_map(inside).context(
            "a queue lies outside the memory that is shared; give the guest's memory share=on",
        )
    }
}
