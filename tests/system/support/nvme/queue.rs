//! One connection of a host. It panics at any PDU that the specification forbids, or that Linux could
//! not follow.

use std::cell::Cell;
use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::ops::Range;

use crc32c::crc32c;
use rustix::net::{RecvFlags, recv};

use super::command::{Command, TRANSFER_MAX, number, put};

pub(crate) mod pdu {
    pub(crate) const HOST_TERMINATION: u8 = 2;
    pub(crate) const TARGET_TERMINATION: u8 = 3;
    pub(crate) const COMMAND: u8 = 4;
    pub(crate) const RESPONSE: u8 = 5;
    pub(crate) const HOST_DATA: u8 = 6;
    pub(crate) const TARGET_DATA: u8 = 7;
    pub(crate) const READY_TO_TRANSFER: u8 = 9;

    pub(crate) const HEADER_DIGEST: u8 = 1;
    pub(crate) const DATA_DIGEST: u8 = 2;
    pub(crate) const BOTH_DIGESTS: u8 = HEADER_DIGEST | DATA_DIGEST;
    pub(crate) const LAST: u8 = 4;
}

pub(crate) struct Answer {
    pub id: usize,
    pub status: u16,
    pub result: usize,
    pub queue: usize,
    pub head: usize,
    pub data: Vec<u8>,
}

/// What an R2T asks for.
pub(crate) struct Grant {
    pub id: usize,
    pub tag: usize,
    pub bytes: Range<usize>,
}

pub(crate) enum Event {
    Answer(Answer),
    Grant(Grant),
}

struct Open {
    command: Command,
    bytes_granted: usize,
    /// Or at least made ready to send.
    bytes_sent: Cell<usize>,
    received: Vec<u8>,
}

pub(crate) struct Queue {
    pub stream: TcpStream,
    /// The most data that it puts in one PDU.
    pub piece_bytes: usize,
    pub commands_sent: usize,
    digests: u8,
    open: HashMap<usize, Open>,
}

pub(crate) fn greeting(digests: u8) -> Vec<u8> {
    let mut request = vec![0; 128];
    (request[2], request[4], request[11]) = (128, 128, digests);
    request
}

impl Queue {
    pub(super) fn new(stream: TcpStream, digests: u8) -> Self {
        Self { stream, piece_bytes: 0, commands_sent: 0, digests, open: HashMap::new() }
    }

    pub(super) fn greet(mut self) -> io::Result<Self> {
        self.stream.write_all(&greeting(self.digests))?;
        let response = self.take(128)?;
        assert_eq!(response[..12], [1, 0, 128, 0, 128, 0, 0, 0, 0, 0, 0, self.digests]);
        self.piece_bytes = number(&response[12..16]);
        assert!(self.piece_bytes >= 4096 && self.piece_bytes.is_multiple_of(4));
        Ok(self)
    }

