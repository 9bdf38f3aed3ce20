//! Many channels over one connection, each an [`Endpoint`] with credits of its own.
//!
//! A sender stays within its channel's window, and a receiver always has room for that. So the
//! connection is always drained, and a channel whose owner is stuck holds up no other. The connection
//! also carries heartbeats, and notes between the two control threads.

mod channel;
mod frame;
mod inbox;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use tercet_checksum::checksum;
use tercet_memory::{Buffer, Pool};
use tercet_scheduler::WakeFlag;

use crate::{Counters, Endpoint, Error, Header, Message};
pub(crate) use channel::Channel;
use channel::State;
use frame::{Amount, Frame, is_frame};

/// The longest note.
pub const NOTE_BYTES_MAX: usize = tercet_memory::MEDIUM_BUFFER_BYTES;

/// What a channel may have sent that its receiver has not taken.
const WINDOW: Amount = Amount { messages: 256, bytes: 2 << 20 };
/// The most messages taken from the connection in a turn, so that no peer keeps the core to itself.
const RECEIVE_BATCH: usize = 256;
/// Well above a close and a credit for each channel. Only a peer that asks without reading gets here.
const DUE_MAX: usize = 1 << 18;

/// A frame that waits for room in the connection.
#[derive(Debug)]
enum Due {
    Credit(u32),
    Close(u32),
    Note(Vec<u8>),
}

/// Why the connection has ended, for each of its channels.
#[derive(Debug)]
enum Ending {
    Closed,
    Silent,
    Other(String),
}

impl Ending {
    fn to_error(&self) -> Error {
        match self {
            Self::Closed => Error::Closed,
            Self::Silent => Error::Silent,
            Self::Other(text) => Error::Refused(text.clone()),
        }
    }
}

#[derive(Debug)]
struct Shared {
    endpoint: Result<Box<Endpoint>, Ending>,
    /// For notes, and for copies of payloads that the card cannot reach. It leaves room to receive.
    pool: Pool,
    wake_flag: WakeFlag,
    counters: Arc<Counters>,
    channels: Vec<Option<State>>,
    vacant: Vec<usize>,
    /// Each open channel's place, by its id.
    slots: BTreeMap<u32, usize>,
    /// The id of the channel that the last message was sent for.
    sending: Option<u32>,
    /// The channel that incoming messages are for. `None` drops them, as for one that is closed.
    receiving: Option<usize>,
    has_had_switch: bool,
    /// The channels that the connection has refused. The first has its turn.
    waiting: VecDeque<usize>,
    /// Another channel may send now, so the core must not sleep before its next turn.
    has_passed_turn: bool,
    due: VecDeque<Due>,
    /// The channels that got messages in the last turn, and those that hold ordinary memory.
    unsettled: Vec<usize>,
    spilling: Vec<usize>,
    has_queued: bool,
    has_heard: bool,
}

/// The owner of a connection. Dropping it ends the connection, and with that every channel.
#[derive(Debug)]
pub struct Multiplexer(Rc<RefCell<Shared>>);

impl Multiplexer {
    /// `pool` is the endpoint's. The wake flag is raised whenever it needs a turn.
    pub fn new(
        mut endpoint: Endpoint,
        pool: &Pool,
        wake_flag: &WakeFlag,
        counters: Arc<Counters>,
    ) -> Self {
        endpoint.wake_on_input(wake_flag);
        let (channels, vacant, slots, waiting, due, unsettled, spilling) = Default::default();
        Self(Rc::new(RefCell::new(Shared {
            endpoint: Ok(Box::new(endpoint)),
            pool: pool.keeping_headroom(),
            wake_flag: wake_flag.clone(),
            counters,
            channels,
            vacant,
            slots,
            sending: None,
            receiving: None,
            has_had_switch: false,
            waiting,
            has_passed_turn: false,
            due,
            unsettled,
            spilling,
            has_queued: false,
            has_heard: false,
        })))
    }

    /// Opens this end of a channel, unless its id is in use. Both ends must do so before either sends,
    /// and no id serves twice. Its payloads land in `pool`, and no header may start with a zero byte.
    pub fn open(&self, id: u32, pool: Pool) -> Option<Endpoint> {
        let shared = &mut *self.0.borrow_mut();
        if shared.slots.contains_key(&id) {
            return None;
        }
        let slot = shared.vacant.pop().unwrap_or(shared.channels.len());
        shared.channels.resize_with(shared.channels.len().max(slot + 1), || None);
        shared.channels[slot] = Some(State::new(id, pool));
        shared.slots.insert(id, slot);
        // So that no message allocates.
        let count = shared.channels.len();
        shared.waiting.reserve(count);
        shared.due.reserve(count);
        shared.unsettled.reserve(count);
        Some(Endpoint::of_channel(Channel { shared: self.0.clone(), slot }))
    }

