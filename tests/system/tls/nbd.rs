//! NBD with STARTTLS, through QEMU and libnbd.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::Value;

use super::{HOST, await_event, command, install, up};
use crate::support::certificates::{Authority, CURRENT, EXPIRED, Identity, attempt};
use crate::support::nbd::Client;
use crate::support::process::Process;
use crate::support::scratch::Scratch;
use crate::support::tools::{have, run};
use crate::support::{MIB, assert_contains, assert_same_bytes, noise, until};

const TOOLS: [&str; 5] = ["openssl", "qemu-img", "qemu-io", "nbdinfo", "nbdcopy"];

/// A relay that asks its NBD clients for certificates of the authorities in `clients.pem`.
struct Relay {
    process: Process,
    address: String,
    authority: Authority,
    scratch: Scratch,
}

impl Relay {
    fn start() -> Option<Self> {
        have(&TOOLS).then_some(())?;
        let scratch = Scratch::in_memory();
        let authority = Authority::new(&scratch, "authority");
        let clients = scratch.write("clients.pem", fs::read(&authority.cert).unwrap());
        let process = up(&scratch, &authority.server(HOST), &["--tls-client-ca", &clients]);
        Some(Self { address: process.address("NBD"), process, authority, scratch })
    }

    fn uri(&self, client: &Identity, export: &str) -> String {
        let place = self.address.trim_start_matches("tcp:");
        format!("nbds://{place}/{export}?tls-certificates={}", client.dir)
    }

    fn info(&self, client: &Identity, export: &str) -> Result<Value, String> {
        let answer = attempt("nbdinfo", &["--json", "--no-content", &self.uri(client, export)])?;
        Ok(serde_json::from_str::<Value>(&answer).unwrap()["exports"][0].take())
    }

    fn list(&self, client: &Identity) -> Vec<String> {
        let answer = run("nbdinfo", &["--json", "--list", &self.uri(client, "")]);
        let exports = serde_json::from_str::<Value>(&answer).unwrap()["exports"].take();
        let names =
            exports.as_array().unwrap().iter().map(|it| it["export-name"].as_str().unwrap());
        names.map(Into::into).collect()
    }

    fn qemu_info(&self, client: &Identity, export: &str) -> Result<String, String> {
        client.qemu("qemu-img", &["info", "--image-opts"], &self.address, export)
    }

    fn write(&self, client: &Identity) -> Result<String, String> {
        client.qemu("qemu-io", &["-c", "write -P 7 0 4k", "--image-opts"], &self.address, "vol0")
    }

    fn local(&self) -> Client {
        Client::connect(&self.scratch.path("nbd.sock"))
    }
}

/// A `qemu-io` that stays connected to `vol0`, and never reconnects.
struct Session(Child, BufReader<ChildStdout>);

