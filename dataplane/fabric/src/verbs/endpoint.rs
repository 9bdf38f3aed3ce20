//! A link as the fabric's one message interface sees it.

use std::sync::Arc;

use tercet_memory::{Buffer, Pool, Region};
use tercet_scheduler::WakeFlag;

use super::Connection;
use super::link::Link;
use super::poll_group::Attached;
use crate::{Error, Header, Message, Poller};

#[derive(Debug)]
pub(crate) struct Endpoint(Attached<Link>);

impl Endpoint {
    pub(crate) fn new(
        connection: Connection,
        poller: &mut Poller,
        pool: Pool,
    ) -> Result<Self, Error> {
        assert!(Arc::ptr_eq(connection.pool.region(), pool.region()));
        Attached::new(Link::new(connection, pool, poller.counters.clone()), poller).map(Self)
    }

    pub(crate) fn register(&mut self, region: &Arc<Region>) -> Result<(), Error> {
        self.0.with(|link| link.connection.register(region))
    }

    pub(crate) fn can_send(&self, payload: &Buffer) -> bool {
        self.0.with(|link| payload.is_in(link.connection.registration_of(payload).region()))
    }

    pub(crate) fn receive_into(&mut self, pool: &Pool) {
        self.0.with(|link| link.receive_into(pool));
    }

    pub(crate) fn wake_on_input(&mut self, wake_flag: &WakeFlag) {
        self.0.with(|link| link.qp_health.wake_flag = wake_flag.clone());
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.0.with(|link| link.is_quiet())
    }

    #[inline(never)]
    pub(crate) fn send(&mut self, header: &Header, payload: Option<&Buffer>) -> bool {
        self.0.with(|link| link.send(header, payload))
    }

    pub(crate) fn is_disconnected(&self) -> bool {
        self.0.with(|link| link.is_disconnected())
    }

    #[inline(never)]
    pub(crate) fn flush(&mut self) -> Result<bool, Error> {
        Ok(self.0.with(Link::flush))
    }

    #[inline(never)]
    pub(crate) fn receive(&mut self) -> Result<Option<Message>, Error> {
        self.0.with(Link::receive)
    }
}
