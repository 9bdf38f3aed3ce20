//! Takes connection requests, and sorts them into handshakes and expected data connections.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tracing::warn;

use super::Bootstrap;
use super::events::{Task, watch_fd};
use super::raw::{CmEvent, ConnectionId, Parameters, check_for_devices};
use crate::Error;
use crate::setup::Pass;

/// How the private data of each kind of request starts. A pass follows the second.
pub(super) const FOR_HANDSHAKE: &[u8] = b"tercet-h";
pub(super) const FOR_DATA: &[u8] = b"tercet-d";

const BACKLOG: usize = 128;
const RELISTEN_EVERY: Duration = Duration::from_millis(500);

pub(super) type Request = (ConnectionId, Parameters);

/// The data connections that handshakes have allowed and that have not arrived yet.
pub(super) type Passes = Arc<Mutex<HashMap<Pass, oneshot::Sender<Request>>>>;

#[derive(Debug)]
pub(crate) struct Listener {
    handshakes: mpsc::Receiver<ConnectionId>,
    passes: Passes,
    _sorter: Task,
}

impl Listener {
    /// Also returns the address, with the real port.
    pub(crate) fn bind(address: SocketAddr) -> Result<(Self, SocketAddr), Error> {
        check_for_devices()?;
        let id = listen(address)?;
        let address = id.local_address().unwrap_or(address);
        let (sender, handshakes) = mpsc::channel(BACKLOG);
        let passes = Passes::default();
        let sorter = Task::spawn(keep_listening(id, address, sender, passes.clone()));
        Ok((Self { handshakes, passes, _sorter: sorter }, address))
    }

    pub(crate) async fn accept(&mut self) -> Result<Bootstrap, Error> {
        let id = self.handshakes.recv().await.expect("the sorter lives as long as we do");
        Bootstrap::accept(id, self.passes.clone())
    }
}

fn listen(address: SocketAddr) -> Result<ConnectionId, Error> {
    let id = ConnectionId::new()?;
    id.listen(address, BACKLOG as i32)?;
    Ok(id)
}

/// A listening id dies with its device or address, so it is made again until that is back.
async fn keep_listening(
    mut id: ConnectionId,
    address: SocketAddr,
    handshakes: mpsc::Sender<ConnectionId>,
    passes: Passes,
) {
    loop {
        let Err(error) = sort_requests(id, &handshakes, &passes).await;
        warn!("rdma:{address} stopped listening, and will try again: {error}");
        id = loop {
            tokio::time::sleep(RELISTEN_EVERY).await;
            if let Ok(id) = listen(address) {
                break id;
            }
        };
    }
}

async fn sort_requests(
    listener: ConnectionId,
    handshakes: &mpsc::Sender<ConnectionId>,
    passes: &Passes,
) -> Result<std::convert::Infallible, Error> {
    let readiness = watch_fd(listener.event_fd())?;
    let mut next = move || listener.next_event();
    loop {
        let (id, asked) = match readiness.until(&mut next).await? {
            CmEvent::Request { id, asked } => (id, asked),
            CmEvent::Ended(error) => return Err(error),
            _ => continue,
        };
        let pass = asked.private_data.strip_prefix(FOR_DATA).and_then(<[u8]>::first_chunk);
        let expected =
            pass.and_then(|pass: &Pass| passes.lock().expect("no holder panics").remove(pass));
        let unwanted = match expected {
            Some(expected) => expected.send((id, asked)).err().map(|(id, _)| id),
            None if asked.private_data.starts_with(FOR_HANDSHAKE) => {
                handshakes.try_send(id).err().map(|full| full.into_inner())
            }
            None => Some(id),
        };
        if let Some(id) = unwanted {
            id.reject();
        }
    }
}
