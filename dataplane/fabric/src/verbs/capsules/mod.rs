//! Queue pairs for NVMe's way of using RDMA, whose peer is a host's own driver.
//!
//! The host sends capsules and names its memory. This side reads and writes that memory, and sends
//! short responses. It never gives out a key. What the bytes mean is the front end's business.

mod link;
mod setup;

pub use link::{Capsule, Endpoint, Remote};
pub use setup::{Card, Connection, Listener, Registered, Request};

use super::raw::Depths;

pub const COMMAND_BYTES: usize = 64;
pub const RESPONSE_BYTES: usize = 16;
/// What may follow the command in a capsule.
pub const DATA_BYTES_MAX: usize = tercet_memory::SMALL_BUFFER_BYTES;
/// The most capsules that a host may have on their way.
pub const DEPTH_MAX: usize = 128;

const SEND_DEPTH: usize = 64;

// A CQ slot on a completion queue is made for the fabric's own links.
const _: () = {
    let Depths { send, receive } = super::connection::DEPTHS;
    assert!(SEND_DEPTH + DEPTH_MAX <= send + receive);
};

/// Where things lie in a connection's own memory, which has a slot for each request of its queues.
#[derive(Clone, Copy, Debug)]
struct Layout {
    depth: usize,
}

impl Layout {
    fn data(self, receive: u64) -> usize {
        (receive % self.depth as u64) as usize * DATA_BYTES_MAX
    }

    fn command(self, receive: u64) -> usize {
        self.depth * DATA_BYTES_MAX + (receive % self.depth as u64) as usize * COMMAND_BYTES
    }

    fn response(self, send: u64) -> usize {
        let start = self.depth * (DATA_BYTES_MAX + COMMAND_BYTES);
        start + (send % SEND_DEPTH as u64) as usize * RESPONSE_BYTES
    }

    fn bytes(self) -> usize {
        self.response(0) + SEND_DEPTH * RESPONSE_BYTES
    }
}
