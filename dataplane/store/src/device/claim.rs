//! `NAME.device`: which disk holds the image, and how much of it is the replica's.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use tercet_protocol::{Epoch, Record};

use super::{LABEL_BYTES, Probe};
use crate::StoreError;
use crate::error::At;
use crate::paths::open_if_present;

const HEADING: &str = "tercet device 1";
const FILE_BYTES_MAX: u64 = 64 << 10;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Claim {
    /// What sysfs calls it. Empty if it has no name that lasts.
    pub disk: String,
    /// Up to here, all but the volume and the label is zeros.
    pub bytes: u64,
    /// The id on the label. Empty until a replica has been opened.
    pub replica: String,
    pub label: Option<u64>,
    /// Where a label is coming or going. It must be zeroed before a volume reaches it.
    pub stale: Option<u64>,
    /// The size of a deleted volume, until it is zeros again.
    pub erasing: u64,
}

impl Claim {
    pub(crate) fn read(path: &Path) -> Result<Option<Self>, StoreError> {
        let Some(file) = open_if_present(path)? else { return Ok(None) };
        let mut bytes = Vec::new();
        file.take(FILE_BYTES_MAX).read_to_end(&mut bytes).at(path, "read")?;
        let problem = "it is damaged or this tercet did not create it, and it will not be \
                       overwritten; put the right one back";
        let claim = str::from_utf8(&bytes).ok().and_then(Self::decode);
        claim.map(Some).ok_or_else(|| StoreError::new(path, problem))
    }

    pub(super) fn encode(&self) -> String {
        let Self { disk, bytes, replica, label, stale, erasing } = self;
        let [label, stale] =
            [label, stale].map(|place| place.map_or("none".into(), |at| at.to_string()));
        format!(
            "{HEADING}\ndisk={disk}\nbytes={bytes}\nreplica={replica}\nlabel={label}\n\
             stale={stale}\nerasing={erasing}\n"
        )
    }

    fn decode(text: &str) -> Option<Self> {
        let mut lines = text.strip_prefix(HEADING)?.strip_prefix('\n')?.lines();
        let mut next = |key: &str| lines.next()?.strip_prefix(key);
        let (disk, bytes) = (next("disk=")?.into(), next("bytes=")?.parse::<u64>().ok()?);
        let last = bytes.checked_sub(LABEL_BYTES)?;
        let place = |text: &str| match text {
            "none" => Some(None),
            _ => text.parse().ok().filter(|&offset: &u64| offset <= last).map(Some),
        };
        Some(Self {
            disk,
            bytes,
            replica: next("replica=")?.into(),
            label: place(next("label=")?)?,
            stale: place(next("stale=")?)?,
            erasing: next("erasing=")?.parse().ok().filter(|&erasing| erasing <= bytes)?,
        })
    }

    /// Reads, and never writes. An error unless this is the very disk that was claimed.
    pub(crate) fn verify(&self, device: &File, path: &Path) -> Result<(), StoreError> {
        let Probe { disk, bytes } = Probe::of(device).at(path, "examine")?;
        let has_label = |offset| {
            let label = super::read_label(device, offset).at(path, "read")?;
            Ok::<_, StoreError>(label.is_some_and(|label| self.is_named_by(&label)))
        };
        let problem = if disk != self.disk {
            format!("it is the disk \"{disk}\", but the replica is on \"{}\"", self.disk)
        } else if bytes < self.bytes {
            format!("it has {bytes} bytes, but the replica's device had {}", self.bytes)
        } else if self.label.map_or(Ok(!disk.is_empty()), has_label)? {
            return Ok(());
        } else {
            "it lacks the replica's label, so it is another disk or has been overwritten".into()
        };
        let advice = "nothing was written to it; name the right device, best by its link in \
                      /dev/disk/by-id, or if that is lost, remove the volume's .img, .meta, \
                      .sums and .device files and replace the member";
        Err(StoreError::new(path, format!("{problem}; {advice}")))
    }

    pub(super) fn is_named_by(&self, label: &str) -> bool {
        label.split(' ').next() == Some(&self.replica)
    }

    /// A replica that has promised has been opened, and so has put its id here.
    pub(crate) fn is_for(&self, record: &Record) -> bool {
        record.promise.epoch == Epoch(0)
            || (self.replica == record.replica.to_string()
                && record.geometry.size_bytes <= self.label.unwrap_or(self.bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_is_read_whole_or_not_at_all() {
        let (disk, replica) = ("wwid naa.5000 c500".into(), "0f".repeat(16));
        let claim =
            Claim { disk, bytes: 8192, replica, label: Some(4096), stale: None, erasing: 5 };
        let text = claim.encode();
        assert_eq!(Claim::decode(&text), Some(claim));
        (0..text.len() - 1).for_each(|end| assert_eq!(Claim::decode(&text[..end]), None));
        assert_eq!(Claim::decode(&text.replace("4096", "4097")), None);
        assert_eq!(Claim::decode(&text.replace("device 1", "device 12")), None);
    }
}
