//! One channel of a multiplexer, as its owner sees it.

use std::cell::RefCell;
use std::rc::Rc;

use tercet_memory::{Buffer, Pool};
use tercet_scheduler::WakeFlag;

use super::frame::{Amount, Frame, is_frame};
use super::inbox::Inbox;
use super::{Due, Shared, WINDOW};
use crate::{Error, Header, Message, Stall};

/// A receiver gives credit once it has taken this much, so a sender's window never empties for that.
const CREDIT_STEP: Amount = Amount { messages: WINDOW.messages / 4, bytes: WINDOW.bytes / 4 };
/// What a waiting channel may send in its turn. It covers the largest message.
const QUANTUM_BYTES: usize = tercet_memory::BUFFER_BYTES_MAX + MESSAGE_COST_BYTES;
/// What a message costs beside its payload.
const MESSAGE_COST_BYTES: usize = 512;

#[derive(Debug)]
pub(super) struct State {
    pub id: u32,
    pub inbox: Inbox,
    pub wake_flag: WakeFlag,
    pub sent: Amount,
    /// How much of that the peer has given credit for.
    pub credited: Amount,
    pub received: Amount,
    pub taken: Amount,
    /// How much of that the peer has been given credit for.
    pub announced: Amount,
    pub is_credit_due: bool,
    pub is_unsettled: bool,
    pub is_closed: bool,
    /// The peer has asked its owner to yield, with rests or without.
    pub yield_request: Option<bool>,
    /// While it waits for the connection, the bytes that are left of its turn.
    deficit: Option<usize>,
    /// It has been refused since its last flush.
    has_more: bool,
    lacks_credit: Stall,
    lacks_buffer: Stall,
}

impl State {
    pub(super) fn new(id: u32, pool: Pool) -> Self {
        let [sent, credited, received, taken, announced] = [Amount::default(); 5];
        Self {
            id,
            inbox: Inbox::new(pool),
            wake_flag: WakeFlag::default(),
            sent,
            credited,
            received,
            taken,
            announced,
            is_credit_due: false,
            is_unsettled: false,
            is_closed: false,
            yield_request: None,
            deficit: None,
            has_more: false,
            lacks_credit: Stall::default(),
            lacks_buffer: Stall::default(),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Channel {
    pub(super) shared: Rc<RefCell<Shared>>,
    pub(super) slot: usize,
}

impl Channel {
    pub(crate) fn wake_on_input(&mut self, wake_flag: &WakeFlag) {
        self.shared.borrow_mut().channel(self.slot).wake_flag = wake_flag.clone();
    }

    pub(crate) fn is_quiet(&self) -> bool {
        let shared = &mut *self.shared.borrow_mut();
        let channel = shared.channel(self.slot);
        channel.inbox.is_empty() && channel.deficit.is_none()
    }

    pub(crate) fn is_disconnected(&self) -> bool {
        let shared = &mut *self.shared.borrow_mut();
        shared.endpoint.is_err() || shared.channel(self.slot).is_closed
    }

    /// If the connection has no room for it, the next request will do.
    pub(crate) fn ask_to_yield(&mut self, with_rests: bool) {
        let shared = &mut *self.shared.borrow_mut();
        let channel = shared.channel(self.slot).id;
        shared.put(&Frame::Yield { channel, with_rests }.encode(), None);
    }

    pub(crate) fn take_yield_request(&mut self) -> Option<bool> {
        self.shared.borrow_mut().channel(self.slot).yield_request.take()
    }

    /// While channels wait for the connection, they take turns by deficit round robin.
    #[inline(never)]
    pub(crate) fn send(&mut self, header: &Header, payload: Option<&Buffer>) -> bool {
        assert!(!is_frame(header));
        let (shared, slot) = (&mut *self.shared.borrow_mut(), self.slot);
        let channel = shared.channels[slot].as_mut().expect("it is open");
        let bytes = payload.map_or(0, |payload| payload.len());
        let (before, cost) = (channel.sent, bytes + MESSAGE_COST_BYTES);
        if channel.is_closed || !before.with(bytes).since(channel.credited).is_within(WINDOW) {
            channel.lacks_credit.begin(&shared.counters.credit_stalls);
            return false;
        }
        channel.lacks_credit.end();
        let mut has_turn = shared.waiting.front().is_none_or(|&first| first == slot);
        if let Some(deficit) = channel.deficit.as_mut().filter(|left| has_turn && **left < cost) {
            *deficit += QUANTUM_BYTES;
            shared.waiting.rotate_left(1);
            (has_turn, shared.has_passed_turn) = (shared.waiting.len() == 1, true);
        }
        let id = channel.id;
        if has_turn && shared.sending != Some(id) {
            has_turn = shared.put(&Frame::Switch { channel: id, sent: before }.encode(), None);
            shared.sending = if has_turn { Some(id) } else { shared.sending };
        }
        let was_taken = has_turn && shared.put(header, payload);
        let channel = shared.channels[slot].as_mut().expect("it is open");
        if was_taken {
            channel.sent = before.with(bytes);
            channel.deficit = channel.deficit.map(|left| left - cost);
        } else {
            channel.has_more = true;
            if channel.deficit.is_none() {
                channel.deficit = Some(QUANTUM_BYTES);
                shared.waiting.push_back(slot);
            }
        }
        was_taken
    }

    /// Only gives up the channel's turn, if it had no more to send. The multiplexer does the rest.
    #[inline]
    pub(crate) fn flush(&mut self) -> Result<bool, Error> {
        let shared = &mut *self.shared.borrow_mut();
        let channel = shared.channel(self.slot);
        if !std::mem::take(&mut channel.has_more) && channel.deficit.take().is_some() {
            shared.stop_waiting(self.slot);
        }
        Ok(std::mem::take(&mut shared.has_passed_turn))
    }

    #[inline(never)]
    pub(crate) fn receive(&mut self) -> Result<Option<Message>, Error> {
        let shared = &mut *self.shared.borrow_mut();
        let channel = shared.channels[self.slot].as_mut().expect("it is open");
        if channel.inbox.is_empty() {
            return match &shared.endpoint {
                _ if channel.is_closed => Err(Error::Closed),
                Ok(_) => Ok(None),
                Err(ending) => Err(ending.to_error()),
            };
        }
        let Some(message) = channel.inbox.pop() else {
            channel.lacks_buffer.begin(&shared.counters.buffer_stalls);
            return Ok(None);
        };
        channel.lacks_buffer.end();
        channel.taken = channel.taken.with(message.payload.as_ref().map_or(0, |data| data.len()));
        if !channel.taken.since(channel.announced).is_within(CREDIT_STEP)
            && !std::mem::replace(&mut channel.is_credit_due, true)
        {
            let id = channel.id;
            shared.queue(Due::Credit(id));
        }
        Ok(Some(message))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let shared = &mut *self.shared.borrow_mut();
        let channel = shared.channels[self.slot].take().expect("it is open");
        shared.vacant.push(self.slot);
        shared.slots.remove(&channel.id);
        shared.receiving = shared.receiving.filter(|&slot| slot != self.slot);
        if channel.deficit.is_some() {
            shared.stop_waiting(self.slot);
        }
        if !channel.is_closed {
            shared.queue(Due::Close(channel.id));
        }
    }
}
