//! One connection to the store: every key and command that the fleet uses, and the checks on what comes back.
//!
//! | `limiter:{NAME}:` | Type | Holds |
//! |---|---|---|
//! | `epoch` | string | A random number. A new one shows that the data was lost. |
//! | `records` | sorted set | Each [`Record`], by when it can be thrown away, and [`MARKER`]. |
//! | `log`, `changes` | stream, string | The latest batches of records, and a count of them from a random start. |
//! | `rules`, `rules-time` | strings | The [`RulesVersion`], and its time. |
//! | `reports`, `grants` | hashes | By host, its [`Report`] and its [`Grant`]. |
//! | `plan`, `turn` | strings | The [`Plan`], and who works out the next. |
//! | `signatures` | sorted set | The signature of each active attack, by when it lapses. |
//!
//! A store that is short of memory may evict any one of them. Each poll notices that, and the hosts write it back.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use redis::{
    Connection, Pipeline, cmd, pipe,
    streams::{StreamRangeReply, StreamReadReply},
};

use super::{
    RulesVersion, StoreTime,
    access::Access,
    encoding::{decode, encode, is_later},
    lease::{Grant, Report},
    plan::{FleetState, MemberState, Plan},
    replica::{MAX_RECORDS, Record},
};
use crate::types::random;

const TIMEOUT: Duration = Duration::from_secs(3);
/// The least time between two rounds of planning.
const TURN: Duration = Duration::from_millis(200);
/// A host that falls further behind than this many batches reads all the records again.
const LOG_BATCHES: usize = 1024;
const PAGE: usize = 4096;
/// A member of `records` whose score is random, and later than any time. Another score shows that the set was lost.
/// It has the form of a record that has run out, which every release ignores.
const MARKER: &str = r#"{"time":0,"target":{"ban":"0.0.0.0"},"sanction":null,"host":"-","kept_until":0}"#;
/// A host may find the answers to two reports of its last run. More show that another host uses its id.
const MAX_STRANGE_ANSWERS: usize = 2;
const REMEMBERED_REPORTS: usize = 16;
/// A signature lapses this long after its host last repeated it. A host reads this many, and none longer than this.
const SIGNATURE_LEASE: Duration = Duration::from_secs(10);
const MAX_SIGNATURES: isize = 32;
const MAX_SIGNATURE_BYTES: usize = 16 << 10;

/// What one look at the store shows.
#[derive(Debug)]
pub struct Update {
    time: StoreTime,
    read_at: Instant,
    pub grant: Option<Grant>,
    pub records: Vec<Record>,
    /// `records` are all that the store has, and what was sent before may be lost.
    pub complete: bool,
    /// The time of the store's rules, and the rules themselves when they are new to this connection.
    pub rules_time: StoreTime,
    pub rules_version: Option<RulesVersion>,
    /// The number of invalid values that were ignored.
    pub refused: usize,
    /// This host should plan the next round.
    pub has_turn: bool,
    /// Another host has this one's id, as hosts from one disk image do.
    pub has_twin: bool,
    pub signatures: Vec<Bytes>,
}

impl Update {
    pub fn now(&self) -> StoreTime {
        self.time + self.read_at.elapsed()
    }
}

/// What a host has to say.
#[derive(Debug, Default)]
pub struct Outgoing {
    pub report: Option<Report>,
    pub records: Vec<Record>,
    pub outdated: Vec<Record>,
    /// Rules that the store has lost.
    pub rules_version: Option<RulesVersion>,
    /// More records are waiting.
    pub more: bool,
    /// The host goes by this from now on.
    pub new_id: Option<String>,
    pub signatures: Vec<Bytes>,
}

/// How far a connection has read.
#[derive(Default)]
struct SyncCursor {
    epoch: Option<u64>,
    changes: u64,
    entry: String,
    rules_time: Option<StoreTime>,
    marker: Option<f64>,
    /// A report of this host has been answered in this epoch.
    is_member: bool,
}

pub struct Session {
    connection: Connection,
    prefix: String,
    pub id: String,
    cursor: SyncCursor,
    /// The numbers of this connection's latest reports, and of the answers under its id that are to none of them.
    reported: VecDeque<u64>,
    strange_answers: BTreeSet<u64>,
}

type Bytes = Vec<u8>;

#[derive(Debug, thiserror::Error)]
#[error("its rules are in the format of a later limiter; upgrade this host, or publish from one that is")]
struct LaterRules;

/// A record says its own format.
fn text(record: &Record) -> Bytes {
    serde_json::to_vec(record).expect("plain data")
}

