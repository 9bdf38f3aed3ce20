//! Follows a queue whose host waits after each PDU. Each command has one answer; one that succeeds
//! was allowed and has just its effect, and one that fails has none.

use std::collections::{HashMap, VecDeque};

use tercet_frontend::nvme::tcp::Digests;

use super::command::{Command, PART, TRANSFER_MAX, number};
use super::target::{VOLUME_BYTES, first_image};
use super::{Kind, Mode, pdu};

const FLUSH: u8 = 0;
const WRITE: u8 = 1;
const READ: u8 = 2;
const COMPARE: u8 = 5;
const WRITE_ZEROES: u8 = 8;
const DATASET_MANAGEMENT: u8 = 9;
const EVENT_REQUEST: u8 = 0x0c;
const REGISTER: u8 = 0x0d;
const REPORT: u8 = 0x0e;
const ACQUIRE: u8 = 0x11;
const RELEASE: u8 = 0x15;
const FABRICS: u8 = 0x7f;

struct Open {
    command: Command,
    is_intact: bool,
    /// For the second of a fused pair.
    first: Option<Box<Open>>,
}

impl Open {
    fn field(&self, bytes: std::ops::Range<usize>) -> usize {
        number(&self.command.entry[bytes])
    }

    /// 1 for the first of a fused pair, and 2 for the second.
    fn fuse(&self) -> u8 {
        if self.command.entry[0] == FABRICS { 0 } else { self.command.entry[1] & 3 }
    }
}

pub(super) struct Observer {
    pub image: Vec<u8>,
    pub successes: usize,
    /// The host has done what this does not follow. Send nothing more.
    pub is_lost: bool,
    digests: Digests,
    is_read_only: bool,
    needs_key: bool,
    kind: Kind,
    /// Those that have had no R2T yet, and by tag those that have.
    waiting: VecDeque<Open>,
    granted: HashMap<usize, Open>,
    /// Their ids.
    event_requests: Vec<usize>,
    /// The last command, if it is the first of a fused pair and is unanswered.
    unpaired: Option<Box<Open>>,
    /// The key that the host is registered with.
    key: Option<usize>,
    /// By a preemption of its own key, or by a Clear.
    may_be_unregistered: bool,
}

impl Observer {
    pub(super) fn new(mode: Mode) -> Self {
        Self {
            image: first_image(),
            successes: 0,
            is_lost: false,
            digests: mode.digests,
            is_read_only: mode.is_read_only,
            needs_key: mode.needs_key,
            kind: Kind::Unconnected,
            waiting: VecDeque::new(),
            granted: HashMap::new(),
            event_requests: Vec::new(),
            unpaired: None,
            key: None,
            may_be_unregistered: false,
        }
    }

    /// The target has said this to one whole PDU, and has not closed.
    pub(super) fn note(&mut self, sent: &[u8], mut said: &[u8]) {
        let Some(mut open) = self.take(sent) else { return assert!(said.is_empty()) };
        if sent[0] == pdu::CAPSULE {
            open.first = self.unpaired.take();
        }
        if open.fuse() == 1 && open.first.is_none() && said.is_empty() {
            return self.unpaired = Some(open.into());
        }
        let next = pdu::split(said).next().filter(|pdu| pdu[0] == pdu::RESPONSE);
        if let Some((first, response)) = next.and_then(|it| Some((open.first.take()?, it))) {
            said = &said[response.len()..];
            self.note_first(&first, response, &open, said);
            if open.fuse() == 1 && said.is_empty() {
                return self.unpaired = Some(open.into());
            }
        } else if let Some(first) = &open.first {
            // Only a Write's data is followed here.
            assert_eq!(open.fuse(), 2, "a first command is left waiting");
            self.is_lost |= !first.command.is_in_capsule();
        } else if open.fuse() != 0 {
            assert_ne!(number(&next.unwrap()[22..24]), 0, "half a pair has succeeded");
        }
        if self.is_lost {
            return;
        }
        let mut pdus = pdu::split(said).peekable();
        let parts: Vec<_> =
            std::iter::from_fn(|| pdus.next_if(|pdu| pdu[0] == pdu::TARGET_DATA)).collect();
        let data = (!parts.is_empty()).then(|| self.join(&open, &parts));
        let response = pdus.next_if(|pdu| pdu[0] == pdu::RESPONSE && !is_event(&open, pdu));
        said = &said[parts.iter().chain(&response).map(|pdu| pdu.len()).sum()..];
        if let Some(response) = response {
            pdu::check(self.digests, response);
            assert_eq!(number(&response[20..22]), open.field(2..4));
            match number(&response[22..24]) {
                0 => self.note_success(&open, data.as_deref()),
                _ => assert!(data.is_none()),
            }
        } else if self.kind == Kind::Admin && open.command.entry[0] == EVENT_REQUEST {
            self.event_requests.push(open.field(2..4));
        } else {
            assert!(sent[0] == pdu::CAPSULE && !open.command.is_in_capsule() && data.is_none());
            self.waiting
                .push_back(Open { command: Command { data: Vec::new(), ..open.command }, ..open });
        }
        self.note_events(said);
        assert!(self.waiting.is_empty() || !self.granted.is_empty(), "a command is stuck");
    }

