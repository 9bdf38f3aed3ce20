//! The API and the metrics over TLS, through curl and through the commands.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use rustix::net::{AddressFamily, SocketType, bind, connect, socket};

use super::{HOST, await_event, command, install, up};
use crate::metrics::{check_certificate_metrics, scrape, value};
use crate::support::certificates::{Authority, EXPIRED, attempt};
use crate::support::cluster::SECRET;
use crate::support::process::{Process, TERCET, status};
use crate::support::scratch::Scratch;
use crate::support::tools::have;
use crate::support::{WAIT_TIMEOUT, assert_contains};

fn curl(authority: &Authority, url: &str, more: &[&str]) -> Result<String, String> {
    let flags = ["--silent", "--show-error", "--fail-with-body", "--noproxy", "*", "--cacert"];
    attempt("curl", &[&flags[..], &[&authority.cert, url], more].concat())
}

/// A command with the secret in the file of this name. `words` has no quotes.
fn remote(scratch: &Scratch, secret: &str, words: &str) -> Result<String, String> {
    let secret = scratch.path(secret);
    attempt(TERCET, &words.split(' ').chain(["--secret-file", &secret]).collect::<Vec<_>>())
}

#[test]
fn the_api_and_the_metrics_speak_only_tls() {
    if !have(&["openssl", "curl"]) {
        return;
    }
    let scratch = Scratch::in_memory();
    let [authority, other] = ["authority", "other"].map(|name| Authority::new(&scratch, name));
    let tercet = up(&scratch, &authority.server(HOST), &[]);
    let [api, metrics] = ["API", "metrics"].map(|label| tercet.address(label));
    let ask = |words: String| remote(&scratch, "secret", &words);
    let secure = format!("--api https://{api} --tls-ca {}", authority.cert);

    ask(format!("snapshot create first {secure}")).unwrap();
    await_event(&scratch, &["first", "API", HOST]);
    assert_contains(
        &ask(format!("events --api {api} --tls-ca {}", authority.cert)).unwrap(),
        "first",
    );
    let token = ask("token".into()).unwrap();
    let bearer = ["--oauth2-bearer", token.trim()];
    assert_contains(
        &curl(&authority, &format!("https://{api}/v1/volumes"), &bearer).unwrap(),
        "vol0",
    );
    let text = curl(&authority, &format!("https://{metrics}/metrics"), &[]).unwrap();
    let expiry = value(&text, r#"certificate_expiry_timestamp_seconds{key="tls_cert"}"#);
    assert_eq!(expiry, 3_786_912_000.0);
    check_certificate_metrics(&scratch, &text);
    assert_eq!(status(&scratch.path("up"))["certificates"][0]["path"], scratch.path("cert.pem"));

    let plain = curl(&authority, &format!("http://{metrics}/metrics"), &[]).unwrap_err();
    assert_contains(&plain, "speaks only TLS");
    let by_name = api.replace(HOST, "localhost");
    for (flags, cause) in [
        (format!("--api {api}"), "speaks only TLS"),
        (format!("--api https://{api}"), "needs --tls-ca"),
        (format!("--api http://{api} --tls-ca {}", authority.cert), "has no TLS"),
        (format!("--api {api} --tls-ca {}", other.cert), "from an unknown authority"),
        (
            format!("--api {by_name} --tls-ca {}", authority.cert),
            "not valid for name \"localhost\"",
        ),
    ] {
        assert_contains(&ask(format!("snapshot create second {flags}")).unwrap_err(), cause);
    }
    assert!(!command(&scratch, "snapshot list").succeeds().contains("second"));
    await_event(&scratch, &["refused", HOST, "it does not speak TLS"]);
    await_event(&scratch, &["refused", HOST, "it does not trust this side's authority"]);
    curl(&authority, &format!("https://{api}/ready"), &["--tls-max", "1.2"]).unwrap_err();
    tercet.await_log("it does not offer TLS 1.3");
    curl(&authority, &format!("https://{api}/ready"), &["--oauth2-bearer", "c0ffee"]).unwrap_err();
    await_event(&scratch, &["refused", HOST, "token"]);
    assert!(!tercet.log().contains("c0ffee") && !tercet.log().contains(token.trim()));
}

#[test]
fn an_expired_certificate_stops_only_those_who_check_it_until_a_reload() {
    if !have(&["openssl", "curl"]) {
        return;
    }
    let scratch = Scratch::in_memory();
    let authority = Authority::new(&scratch, "authority");
    let expired = authority.issue("/CN=server", HOST, EXPIRED);
    let tercet = up(&scratch, &expired, &["--tls-listeners", "api"]);
    tercet.await_log("cert.pem: it expired at 2021-01-01");
    let [api, metrics] = ["API", "metrics"].map(|label| tercet.address(label));
    let ask = |address: &str| {
        remote(&scratch, "secret", &format!("status --api {address} --tls-ca {}", authority.cert))
    };
    assert_contains(&ask(&api).unwrap_err(), "its certificate expired at 2021-01-01");
    tercet.await_log("this side's certificate has expired");
    assert_contains(&scrape(&metrics), "tercet_certificate_expiry_timestamp_seconds");
    assert_contains(&ask(&metrics).unwrap_err(), "it does not speak TLS");

    install(&scratch, &authority.server(HOST));
    command(&scratch, "reload").succeeds();
    assert_contains(&ask(&api).unwrap(), "vol0");
}

#[test]
fn both_secrets_open_the_api_while_one_retires() {
    let scratch = Scratch::in_memory();
    let (tercet, _) = crate::api::up(&scratch);
    let new = "another secret for this test\n";
    for (name, secret) in [("old", SECRET), ("new", new), ("both", new), ("both.retiring", SECRET)]
    {
        scratch.write(name, secret);
    }
    let words = format!("snapshot list --api {}", tercet.address("API"));
    let accepted = || ["old", "new", "both"].map(|name| remote(&scratch, name, &words).is_ok());
    assert_eq!(accepted(), [true, false, true]);
    scratch.write("secret.retiring", SECRET);
    scratch.write("secret", new);
    command(&scratch, "reload").succeeds();
    assert_eq!(accepted(), [true, true, true]);
    std::fs::remove_file(scratch.path("secret.retiring")).unwrap();
    command(&scratch, "reload").succeeds();
    assert_eq!(accepted(), [false, true, true]);
}

fn connect_from(source: &str, address: &str) -> TcpStream {
    let own = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    bind(&own, &SocketAddr::new(source.parse().unwrap(), 0)).unwrap();
    connect(&own, &address.parse::<SocketAddr>().unwrap()).unwrap();
    let stream = TcpStream::from(own);
    stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    stream
}

#[test]
fn one_addresss_connections_do_not_push_out_anothers() {
    let scratch = Scratch::in_memory();
    let (dir, secret) = (scratch.path("up"), scratch.write("secret", SECRET));
    let listeners = ["--api", "127.0.0.1:0", "--metrics", "127.0.0.1:0", "--cores", "any"];
    let role = ["up", "--dir", &dir, "--size", "1MiB", "--secret-file", &secret];
    let tercet = Process::start(&[&role[..], &listeners].concat());
    for (label, count, status) in [("API", 300, "401"), ("metrics", 30, "200")] {
        let address = tercet.address(label);
        let mut slow = connect_from("127.0.0.2", &address);
        let mut flood: Vec<_> = (0..count).map(|_| connect_from("127.0.0.3", &address)).collect();
        assert_eq!(flood[0].read(&mut [0]).unwrap(), 0);
        slow.write_all(b"GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
        let mut answer = [0; 12];
        slow.read_exact(&mut answer).unwrap();
        assert_eq!(answer, format!("HTTP/1.1 {status}").as_bytes());
    }
}
