//! Two ends on the same core.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use tercet_memory::Buffer;
use tercet_memory::LARGE_SENDS_MAX;
use tercet_scheduler::WakeFlag;

use crate::{Error, Header, Message};

const DEPTH: usize = 256;

#[derive(Debug)]
struct Queue {
    messages: VecDeque<Message>,
    large_messages: usize,
    /// The receiver's.
    wake_flag: WakeFlag,
}

#[derive(Debug)]
pub(crate) struct Endpoint {
    outgoing: Rc<RefCell<Queue>>,
    incoming: Rc<RefCell<Queue>>,
}

pub(crate) fn pair() -> (Endpoint, Endpoint) {
    let queue = |()| Queue {
        messages: VecDeque::with_capacity(DEPTH),
        large_messages: 0,
        wake_flag: WakeFlag::default(),
    };
    let [there, back] = [(); 2].map(queue).map(RefCell::new).map(Rc::new);
    let near = Endpoint { outgoing: there.clone(), incoming: back.clone() };
    (near, Endpoint { outgoing: back, incoming: there })
}

impl Endpoint {
    pub(crate) fn wake_on_input(&mut self, wake_flag: &WakeFlag) {
        self.incoming.borrow_mut().wake_flag = wake_flag.clone();
    }

    #[inline(always)]
    pub(crate) fn is_quiet(&self) -> bool {
        self.incoming.borrow().messages.is_empty()
            && self.outgoing.borrow().messages.is_empty()
            && Rc::strong_count(&self.incoming) > 1
    }

    #[inline(always)]
    pub(crate) fn send(&mut self, header: &Header, payload: Option<&Buffer>) -> bool {
        let Queue { messages, large_messages, wake_flag } = &mut *self.outgoing.borrow_mut();
        let is_large = payload.is_some_and(Buffer::is_large);
        let has_room = messages.len() < DEPTH && !(is_large && *large_messages == LARGE_SENDS_MAX);
        if has_room {
            *large_messages += usize::from(is_large);
            messages.push_back(Message { header: *header, payload: payload.cloned() });
            wake_flag.raise();
        }
        has_room
    }

    #[inline(always)]
    pub(crate) fn flush(&mut self) -> Result<bool, Error> {
        Ok(false)
    }

    #[inline(always)]
    pub(crate) fn receive(&mut self) -> Result<Option<Message>, Error> {
        let incoming = &mut *self.incoming.borrow_mut();
        let Some(message) = incoming.messages.pop_front() else {
            return if Rc::strong_count(&self.incoming) == 1 {
                Err(Error::Closed)
            } else {
                Ok(None)
            };
        };
        incoming.large_messages -=
            usize::from(message.payload.as_ref().is_some_and(Buffer::is_large));
        Ok(Some(message))
    }
}

impl Drop for Endpoint {
    /// The other end may be stuck, and must not keep this one's buffers.
    fn drop(&mut self) {
        let Queue { messages, wake_flag, .. } = &mut *self.outgoing.borrow_mut();
        messages.clear();
        wake_flag.raise();
    }
}
