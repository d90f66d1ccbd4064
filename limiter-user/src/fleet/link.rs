//! The thread that talks to the store, so that a slow one holds up nothing else.

use std::{
    net::IpAddr,
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};

use super::{
    access::Access,
    plan::FleetState,
    session::{Outgoing, Session, Update},
};

pub const INTERVAL: Duration = Duration::from_millis(250);
/// The least time between two exchanges, however much there is to say.
const HURRIED: Duration = Duration::from_millis(50);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(2);
/// This is how long a daemon that stops waits for its shares to be given back.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

/// What the thread needs of its host.
pub trait Host: Send + 'static {
    /// Hands the host an update, and gives what it has to send. It gives `None` if the host no longer listens.
    fn exchange(&mut self, update: Update) -> Option<Outgoing>;
    /// The thread is about to connect to one of these.
    fn locate(&mut self, addresses: Vec<IpAddr>);
    /// The store cannot be used, for this reason.
    fn lose(&mut self, why: String);
}

/// Work for the connection. It gives what is to be done after the exchange that follows, once the host has seen the
/// result.
type Job = Box<dyn FnOnce(Result<&mut Session, String>) -> Box<dyn FnOnce()> + Send>;

enum Command {
    Hurry,
    Job(Job),
    Leave(Sender<()>),
}

/// The thread ends when this is dropped.
#[derive(Debug)]
pub struct Link(Sender<Command>, Access);

impl Link {
    pub fn start(access: Access, id: String, host: impl Host) -> Result<Self> {
        let (sender, commands) = mpsc::channel();
        let link = Self(sender, access.clone());
        thread::Builder::new().name("fleet".into()).spawn(move || run(&access, id, host, &commands))?;
        Ok(link)
    }

    /// Asks for the next exchange at once.
    pub fn hurry(&self) {
        _ = self.0.send(Command::Hurry);
    }

    /// Runs `work` on the connection. `done` gets the result once the host has heard of what it changed.
    pub fn ask<T: 'static>(
        &self,
        work: impl FnOnce(&mut Session) -> Result<T> + Send + 'static,
        done: impl FnOnce(Result<T>) + Send + 'static,
    ) {
        let access = self.1.clone();
        _ = self.0.send(Command::Job(Box::new(move |session| {
            let result = session.and_then(|session| work(session).map_err(|error| access.explain(&error)));
            Box::new(move || done(result.map_err(|why| anyhow!(why))))
        })));
    }

    /// Gives the host's shares back, and says whether the store took them. The host must have stopped trading.
    pub fn leave(self) -> bool {
        let (done, outcome) = mpsc::channel();
        self.0.send(Command::Leave(done)).is_ok() && outcome.recv_timeout(LEAVE_TIMEOUT).is_ok()
    }
}

fn run(access: &Access, mut id: String, mut host: impl Host, commands: &Receiver<Command>) {
    let (mut session, mut retry, mut jobs): (Option<Session>, _, Vec<Job>) = (None, FIRST_RETRY, Vec::new());
    loop {
        let started = Instant::now();
        // A job gets a beat before it, which shows whether the connection is sound, and one after.
        let mut beaten = match &mut session {
            Some(session) => beat(session, &mut host),
            none => {
                host.locate(access.addresses());
                Session::open(access, &id).and_then(|new| beat(none.insert(new), &mut host))
            }
        };
        let mut answers = Vec::new();
        for job in jobs.drain(..) {
            let failure = beaten.as_ref().err().map(|error| access.explain(error));
            answers
                .push(job(session.as_mut().filter(|_| failure.is_none()).ok_or_else(|| failure.unwrap_or_default())));
        }
        if let Some(session) = session.as_mut().filter(|_| beaten.is_ok() && !answers.is_empty()) {
            beaten = beat(session, &mut host);
        }
        answers.into_iter().for_each(|answer| answer());

        let mut next = match beaten {
            Ok(more) => {
                retry = FIRST_RETRY;
                started + if more { HURRIED } else { INTERVAL }
            }
            Err(error) => {
                id = session.take().map_or(id, |session| session.id);
                host.lose(access.explain(&error));
                retry = LAST_RETRY.min(2 * retry);
                Instant::now() + retry.mul_f64(0.5 + fastrand::f64() / 2.0)
            }
        };
        loop {
            match commands.recv_timeout(next.saturating_duration_since(Instant::now())) {
                Ok(Command::Hurry) if session.is_none() => {}
                Ok(Command::Hurry) => next = next.min(started + HURRIED),
                Ok(Command::Job(job)) => {
                    jobs.push(job);
                    next = Instant::now();
                }
                Ok(Command::Leave(done)) => {
                    return session.iter_mut().flat_map(Session::leave).for_each(|()| _ = done.send(()));
                }
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }
}

/// Says whether the host has more to send.
fn beat(session: &mut Session, host: &mut impl Host) -> Result<bool> {
    let update = session.poll()?;
    let (now, has_turn) = (update.now(), update.has_turn);
    let Some(outgoing) = host.exchange(update) else { return Ok(false) };
    session.send(&outgoing, now)?;
    if has_turn {
        session.revise(FleetState::settle)?;
    }
    Ok(outgoing.more)
}
