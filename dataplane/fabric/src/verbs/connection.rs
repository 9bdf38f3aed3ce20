//! The second connection, for data: made on the set-up thread, for a core.

use std::net::SocketAddr;
use std::sync::Arc;

use tercet_memory::{Buffer, BufferMut, Region};
use tokio::sync::oneshot;

use super::credits::{CONTROL_CREDITS, DATA_CREDITS};
use super::device::Device;
use super::events::{on_setup_thread, watch_fd};
use super::frame::{FRAME_BYTES, INJECT_BYTES_MAX, WorkId};
use super::listener::{FOR_DATA, Passes};
use super::qp_handle::{QueuePairHandle, READS_MAX};
use super::raw::{
    CmEvent, ConnectionId, Depths, Exposure, Parameters, ReceiveChain, Registration, Span,
};
use super::requests::Request;
use super::resources::pool_registration;
use crate::error::During;
use crate::setup::{Pass, random};
use crate::{EndpointContext, Error, Settings, ZeroCopyPool};

pub(super) const DEPTHS: Depths =
    Depths { send: 128, receive: (DATA_CREDITS + CONTROL_CREDITS) as usize + 1 };

/// Where each request's frame lies in a connection's staging memory.
pub(super) fn send_slot(number: u64) -> usize {
    (number % DEPTHS.send as u64) as usize * INJECT_BYTES_MAX
}

pub(super) fn receive_slot(number: u64) -> usize {
    DEPTHS.send * INJECT_BYTES_MAX + (number % DEPTHS.receive as u64) as usize * 64
}

const STAGING_BYTES: usize = DEPTHS.send * INJECT_BYTES_MAX + DEPTHS.receive * 64;

/// Established, with one receive posted: for the peer's first message, which only grants credits.
/// The core posts the rest, from its pool.
#[derive(Debug)]
pub(crate) struct Connection {
    pub(super) qp_handle: QueuePairHandle,
    pub(super) pool: Arc<Registration>,
    pub(super) staging: Arc<Registration>,
    /// An application's own memory, or the pool's reserve.
    lent: Vec<Arc<Registration>>,
    pub(super) zero_copy_pool: Option<(Arc<Registration>, Arc<ZeroCopyPool>)>,
    pub(super) settings: Settings,
    pub(super) reads_max: u8,
    pub(super) is_dialer: bool,
}

impl Connection {
    /// Also returns what to offer the peer, within what it asked for.
    fn new(
        id: ConnectionId,
        endpoint_context: &EndpointContext,
        asked: Option<&Parameters>,
    ) -> Result<(Self, Parameters), Error> {
        let device = Device::of(&id)?;
        let limits = device.context.limits();
        let offer = Parameters {
            reads_outgoing: limits
                .reads_outgoing
                .min(READS_MAX)
                .min(asked.map_or(READS_MAX, |asked| asked.reads_outgoing)),
            reads_incoming: limits
                .reads_incoming
                .min(READS_MAX)
                .min(asked.map_or(READS_MAX, |asked| asked.reads_incoming)),
            ..Parameters::default()
        };
        if offer.reads_outgoing == 0 || offer.reads_incoming == 0 {
            return Err(Error::Rdma("one of the two devices cannot do RDMA READ".into()));
        }
        let pool = pool_registration(endpoint_context, &device)?;
        let staging = Region::ordinary(STAGING_BYTES).during("mapping memory")?;
        let staging = Registration::new(pool.domain(), staging.into(), Exposure::STAGING)?;
        // Without the locked memory for it, payloads are copied.
        let zero_copy_pool = endpoint_context.zero_copy_pool.clone().and_then(|zero_copy_pool| {
            let exposure =
                Exposure::Private { relaxed_ordering: endpoint_context.settings.relaxed_ordering };
            Some((
                Registration::new(pool.domain(), zero_copy_pool.0.clone(), exposure).ok()?,
                zero_copy_pool,
            ))
        });
        let exposure =
            Exposure::Readable { relaxed_ordering: endpoint_context.settings.relaxed_ordering };
        let reserve = endpoint_context.reserve.clone();
        let reserve =
            reserve.map(|region| Registration::new(pool.domain(), region, exposure)).transpose()?;
        let mut memory = vec![pool.clone(), staging.clone()];
        memory.extend(reserve.clone());
        memory.extend(zero_copy_pool.iter().map(|(registration, _)| registration.clone()));
        let qp_handle = QueuePairHandle::new(id, &device, endpoint_context, memory, DEPTHS)?;
        let mut chain = ReceiveChain::new(1);
        let first = WorkId::new(&qp_handle.cq_slot, true, 0).encode();
        chain.push(first, staging.span(receive_slot(0), FRAME_BYTES), None);
        // SAFETY: the slot is read only after its completion, and the queue pair keeps the memory.
        unsafe { qp_handle.pair.post_receives(&mut chain)? };
        let connection = Self {
            qp_handle,
            lent: Vec::from_iter(reserve),
            zero_copy_pool,
            settings: endpoint_context.settings,
            pool,
            staging,
            reads_max: offer.reads_outgoing,
            is_dialer: asked.is_none(),
        };
        Ok((connection, offer))
    }

