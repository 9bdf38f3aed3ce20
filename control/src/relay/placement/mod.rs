//! Places copies on hosts, and keeps them there.

use std::rc::Rc;

use anyhow::Result;
use tercet_protocol::VolumeId;

use super::Relay;
use crate::status::HostStatus;

#[derive(Default)]
pub(super) struct State {}

impl State {
    /// The catalogue has changed this volume's record.
    pub(super) fn note_change(&self, _: VolumeId) {}
}

pub(super) async fn run(_: Rc<Relay>) -> Result<()> {
    Ok(())
}

impl Relay {
    pub(crate) fn host_statuses(&self) -> Vec<HostStatus> {
        Vec::new()
    }
}
