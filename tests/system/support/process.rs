//! A running `tercet`.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{assert_contains, lab, until};

pub(crate) const TERCET: &str = env!("CARGO_BIN_EXE_tercet");

/// Many processes share a few CPUs in these tests.
pub(crate) const SHARED_HOST: [&str; 4] = ["--cores", "any", "--spin", "0us"];

struct Capture(Arc<Mutex<String>>, JoinHandle<()>);

impl Capture {
    fn of(pipe: impl Read + Send + 'static) -> Self {
        let text = Arc::new(Mutex::new(String::new()));
        let sink = text.clone();
        let reader = thread::spawn(move || {
            for line in BufReader::new(pipe).lines().map_while(Result::ok) {
                sink.lock().unwrap().push_str(&(line + "\n"));
            }
        });
        Self(text, reader)
    }

    fn text(&self) -> String {
        self.0.lock().unwrap().clone()
    }
}

pub(crate) struct Process {
    child: Child,
    description: String,
    stdout: Capture,
    stderr: Capture,
}

impl Process {
    /// Does not wait until it is ready.
    pub(crate) fn spawn(arguments: &[&str]) -> Self {
        Self::of(Command::new(TERCET).args(arguments))
    }

    pub(crate) fn of(command: &mut Command) -> Self {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        Self {
            description: format!("{command:?}"),
            stdout: Capture::of(child.stdout.take().unwrap()),
            stderr: Capture::of(child.stderr.take().unwrap()),
            child,
        }
    }

    #[track_caller]
    pub(crate) fn start(arguments: &[&str]) -> Self {
        let process = Self::spawn(arguments);
        process.ready_line();
        process
    }

    #[track_caller]
    pub(crate) fn ready_line(&self) -> String {
        until("the ready line", || {
            let has_ended = self.stdout.1.is_finished();
            let line = self.output().lines().find(|line| line.starts_with("ready")).map(Into::into);
            assert!(line.is_some() || !has_ended, "it ended before it was ready");
            line
        })
    }

    /// The first address that the ready line gives after `label`.
    pub(crate) fn address(&self, label: &str) -> String {
        let line = self.ready_line();
        line.split_once(&format!("{label} at ")).unwrap().1.split(", ").next().unwrap().into()
    }

    pub(crate) fn output(&self) -> String {
        self.stdout.text()
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.stdout.1.is_finished()
    }

    pub(crate) fn log(&self) -> String {
        self.stderr.text()
    }

    #[track_caller]
    pub(crate) fn await_log(&self, part: &str) {
        until(&format!("{part:?} in the log"), || {
            let has_ended = self.stderr.1.is_finished();
            let is_there = self.log().contains(part);
            assert!(is_there || !has_ended, "it ended without logging {part:?}");
            is_there.then_some(())
        });
    }

    /// A file of the process under `/proc`.
    pub(crate) fn proc_path(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.child.id())
    }

    /// The content of one `/proc` file for each of its threads.
    pub(crate) fn threads(&self, name: &str) -> Vec<String> {
        let threads = std::fs::read_dir(self.proc_path("task")).unwrap().flatten();
        threads
            .filter_map(|thread| std::fs::read_to_string(thread.path().join(name)).ok())
            .collect()
    }

    pub(crate) fn resident_bytes(&self) -> usize {
        let pages = std::fs::read_to_string(self.proc_path("statm")).unwrap();
        pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * 4096
    }

    /// The number after `key` in one of its files under `/proc`.
    #[cfg(feature = "verbs")]
    pub(crate) fn figure(&self, file: &str, key: &str) -> usize {
        let text = std::fs::read_to_string(self.proc_path(file)).unwrap();
        let rest = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
        rest.unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }

    pub(crate) fn descriptors(&self) -> usize {
        std::fs::read_dir(self.proc_path("fd")).unwrap().count()
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub(crate) fn freeze(&self) {
        self.signal(Signal::STOP);
        until("every thread to stop", || {
            self.threads("status").iter().all(|status| status.contains("State:\tT")).then_some(())
        });
    }

    pub(crate) fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    #[track_caller]
    pub(crate) fn exit_status(&mut self) -> ExitStatus {
        let status = until("the process to end", || self.child.try_wait().unwrap());
        until("the end of its log", || self.stderr.1.is_finished().then_some(()));
        status
    }

    #[track_caller]
    pub(crate) fn stop(&mut self) {
        self.signal(Signal::TERM);
        assert_eq!(self.exit_status().code(), Some(0));
    }

    /// Its exit code, and all that it printed on stdout.
    #[track_caller]
    pub(crate) fn outcome(&mut self) -> (Option<i32>, String) {
        let code = self.exit_status().code();
        until("the end of its output", || self.stdout.1.is_finished().then_some(()));
        (code, self.output())
    }

    #[track_caller]
    pub(crate) fn succeeds(mut self) -> String {
        let (code, output) = self.outcome();
        assert_eq!(code, Some(0), "{output}{}", self.log());
        output
    }

    #[track_caller]
    pub(crate) fn fails_with(mut self, cause: &str) {
        assert_eq!(self.exit_status().code(), Some(1));
        assert_contains(&self.log(), cause);
    }

    pub(crate) fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        // The harness shows this only for a test that failed.
        println!("--- {}\n{}", self.description, self.log());
    }
}

/// A command for the process in `dir`. `words` has no quotes.
pub(crate) fn command_in(dir: &str, words: &str) -> Process {
    Process::spawn(&words.split(' ').chain(["--dir", dir]).collect::<Vec<_>>())
}

/// Runs a command that must give up, and returns what it said.
#[track_caller]
pub(crate) fn refusal(arguments: &[&str]) -> String {
    let mut process = Process::spawn(arguments);
    let status = process.exit_status();
    assert!(matches!(status.code(), Some(1 | 2)), "it ended with {status}");
    process.log()
}

/// The JSON of a benchmark that must succeed. `flags` has no quotes.
#[track_caller]
pub(crate) fn bench(kind: &str, flags: &str) -> Value {
    let arguments =
        [&["bench", kind, "--json"][..], &SHARED_HOST, &flags.split(' ').collect::<Vec<_>>()]
            .concat();
    // A benchmark connects once, and gives up after two seconds, which the lab can take. A program
    // can report that error only as its last words.
    until("a benchmark to connect in time", || {
        let mut process = Process::spawn(&arguments);
        let has_failed = !process.exit_status().success();
        if has_failed && lab::is_inside() && process.log().contains(": no answer ") {
            lab::note_timeout();
            return None;
        }
        Some(serde_json::from_str(&process.succeeds()).unwrap())
    })
}

/// What `status --json` would print. Tests ask often, and a process for each time would starve them.
#[track_caller]
pub(crate) fn status(dir: &str) -> Value {
    serde_json::to_value(tercet_control::query_status(dir.as_ref()).unwrap()).unwrap()
}

/// The code with which a command must fail under `--json`.
#[track_caller]
pub(crate) fn error_code(dir: &str, words: &str) -> String {
    let (code, output) = command_in(dir, &format!("{words} --json")).outcome();
    let answer: Value = serde_json::from_str(&output).unwrap();
    assert!(code != Some(0) && answer["ok"] == false, "{words}: {output}");
    answer["error"]["code"].as_str().unwrap().into()
}