    /// Call at the start of each turn. Passes what has arrived to its channels, and each note to
    /// `on_note`. Returns whether anything but a heartbeat has come.
    pub fn receive(&self, mut on_note: impl FnMut(&[u8])) -> Result<bool, Error> {
        let shared = &mut *self.0.borrow_mut();
        shared.settle();
        shared.send_due();
        let mut worked = false;
        for _ in 0..RECEIVE_BATCH {
            let Some(message) = shared.endpoint()?.receive()? else { return Ok(worked) };
            shared.has_heard = true;
            if is_frame(&message.header) {
                let frame = Frame::decode(&message.header)?;
                worked |= frame != Frame::Heartbeat;
                shared.handle(
                    frame,
                    message.payload.as_deref().unwrap_or_default(),
                    &mut on_note,
                )?;
            } else {
                shared.deliver(message)?;
                worked = true;
            }
        }
        Ok(true)
    }

    /// Whether a flush would have something to start.
    #[inline]
    pub fn has_queued(&self) -> bool {
        self.0.borrow().has_queued
    }

    /// As [`Endpoint::flush`], for all channels at once.
    pub fn flush(&self) -> Result<bool, Error> {
        let shared = &mut *self.0.borrow_mut();
        shared.send_due();
        shared.has_queued = false;
        Ok(shared.endpoint()?.flush()? | std::mem::take(&mut shared.has_passed_turn))
    }

    /// As [`Endpoint::is_quiet`].
    pub fn is_quiet(&self) -> bool {
        let shared = self.0.borrow();
        shared.due.is_empty()
            && shared.unsettled.is_empty()
            && !shared.has_queued
            && !shared.has_passed_turn
            && shared.endpoint.as_ref().is_ok_and(|endpoint| endpoint.is_quiet())
    }

    /// # Panics
    /// Above [`NOTE_BYTES_MAX`].
    pub fn send_note(&self, note: Vec<u8>) {
        assert!(note.len() <= NOTE_BYTES_MAX);
        self.0.borrow_mut().queue(Due::Note(note));
    }

    /// If the connection has no room for it, what fills that says the same.
    pub fn send_heartbeat(&self) {
        self.0.borrow_mut().put(&Frame::Heartbeat.encode(), None);
    }

    /// Whether anything has arrived since the last call.
    pub fn take_heard(&self) -> bool {
        std::mem::take(&mut self.0.borrow_mut().has_heard)
    }

    /// Frees the memory that stuck channels have needed. Call it now and then.
    pub fn release_unused(&self) {
        let Shared { channels, spilling, pool, .. } = &mut *self.0.borrow_mut();
        spilling.retain(|&slot| channels[slot].as_mut().is_some_and(|open| !open.inbox.shrink()));
        pool.release_unused();
    }

    /// Closes the connection. Each channel gets this error after the messages that it has.
    pub fn end(&self, error: &Error) {
        let shared = &mut *self.0.borrow_mut();
        if shared.endpoint.is_ok() {
            shared.endpoint = Err(match error {
                Error::Closed => Ending::Closed,
                Error::Silent => Ending::Silent,
                error => Ending::Other(error.to_string()),
            });
            shared.due.clear();
            shared.channels.iter().flatten().for_each(|channel| channel.wake_flag.raise());
        }
    }
}

impl Drop for Multiplexer {
    fn drop(&mut self) {
        self.end(&Error::Closed);
    }
}

impl Shared {
    #[inline]
    fn endpoint(&mut self) -> Result<&mut Endpoint, Error> {
        self.endpoint.as_deref_mut().map_err(|ending| ending.to_error())
    }

    #[inline]
    fn channel(&mut self, slot: usize) -> &mut State {
        self.channels[slot].as_mut().expect("it is open")
    }

    fn channel_with(&mut self, id: u32) -> Option<&mut State> {
        self.channels[*self.slots.get(&id)?].as_mut()
    }

    /// False if there is no room at present.
    fn put(&mut self, header: &Header, payload: Option<&Buffer>) -> bool {
        let Ok(endpoint) = &mut self.endpoint else { return false };
        let was_taken = match payload {
            Some(payload) if !endpoint.can_send(payload) => {
                self.pool.copy_of(payload).is_some_and(|copy| endpoint.send(header, Some(&copy)))
            }
            _ => endpoint.send(header, payload),
        };
        self.has_queued |= was_taken;
        self.wake_flag.raise();
        was_taken
    }

