//! Who gets in, and the limits on what they send.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};
use tercet_client::Options;

use super::{Api, LISTEN, encoded, token, up};
use crate::support::cluster::SECRET;
use crate::support::native::retry_within;
use crate::support::nbd::Client;
use crate::support::process::refusal;
use crate::support::scratch::Scratch;
use crate::support::{WAIT_TIMEOUT, assert_contains};

const MANUAL: &str = include_str!("../../../docs/api.md");

#[test]
fn without_a_secret_there_is_no_api_even_on_loopback() {
    let scratch = Scratch::in_memory();
    let role = ["up", "--dir", &scratch.path("up"), "--size=1MiB"];
    assert_contains(&refusal(&[&role[..], &LISTEN].concat()), "always needs the secret");
}

#[test]
fn every_path_is_documented_and_needs_a_token_that_opens_it() {
    let scratch = Scratch::in_memory();
    let (_tercet, api) = up(&scratch);
    let with = |token: &str| Api { token: token.into(), ..api.clone() };
    let proxy = with(&token(&scratch, &["--readiness"]));
    let strangers = ["", SECRET.trim(), &api.token[..62], &"0".repeat(64)].map(with);

    let description = api.get("/openapi.json");
    let mut requests =
        ["GET /openapi.json", "POST /v1/commands", "GET /nowhere"].map(String::from).to_vec();
    for (path, methods) in description["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            requests.push(format!("{} {path}", method.to_uppercase()));
            assert_contains(MANUAL, &format!("`{}", requests.last().unwrap()));
        }
    }
    assert!(requests.len() > 20);
    for (request, stranger) in requests.iter().zip(strangers.iter().cycle()) {
        let request = request.replace("{volume}", "vol0").replace(['{', '}'], "");
        stranger.refuses(401, "unauthorized", &request, Value::Null);
        proxy.expect(if request.ends_with("/ready") { 200 } else { 403 }, &request, Value::Null);
    }
    proxy.refuses(403, "unauthorized", "GET /v1/volumes/ready", Value::Null);
    proxy.refuses(404, "no-such-volume", "GET /v1/volumes/other/ready", Value::Null);
}

#[test]
fn a_mistaken_request_is_told_why_and_changes_nothing() {
    let scratch = Scratch::in_memory();
    let (_tercet, api) = up(&scratch);
    let elsewhere = scratch.path("elsewhere");
    let local = format!("local:{elsewhere}");
    let create = "PUT /v1/volumes/new";
    for (status, request, body, cause) in [
        (400, create, json!({"size_bytes": 1000}), "multiple of 512"),
        (400, create, json!({"size_bytes": 512, "copy": 3}), "unknown field `copy`"),
        (400, create, json!([512]), "not a list"),
        (400, "DELETE /v1/volumes/vol0", Value::Null, "missing field `id`"),
        (400, "GET /v1/status?limit=many", Value::Null, "limit"),
        (400, "POST /v1/commands", json!({"explode": 1}), "does not know this request"),
        (404, "GET /v1/volumes/..%2Fx", Value::Null, "starts with a dot"),
        (404, "GET /v2/status", Value::Null, "/openapi.json"),
        (405, "POST /v1/status", Value::Null, "method"),
        (409, create, json!({"size_bytes": 512, "replicas": ["tcp:x"]}), "HOST:PORT"),
        (409, create, json!({"size_bytes": 512, "replicas": [local]}), "config lists"),
        (409, "POST /v1/volumes/vol0/members", json!({"address": local}), "config lists"),
    ] {
        assert_contains(&api.refuses(status, "invalid-argument", request, body), cause);
    }
    let long = json!({"size_bytes": 512, "prefer": "x".repeat(64 << 10)});
    assert_contains(&api.refuses(413, "limit-reached", create, long), "65536 bytes");
    let header = format!("X-Long: {}", "x".repeat(40_000));
    assert_ne!(api.curl("GET /ready", &["--header", &header]).0, 200);
    assert_eq!(api.get("/v1/volumes")["volumes"].as_array().unwrap().len(), 1);
    assert!(!std::fs::exists(elsewhere).unwrap());
}

