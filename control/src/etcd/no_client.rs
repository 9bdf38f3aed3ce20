//! Stands in for etcd's client in a build without it, which refuses any config that names an etcd.

use std::convert::Infallible;

use anyhow::{Result, bail};
use tercet_fabric::HostPort;
use tokio::sync::watch;

use super::{Change, LeaseTerms};
use crate::config::EtcdCredentials;
use crate::election::Transaction;

const NO_FEATURE: &str = "this tercet was built without the feature `etcd`";

pub(crate) async fn examine(_: &HostPort, _: &str, _: &EtcdCredentials) -> Result<Vec<String>> {
    bail!(NO_FEATURE)
}

#[derive(Clone)]
pub(crate) struct Connection {
    pub lease: i64,
    never: Infallible,
}

impl Connection {
    pub(crate) async fn open(
        _: &HostPort,
        _: &str,
        _: watch::Receiver<EtcdCredentials>,
        _: Option<i64>,
        _: LeaseTerms,
    ) -> Result<Self> {
        bail!(NO_FEATURE)
    }

    pub(crate) async fn keep_lease(&self) -> Result<Infallible> {
        match self.never {}
    }

    pub(crate) async fn revoke_lease(&self) {}

    pub(crate) async fn list_and_watch(&self, _: &str) -> Result<(Vec<Change>, i64, Infallible)> {
        match self.never {}
    }

    pub(crate) async fn next_changes(&self, _: &mut Infallible) -> Result<Vec<Change>> {
        match self.never {}
    }

    pub(crate) async fn commit(&self, _: Transaction) -> Result<Option<i64>> {
        match self.never {}
    }
}
