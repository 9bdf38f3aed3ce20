//! Sorts connection requests into handshakes and expected data connections.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tokio::sync::{mpsc, oneshot};

use super::Bootstrap;
use super::events::{DroppedOnSetupThread, Task};
use super::raw::ConnectionId;
use super::requests::{BACKLOG, Request, listen};
use crate::Error;
use crate::setup::Pass;

/// How the private data of each kind of request starts. A pass follows the second.
pub(super) const FOR_HANDSHAKE: &[u8] = b"tercet-h";
pub(super) const FOR_DATA: &[u8] = b"tercet-d";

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
        let ((sender, handshakes), passes) = (mpsc::channel(BACKLOG), Passes::default());
        let expected = passes.clone();
        let (sorter, address) = listen(address, move |request| sort(request, &sender, &expected))?;
        Ok((Self { handshakes, passes, _sorter: sorter }, address))
    }

    pub(crate) async fn accept(&mut self) -> Result<DroppedOnSetupThread<Bootstrap>, Error> {
        let id = self.handshakes.recv().await.expect("the sorter lives as long as we do");
        Bootstrap::accept(id, self.passes.clone()).await
    }
}

fn sort((id, asked): Request, handshakes: &mpsc::Sender<ConnectionId>, passes: &Passes) {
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
        id.reject(&[]);
    }
}
