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

use super::{Applicant, Denial, Permission, Term, WriterClaim, WriterId};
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

/// What the volume's access list has allowed one client.
pub(crate) struct Admitted {
    applicant: Applicant,
    permission: Permission,
    pub view: View,
    claim: Option<WriterClaim>,
}

struct Client {
    kind: ClientKind,
    admitted: Admitted,
    since: SystemTime,
    /// It is to be closed, so it must not reach the core if it is still in its handshake.
    is_evicted: bool,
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
        let id = self.id.expect("only this takes it");
        if self.term.clients.connected.borrow().get(&id).is_none_or(|client| client.is_evicted) {
            return;
        }
        self.id = None;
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
        let client = self.connected.borrow_mut().remove(&id)?;
        Some(client.admitted.applicant.peer)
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
        address: client.admitted.applicant.peer.clone(),
        grant: client.admitted.permission.grant.clone(),
        read_only: client.admitted.view.is_read_only(),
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
        if view.is_live() { self.check_open_to_clients() } else { Ok(()) }
    }

    /// Those that have the live image and not a snapshot, from their handshake on.
    pub(crate) fn live_clients(&self) -> Vec<ClientStatus> {
        let connected = self.clients.connected.borrow();
        connected
            .iter()
            .filter(|(_, client)| client.admitted.view.is_live())
            .map(status_of)
            .collect()
    }

    /// Whether an NBD or native client reads this snapshot.
    pub(crate) fn has_reader_of(&self, id: SnapshotId) -> bool {
        self.clients
            .connected
            .borrow()
            .values()
            .any(|client| client.admitted.view.snapshot() == Some(id))
    }

    pub(crate) fn has_evicted(&self, client: RunId) -> bool {
        self.clients.evicted.borrow().contains(&client)
    }

    /// Decides whether a client may have this view, or a read-only one in its place. It waits a moment
    /// if the client is to be the volume's only writer.
    pub(crate) async fn admit(
        self: &Rc<Self>,
        applicant: &Applicant,
        view: View,
        writer: WriterId,
    ) -> Result<Admitted, Denial> {
        if applicant.address.is_some() {
            self.check_access_is_current().map_err(Denial::Later)?;
        }
        let permission = applicant.permission_in(&self.record()).map_err(Denial::Never)?;
        let view = view.restricted(permission.is_read_only);
        let claim = match view {
            View::Live => Some(self.admit_writer(writer, &permission.who).await?),
            _ => None,
        };
        Ok(Admitted { applicant: applicant.clone(), permission, view, claim })
    }

    /// Says why a client that was admitted no longer would be, if it would not.
    fn check_admitted(
        &self,
        Admitted { applicant, view, claim, .. }: &Admitted,
    ) -> Result<(), String> {
        if applicant.address.is_some() {
            self.check_access_is_current()?;
        }
        if applicant.permission_in(&self.record())?.is_read_only && *view == View::Live {
            Err("it may no longer write".into())
        } else if claim.as_ref().is_some_and(WriterClaim::is_surplus) {
            Err("the volume now admits one writer at a time, and has an older one".into())
        } else {
            Ok(())
        }
    }

    /// Counts the client, and records its login.
    pub(crate) fn add_client(
        self: &Rc<Self>,
        kind: ClientKind,
        admitted: Admitted,
    ) -> Result<ClientSlot, String> {
        self.check_room()?;
        self.check_view(admitted.view)?;
        self.check_admitted(&admitted)?;
        let id = ClientId(self.runtime.next_number() as u64);
        let client = Client { kind, admitted, since: SystemTime::now(), is_evicted: false };
        let Admitted { applicant, permission, view, .. } = &client.admitted;
        if applicant.address.is_some() {
            let rights = if view.is_read_only() { "to read" } else { "to read and write" };
            let to = format!("{}, {rights}", status_of((&id, &client)).protocol);
            self.log().record_login(
                Some(self.name.as_str()),
                &applicant.peer,
                &permission.who,
                &to,
            );
        }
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
            self.close_client(id).await?;
            closed.push(status);
        }
        Ok(closed)
    }

    /// Closes the connections that the access list no longer admits as they are.
    pub(super) async fn close_unpermitted(&self) -> Result<()> {
        let cause_of = |(&id, client): (&ClientId, &Client)| {
            let cause = self.check_admitted(&client.admitted).err()?;
            Some((id, format!("{}: {cause}", client.admitted.permission.who)))
        };
        let shut_out: Vec<_> =
            self.clients.connected.borrow().iter().filter_map(cause_of).collect();
        for (id, cause) in shut_out {
            if self.clients.connected.borrow().get(&id).is_some_and(|client| !client.is_evicted) {
                self.record_event(None, "shut-out", Some(cause));
            }
            self.close_client(id).await?;
        }
        Ok(())
    }

    async fn close_client(&self, id: ClientId) -> Result<()> {
        self.clients.connected.borrow_mut().entry(id).and_modify(|client| client.is_evicted = true);
        self.execute(VolumeCommand::Evict(id)).await
    }
}