    fn queue(&mut self, due: Due) {
        if self.endpoint.is_ok() {
            self.due.push_back(due);
            self.has_queued = true;
            self.wake_flag.raise();
        }
    }

    fn stop_waiting(&mut self, slot: usize) {
        let place = self.waiting.iter().position(|&other| other == slot);
        self.waiting.remove(place.expect("it waits"));
        self.has_passed_turn |= !self.waiting.is_empty();
        self.wake_flag.raise();
    }

    #[inline]
    fn send_due(&mut self) {
        while let Some(due) = self.due.pop_front() {
            if !self.try_send(&due) {
                return self.due.push_front(due);
            }
        }
    }

    #[inline(never)]
    fn try_send(&mut self, due: &Due) -> bool {
        match *due {
            Due::Credit(id) => {
                let Some(&mut State { taken, .. }) = self.channel_with(id) else { return true };
                let was_taken = self.put(&Frame::Credit { channel: id, taken }.encode(), None);
                if let Some(channel) = self.channel_with(id).filter(|_| was_taken) {
                    (channel.announced, channel.is_credit_due) = (taken, false);
                }
                was_taken
            }
            Due::Close(channel) => self.put(&Frame::Close { channel }.encode(), None),
            Due::Note(ref bytes) => {
                let header = Frame::Note { payload_checksum: checksum(bytes) }.encode();
                self.pool.copy_of(bytes).is_some_and(|copy| self.put(&header, Some(&copy)))
            }
        }
    }

    #[inline]
    fn settle(&mut self) {
        for slot in self.unsettled.drain(..) {
            if let Some(channel) = &mut self.channels[slot] {
                channel.is_unsettled = false;
                if channel.inbox.settle() {
                    self.spilling.push(slot);
                }
            }
        }
    }

    #[inline]
    fn deliver(&mut self, message: Message) -> Result<(), Error> {
        let Some(slot) = self.receiving else {
            let error = Error::Malformed("a message for no channel");
            return if self.has_had_switch { Ok(()) } else { Err(error) };
        };
        let channel = self.channel(slot);
        channel.received = channel.received.with(message.payload.as_ref().map_or(0, |it| it.len()));
        if !channel.received.since(channel.announced).is_within(WINDOW) {
            return Err(Error::Malformed("more than a channel has credit for"));
        }
        channel.inbox.push(message);
        channel.wake_flag.raise();
        if !std::mem::replace(&mut channel.is_unsettled, true) {
            self.unsettled.push(slot);
        }
        Ok(())
    }

    fn handle(
        &mut self,
        frame: Frame,
        payload: &[u8],
        on_note: &mut impl FnMut(&[u8]),
    ) -> Result<(), Error> {
        match frame {
            Frame::Switch { channel: id, sent } => {
                (self.receiving, self.has_had_switch) = (self.slots.get(&id).copied(), true);
                match self.channel_with(id).map(|channel| channel.received) {
                    // An earlier switch was damaged, and passed for another channel's message.
                    Some(received) if received != sent => {
                        return Err(Error::Malformed("a channel's messages with a gap"));
                    }
                    Some(_) => {}
                    None => self.queue(Due::Close(id)),
                }
            }
            Frame::Credit { channel, taken } => {
                let Some(channel) = self.channel_with(channel) else { return Ok(()) };
                if !taken.since(channel.credited).is_within(channel.sent.since(channel.credited)) {
                    return Err(Error::Malformed("credit for more than was sent"));
                }
                channel.credited = taken;
                channel.wake_flag.raise();
            }
            Frame::Close { channel } => {
                let Some(channel) = self.channel_with(channel) else { return Ok(()) };
                channel.is_closed = true;
                channel.wake_flag.raise();
            }
            Frame::Yield { channel, with_rests } => {
                let Some(channel) = self.channel_with(channel) else { return Ok(()) };
                channel.yield_request = Some(with_rests);
            }
            Frame::Heartbeat => {}
            Frame::Note { payload_checksum } if payload_checksum == checksum(payload) => {
                on_note(payload)
            }
            Frame::Note { .. } => return Err(Error::Malformed("a note whose CRC32C is wrong")),
        }
        let error = Error::Malformed("requests without reading the answers");
        if self.due.len() > DUE_MAX { Err(error) } else { Ok(()) }
    }
}
