//! A host's side of one DH-HMAC-CHAP transaction: its messages, without any I/O.

use base64::Engine;
use crypto_bigint::{BoxedUint, Limb, NonZero, Odd};
use ring::{digest, hmac};

use super::command::{number, put};

/// The bits of each group from 1 to 5, and the X in RFC 7919's formula for its prime.
const GROUPS: [(u32, u32); 5] =
    [(2048, 560_316), (3072, 2_625_351), (4096, 5_736_041), (6144, 15_705_020), (8192, 10_965_728)];

/// 2^b - 2^(b-64) + (floor(2^(b-130) e) + X) 2^64 - 1, so that no constant is shared with the target.
pub(crate) fn prime(group: u8) -> BoxedUint {
    let (bits, x) = GROUPS[usize::from(group) - 1];
    let small = |value: u32| BoxedUint::from_be_slice(&value.to_be_bytes(), bits).unwrap();
    // The series of e, with 64 spare bits for what its divisions drop.
    let (mut e, mut term, mut index) = (small(0), small(1) << (bits - 66), 0);
    while term != small(0) {
        index += 1u32;
        e = e.wrapping_add(&term);
        term = term.div_rem_limb(NonZero::new(Limb::from(index)).unwrap()).0;
    }
    let middle = (e >> 64u32).wrapping_add(small(x)) << 64u32;
    middle.wrapping_sub(small(1) << (bits - 64)).wrapping_sub(small(1))
}

fn power(base: &[u8], exponent: &[u8], prime: &BoxedUint) -> Vec<u8> {
    let base = BoxedUint::from_be_slice(base, prime.bits_precision()).unwrap();
    let exponent = BoxedUint::from_be_slice_vartime(exponent);
    base.pow_mod(&exponent, &Odd::new(prime.clone()).unwrap()).to_be_bytes().into()
}

/// Takes the text that `nvme connect` takes, and checks it as Linux does.
fn secret_in(text: &str) -> Vec<u8> {
    let encoded = text.trim().strip_prefix("DHHC-1:00:").unwrap().strip_suffix(':').unwrap();
    let mut secret = base64::engine::general_purpose::STANDARD.decode(encoded).unwrap();
    assert!([36, 52, 68].contains(&secret.len()));
    let checksum = secret.split_off(secret.len() - 4);
    assert_eq!(number(&checksum), crc32fast::hash(&secret) as usize);
    secret
}

/// The explanation, if the message is an AUTH_Failure1.
pub(crate) fn failure_in(message: &[u8]) -> Option<u8> {
    (message[..2] == [0, 0xf1]).then(|| {
        assert_eq!(message[6], 1);
        message[7]
    })
}

#[derive(Clone)]
pub(crate) struct Transaction {
    pub id: usize,
    pub hashes: Vec<u8>,
    pub groups: Vec<u8>,
    host: String,
    subsystem: String,
    secret: Vec<u8>,
    controller_secret: Option<Vec<u8>>,
    /// Known once it has made a reply with a challenge.
    controller_proof: Option<Vec<u8>>,
}

impl Transaction {
    /// It offers what Linux offers.
    pub(crate) fn new(nqns: [&str; 2], secret: &str, controller_secret: Option<&str>) -> Self {
        Self {
            id: 0x1234,
            hashes: vec![1, 2, 3],
            groups: vec![0, 1, 2, 3, 4, 5],
            host: nqns[0].into(),
            subsystem: nqns[1].into(),
            secret: secret_in(secret),
            controller_secret: controller_secret.map(secret_in),
            controller_proof: None,
        }
    }

    pub(crate) fn is_mutual(&self) -> bool {
        self.controller_secret.is_some()
    }

    fn blank(&self, kind: [u8; 2], length: usize) -> Vec<u8> {
        let mut message = vec![0; length];
        message[..2].copy_from_slice(&kind);
        put(&mut message[4..6], self.id);
        message
    }

    pub(crate) fn negotiate(&self) -> Vec<u8> {
        let mut message = self.blank([0, 0], 72);
        (message[7], message[8]) = (1, 1);
        (message[10], message[11]) = (self.hashes.len() as u8, self.groups.len() as u8);
        message[12..][..self.hashes.len()].copy_from_slice(&self.hashes);
        message[42..][..self.groups.len()].copy_from_slice(&self.groups);
        message
    }

    pub(crate) fn reply(&mut self, challenge: &[u8]) -> Vec<u8> {
        assert_eq!(challenge[..6], self.blank([1, 1], 6));
        let (length, hash, group) = (usize::from(challenge[6]), challenge[8], challenge[9]);
        assert!(self.hashes.contains(&hash) && self.groups.contains(&group));
        assert_ne!(number(&challenge[12..16]), 0);
        let algorithm =
            [hmac::HMAC_SHA256, hmac::HMAC_SHA384, hmac::HMAC_SHA512][usize::from(hash) - 1];
        assert_eq!(length, algorithm.digest_algorithm().output_len());
        let mac = |key: &[u8], parts: &[&[u8]]| {
            hmac::sign(&hmac::Key::new(algorithm, key), &parts.concat()).as_ref().to_vec()
        };
        let theirs = &challenge[16 + length..][..number(&challenge[10..12])];
        let (mut ours, mut session_key) = (Vec::new(), None);
        if group != 0 {
            let (prime, exponent) = (prime(group), fastrand::u64(1 << 63..).to_be_bytes());
            ours = power(&[2], &exponent, &prime);
            let shared = power(theirs, &exponent, &prime);
            session_key = Some(digest::digest(algorithm.digest_algorithm(), &shared));
        }
        assert_eq!(theirs.len(), ours.len());
        let response = |secret: &[u8], value: &[u8], sequence: &[u8], names: String| {
            let value = session_key.map_or(value.into(), |key| mac(key.as_ref(), &[value]));
            mac(secret, &[&value, sequence, &challenge[4..6], &[0], names.as_bytes()])
        };
        let Self { host, subsystem, .. } = &*self;
        let mut reply = self.blank([1, 2], 16);
        (reply[6], reply[8]) = (challenge[6], self.is_mutual().into());
        put(&mut reply[10..12], ours.len());
        put(&mut reply[12..16], fastrand::u32(1..) as usize);
        let names = format!("HostHost{host}\0{subsystem}");
        reply.extend(response(&self.secret, &challenge[16..][..length], &challenge[12..16], names));
        let own_challenge: Vec<_> = (0..length).map(|_| fastrand::u8(..) * reply[8]).collect();
        let names = format!("Controller{subsystem}\0{host}");
        self.controller_proof = (self.controller_secret.as_ref())
            .map(|secret| response(secret, &own_challenge, &reply[12..16], names));
        [reply, own_challenge, ours].concat()
    }

    /// Whether a DH-HMAC-CHAP_Success1 has the controller's proof, if that was asked for.
    pub(crate) fn accepts(&self, success: &[u8]) -> bool {
        assert_eq!(success[..6], self.blank([1, 3], 6));
        let proof = (success[8] == 1).then(|| &success[16..][..success[6].into()]);
        proof == self.controller_proof.as_deref()
    }

    pub(crate) fn success(&self) -> Vec<u8> {
        self.blank([1, 4], 16)
    }

    pub(crate) fn failure(&self) -> Vec<u8> {
        [self.blank([0, 0xf0], 6), vec![1, 1]].concat()
    }
}
