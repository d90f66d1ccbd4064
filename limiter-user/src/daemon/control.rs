//! The control socket. Each connection has a task of its own, so a client that stalls holds up nobody.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    sync::{
        OwnedSemaphorePermit, Semaphore,
        broadcast::{self, error::RecvError},
        mpsc,
    },
    time::timeout,
};

use crate::{
    api::protocol::{Request, Response},
    types::error::Hinted,
};

pub const MAX_CLIENTS: usize = 256;
/// This is how long a client may take while others wait for its place.
const CROWDED_TIMEOUT: Duration = Duration::from_millis(500);
/// The most readers of one kind of stream.
pub const MAX_FOLLOWERS: usize = 64;
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// A request, and the connection that waits for its answer.
pub struct Call {
    pub request: Request,
    pub caller: Caller,
}

pub struct Caller(UnixStream, Permit);

/// One of the [`MAX_CLIENTS`], held from the connection to the end of the answer.
struct Permit(OwnedSemaphorePermit);

impl Permit {
    /// Waits on the client, unless it stalls.
    async fn wait<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let (mut work, started) = (pin!(work), Instant::now());
        loop {
            if let Ok(done) = timeout(CROWDED_TIMEOUT, &mut work).await {
                return Some(done);
            }
            if self.0.semaphore().available_permits() == 0 || started.elapsed() >= TIMEOUT {
                return None;
            }
        }
    }
}

impl Caller {
    /// Gives the future that sends the answer.
    pub fn answer<T: Serialize>(mut self, result: Result<T>) -> impl Future<Output = ()> + use<T> {
        let response = result.map_or_else(|error| Response::Error(Hinted::of(&error)), Response::Ok);
        let line = line(&response);
        async move { _ = self.1.wait(self.0.write_all(&line)).await }
    }

    /// Agrees, and sends `first` and then the feed until the caller goes, or takes longer than `limit` over one
    /// message. The feed never waits for it: `lost` stands in for the messages that it was too slow for.
    pub async fn stream(
        mut self,
        first: Vec<Arc<[u8]>>,
        mut feed: broadcast::Receiver<Arc<[u8]>>,
        lost: impl Fn(u64) -> Arc<[u8]>,
        limit: Option<Duration>,
    ) {
        // Streams have a bound of their own.
        drop(self.1);
        let mut message: Arc<[u8]> = [line(&Response::Ok(())), first.concat()].concat().into();
        let mut unexpected = [0];
        while let Ok(Ok(())) = timeout(limit.unwrap_or(Duration::MAX), self.0.write_all(&message)).await {
            message = tokio::select! {
                _ = self.0.read(&mut unexpected) => return,
                next = feed.recv() => match next {
                    Ok(message) => message,
                    Err(RecvError::Lagged(count)) => lost(count),
                    Err(RecvError::Closed) => return,
                },
            };
        }
    }
}

pub fn line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("plain data");
    line.push(b'\n');
    line
}

/// The caller holds the instance's lock, so any socket at `path` is a dead daemon's.
pub fn listen(path: &Path, calls: mpsc::Sender<Call>) -> Result<()> {
    _ = fs::remove_file(path);
    let listener = UnixListener::bind(path).with_context(|| format!("cannot listen at {}", path.display()))?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    let places = Arc::new(Semaphore::new(MAX_CLIENTS));
    tokio::spawn(async move {
        while let Ok(place) = places.clone().acquire_owned().await {
            let Ok((mut stream, _)) = listener.accept().await else {
                // Out of descriptors, most likely.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let calls = calls.clone();
            tokio::spawn(async move {
                let place = Permit(place);
                match read(&mut stream, &place).await {
                    Ok(request) => _ = calls.send(Call { request, caller: Caller(stream, place) }).await,
                    Err(error) => Caller(stream, place).answer::<()>(Err(error)).await,
                }
            });
        }
    });
    Ok(())
}

async fn read(stream: &mut UnixStream, place: &Permit) -> Result<Request> {
    // The socket's mode and folder say the same. This holds even if someone loosens those.
    let user = stream.peer_cred()?.uid();
    ensure!(
        user == 0 || user == rustix::process::geteuid().as_raw(),
        Hinted::new("permission denied").fix("run it with sudo")
    );
    let line = place.wait(super::request::line(stream)).await.context("the request did not arrive")??;
    serde_json::from_slice(&line).context("the daemon does not understand the request; after an upgrade, restart it")
}
