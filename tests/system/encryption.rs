//! What someone on the path of a native client, a replica or a mirror can read and change.

use tercet_client::{Encryption, Error};

use crate::support::cluster::{SECRET, await_all_current, up};
use crate::support::native::{options, retry_within};
use crate::support::nbd::Client;
use crate::support::process::{Process, SHARED_HOST, bench, command_in, refusal, status};
use crate::support::proxy::{HARMS, Proxy};
use crate::support::scratch::Scratch;
use crate::support::{assert_contains, assert_same_bytes, noise, unused_host};

/// One request, and four records.
const WRITE_BYTES: usize = 64 << 10;
const NOT_AUTHENTIC: &str = "changed, repeated or moved on its way";

/// What the dialer and the listener say, and whether the path can then read the data.
const POLICIES: [(&str, &str, bool); 3] =
    [("off", "off", true), ("always", "off", false), ("off", "always", false)];

/// A `tercet up`, whose volume has 1 MiB.
struct Site {
    tercet: Process,
    nbd: Client,
    scratch: Scratch,
}

impl Site {
    fn start(encryption: &str, more: &[&str]) -> Self {
        let scratch = Scratch::in_memory();
        let secret = scratch.write("secret", SECRET);
        let flags = ["--size", "1MiB", "--secret-file", &secret, "--encryption", encryption];
        let (tercet, nbd) = up(&scratch, &[&flags, more].concat());
        Self { tercet, nbd, scratch }
    }

    fn command(&self, words: &str) -> Process {
        command_in(&self.scratch.path("up"), words)
    }
}

#[test]
fn a_native_client_is_readable_only_if_both_sides_turn_encryption_off() {
    for (dialer, listener, is_readable) in POLICIES {
        let site = Site::start(listener, &["--native", "tcp:127.0.0.1:0"]);
        let proxy = Proxy::to(&site.tercet.address("native"), false);
        let options = options(&[&proxy.address]).encryption(dialer.parse().unwrap());
        let mut client = retry_within(|| options.connect_blocking());
        let (data, mut found) = (noise(1, WRITE_BYTES), vec![0; WRITE_BYTES]);
        client.write(0, &data).unwrap();
        client.read(0, &mut found).unwrap();
        assert_same_bytes(&found, &data, "what was read back");
        assert_eq!(proxy.has_seen_any_of(&data), is_readable, "{dialer} to {listener}");
    }
}

#[test]
fn a_harmed_record_ends_a_native_connection_and_writes_nothing() {
    let mut site = Site::start("auto", &["--native", "tcp:127.0.0.1:0"]);
    let proxy = Proxy::to(&site.tercet.address("native"), true);
    let options = options(&[&proxy.address]).encryption(Encryption::Always).resend_writes(false);
    let mut client = retry_within(|| options.connect_blocking());
    for (index, harm) in HARMS.into_iter().enumerate() {
        let data = noise(index as u64, WRITE_BYTES);
        client.write(0, &data).unwrap();
        proxy.harm(harm);
        assert_eq!(client.write(0, &[9; WRITE_BYTES]), Err(Error::Interrupted), "{harm:?}");
        site.tercet.await_log(NOT_AUTHENTIC);
        assert_same_bytes(&site.nbd.read(0, WRITE_BYTES), &data, "the volume");
    }
}

/// A relay whose only replica is behind a proxy, so no write can go round that.
struct Link {
    _relay: Process,
    replica: Process,
    proxy: Proxy,
    nbd: Client,
    scratch: Scratch,
}

impl Link {
    fn start(dialer: &str, listener: &str, follows_records: bool) -> Self {
        let scratch = Scratch::in_memory();
        let secret = scratch.write("secret", SECRET);
        let start = |role: &str, encryption: &str, more: &[&str]| {
            let dir = scratch.path(role);
            let flags = [role, "--dir", &dir, "--secret-file", &secret, "--encryption", encryption];
            Process::start(&[&flags[..], more, &SHARED_HOST].concat())
        };
        let replica = start("replica", listener, &["--listen", "tcp:127.0.0.1:0"]);
        let proxy = Proxy::to(&replica.address("replica"), follows_records);
        let relay = start("relay", dialer, &["--size", "1MiB", "--replica", &proxy.address]);
        await_all_current(&scratch.path("relay"));
        let nbd = Client::connect(&scratch.path("relay/nbd.sock"));
        Self { _relay: relay, replica, proxy, nbd, scratch }
    }

    fn status(&self) -> serde_json::Value {
        status(&self.scratch.path("relay"))["volumes"][0]["replicas"][0].take()
    }
}

