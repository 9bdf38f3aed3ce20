//! NVMe over RDMA: what a host says when it connects, and its queue pair as a transport.

#[cfg(feature = "verbs")]
mod pair;

#[cfg(feature = "verbs")]
pub(super) use pair::Pair;

use super::DEPTH_MAX;

/// More would gain little, and Linux 5.4 to 5.12 can corrupt writes with more.
pub(super) const CAPSULE_DATA_BYTES: usize = tercet_memory::SMALL_BUFFER_BYTES;

const PRIVATE_DATA_BYTES: usize = 32;

/// The private data of a connection request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    pub queue_number: u16,
    /// From 2 to [`DEPTH_MAX`].
    pub depth: usize,
    /// For an I/O queue. Older hosts give 0, which is no controller's id.
    pub controller: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("its request is too short for NVMe")]
    Length = 1,
    #[error("its request is not NVMe, or of an unknown format")]
    Format = 2,
    #[error("no controller of its address waits for that queue")]
    QueueNumber = 3,
    #[error("a queue has 2 to {DEPTH_MAX} entries")]
    Depth = 4,
    #[error("too many connections have not sent Connect yet")]
    NoResources = 6,
}

impl Greeting {
    pub fn parse(private_data: &[u8]) -> Result<Self, Refusal> {
        let data = private_data.first_chunk::<PRIVATE_DATA_BYTES>().ok_or(Refusal::Length)?;
        let field = |at: usize| u16::from_le_bytes([data[at], data[at + 1]]);
        match (field(0), usize::from(field(6)) + 1) {
            (0, depth @ 2..=DEPTH_MAX) => {
                Ok(Self { queue_number: field(2), depth, controller: field(8) })
            }
            (0, _) => Err(Refusal::Depth),
            _ => Err(Refusal::Format),
        }
    }

    /// The private data of the acceptance.
    pub fn reply(self) -> [u8; PRIVATE_DATA_BYTES] {
        let mut reply = [0; PRIVATE_DATA_BYTES];
        reply[2..4].copy_from_slice(&(self.depth as u16).to_le_bytes());
        reply
    }
}

impl Refusal {
    /// The private data of the rejection.
    pub fn reply(self) -> [u8; 4] {
        [0, 0, self as u8, 0]
    }
}
