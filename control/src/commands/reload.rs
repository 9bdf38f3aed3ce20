//! `tercet reload`.

use anyhow::{Context, Result};

use crate::log::events::Entry;
use crate::observe::Parts;
use crate::runtime::Credentials;
use crate::support::refusal::{ErrorCode, require};
use crate::support::{list, off_thread};

/// Changes nothing unless every file is good, and every volume's keys will open with the new secrets.
pub(super) async fn reload(Parts { runtime, relay, .. }: &Parts) -> Result<String> {
    let _alone = runtime.reloading.lock().await;
    let config = runtime.config.clone();
    let next = off_thread(move || Credentials::read(&config)).await;
    let next = next.map_err(ErrorCode::InvalidArgument.wrap())?;
    let read = next.describe(&runtime.config);
    require!(!read.is_empty(), NothingToDo, "this process has no secret or certificate to read");
    let sealed = relay.seal_keys_for(&next.secrets).await;
    sealed.context("the old secret is still in force, and keys need it, so keep its file")?;
    runtime.replace_credentials(next);
    // A key that was granted meanwhile is sealed under the old secrets.
    relay.seal_keys_for(&runtime.secrets()).await?;
    let read = list(read);
    runtime.log.record(Entry {
        event: "reloaded".into(),
        cause: Some(read.clone()),
        ..Entry::default()
    });
    Ok(format!("reloaded; the process now has {read}"))
}
