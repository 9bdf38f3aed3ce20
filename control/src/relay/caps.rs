//! Carries a volume's caps from its record to its core.

use std::num::NonZeroU64;
use std::rc::Rc;

use anyhow::Result;
use tercet_engine::VolumeCommand;
use tercet_frontend::Caps;

use super::Term;

impl Term {
    fn caps(&self) -> Caps {
        let settings = &self.record().settings;
        Caps {
            iops: settings.iops.and_then(|cap| NonZeroU64::new(cap.get().into())),
            bandwidth: settings.bandwidth.and_then(|cap| NonZeroU64::new(cap.bytes_per_second())),
        }
    }

    /// Gives the core the record's caps, and returns them. Fails if the volume has left its core.
    pub(super) async fn apply_caps(&self) -> Result<Caps> {
        let caps = self.caps();
        self.execute(VolumeCommand::SetCaps(caps)).await.map(|()| caps)
    }

    /// Returns once the core has the caps, so call it before the volume can serve.
    pub(super) async fn keep_caps(self: &Rc<Self>) -> Result<()> {
        let is_capped = self.caps() != Caps::default();
        let mut applied = if is_capped { self.apply_caps().await? } else { Caps::default() };
        let term = self.clone();
        self.spawn(async move {
            loop {
                term.until(|| term.caps() != applied).await;
                let Ok(caps) = term.apply_caps().await else { return Ok(()) };
                applied = caps;
            }
        });
        Ok(())
    }
}
