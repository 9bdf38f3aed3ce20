//! Joins a state machine's `transmit` to an endpoint.

use tercet_fabric::Endpoint;
use tercet_memory::{Backlog, Buffer, Pool};
use tercet_protocol::{Body, Header, Path};

/// The most messages taken from one endpoint in a turn, so that no peer keeps the core to itself.
pub(crate) const RECEIVE_BATCH: usize = 256;

const _: () = assert!(tercet_protocol::CHUNK_BYTES as usize <= tercet_memory::BUFFER_BYTES_MAX);

pub(crate) fn path_of(endpoint: &Endpoint) -> Path {
    if endpoint.is_loopback() { Path::Memory } else { Path::Wire }
}

/// Sets `worked` whenever the endpoint takes a message. Only a relay has a backlog.
pub(crate) fn sender<'a>(
    endpoint: &'a mut Endpoint,
    pool: &'a Pool,
    backlog: Option<&'a Backlog>,
    worked: &'a mut bool,
) -> impl FnMut(&Header, Body<'_, Buffer>) -> bool + 'a {
    move |header, body| {
        let was_taken = match body {
            Body::Empty => endpoint.send(header, None),
            Body::Shared(payload) if payload.is_in(pool.region()) => {
                endpoint.send(header, Some(payload))
            }
            Body::Shared(payload) if backlog.is_some_and(|backlog| backlog.holds(payload)) => {
                send_from_backlog(endpoint, pool, header, payload)
            }
            // A card may read only this segment, and a local source's chunks may lie in another.
            body => {
                pool.copy_of(body.bytes()).is_some_and(|copy| endpoint.send(header, Some(&copy)))
            }
        };
        *worked |= was_taken;
        was_taken
    }
}

#[cold]
#[inline(never)]
fn send_from_backlog(
    endpoint: &mut Endpoint,
    pool: &Pool,
    header: &Header,
    payload: &Buffer,
) -> bool {
    if !endpoint.needs_registration() {
        return endpoint.send(header, Some(payload));
    }
    // The replica may stall again, and the others' answers need the rest of the headroom.
    let copy = pool.keeping_half_headroom().copy_of(payload);
    copy.is_some_and(|copy| endpoint.send(header, Some(&copy)))
}
