//! The connections that relays keep to this process, and the requests that come over them.

use std::cell::Cell;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use tercet_engine::{ChannelId, Command, Event, PeerKey, Role};
use tercet_fabric::{ConnectRequest, Listener};
use tercet_protocol::HEARTBEAT;
use tokio::time::Instant;

use super::{Host, Replicas};
use crate::rpc::notes::{self, Caller, Connected, Notice, Opened, Purpose, Question};
use crate::rpc::{Hello, ReplicaRequest};
use crate::runtime::{Allotment, refuse_peer};

/// Of all relays' cores together.
const CONNECTIONS_MAX: usize = 4096;
/// A relay has far fewer under way, but gives up on those that a hung disk holds, and asks again.
const REQUESTS_MAX: usize = 4096;
const HEARTBEATS: RangeInclusive<Duration> = Duration::from_millis(10)..=Duration::from_secs(2);

pub(super) struct Connection {
    host: Rc<Host>,
    core: usize,
    address: String,
    requests: Cell<usize>,
}

impl Replicas {
    /// Takes the relays that come to the listener of the `[[replica]]` with this index.
    pub(crate) async fn listen(self: Rc<Self>, index: usize, listener: Listener) -> Result<()> {
        let runtime = self.runtime.clone();
        let welcome = async move |request, peer: &str| self.welcome(index, request, peer).await;
        let owner = runtime.clone();
        runtime.take_peers(listener, move || owner.secrets(), welcome).await
    }

    async fn welcome(
        self: &Rc<Self>,
        index: usize,
        request: ConnectRequest,
        address: &str,
    ) -> Result<()> {
        let host = &self.listening[index];
        if address.parse::<IpAddr>().is_ok() {
            self.runtime.log.record_login(None, address, address, "a replica's listener");
        }
        let reply = match Hello::decode(request.body()).map(|hello| hello.purpose) {
            Ok(Purpose::Ask { volume, request }) => self.handle(host, &volume, request).await,
            Ok(Purpose::Connect(caller)) if caller.process == self.runtime.id => {
                notes::encode(&Connected::Own(index))
            }
            Ok(Purpose::Connect(caller)) => match self.check_caller(&caller) {
                Ok(()) => return self.connect(host, request, caller, address).await,
                Err(error) => Err(error),
            },
            Err(error) => Err(error),
        };
        match reply {
            Ok(reply) => Ok(request.answer(&reply).await?),
            Err(error) => refuse_peer(request, error).await,
        }
    }

    fn check_caller(&self, caller: &Caller) -> Result<()> {
        ensure!(HEARTBEATS.contains(&caller.heartbeat), "a heartbeat comes every 10 ms to 2 s");
        let count = self.connections.borrow().len();
        ensure!(count < CONNECTIONS_MAX, "the replica has {CONNECTIONS_MAX} connections already");
        Ok(())
    }

    async fn connect(
        &self,
        host: &Rc<Host>,
        request: ConnectRequest,
        caller: Caller,
        address: &str,
    ) -> Result<()> {
        let (runtime, core) = (&self.runtime, caller.core % self.runtime.cores.len());
        let Allotment { share, endpoint_context, .. } =
            match runtime.pools.allot(&runtime.cores[core]) {
                Ok(allotment) => allotment,
                Err(error) => return refuse_peer(request, error).await,
            };
        let connection =
            request.accept(&notes::encode(&Connected::Remote)?, &endpoint_context).await?;
        let key = PeerKey(runtime.next_number());
        let known = Connection {
            host: host.clone(),
            core,
            address: address.into(),
            requests: Cell::new(0),
        };
        self.connections.borrow_mut().insert(key, known.into());
        if let Some(run) = caller.run {
            self.witness.borrow_mut().add(key, run);
            self.spread_news();
        }
        let role = Role::Replica { heartbeat: caller.run.map_or(HEARTBEAT, |_| caller.heartbeat) };
        runtime.send(core, Command::AddPeer { key, connection, share, role }).await;
        Ok(())
    }

