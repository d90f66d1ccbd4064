//! The control socket's messages: one line of JSON each way, for each connection. A stream then goes on.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use limiter_ebpf::abi::{sample::Sample, verdict::Reason};
use serde::{Deserialize, Serialize};

use super::{status::FleetStatus, why::Question};
use crate::{
    breakers::{
        breaker::{BreakerState, Calls},
        degrade::Level,
    },
    config::{ConfigChanges, ProtectMode, Texts, edit::Keys},
    files::pcapng::Record,
    fleet::Label,
    lists::entries::Kind,
    protect::{AttackReport, RuleKeys},
    types::{addresses::AddressRange, error::Hinted},
};

/// This is room for the largest list, given on standard input.
pub const MAX_REQUEST_BYTES: u64 = 1 << 30;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// It is answered with [`crate::api::status::Status`].
    Status,
    /// It is answered with the text.
    Config,
    /// It is answered with a [`RowPage`].
    List {
        all: bool,
        from: Cursor,
    },
    /// It is answered with [`Row`]s: up to this many bans, and as many blocks from commands.
    Denied {
        most: usize,
    },
    /// It is answered with [`crate::api::why::Answer`].
    Why(Question),
    /// It is answered with the [`ConfigChanges`] that a reload of these files would make.
    Compare {
        texts: Texts,
    },
    /// It is answered with [`Roster`].
    Roster,
    /// It is answered with [`Attacks`].
    Attacks,

    /// It is answered with nothing, and then with a line for each [`Event`].
    Events {
        recent: usize,
    },
    /// It is answered with nothing, and then with [`Batch`]es.
    Samples(Frames),

    // These are answered with `Done`.
    Set {
        name: String,
        keys: Keys,
        duration: Option<Duration>,
    },
    Unset {
        name: String,
        duration: Option<Duration>,
    },
    /// With no state or level, it goes back to automatic.
    Breaker {
        name: String,
        state: Option<BreakerState>,
        duration: Option<Duration>,
    },
    Degrade {
        level: Option<Level>,
        duration: Option<Duration>,
    },
    Report {
        name: String,
        calls: Calls,
    },
    Publish {
        text: String,
    },
    Forget {
        hosts: Vec<String>,
    },
    Reload,
    Detach,
    AddEntries(Addition),
    RemoveEntries {
        kind: Kind,
        ranges: Vec<AddressRange>,
        #[serde(default)]
        lists: Vec<String>,
        owner: Option<String>,
    },
}

/// Which samples come with their whole frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Frames {
    None,
    Dropped,
    All,
}

/// What `limiter attacks` reports.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attacks {
    /// This is `None` without `[protect]`.
    pub mode: Option<ProtectMode>,
    pub attacks: Vec<AttackReport>,
    /// The attacks on the other hosts of the fleet.
    pub candidates: Vec<Candidate>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Candidate {
    pub host: Label,
    pub summary: Label,
    pub rule: RuleKeys,
}

