//! NVMe over TCP. [`greet`] runs on the control thread, and then the socket moves to a core.
//!
//! Data goes straight between the socket and the pool. Only when a host stops halfway, and buffers
//! are scarce, does it move to the connection's own memory.

mod greeting;
mod inbound;
mod outbound;
mod pdu;

use std::io;
use std::sync::Arc;

use tercet_fabric::{Counters, Socket};
use tercet_memory::Buffer;
use tercet_scheduler::WakeFlag;

use super::command::{Completion, Sgl};
use super::transport::{Input, Supply, Transport};
use super::{Command, Ending, Slot};
pub use greeting::{greet, peek_subsystem};
use inbound::{Break, Inbound};
use outbound::Outbound;
pub use pdu::Digests;

/// Saves an R2T for most writes. It is also above the 8 KiB that any admin queue must take.
pub(super) const CAPSULE_DATA_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub(super) struct Stream {
    socket: Socket,
    inbound: Inbound,
    outbound: Outbound,
    counters: Arc<Counters>,
}

impl Stream {
    pub(super) fn new(socket: Socket, digests: Digests, counters: Arc<Counters>) -> Self {
        Self { socket, inbound: Inbound::new(digests), outbound: Outbound::new(digests), counters }
    }
}

impl Transport for Stream {
    fn wake_on_input(&mut self, wake_flag: &WakeFlag) {
        self.socket.wake_on_input(wake_flag);
    }

    fn reaches(&self, sgl: &Sgl) -> bool {
        sgl.kind == Sgl::TRANSPORT
    }

    fn receive(&mut self, supply: Supply<'_>) -> Result<Input, Ending> {
        if self.outbound.is_full() {
            self.inbound.set_aside_if_scarce(supply);
            return Ok(Input::Nothing);
        }
        match self.inbound.receive(&mut self.socket, supply) {
            Ok(input) => {
                let is_whole = matches!(input, Input::Command(..) | Input::Data(..));
                self.counters.completions.add(is_whole.into());
                Ok(input)
            }
            Err(Break::Io(cause)) => Err(cause.into()),
            Err(Break::Fault(fault)) => {
                // It is told if it is listening.
                self.outbound.push_termination(fault);
                _ = self.outbound.send(&mut self.socket);
                Err(Ending::Fault(io::Error::other(fault)))
            }
        }
    }

    fn fetch(&mut self, slot: Slot, command: &Command, start: usize) {
        self.inbound.expect(slot, command, start);
    }

    /// Linux and SPDK take one R2T at a time for a command.
    fn can_fetch_ahead(&self) -> bool {
        false
    }

    fn send_part(&mut self, command: &Command, start: usize, data: Buffer) {
        self.counters.sends.add(1);
        self.outbound.push_data(command, start, data);
    }

    fn respond(&mut self, command: &Command, completion: Completion, data: Option<Buffer>) {
        self.counters.sends.add(1);
        if let Some(data) = data {
            self.outbound.push_data(command, command.sgl.length() - data.len(), data);
        }
        self.outbound.push_response(completion);
    }

    fn flush(&mut self, supply: Supply<'_>) -> Result<bool, Ending> {
        while let Some(request) = self.inbound.next_request() {
            self.counters.sends.add(1);
            self.outbound.push_request(request);
        }
        let has_sent = self.outbound.send(&mut self.socket)?;
        self.counters.doorbells.add(has_sent.into());
        let is_stuck = !self.socket.may_have_room();
        Ok((is_stuck && self.outbound.set_aside_if_scarce(supply)) || has_sent)
    }

    fn backlog_bytes(&self) -> usize {
        self.outbound.bytes()
    }

    fn is_quiet(&self) -> bool {
        !self.socket.may_have_input() && self.inbound.is_quiet() && self.outbound.bytes() == 0
    }
}
