//! The HTTP API, through curl and through the commands.

mod access;
mod commands;
#[cfg(feature = "etcd")]
mod fuzzing;
#[cfg(feature = "etcd")]
pub(crate) mod relays;
mod repeats;
mod snapshots;

use serde_json::Value;

use crate::support::cluster::{Cluster, Fabric, SECRET};
use crate::support::process::{Process, SHARED_HOST, TERCET};
use crate::support::scratch::Scratch;
use crate::support::tools::run;

const LISTEN: [&str; 2] = ["--api", "127.0.0.1:0"];

/// A relay's API, as somebody with a token uses it.
#[derive(Clone)]
pub(crate) struct Api {
    address: String,
    token: String,
}

impl Api {
    /// The relay has the file `secret` of `scratch`.
    pub(crate) fn at(address: String, scratch: &Scratch) -> Self {
        Self { address, token: token(scratch, &[]) }
    }

    /// `request` is a method and a path, and `more` goes to curl. The status is 0 without an answer.
    fn curl(&self, request: &str, more: &[&str]) -> (u16, Value) {
        let (method, path) = request.split_once(' ').unwrap();
        let output = std::process::Command::new("curl")
            .args(["--silent", "--noproxy", "*", "--globoff", "--write-out", "\n%{http_code}"])
            .args(["--request", method, "--oauth2-bearer", &self.token])
            .args(more)
            .arg(format!("http://{}{path}", self.address))
            .output();
        let output = String::from_utf8(output.unwrap().stdout).unwrap();
        let (body, status) = output.rsplit_once('\n').unwrap();
        (status.parse().unwrap(), serde_json::from_str(body).unwrap_or_default())
    }

    fn send(&self, request: &str, body: &Value, more: &[&str]) -> (u16, Value) {
        let text = body.to_string();
        let data = ["--header", "Content-Type: application/json", "--data-binary", &text];
        self.curl(request, &[if body.is_null() { &[] } else { &data[..] }, more].concat())
    }

    /// Returns the body. A change is waited for, however slow the machine is.
    #[track_caller]
    pub(crate) fn expect(&self, status: u16, request: &str, body: Value) -> Value {
        let answer = self.send(request, &body, &["--header", "Prefer: wait=120"]);
        assert_eq!(answer.0, status, "{request}: {}", answer.1);
        answer.1
    }

    #[track_caller]
    pub(crate) fn get(&self, path: &str) -> Value {
        self.expect(200, &format!("GET {path}"), Value::Null)
    }

    #[track_caller]
    pub(crate) fn refuses(&self, status: u16, code: &str, request: &str, body: Value) -> String {
        let answer = self.expect(status, request, body);
        assert!(answer["ok"] == false && answer["error"]["code"] == code, "{request}: {answer}");
        answer["error"]["message"].as_str().unwrap().into()
    }

    /// Whether the request, which must succeed, found its work done.
    #[track_caller]
    pub(crate) fn was_done(&self, request: &str, body: Value) -> bool {
        self.expect(200, request, body)["already_done"].as_bool().unwrap()
    }
}

fn token(scratch: &Scratch, flags: &[&str]) -> String {
    let secret = scratch.path("secret");
    run(TERCET, &[&["token", "--secret-file", &secret], flags].concat()).trim().into()
}

fn encoded(text: &str) -> String {
    percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string()
}

/// `tercet up` in the directory `up` of `scratch`.
pub(crate) fn up(scratch: &Scratch) -> (Process, Api) {
    let (dir, secret) = (scratch.path("up"), scratch.write("secret", SECRET));
    let role = ["up", "--dir", &dir, "--size", "1MiB", "--secret-file", &secret];
    let process = Process::start(&[&role[..], &LISTEN, &SHARED_HOST].concat());
    let api = Api::at(process.address("API"), scratch);
    (process, api)
}

fn cluster() -> (Cluster, Api) {
    let flags = LISTEN.map(String::from);
    let cluster = Cluster::build(3, Scratch::in_memory(), Fabric::Shm, "4MiB", &flags);
    let api = Api::at(cluster.relay.address("API"), &cluster.scratch);
    (cluster, api)
}
