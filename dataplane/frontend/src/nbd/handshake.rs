//! The fixed newstyle handshake.

use std::io;

use tercet_protocol::SECTOR_BYTES;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::exports::Named;
use super::{Context, Dialect, Export, PAYLOAD_BYTES_MAX};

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
const OPT_STRUCTURED_REPLY: u32 = 8;
const OPT_LIST_META_CONTEXT: u32 = 9;
const OPT_SET_META_CONTEXT: u32 = 10;

const REP_ACK: u32 = 1;
const REP_SERVER: u32 = 2;
const REP_INFO: u32 = 3;
const REP_META_CONTEXT: u32 = 4;
const REP_ERR_UNSUP: u32 = 1 << 31 | 1;
const REP_ERR_INVALID: u32 = 1 << 31 | 3;
const REP_ERR_UNKNOWN: u32 = 1 << 31 | 6;
const REP_ERR_TOO_BIG: u32 = 1 << 31 | 9;

const INFO_EXPORT: u16 = 0;
const INFO_NAME: u16 = 1;
const INFO_BLOCK_SIZE: u16 = 3;

/// The most that one connection selects. Each costs a request to a replica in every `BLOCK_STATUS`.
const CONTEXTS_MAX: usize = 16;

const BAD_LENGTHS: &[u8] = b"the lengths inside the option do not add up";

/// HAS_FLAGS, SEND_FLUSH, SEND_FUA, SEND_TRIM, SEND_WRITE_ZEROES and CAN_MULTI_CONN. The last
/// holds because all connections to a volume feed one stream.
const TRANSMISSION_FLAGS: u16 = 0x016d;
/// HAS_FLAGS, READ_ONLY, SEND_FLUSH and CAN_MULTI_CONN.
const READ_ONLY_FLAGS: u16 = 0x0107;
/// Without CAN_MULTI_CONN, since the next connection to a receiving volume may get a later snapshot.
const SHOWN_SNAPSHOT_FLAGS: u16 = 0x0007;
const PREFERRED_BLOCK_BYTES: u32 = 4096;
/// The most of an option that is kept. A longer one is skipped and refused.
const OPTION_BYTES_MAX: u32 = 64 << 10;