    pub(crate) fn has_connection(&self, key: PeerKey) -> bool {
        self.connections.borrow().contains_key(&key)
    }

    /// Takes in what a core says of the connection with this key.
    pub(crate) fn on_peer_event(self: &Rc<Self>, key: PeerKey, event: Event) {
        let Some(connection) = self.connections.borrow().get(&key).cloned() else { return };
        match event {
            Event::PeerNote { note, .. } => {
                let replicas = self.clone();
                return self.runtime.spawn(async move {
                    replicas.answer(key, &connection, &note).await;
                    Ok(())
                });
            }
            Event::PeerLiveness { liveness, .. } => {
                self.witness.borrow_mut().note(key, liveness, Instant::now())
            }
            Event::PeerClosed { .. } => {
                self.connections.borrow_mut().remove(&key);
                self.witness.borrow_mut().remove(key, Instant::now());
            }
            _ => unreachable!("it is not about a connection"),
        }
        self.spread_news();
    }

    pub(crate) fn note_absent_core(&self) {
        self.witness.borrow_mut().note_own_absence(Instant::now());
    }

    /// Tells the relays what has become of each other.
    fn spread_news(&self) {
        for news in self.witness.borrow_mut().take_news() {
            let notice = Notice::Relay { run: news.run, is_lost: news.is_lost };
            for peer in news.listeners {
                let (runtime, core) = (self.runtime.clone(), self.connections.borrow()[&peer].core);
                let note = notes::encode(&notice).expect("it is short");
                self.runtime.spawn(async move {
                    runtime.send(core, Command::SendNote { peer, note }).await;
                    Ok(())
                });
            }
            // Only a relay in this process listens.
            _ = self.own_notices.send((news.run, news.is_lost));
        }
    }

    async fn answer(self: &Rc<Self>, peer: PeerKey, connection: &Connection, note: &[u8]) {
        let command = match notes::decode::<Question>(note) {
            Ok(question) => {
                let number = question.number;
                let reply = if connection.requests.get() < REQUESTS_MAX {
                    connection.requests.update(|count| count + 1);
                    let reply = self.carry_out(peer, connection, question).await;
                    connection.requests.update(|count| count - 1);
                    reply
                } else {
                    Err(anyhow!(
                        "{REQUESTS_MAX} requests are waiting already; its disk may be hung"
                    ))
                };
                let encode = |reply| notes::encode(&Notice::Answer { number, reply });
                let note = reply.and_then(|reply| encode(Ok(reply))).unwrap_or_else(|error| {
                    let reason: String = format!("{error:#}").chars().take(2000).collect();
                    self.runtime.log.warn(format!("turned away {}: {reason}", connection.address));
                    encode(Err(reason)).expect("it is short")
                });
                Command::SendNote { peer, note }
            }
            Err(error) => {
                self.runtime.log.warn(format!("turned away {}: {error:#}", connection.address));
                Command::ClosePeer(peer)
            }
        };
        self.runtime.send(connection.core, command).await;
    }

    async fn carry_out(
        self: &Rc<Self>,
        peer: PeerKey,
        Connection { host, core, .. }: &Connection,
        Question { number, volume, request }: Question,
    ) -> Result<String> {
        let ReplicaRequest::Open { identity, cluster } = request else {
            return Ok(String::from_utf8(self.handle(host, &volume, request).await?)?);
        };
        let image = self.open(host, &volume, identity, cluster).await?;
        if image.core != *core {
            return Ok(serde_json::to_string(&Opened::OnCore(image.core))?);
        }
        let session =
            Command::AddSession { replica: image.key, channel: ChannelId { peer, number } };
        self.runtime.send(*core, session).await;
        let opened = Opened::Here { replica: image.replica, store: image.store.name().into() };
        Ok(serde_json::to_string(&opened)?)
    }
}
