//! The control thread's part: from a host's request to a connection for a core.

use std::net::SocketAddr;
use std::sync::Arc;

use tercet_memory::Region;
use tokio::sync::mpsc;

use super::super::device::Device;
use super::super::events::{Task, on_setup_thread};
use super::super::frame::WorkId;
use super::super::qp_handle::{QueuePairHandle, READS_MAX};
use super::super::raw::{ConnectionId, Depths, Exposure, Parameters, ReceiveChain, Registration};
use super::super::requests::{self, BACKLOG};
use super::super::resources::closed_registrations;
use super::{COMMAND_BYTES, DATA_BYTES_MAX, DEPTH_MAX, Layout, SEND_DEPTH};
use crate::error::During;
use crate::{EndpointContext, Error};

#[derive(Debug)]
pub struct Listener {
    requests: mpsc::Receiver<Request>,
    _task: Task,
}

impl Listener {
    /// Also returns the address, with the real port.
    pub fn bind(address: SocketAddr) -> Result<(Self, SocketAddr), Error> {
        let (sender, requests) = mpsc::channel(BACKLOG);
        let (task, address) = requests::listen(address, move |(id, asked)| {
            if let Err(full) = sender.try_send(Request { id, asked }) {
                full.into_inner().reject(&[]);
            }
        })?;
        Ok((Self { requests, _task: task }, address))
    }

    pub async fn accept(&mut self) -> Request {
        self.requests.recv().await.expect("the task lives as long as we do")
    }
}

#[derive(Debug)]
pub struct Request {
    id: ConnectionId,
    asked: Parameters,
}

impl Request {
    /// The host's, and the one that it has dialled.
    pub fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        self.id.peer_address().zip(self.id.local_address())
    }

    /// Padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.asked.private_data
    }

    pub fn reject(self, private_data: &[u8]) {
        self.id.reject(private_data);
    }

    /// Joins the owner's core, and may use the owner's pool.
    ///
    /// # Panics
    /// Unless `depth` is from 1 to [`DEPTH_MAX`].
    pub async fn accept(
        self,
        endpoint_context: &EndpointContext,
        depth: usize,
        private_data: &[u8],
    ) -> Result<Connection, Error> {
        assert!((1..=DEPTH_MAX).contains(&depth));
        let (context, private_data) = (endpoint_context.clone(), private_data.to_vec());
        on_setup_thread(async move { self.establish(&context, depth, &private_data).await }).await
    }

    async fn establish(
        self,
        endpoint_context: &EndpointContext,
        depth: usize,
        private_data: &[u8],
    ) -> Result<Connection, Error> {
        let (Self { id, asked }, layout) = (self, Layout { depth });
        id.tune(None)?;
        let device = Device::of(&id)?;
        let limits = device.context.limits();
        let reads_max = limits.reads_outgoing.min(asked.reads_outgoing).min(READS_MAX);
        if reads_max == 0 {
            return Err(Error::Rdma("one of the two devices cannot do RDMA READ".into()));
        }
        let pools = closed_registrations(endpoint_context, &device)?;
        let own = Region::ordinary(layout.bytes()).during("mapping memory")?;
        let own = Registration::new(pools[0].domain(), own.into(), Exposure::STAGING)?;
        let depths = Depths { send: SEND_DEPTH, receive: depth };
        let mut qp_handle = QueuePairHandle::new(
            id,
            &device,
            endpoint_context,
            pools.iter().chain([&own]).cloned().collect(),
            depths,
        )?;
        {
            let mut chain = ReceiveChain::new(1);
            chain.push(
                WorkId::new(&qp_handle.cq_slot, true, 0).encode(),
                own.span(layout.command(0), COMMAND_BYTES),
                Some(own.span(layout.data(0), DATA_BYTES_MAX)),
            );
            // SAFETY: the slots are read only after the completion, and the queue pair keeps the memory.
            unsafe { qp_handle.pair.post_receives(&mut chain)? };
        }
        qp_handle.pair.id().accept(&Parameters {
            private_data: private_data.into(),
            reads_outgoing: reads_max,
            reads_incoming: 0,
            peer_may_wait: true,
        })?;
        qp_handle.establish().await?;
        let can_invalidate = limits.can_invalidate;
        Ok(Connection { qp_handle, own, pools, layout, reads_max, can_invalidate })
    }
}

/// Established, with one receive posted: a host sends nothing more until its Connect is answered.
#[derive(Debug)]
pub struct Connection {
    pub(super) qp_handle: QueuePairHandle,
    pub(super) own: Arc<Registration>,
    /// Declared after the handle, so that they outlive the queue pair.
    pub(super) pools: Vec<Arc<Registration>>,
    pub(super) layout: Layout,
    pub(super) reads_max: u8,
    pub(super) can_invalidate: bool,
}

impl Connection {
    pub fn card(&self) -> Card {
        Card(self.qp_handle.cq_slot.queue.device.clone())
    }
}

/// The device of a connection.
#[derive(Clone, Debug)]
pub struct Card(Arc<Device>);

impl Card {
    /// Registration blocks the first time for each owner.
    pub fn register(&self, endpoint_context: &EndpointContext) -> Result<Registered, Error> {
        closed_registrations(endpoint_context, &self.0).map(Registered)
    }
}

/// A pool that the connections of one card may use.
#[derive(Debug)]
pub struct Registered(pub(super) Vec<Arc<Registration>>);
