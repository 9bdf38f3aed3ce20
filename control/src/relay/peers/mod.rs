//! A relay's connections to replicas' processes: one for each pair of cores, whatever the number of
//! volumes. Each has one dialler, for which all its links and requests wait.

mod connection;
mod dialer;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use anyhow::Result;
use tercet_engine::{Event, PeerKey};
use tercet_fabric::Address;
use tercet_protocol::RunId;

use super::Relay;
use crate::config::ReplicaAddress;
use crate::rpc::notes::{self, Notice};
use connection::Connection;
pub(super) use dialer::{Dialer, Reached};

/// The two cores that a connection joins.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cores {
    pub own: usize,
    pub theirs: usize,
}

#[derive(Default)]
pub(super) struct Peers {
    dialers: RefCell<HashMap<Address, BTreeMap<Cores, Rc<Dialer>>>>,
    connections: RefCell<BTreeMap<PeerKey, Rc<Connection>>>,
}

impl Relay {
    /// Starts the dialler if it is new.
    pub(super) fn dialer(self: &Rc<Self>, address: &Address, cores: Cores) -> Rc<Dialer> {
        let mut dialers = self.peers.dialers.borrow_mut();
        let of_address = dialers.entry(address.clone()).or_default();
        let dialer = of_address.entry(cores).or_insert_with(|| Dialer::start(self, address, cores));
        dialer.is_wanted.set(true);
        dialer.clone()
    }

    /// For a request that any core's connection can carry.
    pub(super) fn any_dialer(self: &Rc<Self>, address: &Address) -> Rc<Dialer> {
        let known =
            self.peers.dialers.borrow().get(address).and_then(|all| all.keys().next().copied());
        self.dialer(address, known.unwrap_or_default())
    }

    /// A standby keeps a connection to each replica, to hear of a lost relay and to take over at once.
    pub(super) fn stay_connected<'a>(
        self: &Rc<Self>,
        addresses: impl Iterator<Item = &'a ReplicaAddress>,
    ) {
        for address in addresses {
            if let ReplicaAddress::Fabric(address) = address {
                self.any_dialer(address);
            }
        }
    }

    /// `None` while there is no connection to another process at this address.
    pub(super) fn is_encrypted(&self, address: &ReplicaAddress) -> Option<bool> {
        let ReplicaAddress::Fabric(address) = address else { return None };
        let dialers = self.peers.dialers.borrow();
        dialers.get(address)?.values().filter_map(|dialer| dialer.is_encrypted()).min()
    }

    /// Why the process at this address turns this relay away, if it does.
    pub(super) fn refusal_by(&self, address: &ReplicaAddress) -> Option<String> {
        let ReplicaAddress::Fabric(address) = address else { return None };
        self.peers.dialers.borrow().get(address)?.values().find_map(|dialer| dialer.refusal())
    }

    /// Ends each dialler that nothing has needed since the last call.
    pub(crate) fn sweep_peers(&self) {
        let catalog = self.catalog.borrow();
        let shared = catalog.entries().filter(|_| self.has_etcd());
        let listed: HashSet<_> = (shared.flat_map(|entry| entry.record.addresses()))
            .filter_map(
                |address| if let ReplicaAddress::Fabric(it) = address { Some(it) } else { None },
            )
            .collect();
        self.peers.dialers.borrow_mut().retain(|address, dialers| {
            let mut is_needed = listed.contains(address);
            dialers.retain(|_, dialer| {
                let stays =
                    dialer.is_wanted.take() | dialer.has_users() | std::mem::take(&mut is_needed);
                if !stays {
                    dialer.stop();
                }
                stays
            });
            !dialers.is_empty()
        });
    }

    /// Takes in what a core says of the connection with this key.
    pub(crate) fn on_peer_event(&self, key: PeerKey, event: Event) {
        let Some(connection) = self.peers.connections.borrow().get(&key).cloned() else { return };
        match event {
            Event::PeerNote { note, .. } => match notes::decode(&note) {
                Ok(Notice::Answer { number, reply }) => connection.take_answer(number, reply),
                Ok(Notice::Relay { run, is_lost }) => {
                    self.note_report(&connection.address, run, is_lost)
                }
                Err(error) => self.runtime.log.warn(format!("{}: {error:#}", connection.address)),
            },
            Event::PeerClosed { reason, .. } => {
                self.peers.connections.borrow_mut().remove(&key);
                connection.note_closed(reason);
            }
            _ => unreachable!("only a replica's process follows its peers' liveness"),
        }
    }

    fn note_report(&self, address: &Address, run: RunId, is_lost: bool) {
        if let Some(etcd) = &self.etcd {
            etcd.note_report(ReplicaAddress::Fabric(address.clone()).absolute(), run, is_lost);
        }
    }

    /// The copies that this very process keeps report a lost relay too.
    pub(super) async fn follow_own_replicas(self: Rc<Self>) -> Result<()> {
        let mut notices = self.replicas.subscribe();
        loop {
            // Notices that it has fallen behind on are left to the lease.
            let Ok((run, is_lost)) = notices.recv().await else { continue };
            for (address, dialers) in self.peers.dialers.borrow().iter() {
                if dialers.values().any(|dialer| dialer.is_own()) {
                    self.note_report(address, run, is_lost);
                }
            }
        }
    }
}