    pub(crate) fn send(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).unwrap();
    }

    fn take(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.stream.read_exact(&mut bytes).map(|()| bytes)
    }

    fn digest(&self, which: u8, bytes: &[u8]) -> Vec<u8> {
        let is_on = self.digests & which != 0 && !bytes.is_empty();
        if is_on { crc32c(bytes).to_le_bytes().into() } else { Vec::new() }
    }

    /// `fields` is the header after its common part.
    pub(crate) fn frame(&self, kind: u8, mut flags: u8, fields: &[u8], data: &[u8]) -> Vec<u8> {
        flags |=
            self.digests & if data.is_empty() { pdu::HEADER_DIGEST } else { pdu::BOTH_DIGESTS };
        let header_bytes = 8 + fields.len();
        let data_offset = header_bytes + 4 * usize::from(flags & pdu::HEADER_DIGEST);
        let data_digest = self.digest(pdu::DATA_DIGEST, data);
        let mut header = [&[kind, flags, header_bytes as u8, 0, 0, 0, 0, 0], fields].concat();
        put(&mut header[3..4], if data.is_empty() { 0 } else { data_offset });
        put(&mut header[4..8], data_offset + data.len() + data_digest.len());
        [&header, &self.digest(pdu::HEADER_DIGEST, &header), data, &data_digest].concat()
    }

    /// The command's id, and the PDU that the caller must send.
    pub(crate) fn capsule(&mut self, command: Command) -> (usize, Vec<u8>) {
        // All over their range, since Linux keeps a generation in the top bits.
        let id = self.commands_sent * 4099 % 0xffff;
        self.commands_sent += 1;
        let command = command.with(2..4, id);
        let data = if command.is_in_capsule() { &command.data[..] } else { &[] };
        let bytes = self.frame(pdu::COMMAND, 0, &command.entry, data);
        self.open.insert(
            id,
            Open { command, bytes_granted: 0, bytes_sent: 0.into(), received: Vec::new() },
        );
        (id, bytes)
    }

    pub(crate) fn submit(&mut self, command: Command) -> usize {
        let (id, bytes) = self.capsule(command);
        self.send(&bytes);
        id
    }

    /// The PDUs that answer an R2T.
    pub(crate) fn pieces(&self, grant: &Grant) -> Vec<Vec<u8>> {
        let piece = |start: usize| {
            let (end, mut fields) = (grant.bytes.end.min(start + self.piece_bytes), [0; 16]);
            for (field, value) in
                [(0..2, grant.id), (2..4, grant.tag), (4..8, start), (8..12, end - start)]
            {
                put(&mut fields[field], value);
            }
            let flags = if end == grant.bytes.end { pdu::LAST } else { 0 };
            let data = &self.open[&grant.id].command.data[start..end];
            self.frame(pdu::HOST_DATA, flags, &fields, data)
        };
        self.open[&grant.id].bytes_sent.set(grant.bytes.end);
        grant.bytes.clone().step_by(self.piece_bytes).map(piece).collect()
    }

    /// Its header and its data. A termination is an error.
    fn next_pdu(&mut self) -> io::Result<(Vec<u8>, Vec<u8>)> {
        let header = self.take(24)?;
        let (kind, length) = (header[0], number(&header[4..8]));
        assert_eq!(header[2], 24, "{header:?}");
        if kind == pdu::TARGET_TERMINATION {
            assert!(header[1] == 0 && (24..=152).contains(&length), "{header:?}");
            self.take(length - 24)?;
            return Err(ErrorKind::ConnectionAborted.into());
        }
        let digest = self.digest(pdu::HEADER_DIGEST, &header);
        assert_eq!(self.take(digest.len())?, digest);
        let mut known_length = 24 + digest.len();
        if kind != pdu::TARGET_DATA {
            assert_eq!((header[1], header[3]), (self.digests & pdu::HEADER_DIGEST, 0));
            assert_eq!(length, known_length);
            return Ok((header, Vec::new()));
        }
        assert_eq!((header[1] & !pdu::LAST, header[3].into()), (self.digests, known_length));
        let data = self.take(number(&header[16..20]))?;
        let digest = self.digest(pdu::DATA_DIGEST, &data);
        assert_eq!(self.take(digest.len())?, digest);
        known_length += data.len() + digest.len();
        assert!(length == known_length && !data.is_empty(), "{header:?}");
        Ok((header, data))
    }

    pub(crate) fn event(&mut self) -> io::Result<Event> {
        loop {
            let (header, data) = self.next_pdu()?;
            let field = |bytes: Range<usize>| number(&header[bytes]);
            let id = field(if header[0] == pdu::RESPONSE { 20..22 } else { 8..10 });
            let open = self.open.get_mut(&id).expect("no such command is open");
            let entry = &open.command.entry;
            let direction = entry[if entry[0] == 0x7f { 4 } else { 0 }] & 3;
            let bytes_wanted = if direction == 2 { number(&entry[32..36]) } else { 0 };
            match header[0] {
                pdu::TARGET_DATA => {
                    assert_eq!(field(12..16), open.received.len());
                    open.received.extend(data);
                    assert!(open.received.len() <= bytes_wanted);
                    assert_eq!(header[1] & pdu::LAST != 0, open.received.len() == bytes_wanted);
                }
                pdu::READY_TO_TRANSFER => {
                    let bytes = field(12..16)..field(12..16) + field(16..20);
                    assert!(!open.command.is_in_capsule() && bytes.start == open.bytes_granted);
                    assert!(!bytes.is_empty() && bytes.end <= open.command.data.len());
                    assert_eq!(open.bytes_sent.get(), bytes.start, "a second R2T, too early");
                    open.bytes_granted = bytes.end;
                    return Ok(Event::Grant(Grant { id, tag: field(10..12), bytes }));
                }
                kind => {
                    assert_eq!(kind, pdu::RESPONSE);
                    let data = self.open.remove(&id).unwrap().received;
                    let status = (field(22..24) >> 1) as u16;
                    assert!(status != 0 || data.len() == bytes_wanted, "{} bytes", data.len());
                    let (result, head, queue) = (field(8..16), field(16..18), field(18..20));
                    return Ok(Event::Answer(Answer { id, status, result, queue, head, data }));
                }
            }
        }
    }

    #[track_caller]
    pub(crate) fn grant(&mut self) -> Grant {
        match self.event().unwrap() {
            Event::Grant(grant) => grant,
            Event::Answer(answer) => panic!("no R2T, but status {:#x}", answer.status),
        }
    }

    /// Meanwhile, it sends the data that is asked for.
    pub(crate) fn answer(&mut self) -> io::Result<Answer> {
        loop {
            match self.event()? {
                Event::Answer(answer) => return Ok(answer),
                Event::Grant(grant) => self.stream.write_all(&self.pieces(&grant).concat())?,
            }
        }
    }

    /// No other command may be answered first.
    pub(crate) fn try_call(&mut self, command: Command) -> io::Result<Answer> {
        let (id, bytes) = self.capsule(command);
        self.stream.write_all(&bytes)?;
        self.answer().inspect(|answer| assert_eq!(answer.id, id, "result {:#x}", answer.result))
    }

    #[track_caller]
    pub(crate) fn status_of(&mut self, command: Command) -> u16 {
        self.try_call(command).unwrap().status
    }

    /// Sends them all before it waits for any.
    #[track_caller]
    pub(crate) fn statuses_of<const N: usize>(&mut self, commands: [Command; N]) -> [u16; N] {
        let ids = commands.map(|command| self.submit(command));
        let answers = ids.map(|_| self.answer().unwrap());
        ids.map(|id| answers.iter().find(|answer| answer.id == id).unwrap().status)
    }

    /// It must succeed.
    #[track_caller]
    pub(crate) fn call(&mut self, command: Command) -> Answer {
        let answer = self.try_call(command).unwrap();
        assert!(answer.status == 0, "status {:#x}", answer.status);
        answer
    }

    #[track_caller]
    pub(crate) fn write(&mut self, offset: usize, data: &[u8]) {
        for (index, piece) in data.chunks(TRANSFER_MAX).enumerate() {
            self.call(Command::write(offset + index * TRANSFER_MAX, piece));
        }
    }

    pub(crate) fn read(&mut self, offset: usize, length: usize) -> Vec<u8> {
        let piece = |done| Command::read(offset + done, TRANSFER_MAX.min(length - done));
        let commands = (0..length).step_by(TRANSFER_MAX).map(piece);
        commands.map(|command| self.call(command).data).collect::<Vec<_>>().concat()
    }

    pub(crate) fn has_input(&self) -> bool {
        recv(&self.stream, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT).is_ok()
    }

    /// Returns the answers that came before the end.
    #[track_caller]
    pub(crate) fn await_close(&mut self) -> Vec<Answer> {
        let mut answers = Vec::new();
        loop {
            match self.event().map_err(|cause| cause.kind()) {
                Ok(Event::Answer(answer)) => answers.push(answer),
                Ok(Event::Grant(_)) | Err(ErrorKind::ConnectionAborted) => {}
                Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => return answers,
                Err(kind) => panic!("it stays open: {kind}"),
            }
        }
    }

    #[track_caller]
    pub(crate) fn assert_closed(&mut self) {
        assert_eq!(self.await_close().len(), 0, "answers before the end");
    }
}
