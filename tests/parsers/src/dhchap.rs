//! An NVMe host's authentication. A challenge is random, so the bytes are no messages, but say how an
//! honest host's messages are changed, replaced and put out of order.

use fastrand::Rng;
use tercet_fabric::VolumeKey;
use tercet_frontend::nvme::{Answer, Authenticator, Status, Verdict, dhchap_secrets};
use zerocopy::transmute;

use crate::nvme::chap::{Transaction, failure_in};
use crate::nvme::command::{Command, number};

const NQNS: [&str; 2] = ["nqn.host", "nqn.volume"];
/// A kind, an offset and a mask.
const STEP_BYTES: usize = 3;
const STEPS_MAX: usize = 32;

struct Session {
    target: Authenticator,
    host: Transaction,
    has_right_secret: bool,
    /// What an honest host would send next, or `None` if it would fetch a message.
    next: Option<Vec<u8>>,
    /// The honest reply to the last challenge, and whether the target has had that one's response.
    reply: Option<(Vec<u8>, bool)>,
    is_untouched: bool,
    has_failed: bool,
    proofs: usize,
}

impl Session {
    fn new(mode: u8) -> Self {
        let key = |byte| VolumeKey::new([1; 16], [byte; 32]);
        let has_right_secret = mode % 8 != 7;
        let (secret, controllers) = dhchap_secrets(&key(has_right_secret.into()));
        let is_mutual = mode & 8 != 0;
        let mut host = Transaction::new(NQNS, &secret, is_mutual.then_some(&controllers));
        // Few inputs have a group, since its arithmetic takes far longer than all else.
        (host.hashes, host.groups) = (vec![mode % 3 + 1], vec![(mode >> 4 == 15).into()]);
        Self {
            target: Authenticator::new(&key(1), NQNS[0], NQNS[1]),
            next: Some(host.negotiate()),
            host,
            has_right_secret,
            reply: None,
            is_untouched: true,
            has_failed: false,
            proofs: 0,
        }
    }

    fn call(&mut self, command: &Command) -> Answer {
        let (answer, verdict) = self.target.handle(&transmute!(command.entry), &command.data);
        assert!(!self.has_failed || verdict.is_none(), "{verdict:?} after a failure");
        match verdict {
            Some(Verdict::Proved) => {
                let has_answered = self.reply.take().is_some_and(|(_, was_sent)| was_sent);
                assert!(has_answered && self.has_right_secret, "it is in without a proof");
                self.proofs += 1;
            }
            Some(Verdict::Failed(failure)) => {
                assert!(!self.is_untouched || !self.has_right_secret, "honest, and yet: {failure}");
                self.has_failed = true;
            }
            None => {}
        }
        answer
    }

    fn send(&mut self, message: &[u8]) {
        if let Some((honest, was_sent)) = &mut self.reply {
            let response = 16..16 + usize::from(honest[6]);
            *was_sent |= message.get(response.clone()) == honest.get(response);
        }
        let was_idle = self.target.is_idle();
        assert!(self.call(&Command::authentication_send(message)).data.is_empty());
        if was_idle && message.len() >= 6 {
            self.host.id = number(&message[4..6]);
        }
        self.next = self.target.is_idle().then(|| self.host.negotiate());
    }

    fn fetch(&mut self, length: usize) {
        let had_failed = self.has_failed;
        let Answer { status, data, .. } = self.call(&Command::authentication_receive(length));
        if status != Status::SUCCESS {
            return assert!(data.is_empty() && (had_failed || !self.is_untouched));
        }
        assert_eq!((data.len(), failure_in(&data).is_some()), (length, had_failed));
        if data[..2] == [1, 1] {
            // A changed negotiation may have offered others.
            let mut host = self.host.clone();
            (host.hashes, host.groups) = (vec![data[8]], vec![data[9]]);
            let reply = host.reply(&data);
            (host.hashes, host.groups) = (self.host.hashes.clone(), self.host.groups.clone());
            (self.host, self.reply, self.next) = (host, Some((reply.clone(), false)), Some(reply));
        } else if !had_failed {
            assert!(self.host.accepts(&data) || !self.is_untouched);
            let is_done = self.target.is_idle();
            self.next = Some(if is_done { self.host.negotiate() } else { self.host.success() });
        }
    }
}

/// Only the right response to the last challenge gets a host in, an honest host always gets in, and
/// a failure is final. Returns how many transactions succeeded.
pub fn check(bytes: &[u8]) -> usize {
    let Some((&mode, mut rest)) = bytes.split_first() else { return 0 };
    let mut session = Session::new(mode);
    for _ in 0..STEPS_MAX {
        let Some((&[kind, offset, mask], after)) = rest.split_first_chunk::<STEP_BYTES>() else {
            break;
        };
        let (offset, kind) = (usize::from(offset), kind % 8);
        rest = after;
        session.is_untouched &= kind < 3;
        match (kind, session.next.clone()) {
            (3, Some(mut message)) => {
                let index = offset % message.len();
                message[index] ^= mask;
                session.send(&message);
            }
            (4, Some(message)) => session.send(&message[..1 + offset % message.len()]),
            (5, _) => {
                let (message, after) = rest.split_at(rest.len().min(offset));
                session.send(message);
                rest = after;
            }
            (6, _) => session.fetch(1 + offset * usize::from(mask % 16)),
            (7, _) => {
                let host = &session.host;
                session.send(&[host.negotiate(), host.success(), host.failure()][offset % 3]);
            }
            (_, Some(message)) => session.send(&message),
            (_, None) => session.fetch(4096),
        }
    }
    session.proofs
}

pub fn example(dice: &mut Rng) -> Vec<u8> {
    let mut bytes = vec![dice.u8(..)];
    for _ in 0..dice.usize(1..=STEPS_MAX) {
        let kind = if dice.u8(..12) == 0 { dice.u8(3..8) } else { 0 };
        bytes.extend([kind, dice.u8(..90), 1 << dice.u8(..8)]);
    }
    bytes
}
