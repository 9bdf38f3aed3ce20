//! The part of the handshake that is always in the clear: the greeting, and STARTTLS.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::HandshakeError;
use super::options::{
    OPT_ABORT, OPT_EXPORT_NAME, OPT_STARTTLS, OPTION_MAGIC, REP_ACK, REP_ERR_INVALID,
    REP_ERR_TLS_REQD, Replies, read_option,
};

const GREETING: &[u8] = b"NBDMAGIC";
const FIXED_NEWSTYLE: u16 = 1;
const NO_ZEROES: u16 = 2;

/// All that a handshake keeps from before TLS. No option is answered then, so none can last.
#[derive(Clone, Copy, Debug)]
pub struct Greeted {
    pub(super) omits_zeroes: bool,
    pub(super) has_tls: bool,
}

/// Opens a handshake without TLS.
pub async fn greet(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> Result<Greeted, HandshakeError> {
    let client_flags = exchange_flags(stream).await?;
    Ok(Greeted { omits_zeroes: client_flags & NO_ZEROES != 0, has_tls: false })
}

/// Opens a handshake in the specification's FORCEDTLS mode. It returns once STARTTLS is acknowledged,
/// having read no byte beyond that option, and the caller then starts TLS. `None` if the client gave
/// up before it had asked for anything.
pub async fn greet_requiring_tls(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> Result<Option<Greeted>, HandshakeError> {
    let client_flags = exchange_flags(stream).await?;
    let without_tls =
        || HandshakeError::Refused("it has not started TLS, which is required".into());
    // Such a client can be sent no reply to an option.
    if client_flags & FIXED_NEWSTYLE == 0 {
        return Err(without_tls());
    }
    let mut has_been_refused = false;
    loop {
        let (option, data) = match read_option(stream).await {
            Err(HandshakeError::Io(_)) if has_been_refused => return Err(without_tls()),
            read => read?,
        };
        let mut replies = Replies::to(option);
        match option {
            OPT_STARTTLS if data.is_some_and(|data| data.is_empty()) => {
                replies.push(REP_ACK, &[]);
                stream.write_all(&replies.bytes).await?;
                let omits_zeroes = client_flags & NO_ZEROES != 0;
                return Ok(Some(Greeted { omits_zeroes, has_tls: true }));
            }
            OPT_STARTTLS => replies.push(REP_ERR_INVALID, &[b"STARTTLS takes no data"]),
            // This option has no reply for an error.
            OPT_EXPORT_NAME => return Err(without_tls()),
            OPT_ABORT => {
                replies.push(REP_ACK, &[]);
                // The client need not wait for it.
                _ = stream.write_all(&replies.bytes).await;
                return if has_been_refused { Err(without_tls()) } else { Ok(None) };
            }
            _ => replies.push(REP_ERR_TLS_REQD, &[b"this listener requires TLS"]),
        }
        has_been_refused = true;
        stream.write_all(&replies.bytes).await?;
    }
}

/// Returns the client's flags.
async fn exchange_flags(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> Result<u16, HandshakeError> {
    let offered = FIXED_NEWSTYLE | NO_ZEROES;
    stream
        .write_all(&[GREETING, &OPTION_MAGIC.to_be_bytes(), &offered.to_be_bytes()].concat())
        .await?;
    let client_flags = u16::try_from(stream.read_u32().await?).ok();
    client_flags
        .filter(|flags| flags & !offered == 0)
        .ok_or(HandshakeError::Garbage("flags that were not offered"))
}
