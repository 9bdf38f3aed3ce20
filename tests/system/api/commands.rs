//! The commands with `--api` in place of `--dir`.

use std::io::{Read, Write};
use std::net::TcpListener;

use serde_json::Value;

use super::{cluster, token};
use crate::support::cluster::SECRET;
use crate::support::process::{Process, refusal};
use crate::support::scratch::Scratch;
use crate::support::{MIB, assert_contains, noise, until};

/// `words` has no quotes.
pub(super) fn command_at(address: &str, secret: &str, words: &str) -> Process {
    let way = ["--api", address, "--secret-file", secret];
    Process::spawn(&words.split(' ').chain(way).collect::<Vec<_>>())
}

fn error_code(mut command: Process, exit_code: i32) -> String {
    let (code, output) = command.outcome();
    assert_eq!(code, Some(exit_code));
    serde_json::from_str::<Value>(&output).unwrap()["error"]["code"].as_str().unwrap().into()
}

#[test]
fn a_command_says_the_same_through_the_api_and_shows_its_progress() {
    let (mut cluster, api) = cluster();
    let secret = cluster.scratch.path("secret");
    let remote = |words: &str| command_at(&api.address, &secret, words);
    assert_eq!(remote("volume create db --size 1MiB").succeeds(), "created db of 1.0 MiB\n");
    let mut client = cluster.client();
    client.write(0, &noise(1, 2 * MIB));
    for (words, code) in [
        ("volume create db --size 1MiB --json", 1),
        ("volume grow db --size 512", 1),
        ("volume grow db --size 2MiB", 0),
        ("volume delete vol0 --yes", 1),
        ("volume delete other --yes --json", 1),
        ("volume list", 0),
        ("client list --json", 0),
        ("verify --volume db --json", 0),
        ("handover", 1),
        ("status --volume other --json", 2),
        ("events --json", 0),
    ] {
        // A busy machine can change a replica's state between the two.
        until(words, || {
            let [near, far] = [cluster.command(words), remote(words)].map(|mut command| {
                (
                    command.outcome(),
                    command
                        .log()
                        .lines()
                        .find_map(|line| line.strip_prefix("tercet: ").map(String::from)),
                )
            });
            (near == far && far.0.0 == Some(code)).then_some(())
        });
    }
    let mut verify = remote("verify --volume vol0 --rate 1MiB");
    verify.await_log("vol0: compared ");
    assert_contains(&verify.outcome().1, "the replicas agree");
    let local = format!("volume create x --size 1M --replica local:{}", cluster.scratch.path("x"));
    remote(&local).fails_with("run the command on the relay's host");

    cluster.replicas[2].stop();
    cluster.await_replica(2, "down");
    let (code, text) = remote("status").outcome();
    assert!(code == Some(1) && text.contains("2 of 3 members keep up"), "{text}");
    let other = cluster.scratch.write("other", "the secret of another cluster");
    assert_eq!(
        error_code(command_at(&api.address, &other, "volume list --json"), 1),
        "unauthorized"
    );
    cluster.relay.freeze();
    assert_eq!(error_code(remote("status --json"), 2), "not-running");
    cluster.relay.kill();
    assert_eq!(error_code(cluster.command("status --json"), 2), "not-running");
    assert_contains(&refusal(&["status", "--api", &api.address]), "--secret-file");
}

#[test]
fn a_command_sends_the_token_and_not_the_secret_and_notices_a_lost_answer() {
    let (scratch, listener) = (Scratch::in_memory(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (address, secret) = (listener.local_addr().unwrap(), scratch.write("secret", SECRET));
    let start =
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n11\r\n{\"Progress\":\"a\"}\n\r\n";
    for (answer, code) in [
        (start, "interrupted"),
        ("", "interrupted"),
        ("HTTP/1.0 404 Not Found\r\n\r\n", "not-running"),
    ] {
        let command = command_at(&address.to_string(), &secret, "volume grow a --size 1M --json");
        let (mut stream, mut request) = (listener.accept().unwrap().0, Vec::new());
        while !request.ends_with(b"}}}") {
            request.push(0);
            stream.read_exact(request.last_chunk_mut::<1>().unwrap()).unwrap();
        }
        let request = String::from_utf8(request).unwrap();
        assert!(request.contains(&token(&scratch, &[])) && !request.contains(SECRET.trim()));
        stream.write_all(answer.as_bytes()).unwrap();
        drop(stream);
        assert_eq!(error_code(command, 1), code);
    }
}
