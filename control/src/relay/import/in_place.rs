//! An import without a second copy on the file's host. The replica that adopts the file is the only
//! member at first, and the others join as new members do. So no blank copy ever has a vote.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::{StreamExt, stream};
use tokio::time::timeout;

use crate::admin::SettingsChange;
use crate::catalog::{Environment, VolumeRecord};
use crate::config::{ImageFile, Import, ON_ANOTHER_HOST, ReplicaAddress, VolumeName};
use crate::relay::{Relay, Term};
use crate::rpc::{ImportStep, ReplicaRequest};
use crate::runtime::Caller;

const OFFERS_AT_ONCE: usize = 32;
const OFFER_TIMEOUT: Duration = Duration::from_secs(5);

impl Relay {
    async fn take_step(
        self: &Rc<Self>,
        address: &ReplicaAddress,
        name: &VolumeName,
        import: &Import,
        step: ImportStep,
    ) -> Result<()> {
        let request = ReplicaRequest::Import(import.file.clone().into(), step);
        self.ask(address, name, request).await.map(drop)
    }

    /// The first of the volume's replicas, or of the hosts that take copies, that can adopt the file.
    /// Otherwise the reason why those on its host cannot.
    pub(super) async fn find_adopter(
        self: &Rc<Self>,
        name: &VolumeName,
        import: &Import,
    ) -> Result<ReplicaAddress, String> {
        let candidates = match import.copies {
            Some(_) => self.open_hosts(),
            None => import.replicas.clone(),
        };
        let offer = async |address: ReplicaAddress| {
            let offer = self.take_step(&address, name, import, ImportStep::Offer);
            let answer = timeout(OFFER_TIMEOUT, offer).await;
            (answer.unwrap_or_else(|_| Err(anyhow!("it does not answer"))), address)
        };
        let mut answers = stream::iter(candidates).map(offer).buffered(OFFERS_AT_ONCE);
        let mut objection = None;
        while let Some((answer, address)) = answers.next().await {
            match answer.map_err(|error| format!("{address} cannot adopt it: {error:#}")) {
                Ok(()) => return Ok(address),
                Err(cause) if cause.ends_with(ON_ANOTHER_HOST) => {}
                Err(cause) => _ = objection.get_or_insert(cause),
            }
        }
        Err(objection.unwrap_or_else(|| "no replica is on its host".into()))
    }

    pub(super) async fn add_other_members(
        self: &Rc<Self>,
        caller: &Caller,
        term: &Rc<Term>,
        import: &Import,
    ) -> Result<()> {
        if import.copies.is_some() {
            let change = SettingsChange { copies: import.copies, ..SettingsChange::default() };
            return self.set(caller, term.name(), &change, || false).await.map(drop);
        }
        for address in &import.replicas {
            let record = term.record();
            let is_listed = record.addresses().any(|listed| listed == address);
            if !is_listed || record.joining.as_ref() == Some(address) {
                self.change_members(caller, term, Some(address.clone()), None).await?;
            }
        }
        Ok(())
    }

    /// The other members have the bytes that the file had, so later ones would pass for damage.
    pub(super) async fn check_unchanged(
        self: &Rc<Self>,
        term: &Term,
        import: &Import,
    ) -> Result<()> {
        let (record, mut objection) = (term.record(), None);
        for address in record.addresses() {
            match self.take_step(address, term.name(), import, ImportStep::Check).await {
                Ok(()) => return Ok(()),
                Err(error)
                    if objection.is_some() && format!("{error:#}").ends_with(ON_ANOTHER_HOST) => {}
                Err(error) => objection = Some(error),
            }
        }
        Err(objection.unwrap_or_else(|| anyhow!("the volume has no replica")))
    }

    /// For an import that was cut off at its very end. True if the file was still a second name of one of
    /// the volume's images, and is gone now.
    pub(super) async fn finish_unlinking(
        self: &Rc<Self>,
        record: &VolumeRecord,
        file: &ImageFile,
    ) -> bool {
        let import =
            Import { file: file.clone(), is_in_place: true, replicas: Vec::new(), copies: None };
        for address in record.addresses() {
            let unlink = self.take_step(address, &record.name, &import, ImportStep::Unlink);
            if matches!(timeout(OFFER_TIMEOUT, unlink).await, Ok(Ok(()))) {
                return true;
            }
        }
        false
    }

    /// Takes the file's first name away, since whoever used that would see the clients' writes, or
    /// damage the replica. Returns what has become of the file.
    pub(super) async fn unlink(self: &Rc<Self>, name: &VolumeName, import: &Import) -> String {
        let path = import.file.path.display();
        let record = self.find(name).ok();
        let mut causes = Vec::new();
        for address in record.iter().flat_map(|record| record.addresses()) {
            match self.take_step(address, name, import, ImportStep::Unlink).await {
                Ok(()) => return format!("{path} has moved, and is the image of {address} now"),
                Err(error) => causes.push(format!("{address}: {error:#}")),
            }
        }
        format!(
            "{path} may still be a second name of a replica's image, so never write to it, and \
             remove it with `rm` ({})",
            causes.first().map_or("the volume has been deleted", String::as_str)
        )
    }
}