    /// A fused Compare succeeds just if the Write does, whose response is next in `rest`.
    fn note_first(&mut self, first: &Open, response: &[u8], second: &Open, rest: &[u8]) {
        pdu::check(self.digests, response);
        assert_eq!(number(&response[20..22]), first.field(2..4));
        let has_succeeded = number(&response[22..24]) == 0;
        assert_eq!(has_succeeded, second.fuse() == 2 && number(&rest[22..24]) == 0);
        if has_succeeded {
            assert_eq!([first.command.entry[0], second.command.entry[0]], [COMPARE, WRITE]);
            assert_eq!(first.command.entry[40..50], second.command.entry[40..50]);
            self.note_success(first, None);
        }
    }

    /// A command's data must come in order, and only its last PDU may say that it is the last.
    fn join(&self, open: &Open, parts: &[&[u8]]) -> Vec<u8> {
        let mut data = Vec::new();
        for part in parts {
            assert_eq!(
                [8..10, 12..16].map(|field| number(&part[field])),
                [open.field(2..4), data.len()]
            );
            data.extend(pdu::check(self.digests, part));
            assert_eq!(pdu::is_last(part), data.len() == open.field(32..36));
        }
        data
    }

    /// What the target may say at any time.
    pub(super) fn note_events(&mut self, said: &[u8]) {
        for pdu in pdu::split(said) {
            pdu::check(self.digests, pdu);
            if pdu[0] == pdu::READY_TO_TRANSFER {
                let open = self.waiting.pop_front().unwrap();
                let asked = [8..10, 12..16, 16..20].map(|field| number(&pdu[field]));
                assert_eq!(asked, [open.field(2..4), 0, open.field(32..36).min(PART)]);
                assert!(self.granted.insert(number(&pdu[10..12]), open).is_none());
            } else {
                assert_eq!((pdu[0], number(&pdu[22..24])), (pdu::RESPONSE, 0));
                assert!([0x04_0002, 0x0c_0302, 0x70_f002].contains(&number(&pdu[8..16])));
                let index = self.event_requests.iter().position(|&id| id == number(&pdu[20..22]));
                self.event_requests.remove(index.expect("an event needs a request"));
            }
        }
    }

    /// The command that this PDU begins, or whose data it ends.
    fn take(&mut self, sent: &[u8]) -> Option<Open> {
        let (data, is_intact) = pdu::data_of(self.digests, sent);
        if sent[0] == pdu::CAPSULE {
            let command = Command { entry: sent[8..72].try_into().unwrap(), data: data.into() };
            return Some(Open { command, is_intact, first: None });
        }
        let tag = number(&sent[10..12]);
        let open = self.granted.get_mut(&tag).expect("data needs an R2T");
        let claimed = [0..1, 8..10, 12..16, 16..20].map(|field| number(&sent[field]));
        assert_eq!(
            claimed,
            [pdu::HOST_DATA.into(), open.field(2..4), open.command.data.len(), data.len()]
        );
        open.command.data.extend(data);
        open.is_intact &= is_intact;
        assert!(open.command.data.len() <= open.field(32..36));
        (open.command.data.len() == open.field(32..36)).then(|| self.granted.remove(&tag))?
    }

