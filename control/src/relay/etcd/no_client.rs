//! Stands in for etcd's client in a build without it, which refuses any config that names an etcd.

use std::convert::Infallible;

use anyhow::{Result, bail};
use tercet_fabric::HostPort;

use super::Change;
use crate::election::Transaction;

#[derive(Clone)]
pub(super) struct Connection {
    pub lease: i64,
    never: Infallible,
}

impl Connection {
    pub(super) async fn open(_: &HostPort, _: &str, _: Option<i64>) -> Result<Self> {
        bail!("this tercet was built without the feature `etcd`")
    }

    pub(super) async fn keep_lease(&self) -> Result<Infallible> {
        match self.never {}
    }

    pub(super) async fn revoke_lease(&self) {}

    pub(super) async fn list_and_watch(&self) -> Result<(Vec<Change>, i64, Infallible)> {
        match self.never {}
    }

    pub(super) async fn next_changes(&self, _: &mut Infallible) -> Result<Vec<Change>> {
        match self.never {}
    }

    pub(super) async fn commit(&self, _: Transaction) -> Result<Option<i64>> {
        match self.never {}
    }
}
