//! The messages of DH-HMAC-CHAP, as they travel.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use super::secrets::Hash;

/// A message's type, which is 0 if all protocols share it, and its identifier.
type Kind = [u8; 2];

const NEGOTIATE: Kind = [0, 0x00];
const FAILURE_2: Kind = [0, 0xf0];
const FAILURE_1: Kind = [0, 0xf1];
const CHALLENGE: Kind = [1, 0x01];
const REPLY: Kind = [1, 0x02];
const SUCCESS_1: Kind = [1, 0x03];
const SUCCESS_2: Kind = [1, 0x04];

const HEADER_BYTES: usize = 6;
/// In a protocol descriptor.
const DH_HMAC_CHAP: u8 = 1;
/// The only reason code. Its explanation says more.
const AUTHENTICATION_FAILURE: u8 = 1;

/// Why a transaction has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("its DH-HMAC-CHAP secret is wrong")]
    WrongSecret,
    #[error("it does not offer DH-HMAC-CHAP")]
    Protocol,
    #[error("it asks for TLS after authentication, which tercet does not offer")]
    SecureChannel,
    #[error("it offers none of SHA-256, SHA-384 and SHA-512")]
    Hash,
    #[error("it offers no Diffie-Hellman group that tercet knows")]
    Group,
    #[error("its authentication message {0}")]
    Payload(&'static str),
    #[error("its authentication message is unknown or out of order")]
    Order,
    #[error("the relay has no random numbers for a challenge")]
    Randomness,
    #[error("it does not accept the controller's proof, so its controller secret is wrong")]
    ControllerRejected,
    #[error("it has given up authenticating, with the explanation {0}")]
    Abandoned(u8),
}

impl Failure {
    /// The explanation in AUTH_Failure1.
    fn explanation(self) -> u8 {
        match self {
            Self::WrongSecret | Self::Randomness => 1,
            Self::ControllerRejected | Self::Abandoned(_) => 1,
            Self::Protocol => 2,
            Self::SecureChannel => 3,
            Self::Hash => 4,
            Self::Group => 5,
            Self::Payload(_) => 6,
            Self::Order => 7,
        }
    }
}

const CUT_SHORT: Failure = Failure::Payload("is cut short");

#[derive(FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Descriptor {
    protocol: u8,
    _reserved: u8,
    hash_count: u8,
    group_count: u8,
    hashes: [u8; 30],
    groups: [u8; 30],
}

#[derive(FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct ReplyFields {
    hash_bytes: u8,
    _reserved: u8,
    has_challenge: u8,
    _also_reserved: u8,
    value_bytes: U16,
    sequence: U32,
}

pub(super) struct Reply<'a> {
    pub response: &'a [u8],
    /// With its sequence number, if the host wants the controller's proof.
    pub challenge: Option<(&'a [u8], u32)>,
    /// The host's Diffie-Hellman value.
    pub value: &'a [u8],
}

/// What a host may send.
pub(super) enum Message<'a> {
    Negotiate { hashes: &'a [u8], groups: &'a [u8] },
    Reply(Reply<'a>),
    Success2,
    Failure2 { explanation: u8 },
}

/// A message's transaction identifier, or 0 if it is too short for one.
pub(super) fn transaction_of(bytes: &[u8]) -> u16 {
    bytes
        .first_chunk::<HEADER_BYTES>()
        .map_or(0, |&[.., low, high]| u16::from_le_bytes([low, high]))
}

impl<'a> Message<'a> {
    /// Padding after a message is ignored.
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self, Failure> {
        let (&[class, id, ..], body) =
            bytes.split_first_chunk::<HEADER_BYTES>().ok_or(CUT_SHORT)?;
        match ([class, id], body) {
            (NEGOTIATE, [0, count, rest @ ..]) => Self::negotiate((*count).into(), rest),
            (NEGOTIATE, [_, _, ..]) => Err(Failure::SecureChannel),
            (REPLY, _) => Self::reply(body),
            (SUCCESS_2, _) if body.len() >= 10 => Ok(Self::Success2),
            (FAILURE_2, &[_, explanation, ..]) => Ok(Self::Failure2 { explanation }),
            (NEGOTIATE | SUCCESS_2 | FAILURE_2, _) => Err(CUT_SHORT),
            _ => Err(Failure::Order),
        }
    }

    fn negotiate(count: usize, bytes: &'a [u8]) -> Result<Self, Failure> {
        let (all, _) =
            <[Descriptor]>::ref_from_prefix_with_elems(bytes, count).or(Err(CUT_SHORT))?;
        let own =
            all.iter().find(|offer| offer.protocol == DH_HMAC_CHAP).ok_or(Failure::Protocol)?;
        let list = |ids: &'a [u8], count: u8| {
            ids.get(..count.into()).ok_or(Failure::Payload("has a list of more than 30 entries"))
        };
        let (hashes, groups) =
            (list(&own.hashes, own.hash_count), list(&own.groups, own.group_count));
        Ok(Self::Negotiate { hashes: hashes?, groups: groups? })
    }

    fn reply(body: &'a [u8]) -> Result<Self, Failure> {
        let (fields, rest) = ReplyFields::ref_from_prefix(body).or(Err(CUT_SHORT))?;
        let (response, rest) = rest.split_at_checked(fields.hash_bytes.into()).ok_or(CUT_SHORT)?;
        let (challenge, rest) = rest.split_at_checked(response.len()).ok_or(CUT_SHORT)?;
        let value = rest.get(..fields.value_bytes.get().into()).ok_or(CUT_SHORT)?;
        // Linux gives a sequence number even without a challenge. A challenge with the number 0 is
        // only for deriving a TLS key.
        let challenge = match (fields.has_challenge, fields.sequence.get()) {
            (0, _) | (1, 0) => None,
            (1, sequence) => Some((challenge, sequence)),
            _ => return Err(Failure::Payload("has a flag that is neither 0 nor 1")),
        };
        Ok(Self::Reply(Reply { response, challenge, value }))
    }
}

fn compose(kind: Kind, transaction: u16, fields: &[&[u8]]) -> Vec<u8> {
    [&kind[..], &[0; 2], &transaction.to_le_bytes(), &fields.concat()].concat()
}

pub(super) fn challenge(
    transaction: u16,
    (hash, group): (Hash, u8),
    sequence: u32,
    challenge: &[u8],
    value: &[u8],
) -> Vec<u8> {
    let choices = [hash.bytes() as u8, 0, hash as u8, group];
    let (value_bytes, sequence) = ((value.len() as u16).to_le_bytes(), sequence.to_le_bytes());
    compose(CHALLENGE, transaction, &[&choices, &value_bytes, &sequence, challenge, value])
}

pub(super) fn success_1(transaction: u16, hash: Hash, response: Option<&[u8]>) -> Vec<u8> {
    let flags = [hash.bytes() as u8, 0, response.is_some().into()];
    compose(SUCCESS_1, transaction, &[&flags, &[0; 7], response.unwrap_or_default()])
}

pub(super) fn failure_1(transaction: u16, failure: Failure) -> Vec<u8> {
    compose(FAILURE_1, transaction, &[&[AUTHENTICATION_FAILURE, failure.explanation()]])
}
