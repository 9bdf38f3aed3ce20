//! A connection between the relays of two clusters, after the fabric's handshake.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tercet_fabric::{Address, ByteStream, Encryption, Secrets, dial};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, ReadHalf, WriteHalf};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::frame::{self, HEADER_BYTES, Header, Hello, Message, VERSION};
use crate::config::MirrorAddress;
use crate::support::off_thread;
use crate::support::refusal::{ErrorCode, Refusal, refusal};

const HEARTBEAT_EVERY: Duration = Duration::from_secs(1);
/// A peer that sends no byte for this long is gone.
const SILENCE_MAX: Duration = Duration::from_secs(10);
/// How long a side that has finished waits for the other to close.
const CLOSING_TIME: Duration = Duration::from_secs(2);
/// A longer frame is decoded on another thread, so that it delays no lease.
const INLINE_BYTES_MAX: usize = 4096;
const REASON_CHARS_MAX: usize = 1000;

pub(super) struct Link {
    reader: Mutex<BufReader<ReadHalf<Box<dyn ByteStream>>>>,
    writer: Mutex<WriteHalf<Box<dyn ByteStream>>>,
    /// The bytes that have gone either way.
    bytes: Cell<u64>,
    /// Counts them for a volume's status too.
    meter: Cell<Option<Rc<Cell<u64>>>>,
}

fn broken(cause: impl std::fmt::Display) -> anyhow::Error {
    refusal!(MirrorUnreachable, "the link has broken: {cause}")
}

/// The error for a message that is not the one that is due.
pub(super) fn unexpected() -> anyhow::Error {
    anyhow!("the peer has sent a message out of turn")
}

impl Link {
    pub(super) fn new(stream: Box<dyn ByteStream>) -> Self {
        let (reader, writer) = tokio::io::split(stream);
        Self {
            reader: BufReader::new(reader).into(),
            writer: writer.into(),
            bytes: Cell::new(0),
            meter: Cell::new(None),
        }
    }

    pub(super) async fn dial(
        address: &MirrorAddress,
        secrets: &Secrets,
        encryption: Encryption,
    ) -> Result<Self> {
        let hello = serde_json::to_vec(&Hello { mirror: VERSION })?;
        let offer = dial(&Address::Tcp(address.0.clone()), secrets, encryption, &hello).await;
        let offer = offer.map_err(|cause| {
            let cause = cause.to_string().replace("--secret-file", "--mirror-secret-file");
            ErrorCode::MirrorUnreachable.with(cause)
        })?;
        Ok(Self::new(offer.into_tcp_stream().expect("it has dialled TCP")))
    }

    /// Adds the bytes so far to the meter, and all that follow.
    pub(super) fn count_in(&self, meter: &Rc<Cell<u64>>) {
        meter.update(|sum| sum + self.bytes.get());
        self.meter.set(Some(meter.clone()));
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes.get()
    }

    fn count(&self, bytes: usize) {
        self.bytes.update(|sum| sum + bytes as u64);
        let meter = self.meter.take();
        meter.iter().for_each(|meter| meter.update(|sum| sum + bytes as u64));
        self.meter.set(meter);
    }

    /// Sends heartbeats while the work lasts. One may be left half sent, so nothing can follow.
    pub(super) async fn during<T>(&self, work: impl Future<Output = T>) -> T {
        let beat = async {
            sleep(HEARTBEAT_EVERY).await;
            while self.send_frame(&frame::heartbeat()).await.is_ok() {
                sleep(HEARTBEAT_EVERY).await;
            }
            // The work notices by itself, at a point where it can stop.
            std::future::pending().await
        };
        tokio::select! {
            result = work => result,
            never = beat => never,
        }
    }

    pub(super) async fn send_frame(&self, frame: &[u8]) -> Result<()> {
        self.writer.lock().await.write_all(frame).await.map_err(broken)?;
        self.count(frame.len());
        Ok(())
    }

    /// For any message but a batch.
    pub(super) async fn send(&self, message: &Message) -> Result<()> {
        let sent = timeout(SILENCE_MAX, self.send_frame(&frame::encode(message))).await;
        sent.map_err(|_| broken("the peer takes nothing"))?
    }

    async fn read(&self, mut buffer: &mut [u8]) -> Result<()> {
        let mut reader = self.reader.lock().await;
        while !buffer.is_empty() {
            let read = timeout(SILENCE_MAX, reader.read(buffer)).await;
            let read =
                read.map_err(|_| broken(format!("the peer is silent for {SILENCE_MAX:?}")))?;
            match read.map_err(broken)? {
                0 => return Err(broken("the peer has closed it")),
                length => {
                    self.count(length);
                    buffer = &mut buffer[length..];
                }
            }
        }
        Ok(())
    }

    /// The peer's refusal is an error, with its code.
    pub(super) async fn receive(&self) -> Result<Message> {
        loop {
            let mut header = [0; HEADER_BYTES];
            self.read(&mut header).await?;
            let header = Header::parse(header)?;
            let mut stored = vec![0; header.stored_bytes];
            self.read(&mut stored).await?;
            let message = match header.plain_bytes {
                ..=INLINE_BYTES_MAX => frame::decode(&header, stored),
                _ => off_thread(move || frame::decode(&header, stored)).await,
            };
            match message? {
                Some(Message::Refused(Refusal { code, message })) => {
                    let reason = message.chars().filter(|it| !it.is_control());
                    let reason: String = reason.take(REASON_CHARS_MAX).collect();
                    return Err(code.with(reason)).context("the far relay says");
                }
                Some(message) => return Ok(message),
                None => {}
            }
        }
    }

    /// Closing with unread input resets a connection, and the peer could lose the last message.
    pub(super) async fn close(&self) {
        let mut reader = self.reader.lock().await;
        _ = timeout(CLOSING_TIME, tokio::io::copy(&mut *reader, &mut tokio::io::sink())).await;
    }
}
