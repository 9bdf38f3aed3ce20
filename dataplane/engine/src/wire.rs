//! Joins a state machine's `transmit` to an endpoint.

use tercet_fabric::Endpoint;
use tercet_memory::{Buffer, Pool};
use tercet_protocol::{Body, Header, Path};

/// The most messages taken from one endpoint in a turn, so that no peer keeps the core to itself.
pub(crate) const RECEIVE_BATCH: usize = 256;

const _: () = assert!(tercet_protocol::CHUNK_BYTES as usize <= tercet_memory::BUFFER_BYTES_MAX);

pub(crate) fn path_of(endpoint: &Endpoint) -> Path {
    if endpoint.is_loopback() { Path::Memory } else { Path::Wire }
}

/// Sets `worked` whenever the endpoint takes a message.
pub(crate) fn sender<'a>(
    endpoint: &'a mut Endpoint,
    pool: &'a Pool,
    worked: &'a mut bool,
) -> impl FnMut(&Header, Body<'_, Buffer>) -> bool + 'a {
    move |header, body| {
        let was_taken = match body {
            Body::Empty => endpoint.send(header, None),
            Body::Shared(payload) => endpoint.send(header, Some(payload)),
            Body::Bytes(bytes) => {
                pool.copy_of(bytes).is_some_and(|copy| endpoint.send(header, Some(&copy)))
            }
        };
        *worked |= was_taken;
        was_taken
    }
}
