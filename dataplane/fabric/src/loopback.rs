//! Two ends on the same core.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use crate::{Bell, Buffer, Error, Header, Message};

const DEPTH: usize = 256;

#[derive(Debug)]
struct Queue {
    messages: VecDeque<Message>,
    /// The receiver's.
    bell: Bell,
}

#[derive(Debug)]
pub(crate) struct Endpoint {
    outgoing: Rc<RefCell<Queue>>,
    incoming: Rc<RefCell<Queue>>,
}

pub(crate) fn pair() -> (Endpoint, Endpoint) {
    let queue = |()| Queue { messages: VecDeque::with_capacity(DEPTH), bell: Bell::default() };
    let [there, back] = [(); 2].map(queue).map(RefCell::new).map(Rc::new);
    let near = Endpoint { outgoing: there.clone(), incoming: back.clone() };
    (near, Endpoint { outgoing: back, incoming: there })
}

impl Endpoint {
    pub(crate) fn ring_on_input(&mut self, bell: &Bell) {
        self.incoming.borrow_mut().bell = bell.clone();
    }

    #[inline(always)]
    pub(crate) fn is_quiet(&self) -> bool {
        self.incoming.borrow().messages.is_empty()
            && self.outgoing.borrow().messages.is_empty()
            && Rc::strong_count(&self.incoming) > 1
    }

    #[inline(always)]
    pub(crate) fn send(&mut self, header: &Header, payload: Option<&Buffer>) -> bool {
        let Queue { messages, bell } = &mut *self.outgoing.borrow_mut();
        let has_room = messages.len() < DEPTH;
        if has_room {
            messages.push_back(Message { header: *header, payload: payload.cloned() });
            bell.ring();
        }
        has_room
    }

    #[inline(always)]
    pub(crate) fn flush(&mut self) -> Result<bool, Error> {
        Ok(false)
    }

    #[inline(always)]
    pub(crate) fn receive(&mut self) -> Result<Option<Message>, Error> {
        match self.incoming.borrow_mut().messages.pop_front() {
            None if Rc::strong_count(&self.incoming) == 1 => Err(Error::Closed),
            message => Ok(message),
        }
    }
}

impl Drop for Endpoint {
    /// The other end may be stuck, and must not keep this one's buffers.
    fn drop(&mut self) {
        let Queue { messages, bell } = &mut *self.outgoing.borrow_mut();
        messages.clear();
        bell.ring();
    }
}
