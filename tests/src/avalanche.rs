//! Three HTTP services in three namespaces: C calls B, and B calls A, which can be made to hang.

use std::{
    net::{Ipv4Addr, SocketAddrV4},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use crate::{
    http::{self, OK, Server, UNAVAILABLE},
    instance::Instance,
    interrupt,
    namespace::Namespace,
    network::{CLIENT_V4, DEVICE, Network},
    packet::SERVER_V4,
    process::wait_for,
};

pub const THREADS: usize = 16;
const PORT: u16 = 8080;
const A: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(198, 51, 100, 1), PORT);
const B: SocketAddrV4 = SocketAddrV4::new(SERVER_V4, PORT);
const C: SocketAddrV4 = SocketAddrV4::new(CLIENT_V4, PORT);

/// How long a service waits for the one that it calls, and a user for an answer.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const USER_TIMEOUT: Duration = Duration::from_secs(1);
/// Requests a second to each of `TARGETS`. Those that need A fill a pool in 1.6 s, and the breaker opens in half that.
const RATE: u32 = 10;
const TARGETS: [(SocketAddrV4, &str); 3] = [(C, "/a"), (B, "/other"), (C, "/other")];
/// The seconds at whose start A hangs and recovers, and the last by which all must be well again.
const HANGS: u32 = 1;
const RECOVERS: u32 = 6;
const LATEST: u32 = 30;

/// What the limiter on B is told about A.
pub fn dependency() -> String {
    format!(
        "[[dependency]]\n\
         name = \"a\"\n\
         addresses = [\"{A}\"]\n\
         check = {{ url = \"http://{A}/health\", every = \"100ms\", timeout = \"200ms\" }}\n\
         breaker = {{ min_calls = 3, window = \"1s\", open = \"1s\", max_open = \"2s\", probes = 2 }}\n"
    )
}

/// The requests that began in one second.
#[derive(Debug)]
pub struct Second {
    pub number: u32,
    pub hung: bool,
    /// The breaker's state as the second began, if there is a limiter.
    pub breaker: Option<String>,
    /// The share that was answered: of those to C that need A, of B's others, and of C's others, which call B.
    pub answered: [f64; 3],
}

impl Second {
    pub fn is_well(&self) -> bool {
        self.answered == [1.0; 3] && self.breaker.as_ref().is_none_or(|state| state == "closed")
    }
}

/// The share that was answered of the requests that do not need A, from when the breaker had opened.
pub fn spared(seconds: &[Second]) -> f64 {
    let since = seconds.iter().skip_while(|second| second.breaker.as_ref().is_none_or(|state| state == "closed"));
    let shares: Vec<_> = since.flat_map(|second| &second.answered[1..]).collect();
    shares.iter().copied().sum::<f64>() / shares.len() as f64
}

pub struct Chain {
    /// C is its client, and B its server.
    network: Network,
    hung: Arc<AtomicBool>,
    _servers: [Server; 3],
}

impl Chain {
    pub fn new() -> Result<Self> {
        let network = Network::new()?;
        let back = Network { client: network.server.clone(), server: Namespace::new()? };
        back.add_veth("veth1")?;
        back.server.ip(&format!("address add dev veth1 {}/24", A.ip()))?;
        back.client.ip("address add dev veth1 198.51.100.2/24")?;

        let hung = Arc::new(AtomicBool::new(false));
        let is_hung = hung.clone();
        let status = |well| if well { OK } else { UNAVAILABLE };
        let a = move |_: &str| {
            status(wait_for("A to recover", || Ok((!is_hung.load(Ordering::Relaxed)).then_some(()))).is_ok())
        };
        let b = move |path: &str| status(path != "/a" || http::get(A, path, CALL_TIMEOUT));
        let c = move |path: &str| status(http::get(B, path, CALL_TIMEOUT));
        let servers = [
            Server::start(&back.server, PORT, THREADS, a)?,
            Server::start(&network.server, PORT, THREADS, b)?,
            Server::start(&network.client, PORT, THREADS, c)?,
        ];
        Ok(Self { network, hung, _servers: servers })
    }

    /// Hangs A, and ends while it hangs.
    pub fn unguarded(self, show: impl FnMut(&Second)) -> Result<Vec<Second>> {
        self.play(None, |seconds| seconds.len() as u32 >= RECOVERS - 2, show)
    }

    /// With a limiter on B, hangs A, lets it recover, and ends when all is well. Also gives the daemon's log.
    pub fn guarded(self, show: impl FnMut(&Second)) -> Result<(Vec<Second>, String)> {
        let limiter = Instance::new(&self.network.server)?;
        let daemon = limiter.start_with(&format!("interfaces = ['{DEVICE}']\n{}", dependency()))?;
        let recovered = |seconds: &[Second]| seconds.iter().skip(RECOVERS as usize).any(Second::is_well);
        Ok((self.play(Some(&limiter), recovered, show)?, daemon.log()?))
    }

    fn play(
        &self,
        limiter: Option<&Instance>,
        is_over: impl Fn(&[Second]) -> bool,
        mut show: impl FnMut(&Second),
    ) -> Result<Vec<Second>> {
        let (mut seconds, mut waiting) = (Vec::new(), None);
        for number in 0..LATEST {
            let hung = (HANGS..RECOVERS).contains(&number);
            self.hung.store(hung, Ordering::Relaxed);
            let breaker = limiter.map(Instance::status).transpose()?.map(|status| status.breaker("a").state.clone());
            let sent = (Second { number, hung, breaker, answered: [0.0; 3] }, self.send_for_a_second()?);
            // The requests of the second before have had their time by now.
            if let Some((mut second, requests)) = waiting.replace(sent) {
                second.answered = requests.map(|requests| {
                    let answers = requests.into_iter().map(|request| request.join().expect("it does not panic"));
                    answers.filter(|&answered| answered).count() as f64 / f64::from(RATE)
                });
                show(&second);
                seconds.push(second);
            }
            if is_over(&seconds) {
                break;
            }
        }
        ensure!(is_over(&seconds), "the services did not recover: {seconds:#?}");
        Ok(seconds)
    }

    /// Users do not wait for one another, so each request has a thread.
    fn send_for_a_second(&self) -> Result<[Vec<JoinHandle<bool>>; 3]> {
        self.network.client.enter(|| {
            let (start, mut requests) = (Instant::now(), <[Vec<_>; 3]>::default());
            for step in 1..=RATE {
                interrupt::check()?;
                for ((server, path), requests) in TARGETS.into_iter().zip(&mut requests) {
                    requests.push(thread::spawn(move || http::get(server, path, USER_TIMEOUT)));
                }
                thread::sleep((Duration::from_secs(1) * step / RATE).saturating_sub(start.elapsed()));
            }
            Ok(requests)
        })
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        self.hung.store(false, Ordering::Relaxed);
    }
}
