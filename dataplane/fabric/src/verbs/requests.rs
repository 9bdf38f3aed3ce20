//! Takes connection requests at an address, for as long as its owner lives.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use tracing::warn;

use super::events::{Task, watch_fd};
use super::raw::{CmEvent, ConnectionId, Parameters, check_for_devices};
use crate::Error;

pub(super) const BACKLOG: usize = 128;
const RELISTEN_EVERY: Duration = Duration::from_millis(500);

pub(super) type Request = (ConnectionId, Parameters);

/// Also returns the address, with the real port.
pub(super) fn listen(
    address: SocketAddr,
    mut take: impl FnMut(Request) + Send + 'static,
) -> Result<(Task, SocketAddr), Error> {
    check_for_devices()?;
    let mut id = bind(address)?;
    let address = id.local_address().unwrap_or(address);
    // A listening id dies with its device or address, so it is made again until that is back.
    let task = Task::spawn(async move {
        loop {
            let Err(error) = pass_on(id, &mut take).await;
            warn!("rdma:{address} stopped listening, and will try again: {error}");
            id = loop {
                tokio::time::sleep(RELISTEN_EVERY).await;
                if let Ok(id) = bind(address) {
                    break id;
                }
            };
        }
    });
    Ok((task, address))
}

fn bind(address: SocketAddr) -> Result<ConnectionId, Error> {
    let id = ConnectionId::new()?;
    id.listen(address, BACKLOG as i32)?;
    Ok(id)
}

async fn pass_on(
    listener: ConnectionId,
    mut take: impl FnMut(Request),
) -> Result<Infallible, Error> {
    let readiness = watch_fd(listener.event_fd())?;
    let mut next = move || listener.next_event();
    loop {
        match readiness.until(&mut next).await? {
            CmEvent::Request { id, asked } => take((id, asked)),
            CmEvent::Ended(error) => return Err(error),
            _ => {}
        }
    }
}
