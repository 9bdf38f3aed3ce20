//! `bench fabric --listen`: takes clients, and orders to be one.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tercet_fabric::{Address, ConnectRequest, EndpointContext, Listener, Poller, PollerHandle};
use tercet_memory::{Arena, Pool};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::warn;

use super::echo::{self, Arrival};
use super::handshake::{PeerRole, Placement, Plan};
use super::station::Site;
use super::{client, remote};
use crate::flags::pin;
use crate::report::cpu_name;

const CONNECTIONS_MAX: usize = 256;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

struct Server {
    site: Site,
    echo: PollerHandle,
    echo_cpu: Option<usize>,
    client_cpu: Option<usize>,
    arrivals: mpsc::Sender<Arrival>,
}

/// Returns on a signal to stop.
pub(super) async fn listen(
    site: Site,
    address: &Address,
    [echo_cpu, client_cpu]: [Option<usize>; 2],
    print: impl FnOnce(&str),
) -> Result<()> {
    let mut signal = std::pin::pin!(tercet_control::stop_signal()?);
    let listener = Listener::bind(address, &site.secrets, site.encryption).await;
    let mut listener = listener.with_context(|| format!("listener {address}"))?;
    let (echo, (arrivals, inbox), (report, started)) =
        (PollerHandle::new()?, mpsc::channel(), mpsc::channel());
    let (handle, spin) = (echo.clone(), site.spin);
    thread::Builder::new().name("echo".into()).spawn(move || {
        match pin(echo_cpu).and_then(|()| Ok(Poller::new(&handle)?)) {
            Ok(poller) => {
                _ = report.send(Ok(()));
                echo::serve(poller, &inbox, spin)
            }
            Err(error) => _ = report.send(Err(error)),
        }
    })?;
    started.recv()??;
    print(&format!(
        "ready: bench at {}, {}, poll {}\n",
        listener.address(),
        cpu_name(echo_cpu),
        site.poll
    ));

    let server = Arc::new(Server { site, echo, echo_cpu, client_cpu, arrivals });
    let places = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    loop {
        let next = async { (places.clone().acquire_owned().await, listener.accept().await) };
        let (place, incoming) = tokio::select! {
            () = &mut signal => return Ok(()),
            next = next => next,
        };
        let (server, place) = (server.clone(), place?);
        match incoming {
            Ok(incoming) => {
                _ = tokio::spawn(async move {
                    let peer = incoming.peer().to_owned();
                    let request = incoming.authenticate(&server.site.secrets);
                    if let Err(error) = async { server.welcome(request.await?, place).await }.await
                    {
                        warn!("turned away {peer}: {error:#}");
                    }
                })
            }
            Err(error) => {
                warn!("{address}: {error}");
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}

impl Server {
    async fn welcome(&self, request: ConnectRequest, place: OwnedSemaphorePermit) -> Result<()> {
        let plan = match read_plan(&request, &place) {
            Ok(plan) => plan,
            Err(error) => {
                request.reject(&format!("{error:#}")).await;
                return Err(error);
            }
        };
        let (handle, cpu) = match plan {
            None => (self.echo.clone(), self.echo_cpu),
            Some(_) => (PollerHandle::new()?, self.client_cpu),
        };
        let (arena, reply) = (
            Arena::for_client()?,
            serde_json::to_vec(&Placement { cpu, poll: self.site.poll.into() })?,
        );
        let owner =
            EndpointContext::new(handle.clone(), arena.region().clone(), self.site.settings);
        let connection = request.accept(&reply, &owner).await?;
        let Some(plan) = plan else {
            _ = self.arrivals.send((connection, arena, place));
            handle.waker().wake();
            return Ok(());
        };
        let site = self.site.clone();
        let execute = move || {
            let (_place, mut poller, pool) = (place, Poller::new(&handle)?, Pool::new(arena));
            let results = client::drive(&site, &plan, cpu).map_err(|error| format!("{error:#}"));
            let endpoint = connection.attach(&mut poller, pool.clone())?;
            remote::deliver(&mut poller, &pool, endpoint, &results)
        };
        thread::Builder::new()
            .spawn(|| execute().unwrap_or_else(|error| warn!("delivering results: {error:#}")))?;
        Ok(())
    }
}

/// `None` for a client that wants its messages answered.
fn read_plan(request: &ConnectRequest, place: &OwnedSemaphorePermit) -> Result<Option<Plan>> {
    match PeerRole::decode(request.body())? {
        // The last place is for saying so.
        _ if place.semaphore().available_permits() == 0 => bail!("the server has too many clients"),
        PeerRole::Serve => Ok(None),
        PeerRole::Drive(plan) => plan.check().map(|_| Some(plan)),
    }
}