/// Gives a random number that a sorted set's score and a counter both hold exactly.
fn random_mark() -> u64 {
    1 << 50 | random::secret()[0] >> 14
}

fn store_time((seconds, micros): (u64, u64)) -> StoreTime {
    StoreTime(0) + Duration::from_secs(seconds.min(1 << 40)) + Duration::from_micros(micros)
}

impl Session {
    /// Connects as the host `id`.
    pub fn open(access: &Access, id: &str) -> Result<Self> {
        let connection = access.client()?.get_connection_with_timeout(TIMEOUT)?;
        connection.set_read_timeout(Some(TIMEOUT))?;
        connection.set_write_timeout(Some(TIMEOUT))?;
        Ok(Self {
            connection,
            prefix: format!("limiter:{{{}}}:", access.fleet),
            id: id.into(),
            cursor: SyncCursor::default(),
            reported: VecDeque::new(),
            strange_answers: BTreeSet::new(),
        })
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn poll(&mut self) -> Result<Update> {
        let turn = (self.key("turn"), &self.id, "NX", "PX", TURN.as_millis() as u64);
        type Look =
            ((u64, u64), [Option<Bytes>; 3], Option<f64>, Option<Bytes>, bool, u8, bool, bool, Vec<(Bytes, f64)>);
        let (time, marks, marker, grant, has_report, plan_and_grants, has_rules, has_turn, signatures): Look = pipe()
            .cmd("TIME")
            .add_command(cmd("MGET").arg(&["epoch", "changes", "rules-time"].map(|name| self.key(name))).take())
            .zscore(self.key("records"), MARKER)
            .hget(self.key("grants"), &self.id)
            .hexists(self.key("reports"), &self.id)
            .exists(&[self.key("plan"), self.key("grants")])
            .exists(self.key("rules"))
            .add_command(cmd("SET").arg(turn).take())
            .zrevrange_withscores(self.key("signatures"), 0, MAX_SIGNATURES - 1)
            .query(&mut self.connection)?;
        let (time, read_at) = (store_time(time), Instant::now());
        let [mut epoch, changes, rules_time] = marks.map(|mark| serde_json::from_slice::<u64>(&mark?).ok());

        // `fleet forget`, and a clone that takes a new id, remove a host's report and its grant together.
        let evicted = plan_and_grants < 2 || grant.is_some() && !has_report;
        let was_member = std::mem::replace(&mut self.cursor.is_member, grant.is_some() && !evicted);
        if was_member && evicted && epoch == self.cursor.epoch || epoch.is_none() && plan_and_grants > 0 {
            // Without them a round would give out shares that others still hold. A new epoch makes it wait for those.
            cmd("DEL").arg(&["epoch", "plan", "grants"].map(|name| self.key(name))).exec(&mut self.connection)?;
            epoch = None;
        }
        let logged = if epoch.is_none() || (epoch, marker) != (self.cursor.epoch, self.cursor.marker) {
            None
        } else if changes == Some(self.cursor.changes) {
            Some(Vec::new())
        } else {
            self.read_log()?
        };
        let complete = logged.is_none();
        let texts = logged.map_or_else(|| self.read_all(), Ok)?;
        let sound = |record: &Record| record.target.can_travel() && record.time.is_credible(time);
        let records: Vec<_> = texts.iter().filter_map(|text| serde_json::from_slice(text).ok()).filter(sound).collect();
        let mut refused = texts.len() - records.len();

        let marked = rules_time.map(StoreTime).filter(|rules| has_rules && rules.is_credible(time));
        let (mut rules_time, mut rules_version) = (marked.unwrap_or_default(), None);
        if self.cursor.rules_time.replace(rules_time) != Some(rules_time) && has_rules {
            let text: Option<Bytes> = cmd("GET").arg(self.key("rules")).query(&mut self.connection)?;
            rules_version =
                text.and_then(decode).filter(|rules_version: &RulesVersion| rules_version.time.is_credible(time));
            refused += usize::from(rules_version.is_none());
            if let (None, Some(rules_version)) = (marked, &rules_version) {
                cmd("SETNX").arg((self.key("rules-time"), rules_version.time.0)).exec(&mut self.connection)?;
                rules_time = rules_version.time;
            }
        }

        let grant: Option<Grant> = grant.and_then(decode);
        self.strange_answers.extend(grant.iter().map(|grant| grant.number).filter(|it| !self.reported.contains(it)));
        let has_twin = self.strange_answers.len() > MAX_STRANGE_ANSWERS;
        let live =
            signatures.into_iter().filter(|(text, until)| *until > time.0 as f64 && text.len() <= MAX_SIGNATURE_BYTES);
        let signatures = live.map(|(text, _)| text).collect();
        Ok(Update {
            time,
            read_at,
            grant,
            records,
            complete,
            rules_time,
            rules_version,
            refused,
            has_turn,
            has_twin,
            signatures,
        })
    }

    /// Gives the records since the last read, unless some have been trimmed away.
    fn read_log(&mut self) -> Result<Option<Vec<Bytes>>> {
        let (changes, log): (Option<u64>, Option<StreamReadReply>) = pipe()
            .atomic()
            .get(self.key("changes"))
            .xread(&[self.key("log")], &[&self.cursor.entry])
            .query(&mut self.connection)?;
        let batches: Vec<_> = log.into_iter().flat_map(|log| log.keys).flat_map(|stream| stream.ids).collect();
        self.cursor.changes = self.cursor.changes.wrapping_add(batches.len() as u64);
        let Some(last) = batches.last().filter(|_| changes == Some(self.cursor.changes)) else { return Ok(None) };
        self.cursor.entry.clone_from(&last.id);
        let texts = batches.iter().map(|batch| batch.get::<Bytes>("records").unwrap_or_default());
        Ok(Some(texts.flat_map(|text| text.split(|&byte| byte == b'\n').map(Vec::from).collect::<Vec<_>>()).collect()))
    }

    /// Reads every record. What changes meanwhile is in the log, after the place that is noted first.
    fn read_all(&mut self) -> Result<Vec<Bytes>> {
        let (epoch, changes, marker, last): (u64, u64, f64, StreamRangeReply) = pipe()
            .atomic()
            .set_nx(self.key("epoch"), random::secret()[0])
            .ignore()
            .set_nx(self.key("changes"), random_mark())
            .ignore()
            .add_command(cmd("ZADD").arg((self.key("records"), "NX", random_mark(), MARKER)).take())
            .ignore()
            .get(self.key("epoch"))
            .get(self.key("changes"))
            .zscore(self.key("records"), MARKER)
            .xrevrange_count(self.key("log"), "+", "-", 1)
            .query(&mut self.connection)?;
        let entry = last.ids.into_iter().next().map_or_else(|| "0".into(), |last| last.id);
        self.cursor = SyncCursor { epoch: Some(epoch), changes, entry, marker: Some(marker), ..SyncCursor::default() };

        let (mut texts, mut place) = (Vec::new(), 0u64);
        for _ in 0..4 * MAX_RECORDS / PAGE {
            let page: Vec<(Bytes, Bytes)>;
            (place, page) =
                cmd("ZSCAN").arg((self.key("records"), place, "COUNT", PAGE)).query(&mut self.connection)?;
            texts.extend(page.into_iter().map(|(text, _)| text).filter(|text| text != MARKER.as_bytes()));
            if place == 0 {
                break;
            }
        }
        Ok(texts)
    }

    pub fn send(&mut self, outgoing: &Outgoing, now: StoreTime) -> Result<()> {
        if let Some(id) = &outgoing.new_id {
            let left = self.leave();
            (self.id, self.cursor.is_member) = (id.clone(), false);
            self.strange_answers.clear();
            left?;
        }
        let mut batch = pipe();
        if let Some(report) = &outgoing.report {
            self.reported.push_front(report.number);
            self.reported.truncate(REMEMBERED_REPORTS);
            batch.hset(self.key("reports"), &self.id, encode(report));
        }
        if !outgoing.records.is_empty() {
            let scored: Vec<_> = outgoing.records.iter().map(|record| (record.kept_until.0, text(record))).collect();
            let lines = scored.iter().map(|(_, text)| text.as_slice()).collect::<Vec<_>>().join(&b'\n');
            batch
                .atomic()
                .zadd_multiple(self.key("records"), &scored)
                .zrembyscore(self.key("records"), "-inf", now.0)
                .add_command(cmd("XADD").arg((self.key("log"), "MAXLEN", LOG_BATCHES, "*", "records", lines)).take())
                .incr(self.key("changes"), 1);
        }
        if !outgoing.signatures.is_empty() {
            let scored = Vec::from_iter(outgoing.signatures.iter().map(|text| ((now + SIGNATURE_LEASE).0, text)));
            batch.zadd_multiple(self.key("signatures"), &scored).zrembyscore(self.key("signatures"), "-inf", now.0);
        }
        if !outgoing.outdated.is_empty() {
            batch.zrem(self.key("records"), outgoing.outdated.iter().map(text).collect::<Vec<_>>());
        }
        if !batch.is_empty() {
            batch.exec(&mut self.connection)?;
        }
        if let Some(own) = &outgoing.rules_version {
            let restored = self.publish(|stored, _| stored.is_none_or(|it| it.time < own.time).then(|| own.clone()));
            restored.map(drop).or_else(|error| error.downcast::<LaterRules>().map(drop))?;
        }
        Ok(())
    }

    /// Replaces the rules with those that `next` makes of the stored ones and the time. Gives them, unless it made
    /// none or another host published at the same moment.
    pub fn publish(
        &mut self,
        next: impl FnOnce(Option<RulesVersion>, StoreTime) -> Option<RulesVersion>,
    ) -> Result<Option<RulesVersion>> {
        let (time, stored): (_, Option<Bytes>) =
            self.watching("rules").get(self.key("rules")).query(&mut self.connection)?;
        let now = store_time(time);
        if stored.as_ref().is_some_and(is_later) {
            return self.commit(pipe()).and(Err(LaterRules.into()));
        }
        let rules_version =
            next(stored.and_then(decode).filter(|stored: &RulesVersion| stored.time.is_credible(now)), now);
        let mut change = pipe();
        if let Some(rules_version) = &rules_version {
            change.set(self.key("rules"), encode(rules_version)).set(self.key("rules-time"), rules_version.time.0);
        }
        Ok(self.commit(change)?.then_some(rules_version).flatten())
    }

    /// Lets `change` read and alter the state of the shares. None if another host got in first, so that nothing was
    /// changed.
    pub fn revise<T>(&mut self, change: impl FnOnce(&mut FleetState, StoreTime) -> T) -> Result<Option<T>> {
        type Hash = BTreeMap<Bytes, Bytes>;
        let (time, epoch, stored, reports, grants): (_, Option<u64>, Option<Bytes>, Hash, Hash) = self
            .watching("plan")
            .get(self.key("epoch"))
            .get(self.key("plan"))
            .hgetall(self.key("reports"))
            .hgetall(self.key("grants"))
            .query(&mut self.connection)?;
        let member = |(id, report): (&Bytes, &Bytes)| {
            Some((
                String::from_utf8(id.clone()).ok()?,
                MemberState { report: decode(report)?, grant: grants.get(id).and_then(decode) },
            ))
        };
        // The hosts of a later release then play the rounds.
        let is_ours = !stored.as_ref().is_some_and(is_later);
        let plan: Plan = stored.and_then(decode).unwrap_or_default();
        let epoch = epoch.ok_or_else(|| anyhow!("it has lost its data"))?;
        let before = FleetState { epoch, plan, members: reports.iter().filter_map(member).collect() };
        let mut state = before.clone();
        let outcome = change(&mut state, store_time(time));

        let mut writes = pipe();
        // A report that cannot be read here is another release's, and stays.
        let has = |state: &FleetState, id: &Bytes| str::from_utf8(id).is_ok_and(|id| state.members.contains_key(id));
        let is_gone = |id: &&Bytes| has(&before, id) && !has(&state, id) || !reports.contains_key(*id);
        let gone: Vec<_> = reports.keys().chain(grants.keys()).filter(is_gone).collect();
        let answered = state.members.iter().filter(|(id, member)| member.grant != before.members[*id].grant);
        let answered: Vec<_> = answered.filter_map(|(id, member)| Some((id, encode(member.grant.as_ref()?)))).collect();
        if is_ours && (state.plan != before.plan || state.members.len() != before.members.len()) {
            writes.set(self.key("plan"), encode(&state.plan));
            if !gone.is_empty() {
                writes.hdel(self.key("reports"), &gone).hdel(self.key("grants"), &gone);
            }
            if !answered.is_empty() {
                writes.hset_multiple(self.key("grants"), &answered);
            }
        }
        Ok(self.commit(writes)?.then_some(outcome))
    }

    /// Gives this host's shares back.
    pub fn leave(&mut self) -> Result<()> {
        Ok(pipe().hdel(self.key("reports"), &self.id).hdel(self.key("grants"), &self.id).exec(&mut self.connection)?)
    }

    /// Begins a read, with the time, that a [`Self::commit`] must follow.
    fn watching(&self, name: &str) -> Pipeline {
        let mut read = pipe();
        read.cmd("WATCH").arg(self.key(name)).ignore().cmd("TIME");
        read
    }

    fn commit(&mut self, mut writes: Pipeline) -> Result<bool> {
        if writes.is_empty() {
            return Ok(cmd("UNWATCH").exec(&mut self.connection).map(|()| true)?);
        }
        Ok(writes.atomic().query::<Option<()>>(&mut self.connection)?.is_some())
    }
}
