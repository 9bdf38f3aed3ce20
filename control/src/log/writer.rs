//! Writes the log on a thread of its own, so that a reader who stops reading holds up nobody.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender, SyncSender};
use std::time::Duration;

/// Lines beyond this many are dropped, and counted.
const WAITING_LINES_MAX: usize = 8192;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

enum Message {
    Line(Vec<u8>),
    /// Dropped once the lines before it are written.
    Receipt(Sender<()>),
}

/// A writer that never waits, except in `flush`. Each `write` is kept or dropped whole.
#[derive(Clone, Debug)]
pub struct LogWriter {
    messages: SyncSender<Message>,
    dropped: Arc<AtomicUsize>,
}

impl LogWriter {
    pub fn spawn(mut output: impl Write + Send + 'static) -> io::Result<Self> {
        let (messages, inbox) = mpsc::sync_channel(WAITING_LINES_MAX);
        let writer = Self { messages, dropped: Arc::default() };
        let dropped = writer.dropped.clone();
        // A log that cannot be written must not take the volumes down with it.
        std::thread::Builder::new().name("log".into()).spawn(move || {
            for message in inbox {
                if let count @ 1.. = dropped.swap(0, Relaxed) {
                    _ = writeln!(output, "{count} lines were dropped, since nobody read the log");
                }
                match message {
                    Message::Line(line) => _ = output.write_all(&line),
                    Message::Receipt(receipt) => drop(receipt),
                }
            }
        })?;
        Ok(writer)
    }
}

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.messages.try_send(Message::Line(line.into())).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    /// Waits until all is written, but only for a short while.
    fn flush(&mut self) -> io::Result<()> {
        let (receipt, written) = mpsc::channel();
        _ = self.messages.try_send(Message::Receipt(receipt));
        _ = written.recv_timeout(FLUSH_TIMEOUT);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn a_pipe_that_nobody_reads_costs_lines_and_says_how_many() {
        let (reader, pipe) = io::pipe().unwrap();
        let (mut writer, total) = (LogWriter::spawn(pipe).unwrap(), 4 * WAITING_LINES_MAX);
        (0..total).for_each(|_| writer.write_all(b"a line of the log\n").unwrap());
        drop(writer);
        let lines = BufReader::new(reader).lines().map(Result::unwrap);
        let counts: Vec<usize> =
            lines.map(|line| line.split(' ').next().unwrap().parse().unwrap_or(1)).collect();
        assert!(counts.len() < total);
        assert_eq!(counts.iter().sum::<usize>(), total);
    }
}
