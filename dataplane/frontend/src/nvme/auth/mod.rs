//! The controller's side of DH-HMAC-CHAP on one queue, as a state machine without I/O.
//!
//! The host sends AUTH_Negotiate, fetches a challenge, sends its reply, and fetches the verdict. If
//! the reply had a challenge of its own, the verdict has the controller's proof, and the host
//! confirms that last.

mod group;
mod message;
mod primes;
mod secrets;

use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use tercet_fabric::VolumeKey;

use super::{Answer, Command, Status};
use group::{Group, KeyExchange, NULL_GROUP};
pub use message::Failure;
use message::{Message, Reply};
pub use secrets::dhchap_secrets;
use secrets::{Hash, Secrets, Statement};

/// What Linux and SPDK make room for. The longest message has 1,168 bytes.
pub(super) const MESSAGE_BYTES_MAX: usize = 4096;
/// In a Connect's result: the queue must authenticate.
pub const AUTHENTICATION_REQUIRED: u32 = 1 << 17;

/// Dword 10 of both commands without its reserved byte: NVMe's in-band authentication.
const SECURITY_PROTOCOL: u32 = 0x00e9_0101;

#[derive(Debug)]
struct Challenge {
    hash: Hash,
    value: Vec<u8>,
    exchange: Option<KeyExchange>,
}

/// What comes once the host has fetched the message that is due, if there is one.
#[derive(Debug)]
enum Step {
    Negotiate,
    Reply(Challenge),
    Success2,
    Proved,
    /// A queue gets no second try.
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The host has proved its secret, and has accepted the controller's proof if it wanted one.
    Proved,
    Failed(Failure),
}

#[derive(Debug)]
pub struct Authenticator {
    secrets: Secrets,
    host: String,
    subsystem: String,
    transaction: u16,
    /// Of the last challenge, or 0 before the first.
    sequence: u32,
    /// The message that the host is to fetch.
    due: Option<Vec<u8>>,
    next: Step,
}

fn random(length: usize) -> Result<Vec<u8>, Failure> {
    let mut bytes = vec![0; length];
    SystemRandom::new().fill(&mut bytes).map(|()| bytes).or(Err(Failure::Randomness))
}

impl Authenticator {
    /// Takes the NQNs of the queue's Connect.
    pub fn new(key: &VolumeKey, host: &str, subsystem: &str) -> Self {
        Self {
            secrets: Secrets::of(key),
            host: host.into(),
            subsystem: subsystem.into(),
            transaction: 0,
            sequence: 0,
            due: None,
            next: Step::Negotiate,
        }
    }

    /// Whether no transaction is under way, and the host may begin one.
    pub fn is_idle(&self) -> bool {
        matches!(self.next, Step::Negotiate)
    }

    /// Whether a transaction has failed, and the host knows that.
    pub fn is_over(&self) -> bool {
        matches!(self.next, Step::Nothing) && self.due.is_none()
    }

    /// For Authentication Send with its data, and Authentication Receive. An exponentiation may
    /// make this take tens of milliseconds.
    pub fn handle(&mut self, command: &Command, data: &[u8]) -> (Answer, Option<Verdict>) {
        let length = command.sgl.length();
        let outcome = if command.word(10) >> 8 != SECURITY_PROTOCOL {
            Err(Status::INVALID_FIELD)
        } else if command.word(11) as usize != length {
            Err(Status::SGL_LENGTH)
        } else if command.wants_data() {
            self.give(length).map(|data| (data, None))
        } else if matches!(self.next, Step::Nothing) {
            Err(Status::SEQUENCE_ERROR)
        } else {
            Ok((Vec::new(), self.take(data).err().map(|failure| self.fail(failure))))
        };
        match outcome {
            Ok((data, failed)) => {
                (Answer { data, ..Answer::default() }, failed.or(self.conclude()))
            }
            Err(status) => (status.into(), None),
        }
    }

    fn conclude(&mut self) -> Option<Verdict> {
        (self.due.is_none() && matches!(self.next, Step::Proved)).then(|| {
            self.next = Step::Negotiate;
            Verdict::Proved
        })
    }

    fn fail(&mut self, failure: Failure) -> Verdict {
        let is_known = matches!(failure, Failure::ControllerRejected | Failure::Abandoned(_));
        self.due = (!is_known).then(|| message::failure_1(self.transaction, failure));
        self.next = Step::Nothing;
        Verdict::Failed(failure)
    }

