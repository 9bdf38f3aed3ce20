//! The control thread's own reads and writes of a volume that this relay serves.
//!
//! They go to the native front end through a pair of sockets. So they take turns with the clients'
//! requests, wait for room as those do, and cost the core no allocation.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::{fmt, io};

use anyhow::{Context, Result};
use tercet_engine::Command as CoreCommand;
use tercet_fabric::Connection;
use tercet_frontend::{ClientId, View};
use tercet_memory::Arena;
use tercet_native::{Caller, Command, Epochs, Reply, Request, Status};
use tercet_protocol::{Epoch, Header, RequestError, SnapshotQuery};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc, oneshot};

use crate::relay::Term;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OwnIoError {
    Failed(RequestError),
    Invalid,
    Closed,
}

impl fmt::Display for OwnIoError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed(error) => error.fmt(out),
            Self::Invalid => out.write_str("the range is not one that a request may have"),
            Self::Closed => out.write_str("this relay does not serve the volume any more"),
        }
    }
}

impl std::error::Error for OwnIoError {}

struct Answer {
    status: Status,
    epochs: Epochs,
    data: Vec<u8>,
}

struct Call {
    request: Request,
    payload: Vec<u8>,
    answer: oneshot::Sender<Answer>,
}

/// The calls in flight, by id. Each keeps its place until the core answers, even if its caller has gone.
type Waiters<'a> = RefCell<HashMap<u64, (oneshot::Sender<Answer>, SemaphorePermit<'a>)>>;

/// Clones share one connection, which closes with the last of them. Calls leave in the order in which
/// they are first polled. One may be dropped at any time, and may then still take effect.
#[derive(Clone)]
pub(crate) struct OwnIo {
    calls: mpsc::UnboundedSender<Call>,
    /// The epoch in which its first write was answered.
    first_written_in: Rc<Cell<Option<Epoch>>>,
}

impl Term {
    /// The handle is no client: no list has it, and it keeps no command from running.
    pub(crate) async fn open_io(self: &Rc<Self>) -> Result<OwnIo> {
        self.check_serving()?;
        let open = || {
            let (near, far) = UnixStream::pair()?;
            io::Result::Ok((near, far.into_std()?, Arena::for_client()?))
        };
        let (near, far, arena) = open().context("connecting to the volume's core")?;
        let command = CoreCommand::AddNativeClient {
            relay: self.key,
            client: ClientId(self.runtime.next_number() as u64),
            caller: Caller { client: Default::default(), attempt: 0 },
            view: View::Own,
            connection: Connection::over_stream(far.into()),
            arena,
        };
        self.runtime.send(self.core(), command).await;
        let (calls, inbox) = mpsc::unbounded_channel();
        self.spawn(async move {
            let places = Semaphore::new(OwnIo::DEPTH);
            let ((input, output), waiters) = (near.into_split(), RefCell::default());
            // Either's end drops the waiters, which tells their callers.
            tokio::select! {
                _ = send_calls(inbox, output, &places, &waiters) => {}
                _ = receive_answers(input, &waiters) => {}
            }
            Ok(())
        });
        Ok(OwnIo { calls, first_written_in: Rc::default() })
    }
}

impl OwnIo {
    /// The most requests in flight, which leaves the clients most of the volume's buffers. Further
    /// calls wait, in order.
    pub(crate) const DEPTH: usize = 8;

    pub(crate) async fn query(
        &self,
        query: SnapshotQuery,
        offset: u64,
        length: u32,
    ) -> Result<Vec<u8>, OwnIoError> {
        Ok(self.call(Command::Query(query), offset, length, &[]).await?.data)
    }

    /// Maps at most a region of a receiving volume's live image, as [`tercet_protocol::Request::Map`].
    pub(crate) async fn map(&self, offset: u64, length: u32) -> Result<Vec<u8>, OwnIoError> {
        Ok(self.call(Command::Map, offset, length, &[]).await?.data)
    }