    pub(super) fn register(&mut self, region: &Arc<Region>) -> Result<(), Error> {
        let exposure = Exposure::Readable { relaxed_ordering: self.settings.relaxed_ordering };
        self.lent.push(Registration::new(self.pool.domain(), region.clone(), exposure)?);
        Ok(())
    }

    /// The pool's, for a payload that is in none; using that then panics.
    pub(super) fn registration_of(&self, payload: &Buffer) -> &Registration {
        self.lent.iter().find(|lent| payload.is_in(lent.region())).unwrap_or(&self.pool)
    }

    /// Where the card is to put what comes for this buffer.
    pub(super) fn target(&self, buffer: &BufferMut) -> Span {
        let zero_copy_pool = self.zero_copy_pool.as_ref().map(|(registration, _)| registration);
        let mut others = zero_copy_pool.into_iter().chain(&self.lent);
        let registration = others.find(|other| buffer.is_in(other.region()));
        registration.unwrap_or(&self.pool).span_of(buffer.as_raw())
    }

    async fn establish(mut self) -> Result<Self, Error> {
        self.qp_handle.establish().await.map(|()| self)
    }
}

/// A new id, ready to connect.
pub(super) async fn route_to(
    peer: SocketAddr,
    traffic_class: Option<u8>,
) -> Result<ConnectionId, Error> {
    let mut id = ConnectionId::new()?;
    let events = watch_fd(id.event_fd())?;
    id = off_thread(id, move |id| id.resolve_address(peer)).await?;
    events.step(events_of(&mut id), |event| matches!(event, CmEvent::AddressResolved)).await?;
    id.tune(traffic_class)?;
    id = off_thread(id, ConnectionId::resolve_route).await?;
    events.step(events_of(&mut id), |event| matches!(event, CmEvent::RouteResolved)).await?;
    Ok(id)
}

/// Where ibacm runs, librdmacm asks it for a route and waits with no timeout.
async fn off_thread(
    id: ConnectionId,
    call: impl FnOnce(&ConnectionId) -> Result<(), Error> + Send + 'static,
) -> Result<ConnectionId, Error> {
    let called = tokio::task::spawn_blocking(move || call(&id).map(|()| id));
    called.await.map_err(|_| Error::Closed)?
}

/// An exclusive borrow, unlike a shared one, may be held across an await on any thread.
fn events_of(id: &mut ConnectionId) -> impl FnMut() -> Result<Option<CmEvent>, Error> + Send {
    move || id.next_event()
}

pub(super) async fn dial(
    peer: SocketAddr,
    pass: &Pass,
    endpoint_context: &EndpointContext,
) -> Result<Connection, Error> {
    let (context, private_data) = (endpoint_context.clone(), [FOR_DATA, pass].concat());
    on_setup_thread(async move {
        let id = route_to(peer, context.settings.traffic_class).await?;
        let (connection, offer) = Connection::new(id, &context, None)?;
        connection.qp_handle.pair.id().connect(&Parameters { private_data, ..offer })?;
        connection.establish().await
    })
    .await
}

/// A data connection that a handshake has allowed. Its pass works once, and only while this lives.
#[derive(Debug)]
pub(crate) struct Expected {
    pass: Pass,
    arrival: oneshot::Receiver<Request>,
    passes: Passes,
}

impl Expected {
    pub(super) async fn new(
        passes: Passes,
        device: &Arc<Device>,
        endpoint_context: &EndpointContext,
    ) -> Result<Self, Error> {
        // The likeliest failure, a memlock limit, comes now, while the peer can still be told.
        let (context, device) = (endpoint_context.clone(), device.clone());
        on_setup_thread(async move { pool_registration(&context, &device) }).await?;
        let (pass, (sender, arrival)) = (random()?, oneshot::channel());
        passes.lock().expect("no holder panics").insert(pass, sender);
        Ok(Self { pass, arrival, passes })
    }

    pub(crate) fn pass(&self) -> Pass {
        self.pass
    }

    pub(crate) async fn accept(
        mut self,
        endpoint_context: &EndpointContext,
    ) -> Result<Connection, Error> {
        let (id, asked) = (&mut self.arrival).await.map_err(|_| Error::Closed)?;
        let context = endpoint_context.clone();
        on_setup_thread(async move {
            id.tune(None)?;
            let (connection, offer) = Connection::new(id, &context, Some(&asked))?;
            connection.qp_handle.pair.id().accept(&offer)?;
            connection.establish().await
        })
        .await
    }
}

impl Drop for Expected {
    fn drop(&mut self) {
        self.passes.lock().expect("no holder panics").remove(&self.pass);
    }
}
