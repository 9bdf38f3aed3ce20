//! What a thread needs to use the fabric, and the header of the benchmark's messages.

use std::time::Duration;

use anyhow::{Context, Result};
use tercet_fabric::{
    Address, Encryption, Endpoint, EndpointContext, Header, Poller, PollerHandle, Secrets,
    Settings, Wait, dial,
};
use tercet_memory::{Arena, POOL_BYTES_MIN, Pool};
use tokio::runtime::Handle;

use super::handshake::{PeerRole, Placement};

/// Bounds each sleep, so that deadlines are noticed.
const SLEEP_MAX: Duration = Duration::from_millis(50);

/// The settings that are shared by every thread of a process.
#[derive(Clone)]
pub(super) struct Site {
    /// The control runtime, whose thread must be driving it.
    pub control: Handle,
    pub secrets: Secrets,
    pub encryption: Encryption,
    pub settings: Settings,
    /// `None` for ever.
    pub spin: Option<Duration>,
    pub poll: &'static str,
}

pub(super) struct Station {
    pub poller: Poller,
    pub pool: Pool,
    owner: EndpointContext,
}

impl Station {
    pub(super) fn new(site: &Site) -> Result<Self> {
        let (handle, arena) = (PollerHandle::new()?, Arena::new(POOL_BYTES_MIN)?);
        let owner = EndpointContext::new(handle.clone(), arena.region().clone(), site.settings);
        Ok(Self { poller: Poller::new(&handle)?, pool: Pool::new(arena), owner })
    }

    pub(super) fn connect(
        &mut self,
        site: &Site,
        address: &Address,
        role: PeerRole,
    ) -> Result<(Endpoint, Placement)> {
        let connect = async {
            let offer = dial(address, &site.secrets, site.encryption, &role.encode()).await?;
            let placement = serde_json::from_slice(offer.reply()).context("a malformed reply")?;
            anyhow::Ok((offer.open(&self.owner).await?, placement))
        };
        let (connection, placement) =
            site.control.block_on(connect).with_context(|| address.to_string())?;
        Ok((connection.attach(&mut self.poller, self.pool.clone())?, placement))
    }
}

/// `turn` does all that the thread can do, and says whether that was anything.
pub(super) fn sleep_unless(poller: &mut Poller, turn: impl FnOnce(&mut Poller) -> bool) {
    if let Wait::BlockOn(_) = poller.try_wait(turn) {
        poller.sleep(Some(SLEEP_MAX));
    }
}

/// A message is numbered from 1. Its answer is for it and all before it.
pub(super) fn header(number: u64, wants_echo: bool) -> Header {
    let mut header = [0; size_of::<Header>()];
    header[..8].copy_from_slice(&number.to_le_bytes());
    header[8] = wants_echo.into();
    header
}

pub(super) fn parse(header: &Header) -> (u64, bool) {
    (u64::from_le_bytes(header.as_chunks().0[0]), header[8] != 0)
}