    fn note_success(&mut self, open: &Open, data: Option<&[u8]>) {
        assert!(open.is_intact && data.is_none_or(|data| data.len() == open.field(32..36)));
        self.successes += 1;
        let entry = &open.command.entry;
        let is_connect = (entry[0], entry[4]) == (FABRICS, 1);
        assert_eq!(is_connect, self.kind == Kind::Unconnected);
        match self.kind {
            Kind::Unconnected => {
                self.kind = if open.field(42..44) == 0 { Kind::Admin } else { Kind::Io }
            }
            // Authentication Send and Receive.
            _ if self.needs_key => assert!(matches!((entry[0], entry[4]), (FABRICS, 5 | 6))),
            Kind::Io => self.apply(open, data.unwrap_or_default()),
            // A Property Set that clears CC.EN.
            _ if (entry[0], entry[4], entry[48] & 1) == (FABRICS, 0, 0) => {
                self.event_requests.clear()
            }
            // Get Log Page and Identify.
            _ => assert!(data.is_some() || ![0x02, 0x06].contains(&entry[0])),
        }
    }

    fn apply(&mut self, open: &Open, read: &[u8]) {
        let Command { entry, data } = &open.command;
        let bytes = |first: usize, blocks: usize| {
            assert!(first.checked_add(blocks).is_some_and(|end| end <= VOLUME_BYTES / 512));
            first * 512..(first + blocks) * 512
        };
        let range = || bytes(open.field(40..48), open.field(48..50) + 1);
        assert!(open.field(4..8) == 1 || (entry[0], open.field(4..8)) == (FLUSH, 0xffff_ffff));
        let deallocates = entry[0] == DATASET_MANAGEMENT && entry[44] & 4 != 0;
        let changes = [WRITE, WRITE_ZEROES, REGISTER, ACQUIRE, RELEASE].contains(&entry[0]);
        assert!(!self.is_read_only || !(deallocates || changes));
        let key = |index: usize| number(&data[8 * index..][..8]);
        match entry[0] {
            READ => assert!(read == &self.image[range()] && read.len() <= TRANSFER_MAX),
            WRITE => self.image[range()].copy_from_slice(&data[..open.field(32..36)]),
            COMPARE => assert!(self.image[range()] == data[..open.field(32..36)]),
            REGISTER => {
                let (action, ignores_key) = (entry[40] & 7, entry[40] & 8 != 0);
                assert!(action == 0 || ignores_key || self.key == Some(key(0)));
                self.key = Some(key(1)).filter(|&key| key != 0 && action != 1);
            }
            ACQUIRE | RELEASE => {
                assert_eq!(self.key, Some(key(0)));
                self.may_be_unregistered |= entry[40] & 7 != 0;
            }
            REPORT if read.len() >= 80 => {
                let found = (read[5] == 1).then(|| number(&read[72..80]));
                assert!(found == self.key || (found.is_none() && self.may_be_unregistered));
            }
            REPORT => {}
            WRITE_ZEROES => self.image[range()].fill(0),
            DATASET_MANAGEMENT if deallocates => {
                for range in data[..16 * (open.field(40..41) + 1)].chunks(16) {
                    self.image[bytes(number(&range[8..]), number(&range[4..8]))].fill(0);
                }
            }
            opcode => assert!([FLUSH, DATASET_MANAGEMENT].contains(&opcode)),
        }
    }
}

/// Whether this response to an event request reports an event, be it for this request or an older.
fn is_event(open: &Open, response: &[u8]) -> bool {
    open.command.entry[0] == EVENT_REQUEST && number(&response[22..24]) == 0
}
