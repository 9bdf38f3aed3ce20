//! Two ends on the same core.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use crate::{Buffer, Error, Header, Message};

const DEPTH: usize = 256;

type Queue = Rc<RefCell<VecDeque<Message>>>;

#[derive(Debug)]
pub(crate) struct Endpoint {
    outgoing: Queue,
    incoming: Queue,
}

pub(crate) fn pair() -> (Endpoint, Endpoint) {
    let [there, back] = [(); 2].map(|()| Rc::new(RefCell::new(VecDeque::with_capacity(DEPTH))));
    let near = Endpoint { outgoing: there.clone(), incoming: back.clone() };
    (near, Endpoint { outgoing: back, incoming: there })
}

impl Endpoint {
    pub(crate) fn send(&mut self, header: &Header, payload: Option<&Buffer>) -> bool {
        let mut queue = self.outgoing.borrow_mut();
        let has_room = queue.len() < DEPTH;
        if has_room {
            queue.push_back(Message { header: *header, payload: payload.cloned() });
        }
        has_room
    }

    pub(crate) fn flush(&mut self) -> Result<bool, Error> {
        Ok(false)
    }

    pub(crate) fn receive(&mut self) -> Result<Option<Message>, Error> {
        match self.incoming.borrow_mut().pop_front() {
            None if Rc::strong_count(&self.incoming) == 1 => Err(Error::Closed),
            message => Ok(message),
        }
    }
}

impl Drop for Endpoint {
    /// The other end may be stuck, and must not keep this one's buffers.
    fn drop(&mut self) {
        self.outgoing.borrow_mut().clear();
    }
}
