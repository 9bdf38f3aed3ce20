//! The fixed newstyle handshake.

use std::io;

use tercet_protocol::SECTOR_BYTES;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::PAYLOAD_BYTES_MAX;

const GREETING: &[u8] = b"NBDMAGIC";
const OPTION_MAGIC: u64 = u64::from_be_bytes(*b"IHAVEOPT");
const REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;

const FIXED_NEWSTYLE: u16 = 1;
const NO_ZEROES: u16 = 2;

const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_LIST: u32 = 3;
const OPT_INFO: u32 = 6;
const OPT_GO: u32 = 7;

const REP_ACK: u32 = 1;
const REP_SERVER: u32 = 2;
const REP_INFO: u32 = 3;
const REP_ERR_UNSUP: u32 = 1 << 31 | 1;
const REP_ERR_INVALID: u32 = 1 << 31 | 3;
const REP_ERR_UNKNOWN: u32 = 1 << 31 | 6;
const REP_ERR_TOO_BIG: u32 = 1 << 31 | 9;

const INFO_EXPORT: u16 = 0;
const INFO_NAME: u16 = 1;
const INFO_BLOCK_SIZE: u16 = 3;

/// HAS_FLAGS, SEND_FLUSH, SEND_FUA, SEND_TRIM, SEND_WRITE_ZEROES and CAN_MULTI_CONN. The last
/// holds because all connections to a volume feed one stream.
const TRANSMISSION_FLAGS: u16 = 0x016d;
const PREFERRED_BLOCK_BYTES: u32 = 4096;
/// The most of an option that is kept. A longer one is skipped and refused.
const OPTION_BYTES_MAX: u32 = 64 << 10;

#[derive(Clone, Debug)]
pub struct Export {
    pub name: String,
    /// Or why it takes no client at present.
    pub size_bytes: Result<u64, String>,
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the client sent {0}")]
    Garbage(&'static str),
    #[error("{0}")]
    Refused(String),
}

/// Returns the index of the export that the client chose, or `None` if it gave up. The first export
/// is the default. No byte of the transmission phase is read.
pub async fn negotiate(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    exports: impl Fn() -> Vec<Export>,
) -> Result<Option<usize>, HandshakeError> {
    let offered = FIXED_NEWSTYLE | NO_ZEROES;
    stream
        .write_all(&[GREETING, &OPTION_MAGIC.to_be_bytes(), &offered.to_be_bytes()].concat())
        .await?;
    let client_flags = stream.read_u32().await?;
    if client_flags & !u32::from(offered) != 0 {
        return Err(HandshakeError::Garbage("flags that were not offered"));
    }
    loop {
        let (option, data) = read_option(stream).await?;
        let mut replies = Replies { option, bytes: Vec::new() };
        let mut chosen = None;
        match (option, data) {
            (OPT_EXPORT_NAME, name) => {
                let name = name.ok_or(HandshakeError::Garbage("an export name over 64 KiB"))?;
                let (index, size_bytes) =
                    find(&exports(), &name).map_err(HandshakeError::Refused)?;
                let padding =
                    if client_flags & u32::from(NO_ZEROES) == 0 { &[0; 124][..] } else { &[] };
                replies.bytes =
                    [&size_bytes.to_be_bytes(), &TRANSMISSION_FLAGS.to_be_bytes()[..], padding]
                        .concat();
                chosen = Some(index);
            }
            (OPT_ABORT, _) => {
                replies.push(REP_ACK, &[]);
                // The client need not wait for it.
                _ = stream.write_all(&replies.bytes).await;
                return Ok(None);
            }
            (OPT_LIST, Some(data)) if data.is_empty() => replies.list(&exports()),
            (OPT_LIST, _) => replies.push(REP_ERR_INVALID, &[b"LIST takes no data"]),
            (OPT_INFO | OPT_GO, Some(data)) => {
                chosen = replies.describe(&exports(), &data).filter(|_| option == OPT_GO);
            }
            (OPT_INFO | OPT_GO, None) => {
                replies.push(REP_ERR_TOO_BIG, &[b"the option is over 64 KiB"])
            }
            _ => replies.push(REP_ERR_UNSUP, &[]),
        }
        stream.write_all(&replies.bytes).await?;
        if chosen.is_some() {
            return Ok(chosen);
        }
    }
}

/// The option's number, and its data unless that was too long to keep.
async fn read_option(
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

/// The export's index and size, or why it is not available.
fn find(exports: &[Export], name: &[u8]) -> Result<(usize, u64), String> {
    let index = exports.iter().position(|export| name.is_empty() || export.name.as_bytes() == name);
    let index = index.ok_or_else(|| {
        let shown: String = String::from_utf8_lossy(name).chars().take(128).collect();
        format!("there is no volume named {shown:?}")
    })?;
    Ok((index, exports[index].size_bytes.clone()?))
}

struct Replies {
    option: u32,
    bytes: Vec<u8>,
}

impl Replies {
    fn push(&mut self, kind: u32, parts: &[&[u8]]) {
        let data = parts.concat();
        self.bytes.extend(REPLY_MAGIC.to_be_bytes());
        self.bytes
            .extend([self.option, kind, data.len() as u32].map(u32::to_be_bytes).as_flattened());
        self.bytes.extend(data);
    }

    fn list(&mut self, exports: &[Export]) {
        for Export { name, .. } in exports {
            self.push(REP_SERVER, &[&(name.len() as u32).to_be_bytes(), name.as_bytes()]);
        }
        self.push(REP_ACK, &[]);
    }

    /// Answers INFO or GO. Returns the export, if the answer is yes.
    fn describe(&mut self, exports: &[Export], data: &[u8]) -> Option<usize> {
        let Some((name, wanted)) = parse_info_request(data) else {
            self.push(REP_ERR_INVALID, &[b"the lengths inside the option do not add up"]);
            return None;
        };
        let (index, size_bytes) = find(exports, name)
            .map_err(|reason| self.push(REP_ERR_UNKNOWN, &[reason.as_bytes()]))
            .ok()?;
        let flags = TRANSMISSION_FLAGS.to_be_bytes();
        self.push(REP_INFO, &[&INFO_EXPORT.to_be_bytes(), &size_bytes.to_be_bytes(), &flags]);
        // Limits other than the defaults must be advertised, asked for or not.
        let sizes = [SECTOR_BYTES, PREFERRED_BLOCK_BYTES, PAYLOAD_BYTES_MAX].map(u32::to_be_bytes);
        self.push(REP_INFO, &[&INFO_BLOCK_SIZE.to_be_bytes(), sizes.as_flattened()]);
        if wanted.contains(&INFO_NAME.to_be_bytes()) {
            self.push(REP_INFO, &[&INFO_NAME.to_be_bytes(), exports[index].name.as_bytes()]);
        }
        self.push(REP_ACK, &[]);
        Some(index)
    }
}

/// The export's name, and the kinds of information asked for.
fn parse_info_request(data: &[u8]) -> Option<(&[u8], &[[u8; 2]])> {
    let (name_length, rest) = data.split_first_chunk()?;
    let (name, rest) = rest.split_at_checked(u32::from_be_bytes(*name_length) as usize)?;
    let (count, rest) = rest.split_first_chunk()?;
    (rest.len() == 2 * usize::from(u16::from_be_bytes(*count)))
        .then_some((name, rest.as_chunks().0))
}