    fn give(&mut self, length: usize) -> Result<Vec<u8>, Status> {
        self.due.as_ref().ok_or(Status::SEQUENCE_ERROR)?;
        let mut data = self.due.take_if(|due| due.len() <= length).ok_or(Status::INVALID_FIELD)?;
        data.resize(length, 0);
        Ok(data)
    }

    fn take(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        if self.is_idle() {
            self.transaction = message::transaction_of(bytes);
        }
        let is_other = message::transaction_of(bytes) != self.transaction;
        match (Message::parse(bytes)?, std::mem::replace(&mut self.next, Step::Nothing)) {
            (Message::Failure2 { explanation: 1 }, Step::Success2) => {
                Err(Failure::ControllerRejected)
            }
            (Message::Failure2 { explanation }, _) => Err(Failure::Abandoned(explanation)),
            _ if self.due.is_some() => Err(Failure::Order),
            (Message::Negotiate { hashes, groups }, Step::Negotiate) => {
                self.challenge(hashes, groups)
            }
            (Message::Reply(_), Step::Reply(_)) | (Message::Success2, Step::Success2)
                if is_other =>
            {
                Err(Failure::Payload("belongs to another transaction"))
            }
            (Message::Reply(reply), Step::Reply(challenge)) => self.verify(&reply, &challenge),
            (Message::Success2, Step::Success2) => {
                self.next = Step::Proved;
                Ok(())
            }
            _ => Err(Failure::Order),
        }
    }

    fn challenge(&mut self, hashes: &[u8], groups: &[u8]) -> Result<(), Failure> {
        let hash = Hash::choose(hashes).ok_or(Failure::Hash)?;
        let (group, exchange) = match Group::choose(groups) {
            Some(group) => {
                (group.id, Some(KeyExchange::new(group, &random(group.exponent_bytes)?)))
            }
            None if groups.contains(&NULL_GROUP) => (NULL_GROUP, None),
            None => return Err(Failure::Group),
        };
        if self.sequence == 0 {
            self.sequence = u32::from_le_bytes(random(4)?.try_into().expect("it has 4 bytes"));
        }
        self.sequence = self.sequence.wrapping_add(1).max(1);
        let value = random(hash.bytes())?;
        let public = exchange.as_ref().map(KeyExchange::public_value).unwrap_or_default();
        self.due = Some(message::challenge(
            self.transaction,
            (hash, group),
            self.sequence,
            &value,
            &public,
        ));
        self.next = Step::Reply(Challenge { hash, value, exchange });
        Ok(())
    }

    fn verify(&mut self, reply: &Reply<'_>, challenge: &Challenge) -> Result<(), Failure> {
        const BAD_VALUE: Failure = Failure::Payload("has an invalid Diffie-Hellman value");
        let hash = challenge.hash;
        if reply.response.len() != hash.bytes() {
            return Err(Failure::Payload("has a response of the wrong length"));
        } else if reply.challenge.is_some_and(|(value, _)| value == challenge.value) {
            return Err(Failure::Payload("repeats the controller's challenge"));
        }
        let shared = match &challenge.exchange {
            Some(exchange) => Some(exchange.shared_value(reply.value).ok_or(BAD_VALUE)?),
            None if reply.value.is_empty() => None,
            None => return Err(BAD_VALUE),
        };
        let transaction = self.transaction;
        let statement = |value, sequence, role, own_nqn, peer_nqn| {
            let challenge = &hash.augment(value, shared.as_deref());
            Statement { challenge, sequence, transaction, role, own_nqn, peer_nqn }.to_bytes()
        };
        let (host, subsystem) = (self.host.as_str(), self.subsystem.as_str());
        let expected = statement(&challenge.value, self.sequence, "HostHost", host, subsystem);
        hmac::verify(&hash.key(&self.secrets.host), &expected, reply.response)
            .or(Err(Failure::WrongSecret))?;
        let proof = reply.challenge.map(|(value, sequence)| {
            let own = statement(value, sequence, "Controller", subsystem, host);
            hmac::sign(&hash.key(&self.secrets.controller), &own)
        });
        self.due = Some(message::success_1(transaction, hash, proof.as_ref().map(AsRef::as_ref)));
        self.next = if proof.is_some() { Step::Success2 } else { Step::Proved };
        Ok(())
    }
}
