//! Turns an authenticated Unix socket into shared rings: the acceptor makes them and passes them.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, recvmsg, sendmsg,
};
use tercet_memory::{SharedMap, collapse};
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::UnixStream;

use super::rings::{MAP_BYTES, Rings};
use crate::disconnect::DisconnectSignal;
use crate::error::During;
use crate::{EndpointContext, Error};

/// Room for the two descriptors: the memory and the doorbell.
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(2));

#[derive(Debug)]
pub(crate) struct Connection {
    pub(super) rings: Rings,
    pub(super) doorbell: OwnedFd,
    pub(super) disconnect_signal: Arc<DisconnectSignal>,
    pub(super) liveness_socket: LivenessSocket,
}

/// The handshake's socket. It carries nothing more; its end is the end of the connection.
#[derive(Debug)]
pub(super) struct LivenessSocket(OwnedFd);

impl Drop for LivenessSocket {
    fn drop(&mut self) {
        _ = rustix::net::shutdown(&self.0, Shutdown::Both);
    }
}

impl Connection {
    fn new(
        rings: Rings,
        doorbell: OwnedFd,
        mut stream: UnixStream,
        endpoint_context: &EndpointContext,
    ) -> Result<Self, Error> {
        let liveness_socket =
            LivenessSocket(stream.as_fd().try_clone_to_owned().during("keeping a socket")?);
        let disconnect_signal = DisconnectSignal::new(endpoint_context.poller.waker());
        let announcer = disconnect_signal.clone();
        tokio::spawn(async move {
            _ = stream.read_u8().await;
            announcer.announce(None);
        });
        Ok(Self { rings, doorbell, disconnect_signal, liveness_socket })
    }
}

/// The acceptor's resources, made before it says yes so that a failure can be a clear no.
#[derive(Debug)]
pub(crate) struct Invitation {
    memory: OwnedFd,
    map: SharedMap,
    doorbells: [OwnedFd; 2],
}

impl Invitation {
    pub(crate) fn new() -> Result<Self, Error> {
        // The default huge page may be 1 GiB, and mapping the file would grow it to that.
        let memory = sealed_memory(MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB)
            .or_else(|_| sealed_memory(MemfdFlags::empty()))
            .during("creating shared memory")?;
        let map = SharedMap::new(&memory, MAP_BYTES).during("mapping shared memory")?;
        collapse(map.part(0, MAP_BYTES));
        let (near, far) = std::os::unix::net::UnixStream::pair().during("creating a doorbell")?;
        Ok(Self { memory, map, doorbells: [near.into(), far.into()] })
    }

    pub(crate) async fn send(
        self,
        stream: UnixStream,
        endpoint_context: &EndpointContext,
    ) -> Result<Connection, Error> {
        let Self { memory, map, doorbells: [near, far] } = self;
        let pass = || {
            let descriptors = [memory.as_fd(), far.as_fd()];
            let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
            let mut control = SendAncillaryBuffer::new(&mut space);
            assert!(control.push(SendAncillaryMessage::ScmRights(&descriptors)));
            Ok(sendmsg(&stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?)
        };
        stream.async_io(Interest::WRITABLE, pass).await.during("passing shared memory")?;
        Connection::new(Rings::new(map, true), near, stream, endpoint_context)
    }
}

fn sealed_memory(kind: MemfdFlags) -> rustix::io::Result<OwnedFd> {
    let memory =
        fs::memfd_create("tercet-shm", kind | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::io::retry_on_intr(|| {
        fs::fallocate(&memory, FallocateFlags::empty(), 0, MAP_BYTES as u64)
    })?;
    fs::fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(memory)
}

pub(crate) async fn join(
    stream: UnixStream,
    endpoint_context: &EndpointContext,
) -> Result<Connection, Error> {
    let take = || {
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&stream, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let descriptors = control.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
            _ => None,
        });
        Ok(descriptors.flatten().collect::<Vec<_>>())
    };
    let passed = stream.async_io(Interest::READABLE, take).await.during("taking shared memory")?;
    let [memory, doorbell] =
        <[OwnedFd; 2]>::try_from(passed).map_err(|_| Error::Malformed("no shared memory"))?;
    // Memory that could shrink would let the peer kill this process with SIGBUS.
    let is_sound = fs::fcntl_get_seals(&memory)
        .is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
        && fs::fstat(&memory).is_ok_and(|status| status.st_size == MAP_BYTES as i64);
    if !is_sound {
        return Err(Error::Malformed("shared memory that is unsealed or of the wrong size"));
    }
    let map = SharedMap::new(&memory, MAP_BYTES).during("mapping shared memory")?;
    Connection::new(Rings::new(map, false), doorbell, stream, endpoint_context)
}
