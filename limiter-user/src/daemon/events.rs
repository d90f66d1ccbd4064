//! What has happened, for the log and for `limiter events`.

use std::{collections::VecDeque, fmt::Display, sync::Arc, time::SystemTime};

use anyhow::anyhow;
use tokio::sync::broadcast;

use super::control::{Caller, MAX_FOLLOWERS, line};
use crate::{api::protocol::Event, types::error::Hinted};

/// This is how far a reader may fall behind: two of the largest batches of bans.
const BACKLOG: usize = 4096;
const REMEMBERED: usize = 1000;

pub struct Events {
    followers: broadcast::Sender<Arc<[u8]>>,
    recent: VecDeque<Arc<[u8]>>,
}

impl Events {
    pub fn new() -> Self {
        Self { followers: broadcast::Sender::new(BACKLOG), recent: VecDeque::new() }
    }

    /// Logs `message`, which should read well alone, and sends the event to every reader. It never waits.
    pub fn publish(&mut self, kind: &str, subject: impl Display, message: impl Display) {
        log::info!("{message}");
        self.publish_unlogged(kind, subject, message);
    }

    pub fn publish_unlogged(&mut self, kind: &str, subject: impl Display, message: impl Display) {
        let event = encode(kind, subject, message);
        if self.recent.len() == REMEMBERED {
            self.recent.pop_front();
        }
        self.recent.push_back(event.clone());
        _ = self.followers.send(event);
    }

    /// Sends a caller the last `recent` events, and every one from now on.
    pub fn follow(&self, caller: Caller, recent: usize) {
        if self.followers.receiver_count() >= MAX_FOLLOWERS {
            let full = anyhow!(
                Hinted::new(format!("{MAX_FOLLOWERS} readers already follow the events")).fix("stop one of them")
            );
            return drop(tokio::spawn(caller.answer::<()>(Err(full))));
        }
        let past = self.recent.iter().skip(self.recent.len().saturating_sub(recent));
        let lost = |count| encode("lost", count, format_args!("{count} events were lost, as this reader fell behind"));
        tokio::spawn(caller.stream(past.cloned().collect(), self.followers.subscribe(), lost, None));
    }
}

fn encode(kind: &str, subject: impl Display, message: impl Display) -> Arc<[u8]> {
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    line(&Event { time, kind: kind.into(), subject: subject.to_string(), message: message.to_string() }).into()
}
