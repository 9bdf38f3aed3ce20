//! The handshake's numbers, and the framing of its options and their replies.

use tokio::io::{AsyncRead, AsyncReadExt};

use super::{HandshakeError, PAYLOAD_BYTES_MAX};

pub(super) const OPTION_MAGIC: u64 = u64::from_be_bytes(*b"IHAVEOPT");
const REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;

pub(super) const OPT_EXPORT_NAME: u32 = 1;
pub(super) const OPT_ABORT: u32 = 2;
pub(super) const OPT_LIST: u32 = 3;
pub(super) const OPT_STARTTLS: u32 = 5;
pub(super) const OPT_INFO: u32 = 6;
pub(super) const OPT_GO: u32 = 7;
pub(super) const OPT_STRUCTURED_REPLY: u32 = 8;
pub(super) const OPT_LIST_META_CONTEXT: u32 = 9;
pub(super) const OPT_SET_META_CONTEXT: u32 = 10;

pub(super) const REP_ACK: u32 = 1;
pub(super) const REP_SERVER: u32 = 2;
pub(super) const REP_INFO: u32 = 3;
pub(super) const REP_META_CONTEXT: u32 = 4;
pub(super) const REP_ERR_UNSUP: u32 = 1 << 31 | 1;
pub(super) const REP_ERR_POLICY: u32 = 1 << 31 | 2;
pub(super) const REP_ERR_INVALID: u32 = 1 << 31 | 3;
pub(super) const REP_ERR_TLS_REQD: u32 = 1 << 31 | 5;
pub(super) const REP_ERR_UNKNOWN: u32 = 1 << 31 | 6;
pub(super) const REP_ERR_TOO_BIG: u32 = 1 << 31 | 9;

/// The most of an option that is kept. A longer one is skipped and refused.
const OPTION_BYTES_MAX: u32 = 64 << 10;

/// The option's number, and its data unless that was too long to keep. No byte beyond it is read.
pub(super) async fn read_option(
    stream: &mut (impl AsyncRead + Unpin),
) -> Result<(u32, Option<Vec<u8>>), HandshakeError> {
    if stream.read_u64().await? != OPTION_MAGIC {
        return Err(HandshakeError::Garbage("an option without its magic number"));
    }
    let (option, length) = (stream.read_u32().await?, stream.read_u32().await?);
    if length > PAYLOAD_BYTES_MAX {
        return Err(HandshakeError::Garbage("an option over 32 MiB"));
    }
    if length > OPTION_BYTES_MAX {
        tokio::io::copy(&mut stream.take(length.into()), &mut tokio::io::sink()).await?;
        return Ok((option, None));
    }
    let mut data = vec![0; length as usize];
    stream.read_exact(&mut data).await?;
    Ok((option, Some(data)))
}

/// The replies to one option.
pub(super) struct Replies {
    pub option: u32,
    pub bytes: Vec<u8>,
}

impl Replies {
    pub(super) fn to(option: u32) -> Self {
        Self { option, bytes: Vec::new() }
    }

    pub(super) fn push(&mut self, kind: u32, parts: &[&[u8]]) {
        let data = parts.concat();
        self.bytes.extend(REPLY_MAGIC.to_be_bytes());
        self.bytes
            .extend([self.option, kind, data.len() as u32].map(u32::to_be_bytes).as_flattened());
        self.bytes.extend(data);
    }
}