#[test]
fn a_replica_link_is_readable_only_if_both_sides_turn_encryption_off() {
    for (dialer, listener, is_readable) in POLICIES {
        let (mut link, data) = (Link::start(dialer, listener, false), noise(2, WRITE_BYTES));
        link.nbd.write(0, &data);
        assert_same_bytes(&link.nbd.read(0, WRITE_BYTES), &data, "what was read back");
        assert_eq!(link.proxy.has_seen_any_of(&data), is_readable, "{dialer} to {listener}");
        assert_eq!(link.status()["encrypted"], !is_readable);
    }
}

#[test]
fn a_harmed_record_ends_a_replica_link_and_never_reaches_the_image() {
    let mut link = Link::start("always", "auto", true);
    for (index, harm) in HARMS.into_iter().enumerate() {
        let before = link.status()["disconnections"].as_u64();
        let mut expected = noise(index as u64, WRITE_BYTES);
        link.proxy.harm(harm);
        link.nbd.write(0, &expected);
        assert!(link.proxy.has_harmed());
        link.replica.await_log(NOT_AUTHENTIC);
        assert!(link.status()["disconnections"].as_u64() > before, "{harm:?}");
        let image = std::fs::read(link.scratch.path("replica/vol0.img")).unwrap();
        expected.resize(image.len(), 0);
        assert_same_bytes(&image, &expected, "the image");
    }
}

struct Mirror {
    near: Site,
    far: Site,
    proxy: Proxy,
}

impl Mirror {
    fn start(dialer: &str, listener: &str, follows_records: bool) -> Self {
        let address = format!("tcp:{}:7700", unused_host());
        let far = Site::start(listener, &["--mirror-listen", &address]);
        let (near, proxy) = (Site::start(dialer, &[]), Proxy::to(&address, follows_records));
        let words = format!("mirror add --to {} --as copy --max-lag 1h", proxy.address);
        near.command(&words).succeeds();
        near.command("mirror sync").succeeds();
        Self { near, far, proxy }
    }

    fn copy(&self) -> Vec<u8> {
        Client::open(&self.far.scratch.path("up/nbd.sock"), "copy").unwrap().read(0, WRITE_BYTES)
    }
}

#[test]
fn a_mirror_is_readable_only_if_both_sides_turn_encryption_off() {
    for (dialer, listener, is_readable) in POLICIES {
        let (mut mirror, data) = (Mirror::start(dialer, listener, false), noise(3, WRITE_BYTES));
        mirror.near.nbd.write(0, &data);
        mirror.near.command("mirror sync").succeeds();
        assert_same_bytes(&mirror.copy(), &data, "the copy");
        assert_eq!(mirror.proxy.has_seen_any_of(&data), is_readable, "{dialer} to {listener}");
    }
}

#[test]
fn a_harmed_record_ends_a_transfer_and_never_reaches_the_copy() {
    let mut mirror = Mirror::start("always", "auto", true);
    for (index, harm) in HARMS.into_iter().enumerate() {
        let data = noise(index as u64, WRITE_BYTES);
        mirror.near.nbd.write(0, &data);
        mirror.proxy.harm(harm);
        let connections = mirror.proxy.connections();
        // The mirror tries again by itself.
        mirror.near.command("mirror sync").succeeds();
        assert!(
            mirror.proxy.has_harmed() && mirror.proxy.connections() >= connections + 2,
            "{harm:?}"
        );
        mirror.far.tercet.await_log(NOT_AUTHENTIC);
        assert_same_bytes(&mirror.copy(), &data, "the copy");
    }
}

#[test]
fn both_benchmarks_encrypt_when_told_to() {
    let site = Site::start("off", &["--native", "tcp:127.0.0.1:0"]);
    let server = Process::start(&["bench", "fabric", "--listen", "tcp:127.0.0.1:0"]);
    for (kind, address, more) in [
        (
            "volume",
            site.tercet.address("native"),
            format!(" --overwrite --secret-file {}", site.scratch.path("secret")),
        ),
        ("fabric", server.address("bench"), String::new()),
    ] {
        // This proxy passes nothing on that does not have the form of TLS records.
        let proxy = Proxy::to(&address, true);
        bench(kind, &format!("--connect {} --time 50ms --encryption always{more}", proxy.address));
    }
}

#[test]
fn an_unknown_policy_is_refused_with_the_choices() {
    let (scratch, choices) = (Scratch::in_memory(), "`auto`, `always` or `off`");
    assert_contains(&refusal(&["up", "--dir", &scratch.path("up"), "--encryption", "on"]), choices);
    let config = scratch.write("tercet.toml", "dir = 'up'\nencryption = 'no'\n");
    assert_contains(&refusal(&["serve", "--config", &config]), choices);
}
