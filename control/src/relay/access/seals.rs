//! Keeps volumes' keys encrypted under the cluster's secret, through each change of that secret.

use std::rc::Rc;

use anyhow::{Context, Result};
use hmac::{Hmac, KeyInit, Mac};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use sha2::Sha256;
use tercet_fabric::{Secret, Secrets, VolumeKey};
use tercet_protocol::VolumeId;

use crate::catalog::{self, Grant, SEALS_MAX, Seal};
use crate::relay::Relay;
use crate::support::random_id;

fn cipher(secret: &Secret) -> LessSafeKey {
    let mac = Hmac::<Sha256>::new_from_slice(secret.as_ref()).expect("HMAC takes any key length");
    let key = mac.chain_update("seal for keys").finalize().into_bytes();
    LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &key).expect("it has 32 bytes"))
}

/// What a seal is tied to, so that an edit of the catalogue cannot give a key other rights.
fn rights(volume: VolumeId, grant: &Grant) -> Aad<String> {
    Aad::from(serde_json::json!([volume.0, grant.id, grant.holder, grant.is_read_only]).to_string())
}

fn seal(secret: &Secret, volume: VolumeId, grant: &Grant, key: &VolumeKey) -> Result<Seal> {
    let nonce: [u8; NONCE_LEN] = *random_id()?.first_chunk().expect("an id is longer");
    let (unique, mut sealed) = (Nonce::assume_unique_for_key(nonce), key.bytes().to_vec());
    cipher(secret)
        .seal_in_place_append_tag(unique, rights(volume, grant), &mut sealed)
        .expect("a key is short");
    Ok(Seal([&nonce[..], &sealed].concat()))
}

fn open(secret: &Secret, volume: VolumeId, grant: &Grant, seal: &Seal) -> Option<VolumeKey> {
    let (&nonce, sealed) = seal.0.split_first_chunk()?;
    let (nonce, mut sealed) = (Nonce::assume_unique_for_key(nonce), sealed.to_vec());
    let bytes = cipher(secret).open_in_place(nonce, rights(volume, grant), &mut sealed).ok()?;
    Some(VolumeKey::new(volume.0, (&*bytes).try_into().ok()?))
}

fn open_any(secrets: &[Secret], volume: VolumeId, grant: &Grant) -> Option<VolumeKey> {
    let with = |secret| grant.seals.iter().find_map(|seal| open(secret, volume, grant, seal));
    secrets.iter().find_map(with)
}

/// Gives the grant a seal for each of these secrets. Those of other secrets stay while there is room,
/// since another relay may have them.
pub(super) fn add_seals(
    secrets: &Secrets,
    volume: VolumeId,
    grant: &mut Grant,
    key: &VolumeKey,
) -> Result<()> {
    for secret in secrets.iter() {
        if open_any(std::slice::from_ref(secret), volume, grant).is_none() {
            grant.seals.push(seal(secret, volume, grant, key)?);
        }
    }
    let is_ours = |it| secrets.iter().any(|secret| open(secret, volume, grant, it).is_some());
    let oldest = grant.seals.iter().position(|seal| !is_ours(seal));
    if let Some(oldest) = oldest.filter(|_| grant.seals.len() > SEALS_MAX) {
        grant.seals.remove(oldest);
        return add_seals(secrets, volume, grant, key);
    }
    Ok(())
}

impl Relay {
    /// Without etcd, keys may have been made before the relay had a secret.
    fn secrets_that_open(&self) -> Vec<Secret> {
        let none = self.etcd.is_none().then(Secret::default);
        self.runtime.secrets().iter().cloned().chain(none).collect()
    }

    pub(super) fn open_key(&self, volume: VolumeId, grant: &Grant) -> Result<VolumeKey, String> {
        open_any(&self.secrets_that_open(), volume, grant)
            .ok_or_else(|| "the key is sealed under a secret that this relay does not have".into())
    }

