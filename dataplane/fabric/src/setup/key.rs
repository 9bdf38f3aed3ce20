//! A volume's key: what a client proves in place of the cluster's secret.

use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::{Secret, random};
use crate::Error;

const PREFIX: &str = "tercet-key-1:";

/// Names a key, and gives nothing of it away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyLabel {
    /// The id of the one volume that it opens.
    pub volume: [u8; 16],
    pub id: [u8; 16],
}

#[derive(Clone)]
pub struct VolumeKey {
    volume: [u8; 16],
    bytes: [u8; 32],
}

impl VolumeKey {
    pub fn new(volume: [u8; 16], bytes: [u8; 32]) -> Self {
        Self { volume, bytes }
    }

    pub fn generate(volume: [u8; 16]) -> Result<Self, Error> {
        Ok(Self::new(volume, random()?))
    }

    /// `None` unless the secret has a key's prefix in it.
    pub fn in_secret(secret: &Secret) -> Option<Result<Self, Error>> {
        let Some(digits) = secret.as_ref().strip_prefix(PREFIX.as_bytes()) else {
            let text = String::from_utf8_lossy(secret.as_ref()).replace('\0', "");
            let cause = "the volume's key must stand alone, in UTF-8 and without quotes";
            return text.contains(PREFIX).then(|| Err(Error::Refused(cause.into())));
        };
        let mut key = Self::new([0; 16], [0; 32]);
        let is_whole = digits.split_at_checked(32).is_some_and(|(volume, rest)| {
            hex::decode_to_slice(volume, &mut key.volume).is_ok()
                && (rest.strip_prefix(b":"))
                    .is_some_and(|bytes| hex::decode_to_slice(bytes, &mut key.bytes).is_ok())
        });
        let damaged = || Error::Refused("the volume's key is cut short or damaged".into());
        Some(is_whole.then_some(key).ok_or_else(damaged))
    }

    /// The content of a key file.
    pub fn to_text(&self) -> String {
        format!("{PREFIX}{}:{}", hex::encode(self.volume), hex::encode(self.bytes))
    }

    pub fn bytes(&self) -> &[u8; 32] {
        &self.bytes
    }

    pub fn label(&self) -> KeyLabel {
        let id = *self.derive("label").first_chunk().expect("it has 32 bytes");
        KeyLabel { volume: self.volume, id }
    }

    /// A value for one purpose, which tells nothing of the key or of any other purpose's value.
    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        let mac = Hmac::<Sha256>::new_from_slice(&self.bytes).expect("HMAC takes any key length");
        mac.chain_update(purpose).finalize().into_bytes().into()
    }
}

impl fmt::Debug for VolumeKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("VolumeKey(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_file_is_read_as_any_editor_saves_it_and_never_in_part() {
        let key = VolumeKey::generate([7; 16]).unwrap();
        let read = |text: &str| VolumeKey::in_secret(&Secret::from_text(text.as_bytes()));
        let text = key.to_text();
        let found = read(&format!("\u{feff}{text}\r\n")).unwrap().unwrap();
        assert_eq!((found.label(), found.bytes()), (key.label(), key.bytes()));
        for length in PREFIX.len()..text.len() {
            read(&text[..length]).unwrap().unwrap_err();
        }
        for saved in [format!("{text:?}"), text.chars().flat_map(|it| [it, '\0']).collect()] {
            assert!(read(&saved).unwrap().unwrap_err().to_string().contains("stand alone"));
        }
        assert!(read("a cluster's secret").is_none());
    }
}
