//! The NBD and native clients of one term: who they are, and how many more may come.

mod own_io;

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use anyhow::Result;
use tercet_engine::{Command, VolumeCommand};
use tercet_fabric::ZeroCopyPool;
use tercet_frontend::{CLIENTS_MAX, ClientId, View};
use tercet_protocol::{RunId, SnapshotId, Snapshots};

use super::Term;
use crate::config::ZERO_COPY_CLIENTS;
use crate::status::ClientStatus;
use crate::support::unix_ms;
pub(crate) use own_io::{OwnIo, OwnIoError};

#[derive(Clone, Copy)]
pub(crate) enum ClientKind {
    Nbd,
    /// A native client, with the id that it keeps across its connections.
    Native(RunId),
}

struct Client {
    kind: ClientKind,
    view: View,
    address: String,
    since: SystemTime,
}

#[derive(Default)]
pub(super) struct Clients {
    connected: RefCell<BTreeMap<ClientId, Client>>,
    /// The latest native clients that were evicted. Their library would come back at once.
    evicted: RefCell<VecDeque<RunId>>,
    zero_copy_pools: RefCell<Vec<Weak<ZeroCopyPool>>>,
}

/// A client's place in a volume, from its handshake on. Dropping it frees the place.
pub(crate) struct ClientSlot {
    term: Rc<Term>,
    id: Option<ClientId>,
}

impl ClientSlot {
    /// Passes the connection to the core, which reports when it has ended.
    pub(crate) async fn hand_over(mut self, command: impl FnOnce(ClientId) -> Command) {
        let id = self.id.take().expect("only this takes it");
        self.term.runtime.send(self.term.core(), command(id)).await;
    }
}

impl Drop for ClientSlot {
    fn drop(&mut self) {
        self.id.into_iter().for_each(|id| _ = self.term.clients.remove(id));
    }
}

impl Clients {
    /// Returns the client's address.
    pub(super) fn remove(&self, id: ClientId) -> Option<String> {
        Some(self.connected.borrow_mut().remove(&id)?.address)
    }

    pub(super) fn statuses(&self) -> Vec<ClientStatus> {
        self.connected.borrow().iter().map(status_of).collect()
    }
}

fn status_of((id, client): (&ClientId, &Client)) -> ClientStatus {
    let protocol = if matches!(client.kind, ClientKind::Nbd) { "nbd" } else { "native" };
    ClientStatus {
        id: format!("{protocol}-{}", id.0),
        protocol: protocol.into(),
        address: client.address.clone(),
        since_unix_ms: unix_ms(client.since),
    }
}

impl Term {
    /// Says why no further client may come, if none may.
    pub(crate) fn check_room(&self) -> Result<(), String> {
        let has_room = self.clients.connected.borrow().len() < CLIENTS_MAX;
        has_room
            .then_some(())
            .ok_or_else(|| format!("{} has {CLIENTS_MAX} clients already", self.name))
    }

    /// The snapshots that clients can choose from. It has none until the volume has served.
    pub(crate) fn snapshot_table(&self) -> Arc<Snapshots> {
        self.snapshots().unwrap_or_default()
    }

    /// Says why no client may have this view now, if none may.
    pub(crate) fn check_view(&self, view: View) -> Result<(), String> {
        if !view.is_open_in(self.snapshot_table().mode) {
            return Err(format!("{} is no longer writable", self.name));
        }
        if view == View::Live { self.check_open_to_clients() } else { Ok(()) }
    }

    /// Those that have the live image and not a snapshot, from their handshake on.
    pub(crate) fn live_clients(&self) -> Vec<ClientStatus> {
        let connected = self.clients.connected.borrow();
        connected.iter().filter(|(_, client)| client.view == View::Live).map(status_of).collect()
    }

    /// Whether an NBD or native client reads this snapshot.
    pub(crate) fn has_reader_of(&self, id: SnapshotId) -> bool {
        self.clients.connected.borrow().values().any(|client| client.view.snapshot() == Some(id))
    }

    pub(crate) fn has_evicted(&self, client: RunId) -> bool {
        self.clients.evicted.borrow().contains(&client)
    }

    pub(crate) fn add_client(
        self: &Rc<Self>,
        kind: ClientKind,
        view: View,
        address: &str,
    ) -> Result<ClientSlot, String> {
        self.check_room()?;
        self.check_view(view)?;
        let id = ClientId(self.runtime.next_number() as u64);
        let client = Client { kind, view, address: address.into(), since: SystemTime::now() };
        self.clients.connected.borrow_mut().insert(id, client);
        Ok(ClientSlot { term: self.clone(), id: Some(id) })
    }

    /// Lets an RDMA client's writes arrive in the volume's own pool, unless enough clients do so.
    pub(crate) fn take_zero_copy_pool(&self) -> Option<Arc<ZeroCopyPool>> {
        let mut taken = self.clients.zero_copy_pools.borrow_mut();
        taken.retain(|pool| pool.strong_count() > 0);
        let pool = (taken.len() < ZERO_COPY_CLIENTS)
            .then(|| Arc::new(ZeroCopyPool(self.memory.clone())))?;
        taken.push(Arc::downgrade(&pool));
        Some(pool)
    }

    /// Closes the connections that `is_meant` picks, and returns them.
    pub(crate) async fn evict(
        &self,
        is_meant: impl Fn(&ClientStatus) -> bool,
    ) -> Result<Vec<ClientStatus>> {
        let ids: Vec<_> =
            self.clients.connected.borrow().iter().map(|(&id, client)| (id, client.kind)).collect();
        let mut closed = Vec::new();
        for ((id, kind), status) in
            ids.into_iter().zip(self.clients.statuses()).filter(|(_, status)| is_meant(status))
        {
            if let ClientKind::Native(client) = kind {
                let mut evicted = self.clients.evicted.borrow_mut();
                evicted.truncate(CLIENTS_MAX - 1);
                evicted.push_front(client);
            }
            self.execute(VolumeCommand::Evict(id)).await?;
            closed.push(status);
        }
        Ok(closed)
    }
}
