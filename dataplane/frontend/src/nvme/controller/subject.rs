//! What a controller stands for, as the relay knows it at present.

use std::net::SocketAddr;
use std::sync::Arc;

use super::super::Usage;
use crate::View;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransportKind {
    Rdma,
    Tcp,
}

/// A listener, as one host reaches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    pub transport: TransportKind,
    pub address: SocketAddr,
}

/// How good a path this controller is to its namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AnaState {
    Optimized = 1,
    NonOptimized = 2,
    Inaccessible = 3,
}

#[derive(Clone, Debug)]
pub struct Namespace {
    pub nqn: String,
    /// The volume's.
    pub id: [u8; 16],
    pub view: View,
    pub size_bytes: u64,
    /// A write is not durable until it is flushed.
    pub has_volatile_cache: bool,
    pub state: AnaState,
    pub usage: Arc<Usage>,
}

impl Namespace {
    /// Each snapshot has its own. A host reconnects without telling its applications, and only a
    /// change of this shows it that its caches are of other bytes.
    pub(super) fn guid(&self) -> [u8; 16] {
        let snapshot = self.view.snapshot().unwrap_or_default();
        (u128::from_be_bytes(self.id) ^ u128::from(snapshot.0)).to_be_bytes()
    }
}

/// What discovery tells one host. Each subsystem is at each port.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Directory {
    /// The NQNs that the host may connect to.
    pub subsystems: Vec<String>,
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug)]
pub enum Subject {
    Discovery(Directory),
    Volume(Namespace),
}
