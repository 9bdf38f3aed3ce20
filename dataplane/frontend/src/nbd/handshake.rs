//! The options of the fixed newstyle handshake, up to the choice of an export.

use std::io;

use tercet_protocol::SECTOR_BYTES;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::exports::Named;
use super::options::*;
use super::{Context, Dialect, Export, Exports, Greeted, PAYLOAD_BYTES_MAX};
use crate::View;

const INFO_EXPORT: u16 = 0;
const INFO_NAME: u16 = 1;
const INFO_BLOCK_SIZE: u16 = 3;

/// The most that one connection selects. Each costs a request to a replica in every `BLOCK_STATUS`.
const CONTEXTS_MAX: usize = 16;

const BAD_LENGTHS: &[u8] = b"the lengths inside the option do not add up";

/// HAS_FLAGS, SEND_FLUSH, SEND_FUA, SEND_TRIM and SEND_WRITE_ZEROES.
const WRITABLE_FLAGS: u16 = 0x006d;
/// HAS_FLAGS, READ_ONLY and SEND_FLUSH.
const READ_ONLY_FLAGS: u16 = 0x0007;
/// All connections to a volume feed one stream, so a flush on one covers the others.
const CAN_MULTI_CONN: u16 = 0x0100;
const PREFERRED_BLOCK_BYTES: u32 = 4096;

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

/// Returns the choice and what `exports` has reserved for it, or `None` if the client gave up. The
/// exports may change from one option to the next. No byte of the transmission phase is read.
pub async fn negotiate<E: Exports>(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    greeted: Greeted,
    exports: &E,
) -> Result<Option<(Choice, E::Reservation)>, HandshakeError> {
    let mut terms = Terms::default();
    loop {
        let (option, data) = read_option(stream).await?;
        if option == OPT_SET_META_CONTEXT {
            // Even one that fails replaces the selection.
            terms.selected = None;
        }
        let promised = terms.described.take();
        let mut replies = Replies::to(option);
        let mut chosen = None;
        match (option, data) {
            (OPT_EXPORT_NAME, name) => {
                let name = name.ok_or(HandshakeError::Garbage("an export name over 64 KiB"))?;
                let offer = terms.choose(exports, &name).map_err(HandshakeError::Refused)?;
                // This option has no reply for an error, and `exports` knows why it has refused.
                let Ok(reservation) = exports.admit(&offer.choice).await else { return Ok(None) };
                let padding = if greeted.omits_zeroes { &[][..] } else { &[0; 124] };
                replies.bytes = [&offer.size_and_flags(), padding].concat();
                chosen = Some((offer.choice, reservation));
            }
            (OPT_ABORT, _) => {
                replies.push(REP_ACK, &[]);
                // The client need not wait for it.
                _ = stream.write_all(&replies.bytes).await;
                return Ok(None);
            }
            (OPT_STARTTLS, _) if greeted.has_tls => {
                replies.push(REP_ERR_INVALID, &[b"TLS has been started already"]);
            }
            (OPT_STARTTLS, _) => replies.push(REP_ERR_UNSUP, &[b"this listener has no TLS"]),
            (OPT_LIST, Some(data)) if data.is_empty() => replies.list(&exports.list()),
            (OPT_LIST, _) => replies.push(REP_ERR_INVALID, &[b"LIST takes no data"]),
            (OPT_INFO, Some(data)) => {
                if let Some(offer) = replies.find_offer(&terms, exports, &data, None) {
                    replies.describe(&offer, &data);
                    terms.described = Some((data, offer));
                }
            }
            (OPT_GO, Some(data)) => {
                let promised = promised.filter(|(asked, _)| *asked == data).map(|(_, offer)| offer);
                if let Some(offer) = replies.find_offer(&terms, exports, &data, promised) {
                    match exports.admit(&offer.choice).await {
                        Ok(reservation) => {
                            replies.describe(&offer, &data);
                            chosen = Some((offer.choice, reservation));
                        }
                        Err(reason) => replies.push(REP_ERR_POLICY, &[reason.as_bytes()]),
                    }
                }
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
                terms.selected = replies.match_contexts(exports, &data);
            }
            (OPT_LIST_META_CONTEXT, Some(data)) => _ = replies.match_contexts(exports, &data),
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
    fn choose(&self, exports: &impl Exports, name: &[u8]) -> Result<Offer, String> {
        let export = Named::find(exports, name)?;
        let (view, size_bytes) = export.open()?;
        let selected = self.selected.as_ref().filter(|selected| selected.export == name);
        let contexts = selected.map(|selected| selected.contexts.clone()).unwrap_or_default();
        if !contexts.iter().all(|context| context.applies_to(view)) {
            return Err("the export has gone back to an older snapshot during the handshake".into());
        }
        let (volume, name) = (export.volume.name.clone(), export.name());
        let takes_more_connections = match view {
            View::Live => !export.volume.has_one_writer,
            // The next connection to a receiving volume may get a later snapshot.
            View::Snapshot { .. } => name != volume,
            _ => true,
        };
        let flags = if view.is_read_only() { READ_ONLY_FLAGS } else { WRITABLE_FLAGS };
        let flags = if takes_more_connections { flags | CAN_MULTI_CONN } else { flags };
        let dialect = Dialect { is_structured: self.is_structured, contexts, view };
        Ok(Offer { choice: Choice { volume, dialect }, name, size_bytes, flags })
    }
}

impl Replies {
    fn list(&mut self, exports: &[Export]) {
        for name in exports.iter().flat_map(Export::names) {
            self.push(REP_SERVER, &[&(name.len() as u32).to_be_bytes(), name.as_bytes()]);
        }
        self.push(REP_ACK, &[]);
    }

    /// What INFO or GO asks for. If there is nothing to offer, it answers with the cause.
    fn find_offer(
        &mut self,
        terms: &Terms,
        exports: &impl Exports,
        data: &[u8],
        promised: Option<Offer>,
    ) -> Option<Offer> {
        let Some((name, _)) = parse_info_request(data) else {
            self.push(REP_ERR_INVALID, &[BAD_LENGTHS]);
            return None;
        };
        let offer = terms
            .choose(exports, name)
            .map_err(|reason| self.push(REP_ERR_UNKNOWN, &[reason.as_bytes()]))
            .ok()?;
        Some(match promised {
            Some(promised) => {
                Offer { size_bytes: promised.size_bytes.min(offer.size_bytes), ..promised }
            }
            None => offer,
        })
    }

    /// Says yes to the INFO or GO that has this data.
    fn describe(&mut self, offer: &Offer, data: &[u8]) {
        self.push(REP_INFO, &[&INFO_EXPORT.to_be_bytes(), &offer.size_and_flags()]);
        // Limits other than the defaults must be advertised, asked for or not.
        let sizes = [SECTOR_BYTES, PREFERRED_BLOCK_BYTES, PAYLOAD_BYTES_MAX].map(u32::to_be_bytes);
        self.push(REP_INFO, &[&INFO_BLOCK_SIZE.to_be_bytes(), sizes.as_flattened()]);
        let wanted = parse_info_request(data).map_or(&[][..], |(_, wanted)| wanted);
        if wanted.contains(&INFO_NAME.to_be_bytes()) {
            self.push(REP_INFO, &[&INFO_NAME.to_be_bytes(), offer.name.as_bytes()]);
        }
        self.push(REP_ACK, &[]);
    }

    /// Answers LIST_META_CONTEXT or SET_META_CONTEXT. Returns what matched, unless that is an error.
    fn match_contexts(&mut self, exports: &impl Exports, data: &[u8]) -> Option<Selection> {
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
