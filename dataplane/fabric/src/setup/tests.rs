//! The handshake over TCP: who gets in, when it is encrypted, and what the path cannot do.

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use super::Encryption::{Always, Auto, Off};
use super::proof::{Claim, Role, Transcript};
use super::*;
use crate::Address;
use crate::tls::anonymous;

fn secrets(words: &[&str]) -> Secrets {
    Secrets::new(Secret::new(words[0]), words.get(1).map(|&word| Secret::new(word)))
}

async fn listen(encryption: Encryption) -> Listener {
    let address = "tcp:127.0.0.1:0".parse().unwrap();
    Listener::bind(&address, &Secrets::default(), encryption).await.unwrap()
}

/// What each side ends with: whether it is encrypted, and for the listener the key too.
type Outcome = (Result<bool, String>, Result<(bool, Option<KeyLabel>), String>);

async fn meet(
    (address, secrets, encryption): (&Address, &Secrets, Encryption),
    listener: &mut Listener,
    keyring: &impl Keyring,
) -> Outcome {
    let dialing = async { Ok(dial(address, secrets, encryption, b"").await?.is_encrypted()) };
    let accepting = async {
        let request = listener.accept().await?.authenticate(keyring).await?;
        let found = (request.is_encrypted(), request.key());
        request.answer(b"").await.map(|()| found)
    };
    let (dialed, accepted) = tokio::join!(dialing, accepting);
    let text = |error: Error| error.to_string();
    (dialed.map_err(text), accepted.map_err(text))
}

async fn attempt(secrets: &Secrets, keyring: &impl Keyring) -> Outcome {
    let mut listener = listen(Always).await;
    meet((&listener.address().clone(), secrets, Auto), &mut listener, keyring).await
}

#[track_caller]
fn assert_refused((dialed, accepted): Outcome, cause: &str) {
    for reason in [dialed.unwrap_err(), accepted.unwrap_err()] {
        assert!(reason.contains(cause), "{reason}");
    }
}

#[tokio::test]
async fn it_is_encrypted_if_either_side_wants_that() {
    let shared = secrets(&["shared"]);
    for theirs in [Auto, Always, Off] {
        let mut listener = listen(theirs).await;
        for ours in [Auto, Always, Off] {
            let (address, expected) =
                (listener.address().clone(), [ours, theirs].contains(&Always));
            let outcome = meet((&address, &shared, ours), &mut listener, &shared).await;
            assert_eq!(outcome, (Ok(expected), Ok((expected, None))), "{ours} to {theirs}");
        }
    }
}

#[tokio::test]
async fn peers_meet_if_they_have_any_secret_in_common() {
    let stages: [&[&str]; 5] = [&["old"], &["new", "old"], &["new"], &["next", "new"], &[""]];
    for (ours, theirs) in stages.iter().flat_map(|ours| stages.map(|theirs| (ours, theirs))) {
        let outcome = attempt(&secrets(ours), &secrets(theirs)).await;
        if ours.iter().any(|word| theirs.contains(word)) {
            assert_eq!(outcome, (Ok(true), Ok((true, None))), "{ours:?} to {theirs:?}");
        } else {
            assert_refused(outcome, "wrong secret");
        }
    }
}

/// Gives this answer for any label.
struct Door(Result<VolumeKey, String>);

impl Keyring for Door {
    fn secrets(&self) -> Secrets {
        secrets(&["shared"])
    }

    fn key(&self, _label: KeyLabel) -> Result<VolumeKey, String> {
        self.0.clone()
    }
}

#[tokio::test]
async fn a_key_opens_only_a_listener_that_has_it() {
    let [key, other] = [(); 2].map(|()| VolumeKey::generate([1; 16]).unwrap());
    let (held, door) = (secrets(&[&key.to_text()]), Door(Ok(key.clone())));
    assert_eq!(attempt(&held, &door).await, (Ok(true), Ok((true, Some(key.label())))));
    assert_eq!(attempt(&door.secrets(), &door).await, (Ok(true), Ok((true, None))));
    assert_refused(attempt(&held, &Door(Ok(other))).await, "wrong key");
    assert_refused(attempt(&held, &Door(Err("it is revoked".into()))).await, "it is revoked");
    assert_refused(attempt(&held, &door.secrets()).await, "opens only a relay's --native");
    assert_refused(attempt(&held, &held).await, "opens only a relay's --native");
}