/// What a handshake came to.
#[derive(Debug)]
pub struct Choice {
    /// The volume's own name, also if the client asked for the default. It may be gone by now.
    pub volume: String,
    pub dialect: Dialect,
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

/// Returns `None` if the client gave up. `exports` may change from one option to the next.
/// No byte of the transmission phase is read.
pub async fn negotiate(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    exports: impl Fn() -> Vec<Export>,
) -> Result<Option<Choice>, HandshakeError> {
    let offered = FIXED_NEWSTYLE | NO_ZEROES;
    stream
        .write_all(&[GREETING, &OPTION_MAGIC.to_be_bytes(), &offered.to_be_bytes()].concat())
        .await?;
    let client_flags = stream.read_u32().await?;
    if client_flags & !u32::from(offered) != 0 {
        return Err(HandshakeError::Garbage("flags that were not offered"));
    }
    let mut terms = Terms::default();
    loop {
        let (option, data) = read_option(stream).await?;
        if option == OPT_SET_META_CONTEXT {
            // Even one that fails replaces the selection.
            terms.selected = None;
        }
        let promised = terms.described.take();
        let mut replies = Replies { option, bytes: Vec::new() };
        let mut chosen = None;
        match (option, data) {
            (OPT_EXPORT_NAME, name) => {
                let name = name.ok_or(HandshakeError::Garbage("an export name over 64 KiB"))?;
                let offer = terms.choose(&exports(), &name).map_err(HandshakeError::Refused)?;
                let padding =
                    if client_flags & u32::from(NO_ZEROES) == 0 { &[0; 124][..] } else { &[] };
                replies.bytes = [&offer.size_and_flags(), padding].concat();
                chosen = Some(offer.choice);
            }
            (OPT_ABORT, _) => {
                replies.push(REP_ACK, &[]);
                // The client need not wait for it.
                _ = stream.write_all(&replies.bytes).await;
                return Ok(None);
            }
            (OPT_LIST, Some(data)) if data.is_empty() => replies.list(&exports()),
            (OPT_LIST, _) => replies.push(REP_ERR_INVALID, &[b"LIST takes no data"]),
            (OPT_INFO, Some(data)) => {
                let answer = replies.describe(&terms, &exports(), &data, None);
                terms.described = answer.map(|offer| (data, offer));
            }
            (OPT_GO, Some(data)) => {
                let promised = promised.filter(|(asked, _)| *asked == data).map(|(_, offer)| offer);
                chosen =
                    replies.describe(&terms, &exports(), &data, promised).map(|offer| offer.choice);
            }
            (OPT_STRUCTURED_REPLY, Some(data)) if data.is_empty() => {
                terms.is_structured = true;
                replies.push(REP_ACK, &[]);
            }
            (OPT_STRUCTURED_REPLY, _) => {
                replies.push(REP_ERR_INVALID, &[b"STRUCTURED_REPLY takes no data"]);
            }
            (OPT_SET_META_CONTEXT, _) if !terms.is_structured => {
                replies.push(REP_ERR_INVALID, &[b"ask for structured replies first"]);
            }
            (OPT_SET_META_CONTEXT, Some(data)) => {
                terms.selected = replies.match_contexts(&exports(), &data);
            }
            (OPT_LIST_META_CONTEXT, Some(data)) => _ = replies.match_contexts(&exports(), &data),
            (OPT_INFO | OPT_GO | OPT_LIST_META_CONTEXT | OPT_SET_META_CONTEXT, None) => {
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

/// An export that a client may have.
struct Offer {
    choice: Choice,
    name: String,
    size_bytes: u64,
    flags: u16,
}

impl Offer {
    fn size_and_flags(&self) -> Vec<u8> {
        [&self.size_bytes.to_be_bytes()[..], &self.flags.to_be_bytes()].concat()
    }
}

/// The contexts that a client has selected.
struct Selection {
    /// As the client wrote it.
    export: Vec<u8>,
    contexts: Vec<Context>,
}

/// What the options so far have settled.
#[derive(Default)]
struct Terms {
    is_structured: bool,
    selected: Option<Selection>,
    /// The last option's data and its answer, if it was INFO. A GO with the same data must get the
    /// same answer, even if the volume has grown or shows another snapshot since.
    described: Option<(Vec<u8>, Offer)>,
}

impl Terms {
    /// The error is why the export is not available.
    fn choose(&self, exports: &[Export], name: &[u8]) -> Result<Offer, String> {
        let export = Named::find(exports, name)?;
        let (view, size_bytes) = export.open()?;
        let selected = self.selected.as_ref().filter(|selected| selected.export == name);
        let contexts = selected.map(|selected| selected.contexts.clone()).unwrap_or_default();
        if !contexts.iter().all(|context| context.applies_to(view)) {
            return Err("the export has gone back to an older snapshot during the handshake".into());
        }
        let (volume, name) = (export.volume.name.clone(), export.name());
        let flags = match view.is_read_only() {
            false => TRANSMISSION_FLAGS,
            true if name == volume => SHOWN_SNAPSHOT_FLAGS,
            true => READ_ONLY_FLAGS,
        };
        let dialect = Dialect { is_structured: self.is_structured, contexts, view };
        Ok(Offer { choice: Choice { volume, dialect }, name, size_bytes, flags })
    }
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
        for name in exports.iter().flat_map(Export::names) {
            self.push(REP_SERVER, &[&(name.len() as u32).to_be_bytes(), name.as_bytes()]);
        }
        self.push(REP_ACK, &[]);
    }

    /// Answers INFO or GO. Returns what it has offered, if the answer is yes.
    fn describe(
        &mut self,
        terms: &Terms,
        exports: &[Export],
        data: &[u8],
        promised: Option<Offer>,
    ) -> Option<Offer> {
        let Some((name, wanted)) = parse_info_request(data) else {
            self.push(REP_ERR_INVALID, &[BAD_LENGTHS]);
            return None;
        };
        let offer = terms
            .choose(exports, name)
            .map_err(|reason| self.push(REP_ERR_UNKNOWN, &[reason.as_bytes()]))
            .ok()?;
        let offer = match promised {
            Some(promised) => {
                Offer { size_bytes: promised.size_bytes.min(offer.size_bytes), ..promised }
            }
            None => offer,
        };
        self.push(REP_INFO, &[&INFO_EXPORT.to_be_bytes(), &offer.size_and_flags()]);
        // Limits other than the defaults must be advertised, asked for or not.
        let sizes = [SECTOR_BYTES, PREFERRED_BLOCK_BYTES, PAYLOAD_BYTES_MAX].map(u32::to_be_bytes);
        self.push(REP_INFO, &[&INFO_BLOCK_SIZE.to_be_bytes(), sizes.as_flattened()]);
        if wanted.contains(&INFO_NAME.to_be_bytes()) {
            self.push(REP_INFO, &[&INFO_NAME.to_be_bytes(), offer.name.as_bytes()]);
        }
        self.push(REP_ACK, &[]);
        Some(offer)
    }

    /// Answers LIST_META_CONTEXT or SET_META_CONTEXT. Returns what matched, unless that is an error.
    fn match_contexts(&mut self, exports: &[Export], data: &[u8]) -> Option<Selection> {
        let Some((name, queries)) = parse_context_request(data) else {
            self.push(REP_ERR_INVALID, &[BAD_LENGTHS]);
            return None;
        };
        // Whether it takes clients is left to GO, since clients show only that option's reason.
        let export = Named::find(exports, name)
            .map_err(|reason| self.push(REP_ERR_UNKNOWN, &[reason.as_bytes()]))
            .ok()?;
        let is_listing = self.option == OPT_LIST_META_CONTEXT;
        let (names, contexts): (Vec<_>, Vec<_>) =
            export.contexts(&queries, is_listing).into_iter().unzip();
        if !is_listing && contexts.len() > CONTEXTS_MAX {
            let reason = format!("a connection selects at most {CONTEXTS_MAX} contexts");
            self.push(REP_ERR_TOO_BIG, &[reason.as_bytes()]);
            return None;
        }
        for (name, id) in names.iter().zip(1_u32..) {
            let id = if is_listing { 0 } else { id };
            self.push(REP_META_CONTEXT, &[&id.to_be_bytes(), name.as_bytes()]);
        }
        self.push(REP_ACK, &[]);
        Some(Selection { export: name.into(), contexts })
    }
}

/// A string that follows its length, and the rest.
fn split_string(data: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = data.split_first_chunk()?;
    rest.split_at_checked(u32::from_be_bytes(*length) as usize)
}

/// The export's name, and the queries.
fn parse_context_request(data: &[u8]) -> Option<(&[u8], Vec<&[u8]>)> {
    let (name, rest) = split_string(data)?;
    let (count, mut rest) = rest.split_first_chunk()?;
    let mut queries = Vec::new();
    while !rest.is_empty() {
        let query;
        (query, rest) = split_string(rest)?;
        queries.push(query);
    }
    (queries.len() == u32::from_be_bytes(*count) as usize).then_some((name, queries))
}

/// The export's name, and the kinds of information asked for.
fn parse_info_request(data: &[u8]) -> Option<(&[u8], &[[u8; 2]])> {
    let (name, rest) = split_string(data)?;
    let (count, rest) = rest.split_first_chunk()?;
    (rest.len() == 2 * usize::from(u16::from_be_bytes(*count)))
        .then_some((name, rest.as_chunks().0))
}
