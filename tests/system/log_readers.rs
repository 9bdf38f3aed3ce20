//! A reader of the log that stops reading.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use rustix::io::ioctl_fionbio;

use crate::support::nbd::Client;
use crate::support::process::{SHARED_HOST, TERCET, command_in, status};
use crate::support::scratch::Scratch;

struct Killed(Child);

impl Drop for Killed {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

#[test]
fn a_full_log_pipe_holds_up_no_write_client_or_command() {
    let scratch = Scratch::in_memory();
    let (dir, (_unread, mut log)) = (scratch.path("up"), std::io::pipe().unwrap());
    ioctl_fionbio(&log, true).unwrap();
    while log.write(b"\n").is_ok() {}
    ioctl_fionbio(&log, false).unwrap();
    let mut command = Command::new(TERCET);
    command.args(["up", "--dir", &dir, "--size=1MiB"]).args(SHARED_HOST);
    let mut tercet = Killed(command.stdout(Stdio::piped()).stderr(log).spawn().unwrap());
    let mut output = BufReader::new(tercet.0.stdout.take().unwrap()).lines();
    assert!(output.any(|line| line.unwrap().starts_with("ready")));

    command_in(&dir, "volume create more --size 1MiB").succeeds();
    let mut client = Client::open(&scratch.path("up/nbd.sock"), "more").unwrap();
    client.write(0, &[3; 512]);
    assert_eq!(client.read(0, 512), [3; 512]);
    assert_eq!(status(&dir)["volumes"].as_array().unwrap().len(), 2);
}