    /// Makes every key that this relay can open now one that it can open with `next` too. It drops the
    /// seals of a retiring secret that `next` lacks, and those of no secret at all.
    pub(crate) async fn seal_keys_for(self: &Rc<Self>, next: &Secrets) -> Result<()> {
        let known: Vec<_> =
            self.secrets_that_open().into_iter().chain(next.iter().cloned()).collect();
        let retired: Vec<_> = (self.runtime.secrets().iter().skip(1).cloned())
            .chain([Secret::default()])
            .filter(|old| next.iter().all(|secret| secret != old))
            .collect();
        let has_keys: Vec<_> =
            self.catalog.borrow().volumes().filter(|record| !record.grants.is_empty()).collect();
        for record in has_keys {
            let id = record.id;
            let reseal = |grant: &mut Grant| {
                let Some(key) = open_any(&known, id, grant) else { return Ok(()) };
                let mut seals = std::mem::take(&mut grant.seals);
                seals.retain(|seal| retired.iter().all(|old| open(old, id, grant, seal).is_none()));
                grant.seals = seals;
                add_seals(next, id, grant, &key)
            };
            let sealed =
                catalog::update(self, id, |record| record.grants.iter_mut().try_for_each(reseal));
            if let Err(error) = sealed.await
                && self.label_of(id).is_some()
            {
                return Err(error).with_context(|| format!("sealing the keys of {}", record.name));
            }
            // Most records need no change, and thousands of them must not hold up a lease.
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// A restart may bring a new secret as a reload does.
    pub(in crate::relay) async fn seal_keys_at_start(self: Rc<Self>) -> Result<()> {
        self.runtime.until(|| !self.has_etcd() || self.is_etcd_connected()).await;
        if let Err(error) = self.seal_keys_for(&self.runtime.secrets()).await {
            self.runtime.log.warn(format!("{error:#}; `tercet reload` tries again"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Holder;

    const VOLUME: VolumeId = VolumeId([1; 16]);

    fn sealed_under(secrets: &[&str]) -> (Grant, VolumeKey) {
        let key = VolumeKey::generate(VOLUME.0).unwrap();
        let mut grant = Grant {
            name: "web".parse().unwrap(),
            id: key.label().id,
            holder: Holder::Native,
            is_read_only: true,
            granted_unix_ms: 0,
            granted_by: String::new(),
            seals: Vec::new(),
        };
        for secret in secrets {
            add_seals(&Secret::new(*secret).into(), VOLUME, &mut grant, &key).unwrap();
        }
        (grant, key)
    }

    #[test]
    fn a_seal_opens_only_with_its_secret_and_for_its_own_rights() {
        let ((grant, key), right) = (sealed_under(&["a"]), [Secret::new("a")]);
        assert_eq!(open_any(&right, VOLUME, &grant).unwrap().bytes(), key.bytes());
        assert!(!serde_json::to_string(&grant).unwrap().contains(&hex::encode(key.bytes())));
        assert!(open_any(&[Secret::new("b"), Secret::default()], VOLUME, &grant).is_none());
        assert!(open_any(&right, VolumeId([2; 16]), &grant).is_none());
        let host = Holder::NvmeHost("nqn.host".parse().unwrap());
        for edited in [
            Grant { is_read_only: false, ..grant.clone() },
            Grant { holder: host, ..grant.clone() },
            Grant { seals: vec![Seal(vec![0; 5])], ..grant.clone() },
        ] {
            assert!(open_any(&right, VOLUME, &edited).is_none());
        }
    }

    #[test]
    fn the_oldest_seal_makes_room() {
        let (grant, _) = sealed_under(&["a", "b", "b", "c", "d"]);
        let opens = |secret| open_any(&[Secret::new(secret)], VOLUME, &grant).is_some();
        assert_eq!(["a", "b", "c", "d"].map(opens), [false, true, true, true]);
    }
}
