//! Connections: ordered and reliable while they last, with any delay.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use tercet_protocol::{Body, Header, Instant};

use crate::context::{Context, Payload};
use crate::forgery::forge;

/// One direction between a relay's host and a replica's. It outlasts connections.
#[derive(Default)]
pub(crate) struct Route {
    /// Messages wait, and so does the news that a connection has closed.
    pub is_blocked: Cell<bool>,
    pub is_slow: Cell<bool>,
    pub corrupts_next: Cell<bool>,
}

pub(crate) enum Arrival {
    Message(Header, Option<Payload>),
    Closed,
}

struct Pipe {
    route: Rc<Route>,
    arrivals: VecDeque<(Instant, Arrival)>,
    /// Nothing more gets in.
    is_broken: bool,
    was_full: bool,
    is_sender_frozen: Rc<Cell<bool>>,
}

pub(crate) struct End {
    context: Rc<Context>,
    capacity: usize,
    outgoing: Rc<RefCell<Pipe>>,
    incoming: Rc<RefCell<Pipe>>,
}

pub(crate) fn connect(context: &Rc<Context>, routes: &[Rc<Route>; 2], capacity: usize) -> [End; 2] {
    let pipe = |route| Pipe {
        route,
        arrivals: VecDeque::new(),
        is_broken: false,
        was_full: false,
        is_sender_frozen: Rc::default(),
    };
    let [there, back] = routes.clone().map(|route| Rc::new(RefCell::new(pipe(route))));
    let end = |outgoing, incoming| End { context: context.clone(), capacity, outgoing, incoming };
    [end(there.clone(), back.clone()), end(back, there)]
}

impl End {
    fn push(&self, pipe: &mut Pipe, arrival: Arrival) {
        let delay =
            self.context.span(if pipe.route.is_slow.get() { 1000..256_000 } else { 5..320 });
        if !pipe.is_broken {
            pipe.is_broken = matches!(arrival, Arrival::Closed);
            pipe.arrivals.push_back((self.context.now() + delay, arrival));
        }
    }

    pub(crate) fn send(&self, header: &Header, body: &Body<'_, Payload>) -> bool {
        let pipe = &mut *self.outgoing.borrow_mut();
        pipe.was_full = pipe.arrivals.len() >= self.capacity;
        if pipe.was_full {
            return false;
        }
        let mut header = *header;
        let mut payload = match body {
            Body::Empty => None,
            Body::Shared(payload) => Some((*payload).clone()),
            Body::Bytes(bytes) => Some((*bytes).into()),
        };
        if self.context.chance(self.context.forgery_probability.get()) {
            forge(&self.context, &mut header, &mut payload);
        }
        if pipe.route.corrupts_next.take() {
            match payload.as_mut().filter(|_| self.context.chance(0.7)) {
                Some(payload) => Rc::make_mut(payload)[0] ^= 0x40,
                None => header[self.context.below(size_of::<Header>())] ^= 1,
            }
        }
        self.push(pipe, Arrival::Message(header, payload));
        true
    }

    pub(crate) fn next_arrival(&self) -> Option<Instant> {
        let pipe = self.incoming.borrow();
        pipe.arrivals.front().filter(|_| !pipe.route.is_blocked.get()).map(|(due, _)| *due)
    }

    pub(crate) fn receive(&self) -> Option<Arrival> {
        self.next_arrival().filter(|&due| due <= self.context.now())?;
        self.incoming.borrow_mut().arrivals.pop_front().map(|(_, arrival)| arrival)
    }

    pub(crate) fn stop_heartbeats_while(&self, is_frozen: Rc<Cell<bool>>) {
        self.outgoing.borrow_mut().is_sender_frozen = is_frozen;
    }

    /// Whether no heartbeat of the other end's process would get here.
    pub(crate) fn is_silent(&self) -> bool {
        let pipe = self.incoming.borrow();
        pipe.route.is_blocked.get() || pipe.is_sender_frozen.get() || pipe.is_broken
    }

    /// Whether a message that was refused would now be taken.
    pub(crate) fn has_new_room(&self) -> bool {
        let pipe = self.outgoing.borrow();
        pipe.was_full && pipe.arrivals.len() < self.capacity
    }

    pub(crate) fn forget_refusal(&self) {
        self.outgoing.borrow_mut().was_full = false;
    }

    /// Loses the newest messages each way, and then tells both ends.
    pub(crate) fn cut(&self) {
        for pipe in [&self.outgoing, &self.incoming] {
            let pipe = &mut *pipe.borrow_mut();
            pipe.arrivals.truncate(self.context.below(pipe.arrivals.len() + 1));
            pipe.is_broken = false;
            self.push(pipe, Arrival::Closed);
        }
    }

    /// Its host is gone, and the other end is never told.
    pub(crate) fn vanish(self) {
        self.outgoing.borrow_mut().is_broken = true;
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.push(&mut self.outgoing.borrow_mut(), Arrival::Closed);
    }
}
