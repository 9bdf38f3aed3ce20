//! A session on the control thread.

use std::io::{self, IoSlice, IoSliceMut};
use std::pin::Pin;
use std::task::{Context, Poll};

use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{BUFFER_BYTES, Session};

/// What a peer may send for each byte of content. A record of one byte has 23. Anybody can begin TLS,
/// and records without content would keep the thread that renews leases.
const BYTES_PER_CONTENT_BYTE_MAX: usize = 32;

/// A write returns only what has reached the inner stream, so it needs no flush. No write may
/// follow one that was cancelled.
#[derive(Debug)]
pub struct Stream<S> {
    pub(super) inner: S,
    pub(super) session: Session,
    pub(super) peer_certificates: Vec<CertificateDer<'static>>,
    pub(super) channel_binding: [u8; 32],
    /// What has been read beyond the due of the content that it has brought.
    pub(super) surplus_bytes: usize,
}

impl<S> Stream<S> {
    /// The peer's own comes first. Empty if it has shown none.
    pub fn peer_certificates(&self) -> &[CertificateDer<'static>] {
        &self.peer_certificates
    }

    /// The `tls-exporter` value of RFC 9266, which only the two ends of this session share.
    pub(crate) fn channel_binding(&self) -> &[u8; 32] {
        &self.channel_binding
    }

    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    pub fn into_parts(self) -> (S, Session) {
        (self.inner, self.session)
    }
}

/// A session gives 0 only after the inner stream was pending, which has registered the task.
fn pending_if_zero(count: usize) -> Poll<io::Result<usize>> {
    if count == 0 { Poll::Pending } else { Poll::Ready(Ok(count)) }
}

fn write_to(
    inner: &mut (impl AsyncWrite + Unpin),
    context: &mut Context<'_>,
    bytes: &[u8],
) -> io::Result<usize> {
    match Pin::new(inner).poll_write(context, bytes)? {
        Poll::Pending => Ok(0),
        Poll::Ready(0) => Err(io::ErrorKind::WriteZero.into()),
        Poll::Ready(count) => Ok(count),
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Stream<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if buffer.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        let Self { inner, session, surplus_bytes, .. } = self.get_mut();
        let most = 2 * BUFFER_BYTES + BYTES_PER_CONTENT_BYTE_MAX * buffer.remaining();
        let read = |vacant: &mut [u8]| {
            if *surplus_bytes > most {
                return Err(io::ErrorKind::QuotaExceeded.into());
            }
            let mut vacant = ReadBuf::new(vacant);
            match Pin::new(&mut *inner).poll_read(context, &mut vacant)? {
                Poll::Ready(()) if vacant.filled().is_empty() => {
                    Err(io::ErrorKind::UnexpectedEof.into())
                }
                _ => {
                    *surplus_bytes += vacant.filled().len();
                    Ok(vacant.filled().len())
                }
            }
        };
        match session.receive(&mut [IoSliceMut::new(buffer.initialize_unfilled())], read) {
            // Every protocol above frames its messages, and so notices a stream that was cut.
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            Err(cause) if cause.kind() == io::ErrorKind::QuotaExceeded => Poll::Ready(Err(
                io::Error::other("TLS: received a flood of records without content"),
            )),
            count => pending_if_zero(count?).map_ok(|count| {
                *surplus_bytes = surplus_bytes.saturating_sub(BYTES_PER_CONTENT_BYTE_MAX * count);
                buffer.advance(count);
            }),
        }
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Stream<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if bytes.is_empty() {
            return Poll::Ready(Ok(0));
        }
        let Self { inner, session, .. } = self.get_mut();
        let write = |records: &[u8]| write_to(inner, context, records);
        pending_if_zero(session.send(&[IoSlice::new(bytes)], write)?)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().inner).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { inner, session, .. } = self.get_mut();
        if !session.close(|records| write_to(inner, context, records))? {
            return Poll::Pending;
        }
        Pin::new(inner).poll_shutdown(context)
    }
}
