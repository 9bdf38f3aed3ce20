//! What a controller stands for, as the relay knows it at present.

use std::net::SocketAddr;
use std::sync::Arc;

use super::super::Usage;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransportKind {
    Rdma,
    Tcp,
}

/// A listener, as one host reaches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    pub number: u16,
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
    pub size_bytes: u64,
    /// A write is not durable until it is flushed.
    pub has_volatile_cache: bool,
    pub state: AnaState,
    pub usage: Arc<Usage>,
}

#[derive(Clone, Debug)]
pub enum Subject {
    /// The NQNs that the host may connect to.
    Discovery(Vec<String>),
    Volume(Namespace),
}