#[test]
fn a_name_with_odd_characters_stays_text() {
    let scratch = Scratch::in_memory();
    let (_tercet, api) = up(&scratch);
    for name in ["a b+é?#%2F&\"{x}\\", "ready"] {
        let path = format!("/v1/volumes/{}", encoded(name));
        api.expect(201, &format!("PUT {path}"), json!({"size_bytes": 4096}));
        assert_eq!(api.get(&path)["name"], name);
        api.get(&format!("{path}/ready"));
        let found = api.get(&format!("/v1/volumes?filter={}", encoded(name)));
        assert_eq!(found["volumes"][0]["name"], name);
        Client::open(&scratch.path("up/nbd.sock"), name).unwrap().write(0, &[1; 512]);
    }
}

fn connect(api: &Api, start: &str) -> TcpStream {
    let mut stream = TcpStream::connect(&api.address).unwrap();
    stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    stream.write_all(start.as_bytes()).unwrap();
    stream
}

#[track_caller]
fn await_end(mut stream: &TcpStream) {
    let end = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
    assert!(matches!(end, Ok(_) | Err(ErrorKind::ConnectionReset)), "{end:?}");
}

#[test]
fn idle_connections_shut_nobody_out_and_are_closed_in_the_end() {
    let scratch = Scratch::in_memory();
    let (mut tercet, api) = up(&scratch);
    let head = format!("HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {}\r\n", api.token);
    let probe = |mut stream: &TcpStream| {
        stream.write_all(format!("GET /ready {head}\r\n").as_bytes()).unwrap();
        let mut answer = Vec::new();
        while !answer.ends_with(b"}") {
            answer.push(0);
            stream.read_exact(answer.last_chunk_mut::<1>().unwrap()).unwrap();
        }
        assert!(answer.starts_with(b"HTTP/1.1 200"));
    };
    let (known, descriptors) = (connect(&api, ""), tercet.descriptors());
    probe(&known);

    let strangers: Vec<_> = (0..400).map(|_| connect(&api, "GET /rea")).collect();
    api.get("/ready");
    probe(&known);
    await_end(&strangers[0]);
    assert!(tercet.descriptors() < descriptors + 280);

    let unfinished = connect(&api, &format!("PUT /v1/volumes/a {head}Content-Length: 9\r\n\r\n{{"));
    [&strangers[399], &known, &unfinished].into_iter().for_each(await_end);
    tercet.stop();
}

#[test]
fn a_repeated_grant_gets_the_same_key_and_a_repeated_revocation_spares_a_new_one() {
    let scratch = Scratch::in_memory();
    let (_tercet, api) = up(&scratch);
    let (grant, native) =
        ("/v1/volumes/vol0/grants/web", format!("shm:{}", scratch.path("up/native.sock")));
    let put = || api.expect(200, &format!("PUT {grant}"), json!({"read_only": true}));
    let connect = |granted: &Value| {
        Options::new([&native]).secret(granted["key"].as_str().unwrap()).connect()
    };
    let first = put();
    assert!(put() == first && retry_within(|| connect(&first)).is_read_only());
    api.refuses(409, "grant-exists", &format!("PUT {grant}"), json!({}));

    let revoke = format!("DELETE {grant}?id={}", first["id"].as_str().unwrap());
    assert!(!api.was_done(&revoke, Value::Null));
    let second = put();
    assert!(api.was_done(&revoke, Value::Null));
    assert_eq!(api.get("/v1/volumes/vol0/access")["grants"][0]["id"], second["id"]);
    retry_within(|| connect(&second));
    assert_contains(&connect(&first).unwrap_err().to_string(), "revoked");
}