/// What something on the path does to a handshake.
#[derive(Clone, Copy)]
struct Meddling {
    /// The wishes that the listener and the dialer are told, in place of the true ones.
    wishes: [Option<bool>; 2],
    /// Whether it runs TLS of its own with the listener and with the dialer.
    runs_tls: [bool; 2],
}

async fn meddle(proxy: TcpListener, target: String, meddling: Meddling) -> std::io::Result<()> {
    async fn pass_greeting(from: &mut TcpStream, to: &mut TcpStream, wish: Option<bool>) {
        let mut frame = vec![0; from.read_u32_le().await.unwrap() as usize];
        from.read_exact(&mut frame).await.unwrap();
        let last = frame.last_mut().unwrap();
        *last = wish.map_or(*last, u8::from);
        to.write_all(&[&(frame.len() as u32).to_le_bytes(), &frame[..]].concat()).await.unwrap();
    }

    let (mut dialer, mut listener) = (proxy.accept().await?.0, TcpStream::connect(target).await?);
    pass_greeting(&mut dialer, &mut listener, meddling.wishes[0]).await;
    pass_greeting(&mut listener, &mut dialer, meddling.wishes[1]).await;
    let mut listener: Box<dyn ByteStream> = match meddling.runs_tls[0] {
        true => Box::new(anonymous::connect(listener).await?),
        false => Box::new(listener),
    };
    let mut dialer: Box<dyn ByteStream> = match meddling.runs_tls[1] {
        true => Box::new(anonymous::accept(dialer).await?),
        false => Box::new(dialer),
    };
    copy_bidirectional(&mut dialer, &mut listener).await.map(drop)
}

async fn through(meddling: Meddling, dialer: Encryption, acceptor: Encryption) -> Outcome {
    let (mut listener, shared) = (listen(acceptor).await, secrets(&["shared"]));
    let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = Address::Tcp(proxy.local_addr().unwrap().into());
    let target = listener.address().to_string().replace("tcp:", "");
    tokio::spawn(meddle(proxy, target, meddling));
    meet((&address, &shared, dialer), &mut listener, &shared).await
}

#[tokio::test]
async fn nobody_on_the_path_can_end_tls_or_turn_it_off() {
    let honest = Meddling { wishes: [None; 2], runs_tls: [false; 2] };
    assert_eq!(through(honest, Always, Always).await, (Ok(true), Ok((true, None))));

    let ends_tls = Meddling { runs_tls: [true; 2], ..honest };
    assert_refused(through(ends_tls, Always, Always).await, "changed on its way");
    let strips = Meddling { wishes: [Some(false); 2], ..honest };
    assert_refused(through(strips, Always, Always).await, "changed on its way");
    let lulls_dialer = Meddling { runs_tls: [true, false], ..strips };
    assert_refused(through(lulls_dialer, Off, Always).await, "changed on its way");
    let lulls_listener = Meddling { runs_tls: [false, true], ..strips };
    assert_refused(through(lulls_listener, Always, Off).await, "changed on its way");
    for (dialer, acceptor) in [(Always, Off), (Off, Always)] {
        let (dialed, accepted) = through(strips, dialer, acceptor).await;
        dialed.unwrap_err();
        accepted.unwrap_err();
    }
}

/// Whoever ends TLS can put the listener's transcript into the claim, so the proof must not rest on
/// that field.
#[test]
fn a_proof_holds_for_one_session_and_one_role() {
    let [ours, theirs] = [[1; 32], [2; 32]].map(|binding| Transcript::of(b"greetings", &binding));
    let (shared, secret) = (secrets(&["shared"]), Secret::new("shared"));
    let is_admitted = |proof| {
        let claim = Claim { transcript: theirs, key: None, proofs: vec![proof] };
        handshake::find_proved(&claim, theirs, &shared).is_ok()
    };
    assert!(is_admitted(theirs.prove(Role::Dialer, &secret)));
    assert!(!is_admitted(ours.prove(Role::Dialer, &secret)));
    assert!(!is_admitted(theirs.prove(Role::Acceptor, &secret)));
}
