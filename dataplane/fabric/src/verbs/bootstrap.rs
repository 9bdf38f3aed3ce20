//! The first connection: a small queue pair that carries the handshake on the control thread.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use arrayvec::ArrayVec;
use tercet_memory::Region;

use super::connection::{self, Expected, route_to};
use super::device::Device;
use super::events::{DroppedOnSetupThread, on_setup_thread, watch_fd};
use super::listener::{FOR_HANDSHAKE, Passes};
use super::raw::{
    CmEvent, CompletionQueue, ConnectionId, Depths, Domain, Exposure, Parameters, QueuePair,
    ReceiveChain, Registration, SendChain, Verb, check_for_devices,
};
use crate::error::During;
use crate::setup::{FRAME_BYTES_MAX, Pass};
use crate::{EndpointContext, Error, Readiness};

/// Each side receives three messages in all. Each has a slot, and the next is for sending.
const RECEIVES: usize = 3;
const SEND_SLOT: usize = RECEIVES;

#[derive(Debug)]
pub(crate) struct Bootstrap {
    pair: QueuePair,
    queue: Arc<CompletionQueue>,
    memory: Arc<Registration>,
    device: Arc<Device>,
    completions: Readiness,
    events: Readiness,
    received: VecDeque<Vec<u8>>,
    is_sending: bool,
    /// On the listener's side.
    passes: Option<Passes>,
}

impl Bootstrap {
    fn new(id: ConnectionId, passes: Option<Passes>) -> Result<Self, Error> {
        let device = Device::of(&id)?;
        let region = Region::ordinary((RECEIVES + 1) * FRAME_BYTES_MAX).during("mapping memory")?;
        let memory =
            Registration::new(&Domain::new(&device.context)?, region.into(), Exposure::STAGING)?;
        let queue = CompletionQueue::new(&device.context, RECEIVES as u32 + 1, 0)?;
        let events = watch_fd(id.event_fd())?;
        let pair = QueuePair::new(
            id,
            &queue,
            None,
            vec![memory.clone()],
            Depths { send: 1, receive: RECEIVES },
        )?;
        let mut chain = ReceiveChain::new(RECEIVES);
        for slot in 0..RECEIVES {
            chain.push(slot as u64, memory.span(slot * FRAME_BYTES_MAX, FRAME_BYTES_MAX), None);
        }
        // SAFETY: a slot is read only after its completion, and the queue pair keeps the memory.
        unsafe { pair.post_receives(&mut chain)? };
        let completions = watch_fd(queue.event_fd())?;
        let received = VecDeque::new();
        Ok(Self {
            pair,
            queue,
            memory,
            device,
            completions,
            events,
            received,
            is_sending: false,
            passes,
        })
    }

    pub(crate) async fn connect(peer: SocketAddr) -> Result<DroppedOnSetupThread<Self>, Error> {
        on_setup_thread(async move {
            check_for_devices()?;
            let bootstrap = Self::new(route_to(peer, None).await?, None)?;
            let parameters =
                Parameters { private_data: FOR_HANDSHAKE.into(), ..Parameters::default() };
            bootstrap.pair.id().connect(&parameters)?;
            let next = || bootstrap.pair.id().next_event();
            bootstrap.events.step(next, |event| matches!(event, CmEvent::Established)).await?;
            Ok(bootstrap.into())
        })
        .await
    }

    /// The dialer speaks first, so there is no need to wait until the connection is established.
    pub(super) async fn accept(
        id: ConnectionId,
        passes: Passes,
    ) -> Result<DroppedOnSetupThread<Self>, Error> {
        on_setup_thread(async move {
            id.tune(None)?;
            let bootstrap = Self::new(id, Some(passes))?;
            bootstrap.pair.id().accept(&Parameters::default())?;
            Ok(bootstrap.into())
        })
        .await
    }

    pub(crate) fn peer(&self) -> Option<SocketAddr> {
        self.pair.id().peer_address()
    }

    /// Returns once the peer's card has the message, so that closing cannot overtake it.
    pub(crate) async fn send(&mut self, frame: &[u8]) -> Result<(), Error> {
        self.until(|bootstrap| (!bootstrap.is_sending).then_some(())).await?;
        let offset = SEND_SLOT * FRAME_BYTES_MAX;
        self.is_sending = true;
        // SAFETY: the last send has completed, and the slot is left alone until this one has.
        unsafe {
            let mut chain = SendChain::new(1);
            chain.push(
                SEND_SLOT as u64,
                Verb::Send(self.memory.span(offset, frame.len()), None),
                true,
            );
            self.memory.write(offset, frame);
            self.pair.post_sends(&mut chain)?;
        }
        // An answer shows as well as a completion that the message arrived, and the peer may close
        // right after answering.
        self.until(|bootstrap| {
            (!bootstrap.is_sending || !bootstrap.received.is_empty()).then_some(())
        })
        .await
    }

    pub(crate) async fn receive(&mut self) -> Result<Vec<u8>, Error> {
        self.until(|bootstrap| bootstrap.received.pop_front()).await
    }

    async fn until<T>(&mut self, mut find: impl FnMut(&mut Self) -> Option<T>) -> Result<T, Error> {
        let mut ended = None;
        loop {
            // What arrived before the connection ended still counts.
            let polled = self.poll();
            if let Some(found) = find(self) {
                return Ok(found);
            }
            polled?;
            if let Some(error) = ended {
                return Err(error);
            }
            ended = tokio::select! {
                result = self.completions.changed() => result.during("waiting for a completion").err(),
                result = self.events.step(|| self.pair.id().next_event(), |_| false) => result.err(),
            };
        }
    }

    fn poll(&mut self) -> Result<(), Error> {
        self.queue.drain_events()?;
        self.queue.arm()?;
        let mut batch = ArrayVec::<_, { RECEIVES + 1 }>::new();
        self.queue.poll(&mut batch)?;
        for completion in &batch {
            let (slot, length) = (completion.id() as usize, completion.outcome()?);
            if slot == SEND_SLOT {
                self.is_sending = false;
                continue;
            }
            let mut frame = vec![0; length.min(FRAME_BYTES_MAX)];
            // SAFETY: the slot's one receive has completed.
            unsafe { self.memory.read(slot * FRAME_BYTES_MAX, &mut frame) };
            self.received.push_back(frame);
        }
        Ok(())
    }

    pub(crate) async fn dial_data(
        &self,
        pass: &Pass,
        endpoint_context: &EndpointContext,
    ) -> Result<super::Connection, Error> {
        connection::dial(self.peer().ok_or(Error::Closed)?, pass, endpoint_context).await
    }

    pub(crate) async fn expect_data(
        &self,
        endpoint_context: &EndpointContext,
    ) -> Result<Expected, Error> {
        Expected::new(
            self.passes.clone().expect("only a listener expects"),
            &self.device,
            endpoint_context,
        )
        .await
    }
}
