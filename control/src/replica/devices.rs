//! Replicas on block devices.

use anyhow::{Context, Result, ensure};
use tercet_store::{Holding, StoreKind};

use super::Replicas;
use crate::support::off_thread;

impl Replicas {
    /// Claims the block devices. Call it before any listener opens, since reading or erasing a whole
    /// device outlasts any handshake.
    pub(crate) async fn prepare_devices(&self) -> Result<()> {
        let mut wanted = Vec::new();
        for (index, replica) in self.runtime.config.replicas.iter().enumerate() {
            let directory = &*self.listening[index].directory;
            for (volume, path) in &replica.devices {
                let (asked, name) = (directory.clone(), volume.clone());
                let holding = off_thread(move || asked.inspect(name.as_str())).await?;
                let is_new = !matches!(holding, Holding::Volume(_));
                wanted.push((is_new, directory.clone(), volume, path.clone()));
            }
        }
        ensure!(
            wanted.is_empty() || self.runtime.config.store.0 != StoreKind::Mmap,
            "the mmap store is not for devices; use --store auto"
        );
        // Those that hold a replica are seized first, so that none can be erased under another name.
        wanted.sort_by_key(|&(is_new, ..)| is_new);
        for (_, directory, volume, path) in wanted {
            let (name, overwrite) = (volume.clone(), self.runtime.config.overwrite_devices);
            off_thread(move || directory.use_device(name.as_str(), &path, overwrite))
                .await
                .with_context(|| format!("the device for {volume}"))?;
        }
        Ok(())
    }
}
