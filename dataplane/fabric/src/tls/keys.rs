//! The keys of one direction of a session (RFC 8446, sections 5.3, 7.2 and 7.3).

use ring::aead::{self, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{self, KeyType, Prk};
use rustls::CipherSuite;

use super::{APPLICATION_DATA, HEADER_BYTES};

pub(super) const TAG_BYTES: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Suite {
    aead: &'static aead::Algorithm,
    hkdf: hkdf::Algorithm,
}

impl Suite {
    pub(super) fn of(suite: CipherSuite) -> Option<Self> {
        let (aead, hkdf) = match suite {
            CipherSuite::TLS13_AES_128_GCM_SHA256 => (&aead::AES_128_GCM, hkdf::HKDF_SHA256),
            CipherSuite::TLS13_AES_256_GCM_SHA384 => (&aead::AES_256_GCM, hkdf::HKDF_SHA384),
            CipherSuite::TLS13_CHACHA20_POLY1305_SHA256 => {
                (&aead::CHACHA20_POLY1305, hkdf::HKDF_SHA256)
            }
            _ => return None,
        };
        Some(Self { aead, hkdf })
    }
}

struct IvLength;

impl KeyType for IvLength {
    fn len(&self) -> usize {
        NONCE_LEN
    }
}

/// HKDF-Expand-Label with an empty context.
fn expand<L: KeyType, T>(
    secret: &Prk,
    label: &str,
    length: L,
    take: impl FnOnce(hkdf::Okm<'_, L>) -> T,
) -> T {
    const PREFIX: &[u8] = b"tls13 ";
    let lengths = [0, length.len() as u8, (PREFIX.len() + label.len()) as u8];
    let info = [&lengths, PREFIX, label.as_bytes(), &[0]];
    take(secret.expand(&info, length).expect("no output is longer than one hash"))
}

pub(super) struct Keys {
    suite: Suite,
    secret: Prk,
    key: LessSafeKey,
    iv: [u8; NONCE_LEN],
    /// The records so far under this key. Each makes its nonce from it.
    pub sequence: u64,
}

impl Keys {
    pub(super) fn new(suite: Suite, traffic_secret: &[u8]) -> Self {
        Self::derive(suite, Prk::new_less_safe(suite.hkdf, traffic_secret))
    }

    fn derive(suite: Suite, secret: Prk) -> Self {
        let key = expand(&secret, "key", suite.aead, |key| LessSafeKey::new(UnboundKey::from(key)));
        let mut iv = [0; NONCE_LEN];
        expand(&secret, "iv", IvLength, |bytes| bytes.fill(&mut iv)).expect("the lengths agree");
        Self { suite, secret, key, iv, sequence: 0 }
    }

    #[cold]
    pub(super) fn update(&mut self) {
        let next = expand(&self.secret, "traffic upd", self.suite.hkdf, |next| Prk::from(next));
        *self = Self::derive(self.suite, next);
    }

    fn next_nonce(&mut self) -> Nonce {
        let mut nonce = self.iv;
        let sequence = self.sequence.to_be_bytes();
        nonce[4..].iter_mut().zip(sequence).for_each(|(byte, mask)| *byte ^= mask);
        self.sequence += 1;
        Nonce::assume_unique_for_key(nonce)
    }

    /// Makes a record at the start of `buffer` around the content that lies after the place of its
    /// header. Returns the record's length.
    pub(super) fn seal(&mut self, buffer: &mut [u8], kind: u8, content_bytes: usize) -> usize {
        let [high, low] = ((content_bytes + 1 + TAG_BYTES) as u16).to_be_bytes();
        let header = [APPLICATION_DATA, 3, 3, high, low];
        buffer[..HEADER_BYTES].copy_from_slice(&header);
        let (inner, rest) = buffer[HEADER_BYTES..].split_at_mut(content_bytes + 1);
        inner[content_bytes] = kind;
        let nonce = self.next_nonce();
        let tag = self.key.seal_in_place_separate_tag(nonce, Aad::from(header), inner);
        rest[..TAG_BYTES].copy_from_slice(tag.expect("a record is short enough").as_ref());
        HEADER_BYTES + inner.len() + TAG_BYTES
    }

    /// Decrypts a whole record in place. Returns its content, type and padding, if it is authentic.
    pub(super) fn open<'a>(&mut self, record: &'a mut [u8]) -> Option<&'a [u8]> {
        let (header, ciphertext) = record.split_first_chunk_mut::<HEADER_BYTES>()?;
        let nonce = self.next_nonce();
        Some(self.key.open_in_place(nonce, Aad::from(*header), ciphertext).ok()?)
    }
}