/// A `block` or an `allow`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Addition {
    pub kind: Kind,
    pub ranges: Vec<AddressRange>,
    /// The named lists whose entries are meant too.
    #[serde(default)]
    pub lists: Vec<String>,
    /// Further entries, each of which ends after a time of its own.
    #[serde(default)]
    pub timed: Vec<(AddressRange, Duration)>,
    pub duration: Option<Duration>,
    pub owner: Option<String>,
    pub reason: Option<String>,
    pub force: bool,
    /// The addresses that the person who typed the command is logged in from.
    pub ssh_clients: Vec<IpAddr>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response<T> {
    Ok(T),
    Error(Hinted),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Done {
    pub message: String,
    pub warnings: Vec<String>,
    /// Something differs from before. For `check`, a reload would change something.
    #[serde(default)]
    pub changed: bool,
    /// `reload`, and `check` beside a running daemon, say what.
    #[serde(flatten)]
    pub changes: Option<ConfigChanges>,
}

impl Done {
    pub fn new(message: impl Into<String>, changed: bool) -> Self {
        Self { message: message.into(), changed, ..Self::default() }
    }
}

/// Where `limiter list` goes on. It is asked for a page at a time, so that neither side holds millions of rows.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Cursor {
    /// The bans, the would-be bans, the allows and the blocks by command, the configuration's, and then each file.
    pub section: usize,
    /// The last range that was sent, in the first four, and how many rows were in the rest.
    pub after: Option<AddressRange>,
    pub offset: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RowPage {
    pub rows: Vec<Row>,
    pub next: Option<Cursor>,
    /// Changes when the files are read again.
    pub reloads: u64,
}

/// One line of `limiter list`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    /// This is `allow`, `block`, `ban`, or `would-ban` for a rule that only observes.
    pub kind: String,
    /// This is `None` for a row that stands for a whole large file.
    pub address: Option<AddressRange>,
    pub entries: usize,
    /// This is `command`, `configuration`, `FILE:LINE` or `rule NAME`. In a fleet, `on HOST` may follow.
    pub origin: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
    pub reason: Option<String>,
    /// The seconds that are left, and the same time in RFC 3339.
    pub expires_in: Option<f64>,
    pub expires_at: Option<String>,
    /// For a ban, whether it spares what the address can prove.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spoofable: Option<bool>,
}

/// What `limiter fleet status` reports.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Roster {
    pub fleet: FleetStatus,
    pub hosts: Vec<FleetHost>,
    /// Hosts that have not come back since the store lost its data.
    pub missing: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FleetHost {
    pub name: String,
    pub this: bool,
    pub silent: bool,
    /// The seconds since its last report.
    pub last_seen: f64,
    /// The version of the published rules that it runs, or zero, and why that is not the latest.
    pub version: u32,
    pub problem: Option<String>,
    /// Its part of each total, by rule.
    pub shares: BTreeMap<String, f64>,
    /// The sources, or other keys, whose limits it shares with the other hosts.
    pub heavy_keys: usize,
}

/// One line of `limiter events`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    /// The time, in RFC 3339.
    pub time: String,
    pub kind: String,
    /// The address, rule, breaker or file.
    pub subject: String,
    pub message: String,
}

/// The line before a run of [`samples`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    pub bytes: usize,
    /// The reader fell behind, and batches before this one were lost.
    pub gap: bool,
    /// What to add to a sample's time, wrapping, for nanoseconds since 1970.
    pub epoch: u64,
    /// The rules and services that the samples name, by number, as `rule NAME` or `service NAME`.
    pub refusers: BTreeMap<u32, String>,
    pub interfaces: Vec<Tap>,
}

impl Batch {
    pub fn refuser(&self, sample: &Sample) -> Option<&str> {
        self.refusers.get(&sample.refuser()?.number()).map(String::as_str)
    }

    /// Gives a sample as a capture has it, with its reason for a comment.
    pub fn record<'a>(&'a self, sample: &Sample, bytes: &'a [u8]) -> Record<'a> {
        // A packet that came by way of a bond's member names that member.
        let tap = self.interfaces.iter().find(|tap| tap.index == sample.interface).or(self.interfaces.first());
        let mut comment = sample.reason().map_or("unknown", Reason::name).to_owned();
        comment.extend(self.refuser(sample).map(|refuser| format!(" by {refuser}")));
        comment.extend((sample.weight > 1).then(|| format!(" (1 in {})", sample.weight)));
        Record {
            interface: tap.map_or("", |tap| &tap.name),
            time: Duration::from_nanos(sample.time.0.wrapping_add(self.epoch)),
            bytes,
            length: sample.frame_length,
            bare: tap.is_some_and(|tap| tap.bare),
            comment: Some(comment),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tap {
    pub index: u32,
    pub name: String,
    /// Its frames start at the IP header.
    pub bare: bool,
}

/// Gives each sample of a batch, with what was captured of its frame.
pub fn samples(mut records: &[u8]) -> impl Iterator<Item = (Sample, &[u8])> {
    std::iter::from_fn(move || {
        let sample: Sample = bytemuck::pod_read_unaligned(records.split_off(..size_of::<Sample>())?);
        Some((sample, records.split_off(..sample.captured as usize)?))
    })
}