impl Session {
    fn open(relay: &Relay, client: &Identity) -> Self {
        let mut child = Command::new("qemu-io")
            .arg("--image-opts")
            .args(client.qemu_image(&relay.address, "vol0"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let mut session = Self(child, output);
        assert!(session.can_write(1));
        session
    }

    fn can_write(&mut self, byte: u8) -> bool {
        writeln!(self.0.stdin.as_ref().unwrap(), "write -P {byte} 4k 4k").unwrap();
        let mut lines = (&mut self.1).lines().map(Result::unwrap);
        let answer = lines.find(|line| line.contains("wrote") || line.contains("failed"));
        answer.is_some_and(|line| line.contains("wrote 4096/4096"))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[test]
fn qemu_and_libnbd_move_data_through_tls() {
    let Some(relay) = Relay::start() else { return };
    let (client, scratch) = (relay.authority.client("web"), &relay.scratch);
    let uri = relay.uri(&client, "vol0");
    assert_contains(&run("nbdinfo", &[&uri]), "with TLS");

    let first = noise(1, 8 * MIB);
    run("nbdcopy", &["--flush", &scratch.write("first", &first), &uri]);
    assert_same_bytes(&relay.local().read(0, 8 * MIB), &first, "what libnbd wrote");
    let [object, credentials, image] = client.qemu_image(&relay.address, "vol0");
    let convert = ["convert", &object, &credentials];
    run("qemu-img", &[&convert[..], &["--image-opts", &image, &scratch.path("copy")]].concat());
    assert_same_bytes(&scratch.read("copy"), &first, "what QEMU read");

    let second = noise(2, 8 * MIB);
    let file = scratch.write("second", &second);
    run("qemu-img", &[&convert[..], &["-n", "-W", "--target-image-opts", &file, &image]].concat());
    run("nbdcopy", &[&uri, &scratch.path("copy")]);
    assert_same_bytes(&scratch.read("copy"), &second, "what QEMU wrote and libnbd read");
    await_event(scratch, &["login", "web", HOST]);
    let log = relay.process.log();
    assert!(!log.contains("NBD") && !log.contains("SNI"), "{log}");
}

#[test]
fn a_client_without_a_good_certificate_is_refused_with_the_cause_on_both_sides() {
    let Some(relay) = Relay::start() else { return };
    let (authority, other) = (&relay.authority, Authority::new(&relay.scratch, "other"));
    let plain = format!("nbd://{}/vol0", relay.address.trim_start_matches("tcp:"));
    assert_contains(&attempt("qemu-img", &["info", &plain]).unwrap_err(), "requires TLS");
    // libnbd has only an errno for it.
    assert_contains(&attempt("nbdinfo", &[&plain]).unwrap_err(), "not supported");
    relay.process.await_log("it has not started TLS");

    let anonymous = authority.client("none");
    [&anonymous.cert, &anonymous.key].into_iter().for_each(|file| fs::remove_file(file).unwrap());
    let expired = authority.issue("/CN=late", HOST, EXPIRED);
    // A client offers only a certificate whose authority has a name that the server asks for.
    let elsewhere = Scratch::in_memory();
    let forged = Authority::new(&elsewhere, "authority").client("web").trusting(authority);
    for (client, cause) in [
        (&anonymous, "it has shown no certificate"),
        (&expired, "its certificate expired at 2021-01-01"),
        (&forged, "its certificate is from an unknown authority"),
    ] {
        assert_contains(&relay.info(client, "vol0").unwrap_err(), "alert");
        relay.process.await_log(cause);
        await_event(&relay.scratch, &["refused", HOST, cause]);
    }
    assert_contains(&relay.qemu_info(&expired, "vol0").unwrap_err(), "expired");

    let wary = authority.client("wary").trusting(&other);
    assert!(relay.qemu_info(&wary, "vol0").unwrap_err().contains("ertificate"));
    assert_eq!(relay.info(&authority.client("web"), "vol0").unwrap()["export-size"], 8 * MIB);
}

#[test]
fn a_volume_with_grants_is_hidden_from_other_certificates() {
    let Some(relay) = Relay::start() else { return };
    let (authority, scratch) = (&relay.authority, &relay.scratch);
    let [writer, reader, other] = ["wé b", "reader", "other"].map(|name| authority.client(name));
    let twice = authority.issue("/CN=reader/CN=other", HOST, CURRENT);
    command(scratch, "snapshot create old").succeeds();
    assert_eq!(relay.list(&other), ["vol0", "vol0/old"]);

    let grant = ["access", "grant", "web", "--volume", "vol0", "--common-name", "wé b"];
    Process::spawn(&[&grant[..], &["--dir", &scratch.path("up")]].concat()).succeeds();
    command(scratch, "access grant backup --volume vol0 --common-name reader --read-only")
        .succeeds();
    assert_eq!(relay.list(&reader), ["vol0", "vol0/old"]);
    for (stranger, export) in [(&other, "vol0"), (&other, "vol0/old"), (&twice, "vol0")] {
        assert!(relay.list(stranger).is_empty());
        let absent = relay.qemu_info(stranger, &export.replace("vol0", "vol1")).unwrap_err();
        assert_eq!(relay.qemu_info(stranger, export).unwrap_err(), absent.replace("vol1", "vol0"));
    }
    assert_contains(&relay.qemu_info(&other, "").unwrap_err(), "there is no default volume");
    await_event(scratch, &["refused", "vol0", "other", "admits only whom"]);

    relay.write(&writer).unwrap();
    assert_eq!(relay.info(&reader, "vol0").unwrap()["is_read_only"], true);
    assert_contains(&relay.write(&reader).unwrap_err(), "Permission denied");
    let read = ["-r", "-c", "read -P 7 0 4k", "--image-opts"];
    reader.qemu("qemu-io", &read, &relay.address, "vol0").unwrap();

    let mut session = Session::open(&relay, &writer);
    command(scratch, "access revoke web --volume vol0").succeeds();
    assert!(!session.can_write(2));
    assert_eq!(relay.local().read(4096, 512), [1; 512]);
}

#[test]
fn a_second_writer_is_told_why_it_must_wait() {
    let Some(relay) = Relay::start() else { return };
    let [first, second, reader] = ["a", "b", "c"].map(|name| relay.authority.client(name));
    for words in ["a --common-name a", "b --common-name b", "c --common-name c --read-only"] {
        command(&relay.scratch, &format!("access grant {words} --volume vol0")).succeeds();
    }
    assert_eq!(relay.info(&first, "vol0").unwrap()["can_multi_conn"], true);
    command(&relay.scratch, "volume set --single-writer true").succeeds();
    assert_eq!(relay.info(&first, "vol0").unwrap()["can_multi_conn"], false);

    let session =
        until("the seat", || relay.write(&first).ok().map(|_| Session::open(&relay, &first)));
    assert_contains(&relay.write(&second).unwrap_err(), "admits one writer at a time");
    await_event(&relay.scratch, &["refused", "one writer at a time"]);
    assert_eq!(relay.info(&reader, "vol0").unwrap()["can_multi_conn"], true);
    // A listing asks with INFO.
    assert_eq!(relay.list(&second), ["vol0"]);
    drop(session);
    until("the seat to be free", || relay.write(&second).ok());
}

#[test]
fn the_authority_changes_under_a_connected_client() {
    let Some(relay) = Relay::start() else { return };
    let (old, scratch) = (&relay.authority, &relay.scratch);
    let new = Authority::new(scratch, "new");
    let [old_pem, new_pem] = [old, &new].map(|authority| fs::read(&authority.cert).unwrap());
    let both = [old_pem, new_pem.clone()].concat();
    let clients = [old.client("old"), new.client("new")];
    clients.iter().for_each(|it| fs::write(format!("{}/ca-cert.pem", it.dir), &both).unwrap());
    let admitted = || clients.each_ref().map(|client| relay.info(client, "vol0").is_ok());
    let mut session = Session::open(&relay, &clients[0]);
    assert_eq!(admitted(), [true, false]);

    scratch.write("clients.pem", &both);
    fs::copy(new.server(HOST).cert, scratch.path("cert.pem")).unwrap();
    command(scratch, "reload").fails_with("does not belong");
    install(scratch, &new.issue("/CN=server", HOST, EXPIRED));
    command(scratch, "reload").fails_with("it expired at 2021-01-01");
    assert_eq!(admitted(), [true, false]);

    install(scratch, &new.server(HOST));
    command(scratch, "reload").succeeds();
    assert_eq!(admitted(), [true, true]);
    assert!(session.can_write(2));

    scratch.write("clients.pem", new_pem);
    command(scratch, "reload").succeeds();
    assert_eq!(admitted(), [false, true]);
    relay.info(&new.client("trusts only the new"), "vol0").unwrap();
    assert!(session.can_write(3));
    assert_eq!(relay.local().read(4096, 512), [3; 512]);
}
