//! Diffie-Hellman in the groups of RFC 7919.

use std::fmt;

use crypto_bigint::modular::{BoxedMontyForm, BoxedMontyParams};
use crypto_bigint::{BoxedUint, Odd};

use super::primes::{FFDHE2048, FFDHE3072, FFDHE4096, FFDHE6144, FFDHE8192};

/// The identifier that stands for no exchange at all.
pub(super) const NULL_GROUP: u8 = 0;
const GENERATOR: u8 = 2;

#[derive(Clone, Copy)]
pub(super) struct Group {
    pub id: u8,
    prime: &'static str,
    /// No less than the RFC asks of a short exponent in this group.
    pub exponent_bytes: usize,
}

const GROUPS: [Group; 5] = [
    Group { id: 1, prime: FFDHE2048, exponent_bytes: 32 },
    Group { id: 2, prime: FFDHE3072, exponent_bytes: 40 },
    Group { id: 3, prime: FFDHE4096, exponent_bytes: 48 },
    Group { id: 4, prime: FFDHE6144, exponent_bytes: 48 },
    Group { id: 5, prime: FFDHE8192, exponent_bytes: 56 },
];

impl Group {
    /// Prefers the smallest. The exchange only hinders guesses at the secrets, which are random.
    pub(super) fn choose(offered: &[u8]) -> Option<Self> {
        GROUPS.into_iter().find(|group| offered.contains(&group.id))
    }
}

/// The controller's side of one exchange. Values are big-endian, and as long as the prime.
pub(super) struct KeyExchange {
    modulus: BoxedMontyParams,
    exponent: BoxedUint,
}

impl KeyExchange {
    /// `exponent` is fresh random bytes.
    pub(super) fn new(group: Group, exponent: &[u8]) -> Self {
        let prime = hex::decode(group.prime).expect("it is hexadecimal");
        let prime = Odd::new(BoxedUint::from_be_slice_vartime(&prime)).expect("a prime is odd");
        let exponent = BoxedUint::from_be_slice_truncated(exponent, 8 * exponent.len() as u32);
        Self { modulus: BoxedMontyParams::new_vartime(prime), exponent }
    }

    pub(super) fn public_value(&self) -> Box<[u8]> {
        self.shared_value(&[GENERATOR]).expect("the generator is in the group")
    }

    /// `None` unless the host's value lies strictly between 1 and the prime less 1. Those two would
    /// fix the result, and a safe prime has no other small subgroup.
    pub(super) fn shared_value(&self, value: &[u8]) -> Option<Box<[u8]>> {
        let (prime, bits) = (self.modulus.modulus().as_ref(), self.modulus.bits_precision());
        let (value, one) = (BoxedUint::from_be_slice(value, bits).ok()?, BoxedUint::one());
        (value > one && value < prime.wrapping_sub(&one)).then(|| {
            BoxedMontyForm::new(value, &self.modulus).pow(&self.exponent).retrieve().to_be_bytes()
        })
    }
}

impl fmt::Debug for KeyExchange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("KeyExchange(..)")
    }
}
