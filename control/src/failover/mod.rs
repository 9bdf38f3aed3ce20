//! Several relays and one etcd. etcd only decides who tries to serve a volume: epochs keep the data
//! safe whatever it says, so no relay ever stops because it has lost etcd.

#![cfg_attr(not(feature = "etcd"), expect(dead_code, reason = "only a session fills the board"))]

mod board;
#[cfg(feature = "etcd")]
mod election;
#[cfg(feature = "etcd")]
mod handover;
#[cfg(feature = "etcd")]
mod session;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::SystemTime;

use anyhow::{Context, Result};
use tercet_protocol::RunId;

use crate::config::{Config, VolumeName};
use crate::node::{Node, random_id};
use crate::status::EtcdStatus;
use board::{Board, Service};
#[cfg(feature = "etcd")]
pub(crate) use {
    handover::hand_over,
    session::{publish, resign, run},
};

pub(crate) struct Failover {
    /// This process, to the other relays. A restart is a stranger to them.
    run: RunId,
    pub name: String,
    pub started: SystemTime,
    /// What etcd last said.
    pub board: RefCell<Board>,
    /// It has heard from etcd, or has stopped waiting to.
    pub has_looked: Cell<bool>,
    pub standby_since: RefCell<HashMap<VolumeName, SystemTime>>,
    has_resigned: Cell<bool>,
    /// Why there is no session.
    outage: RefCell<Option<String>>,
    #[cfg(feature = "etcd")]
    session: RefCell<Option<session::Session>>,
}

impl Failover {
    pub(crate) fn new(config: &Config) -> Result<Self> {
        let name = match &config.name {
            Some(name) => name.clone(),
            None if config.etcd.is_empty() => String::new(),
            None => std::fs::read_to_string("/proc/sys/kernel/hostname")
                .context("give --name")?
                .trim()
                .into(),
        };
        Ok(Self {
            run: RunId(random_id()?),
            name,
            started: SystemTime::now(),
            board: RefCell::default(),
            has_looked: Cell::new(false),
            standby_since: RefCell::default(),
            has_resigned: Cell::new(false),
            outage: Some("it has not answered yet".into()).into(),
            #[cfg(feature = "etcd")]
            session: RefCell::default(),
        })
    }

    pub(crate) fn status(&self) -> EtcdStatus {
        let mut relays: Vec<_> =
            self.board.borrow().relays.values().map(|relay| relay.name.clone()).collect();
        relays.sort();
        let reason = self.outage.borrow().clone();
        EtcdStatus { connected: reason.is_none(), reason, relays }
    }
}

/// The name of the other relay that serves it.
pub(crate) fn server_of(node: &Node, volume: &VolumeName) -> Option<String> {
    let board = node.failover.board.borrow();
    let owner = board.owners.get(volume).filter(|owner| owner.service == Service::Serving)?;
    (owner.relay != node.failover.run).then(|| board.name_of(owner.relay))
}

/// Whether this relay has it, or is about to.
pub(crate) fn is_elected(node: &Node, volume: &VolumeName) -> bool {
    let board = node.failover.board.borrow();
    board
        .owners
        .get(volume)
        .is_some_and(|owner| owner.successor.unwrap_or(owner.relay) == node.failover.run)
}

pub(crate) fn why_standby(node: &Node, volume: &VolumeName) -> String {
    let (board, outage) = (node.failover.board.borrow(), node.failover.outage.borrow());
    match (board.owners.get(volume), outage.as_ref()) {
        _ if !node.has_etcd() => "it is starting or stopping".into(),
        (Some(owner), _) if owner.relay != node.failover.run => {
            let has = if owner.service == Service::Serving {
                "serves it"
            } else {
                "has it, but does not serve it at present"
            };
            format!("the relay {} {has}", board.name_of(owner.relay))
        }
        (_, Some(outage)) => format!("no relay can be elected without etcd: {outage}"),
        (_, None) => "a relay is being elected".into(),
    }
}

/// A config that names an etcd is refused in such a build.
#[cfg(not(feature = "etcd"))]
mod absent {
    use std::rc::Rc;

    use super::{Node, Result, VolumeName};
    use crate::admin::Caller;
    use crate::known::Known;

    pub(crate) async fn run(_: Rc<Node>) {}

    pub(crate) async fn resign(_: &Node) {}

    pub(crate) async fn publish(_: &Node, _: &VolumeName, _: &mut Known, _: bool) -> Result<()> {
        anyhow::bail!("this tercet was built without the feature `etcd`")
    }

    pub(crate) async fn hand_over(
        _: &Node,
        _: &Caller,
        _: Option<VolumeName>,
        _: Option<String>,
    ) -> Result<String> {
        anyhow::bail!("this tercet was built without the feature `etcd`")
    }
}
#[cfg(not(feature = "etcd"))]
pub(crate) use absent::{hand_over, publish, resign, run};
