//! A replica's part in an import in place.

use anyhow::{Result, ensure};
use tercet_protocol::{Geometry, Record};
use tercet_store::Directory;
use tracing::info;

use super::{Host, Replicas};
use crate::config::{ImageFile, VolumeName};
use crate::rpc::{Identity, ImportStep};

impl Replicas {
    pub(super) async fn import(
        &self,
        host: &Host,
        volume: &VolumeName,
        file: ImageFile,
        step: ImportStep,
    ) -> Result<()> {
        let (_lock, path) = (host.lock.lock().await, file.path.clone());
        ensure!(
            matches!(step, ImportStep::Check | ImportStep::Unlink)
                || self.image(host, volume).is_none(),
            "the replica already holds a volume named {volume}"
        );
        let take = move |directory: &Directory, name: &str| match step {
            ImportStep::Offer => {
                file.open()?;
                Ok(directory.check_adoption(name, &file.path)?)
            }
            ImportStep::Adopt { identity: Identity { id, size_bytes }, replica } => {
                ensure!(size_bytes == file.size_bytes, "the volume has another size than the file");
                let (image, geometry) = (file.open()?, Geometry::standard(size_bytes));
                let record = Record::new(id, replica, geometry, [replica].into_iter().collect());
                Ok(directory.adopt(name, &record, &file.path, &image)?)
            }
            ImportStep::Check => file.open().map(drop),
            ImportStep::Unlink => Ok(directory.finish_adoption(name, &file.path)?),
        };
        host.call(volume, take).await?;
        if matches!(step, ImportStep::Adopt { .. }) {
            host.changed.notify_one();
            info!("{}: adopted {}", host.image_path(volume), path.display());
        }
        Ok(())
    }
}