    /// Writes at most a chunk to a receiving volume.
    pub(crate) async fn write(&self, offset: u64, data: &[u8]) -> Result<(), OwnIoError> {
        let length = data.len().try_into().map_err(|_| OwnIoError::Invalid)?;
        self.change(Command::Write { fua: false }, offset, length, data).await
    }

    /// Zeroes at most a region of a receiving volume, and frees the space.
    pub(crate) async fn zero(&self, offset: u64, length: u32) -> Result<(), OwnIoError> {
        self.change(Command::Zero { punch: true, fua: false }, offset, length, &[]).await
    }

    /// Makes the answered writes durable. Once any write of this handle may have been lost, every
    /// flush fails with [`RequestError::Lost`].
    pub(crate) async fn flush(&self) -> Result<(), OwnIoError> {
        let Epochs { last_loss, .. } = self.call(Command::Flush, 0, 0, &[]).await?.epochs;
        let has_lost = self.first_written_in.get().is_some_and(|epoch| epoch < last_loss);
        if has_lost { Err(OwnIoError::Failed(RequestError::Lost)) } else { Ok(()) }
    }

    async fn change(
        &self,
        command: Command,
        offset: u64,
        length: u32,
        data: &[u8],
    ) -> Result<(), OwnIoError> {
        let Epochs { current, .. } = self.call(command, offset, length, data).await?.epochs;
        self.first_written_in.update(|first| Some(first.unwrap_or(current).min(current)));
        Ok(())
    }

    async fn call(
        &self,
        command: Command,
        offset: u64,
        length: u32,
        payload: &[u8],
    ) -> Result<Answer, OwnIoError> {
        // The core would end the connection at a payload that no buffer can hold.
        if length > command.length_max() {
            return Err(OwnIoError::Invalid);
        }
        let (answer, answered) = oneshot::channel();
        _ = self.calls.send(Call {
            request: Request { id: 0, command, offset, length, is_continuation: false },
            payload: payload.into(),
            answer,
        });
        let answer = answered.await.map_err(|_| OwnIoError::Closed)?;
        Err(OwnIoError::Failed(match answer.status {
            Status::Ok => return Ok(answer),
            Status::Invalid | Status::Damaged => return Err(OwnIoError::Invalid),
            Status::NoQuorum => RequestError::NoQuorum,
            Status::Lost => RequestError::Lost,
            Status::BadBlock => RequestError::BadBlock,
            Status::NoSpace => RequestError::NoSpace,
            Status::ReadOnly => RequestError::ReadOnly,
            Status::NoSnapshot => RequestError::NoSnapshot,
            Status::NotWhole => RequestError::NotWhole,
            Status::Reserved => RequestError::Reserved,
        }))
    }
}

/// Frames each call as the fabric does on a stream: the payload's length, the header, the payload.
async fn send_calls<'a>(
    mut inbox: mpsc::UnboundedReceiver<Call>,
    mut output: OwnedWriteHalf,
    places: &'a Semaphore,
    waiters: &Waiters<'a>,
) -> io::Result<()> {
    let mut id = 0;
    while let Some(Call { request, payload, answer }) = inbox.recv().await {
        let place = places.acquire().await.expect("nothing closes it");
        id += 1;
        waiters.borrow_mut().insert(id, (answer, place));
        let (length, header) = (payload.len() as u32, Request { id, ..request }.encode(&payload));
        output.write_all(&[&length.to_le_bytes()[..], &header].concat()).await?;
        output.write_all(&payload).await?;
    }
    Ok(())
}

async fn receive_answers(input: OwnedReadHalf, waiters: &Waiters<'_>) -> io::Result<()> {
    let mut input = BufReader::new(input);
    loop {
        let mut data = vec![0; input.read_u32_le().await? as usize];
        let mut header: Header = [0; _];
        input.read_exact(&mut header).await?;
        input.read_exact(&mut data).await?;
        if let Some(Reply::Answer { id, status, epochs }) = Reply::decode(&header)
            && let Some((answer, _place)) = waiters.borrow_mut().remove(&id)
        {
            _ = answer.send(Answer { status, epochs, data });
        }
    }
}
