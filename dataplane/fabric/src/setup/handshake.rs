//! Challenge and response. Each side proves that it knows a secret or a key without sending it.
//!
//! ```text
//! dialer    magic, version, nonce, wish    acceptor    yes, nonce, wish
//!           TLS starts here, if either side wishes it
//! dialer    transcript, claim              acceptor    yes, proof
//! dialer    request                        acceptor    yes, pass, reply
//! ```
//! In place of any "yes" the acceptor may say no and give a reason. That form, the magic and the
//! place of the version never change, so that any two versions can tell each other why they part.
//! The dialer goes first, so an unauthenticated peer learns nothing to guess the secret from.

use super::channel::Channel;
use super::proof::{Claim, Greeting, Role, Transcript};
use super::{Encryption, KeyLabel, Keyring, Secret, Secrets, VolumeKey};
use crate::Error;

const MAGIC: &[u8; 8] = b"tercet\r\n";
/// Covers this handshake and the framing of every provider.
const VERSION: u32 = 2;

const NO: u8 = 0;
const YES: u8 = 1;

pub(super) async fn say_yes(
    channel: &mut Channel,
    first: &[u8],
    second: &[u8],
) -> Result<(), Error> {
    channel.send(&[&[YES], first, second]).await
}

/// Tells the dialer why, as far as it listens, and gives the same reason back for our own log.
pub(super) async fn say_no(channel: &mut Channel, reason: String) -> Error {
    _ = channel.send(&[&[NO], reason.as_bytes()]).await;
    Error::Refused(reason)
}

pub(super) async fn receive_acceptance(channel: &mut Channel) -> Result<Vec<u8>, Error> {
    match channel.receive().await?.split_first() {
        Some((&YES, rest)) => Ok(rest.to_vec()),
        Some((&NO, reason)) => {
            Err(Error::Rejected(String::from_utf8_lossy(reason).replace(char::is_control, " ")))
        }
        _ => Err(Error::Malformed("something that is not a tercet handshake")),
    }
}

/// Starts TLS if either side wishes it. So a side that does never goes on in the clear.
async fn agree(
    mut channel: Channel,
    role: Role,
    dialer: &Greeting,
    acceptor: &Greeting,
) -> Result<(Channel, Transcript), Error> {
    if dialer.wants_encryption || acceptor.wants_encryption {
        channel = channel.encrypt(role).await?;
    }
    let greetings = [&MAGIC[..], &VERSION.to_le_bytes(), &dialer.encode(), &acceptor.encode()];
    let transcript = Transcript::of(&greetings.concat(), channel.binding());
    Ok((channel, transcript))
}

pub(super) async fn prove_as_dialer(
    mut channel: Channel,
    secrets: &Secrets,
    encryption: Encryption,
) -> Result<Channel, Error> {
    let key = VolumeKey::in_secret(secrets.current()).transpose()?;
    let ours = Greeting::new(channel.wants(encryption))?;
    channel.send(&[MAGIC, &VERSION.to_le_bytes(), &ours.encode()]).await?;
    let theirs = Greeting::decode(&receive_acceptance(&mut channel).await?)?;
    let (mut channel, transcript) = agree(channel, Role::Dialer, &ours, &theirs).await?;

    let secrets = key.as_ref().map_or_else(|| secrets.clone(), |key| secret_of(key).into());
    let proofs = secrets.iter().map(|secret| transcript.prove(Role::Dialer, secret)).collect();
    let claim = Claim { transcript, key: key.map(|key| key.label()), proofs };
    channel.send(&[&claim.encode()]).await?;
    let proof = receive_acceptance(&mut channel).await?;
    if !secrets.iter().any(|secret| transcript.is_proved(Role::Acceptor, secret, &proof)) {
        let reason = "wrong secret: the peer could not prove that it has ours";
        return Err(Error::Refused(reason.into()));
    }
    Ok(channel)
}

/// Also returns the key that the dialer has proved, if it was not a secret.
pub(super) async fn prove_as_acceptor(
    mut channel: Channel,
    keyring: &impl Keyring,
    encryption: Encryption,
) -> Result<(Channel, Option<KeyLabel>), Error> {
    let hello = channel.receive().await?;
    let Some((&version, theirs)) = hello.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk)
    else {
        return Err(Error::Malformed("something that is not a tercet handshake"));
    };
    let version = u32::from_le_bytes(version);
    if version != VERSION {
        let reason = format!(
            "wrong version: the dialer speaks fabric version {version}, the listener {VERSION}"
        );
        return Err(say_no(&mut channel, reason).await);
    }
    let (theirs, ours) = (Greeting::decode(theirs)?, Greeting::new(channel.wants(encryption))?);
    say_yes(&mut channel, &ours.encode(), &[]).await?;
    let (mut channel, transcript) = agree(channel, Role::Acceptor, &theirs, &ours).await?;

    let claim = Claim::decode(&channel.receive().await?)?;
    match find_proved(&claim, transcript, keyring) {
        Ok(secret) => {
            say_yes(&mut channel, &transcript.prove(Role::Acceptor, &secret), &[]).await?;
            Ok((channel, claim.key))
        }
        Err(reason) => Err(say_no(&mut channel, reason).await),
    }
}

fn secret_of(key: &VolumeKey) -> Secret {
    Secret::new(key.derive("fabric handshake"))
}

/// The first of the listener's secrets that the claim proves, or why there is none.
pub(super) fn find_proved(
    claim: &Claim,
    transcript: Transcript,
    keyring: &impl Keyring,
) -> Result<Secret, String> {
    // The proofs would fail too. This only tells the two causes apart.
    if claim.transcript != transcript {
        return Err(
            "the handshake was changed on its way: something stands between the peers".into()
        );
    }
    let (secrets, reason) = match claim.key {
        Some(label) => (secret_of(&keyring.key(label)?).into(), "wrong key: its proof is false"),
        None => (keyring.secrets(), "wrong secret: both sides need the same --secret-file"),
    };
    let is_proved = |secret: &&Secret| {
        claim.proofs.iter().any(|proof| transcript.is_proved(Role::Dialer, secret, proof))
    };
    secrets.iter().find(is_proved).cloned().ok_or_else(|| reason.into())
}
