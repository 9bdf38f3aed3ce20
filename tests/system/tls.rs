//! The listeners that use certificates, and etcd with TLS, against other people's programs.

#[cfg(feature = "etcd")]
mod etcd;
mod files;
mod http;
mod nbd;

use std::fs;

use crate::support::certificates::Identity;
use crate::support::cluster::SECRET;
use crate::support::process::{Process, SHARED_HOST, command_in};
use crate::support::scratch::Scratch;

const HOST: &str = "127.0.0.1";

/// `tercet up` with every listener that can have TLS. Its files are those of [`install`].
fn up(scratch: &Scratch, identity: &Identity, flags: &[&str]) -> Process {
    let [cert, key] = install(scratch, identity);
    let (dir, secret) = (scratch.path("up"), scratch.write("secret", SECRET));
    let socket = format!("unix:{}", scratch.path("nbd.sock"));
    let role = ["up", "--dir", &dir, "--size", "8MiB", "--secret-file", &secret];
    let nbd = ["--nbd", "tcp:127.0.0.1:0", "--nbd", &socket];
    let http = ["--api", "127.0.0.1:0", "--metrics", "127.0.0.1:0"];
    let tls = ["--tls-cert", &cert, "--tls-key", &key];
    Process::start(&[&role[..], &nbd, &http, &tls, flags, &SHARED_HOST].concat())
}

/// Copies them to `cert.pem` and `key.pem`.
fn install(scratch: &Scratch, identity: &Identity) -> [String; 2] {
    [(&identity.cert, "cert.pem"), (&identity.key, "key.pem")].map(|(from, to)| {
        fs::copy(from, scratch.path(to)).unwrap();
        scratch.path(to)
    })
}

fn command(scratch: &Scratch, words: &str) -> Process {
    command_in(&scratch.path("up"), words)
}

/// Waits for an event whose line has all these parts.
#[track_caller]
fn await_event(scratch: &Scratch, parts: &[&str]) {
    crate::support::until(&format!("an event with {parts:?}"), || {
        let events = command(scratch, "events").succeeds();
        events.lines().any(|line| parts.iter().all(|part| line.contains(part))).then_some(())
    });
}
