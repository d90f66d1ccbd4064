//! One connection to the store: every key and command that the fleet uses, and the checks on what comes back.
//!
//! | `limiter:{NAME}:` | Type | Holds |
//! |---|---|---|
//! | `epoch` | string | A random number. A new one shows that the data was lost. |
//! | `records` | sorted set | Each [`Record`], by when it can be thrown away. |
//! | `log`, `changes` | stream, string | The latest batches of records, and how many there have ever been. |
//! | `rules`, `rules-time` | strings | The [`Edition`], and its time. |
//! | `reports`, `grants` | hashes | By host, its [`Report`] and its [`Grant`]. |
//! | `plan`, `turn` | strings | The [`Plan`], and who works out the next. |

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use redis::{
    Connection, Pipeline, cmd, pipe,
    streams::{StreamRangeReply, StreamReadReply},
};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Edition, StoreTime,
    access::Access,
    lease::{Grant, Report},
    plan::{Board, Plan, Seat},
    replica::{MAX_RECORDS, Record},
};

const PATIENCE: Duration = Duration::from_secs(3);
/// The least time between two rounds of planning.
const TURN: Duration = Duration::from_millis(200);
/// A host that falls further behind than this many batches reads all the records again.
const LOG_BATCHES: usize = 1024;
const PAGE: usize = 4096;

/// What one look at the store shows.
#[derive(Debug)]
pub struct News {
    time: StoreTime,
    read_at: Instant,
    pub grant: Option<Grant>,
    pub records: Vec<Record>,
    /// `records` are all that the store has, and what was sent before may be lost.
    pub complete: bool,
    /// The time of the store's rules, and the rules themselves when they are new to this connection.
    pub rules_time: StoreTime,
    pub edition: Option<Edition>,
    /// How many values made no sense, and were left out.
    pub refused: usize,
    /// This host should plan the next round.
    pub has_turn: bool,
}

impl News {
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
    pub edition: Option<Edition>,
    /// More records are waiting.
    pub more: bool,
}

/// How far a connection has read.
#[derive(Default)]
struct Cursor {
    epoch: Option<u64>,
    changes: u64,
    entry: String,
    rules_time: Option<StoreTime>,
}

pub struct Session {
    connection: Connection,
    prefix: String,
    id: String,
    cursor: Cursor,
}

type Bytes = Vec<u8>;

fn encode(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("plain data")
}

fn decode<T: DeserializeOwned>(bytes: impl AsRef<[u8]>) -> Option<T> {
    serde_json::from_slice(bytes.as_ref()).ok()
}

fn store_time((seconds, micros): (u64, u64)) -> StoreTime {
    StoreTime(0) + Duration::from_secs(seconds.min(1 << 40)) + Duration::from_micros(micros)
}

impl Session {
    /// Connects as the host `id`.
    pub fn open(access: &Access, id: &str) -> Result<Self> {
        let connection = access.client()?.get_connection_with_timeout(PATIENCE)?;
        connection.set_read_timeout(Some(PATIENCE))?;
        connection.set_write_timeout(Some(PATIENCE))?;
        Ok(Self {
            connection,
            prefix: format!("limiter:{{{}}}:", access.fleet),
            id: id.into(),
            cursor: Cursor::default(),
        })
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn poll(&mut self) -> Result<News> {
        let turn = (self.key("turn"), &self.id, "NX", "PX", TURN.as_millis() as u64);
        let (time, marks, grant, has_turn): (_, [Option<Bytes>; 3], Option<Bytes>, bool) = pipe()
            .cmd("TIME")
            .add_command(cmd("MGET").arg(&["epoch", "changes", "rules-time"].map(|name| self.key(name))).take())
            .hget(self.key("grants"), &self.id)
            .add_command(cmd("SET").arg(turn).take())
            .query(&mut self.connection)?;
        let (time, read_at) = (store_time(time), Instant::now());
        let [epoch, changes, rules_time] = marks.map(|mark| mark.and_then(decode::<u64>));

        let logged = if epoch.is_none() || epoch != self.cursor.epoch {
            None
        } else if changes.unwrap_or(0) == self.cursor.changes {
            Some(Vec::new())
        } else {
            self.read_log()?
        };
        let complete = logged.is_none();
        let texts = logged.map_or_else(|| self.read_all(epoch), Ok)?;
        let sound = |record: &Record| record.target.can_travel() && record.time.is_credible(time);
        let records: Vec<_> = texts.iter().filter_map(decode).filter(sound).collect();
        let mut refused = texts.len() - records.len();

        let rules_time = rules_time.map(StoreTime).filter(|rules| rules.is_credible(time)).unwrap_or_default();
        let mut edition = None;
        if self.cursor.rules_time.replace(rules_time) != Some(rules_time) && rules_time != StoreTime(0) {
            let text: Option<Bytes> = cmd("GET").arg(self.key("rules")).query(&mut self.connection)?;
            edition = text.and_then(decode).filter(|edition: &Edition| edition.time.is_credible(time));
            refused += usize::from(edition.is_none());
        }
        let grant = grant.and_then(decode);
        Ok(News { time, read_at, grant, records, complete, rules_time, edition, refused, has_turn })
    }

    /// The records since the last read, unless some have been trimmed away.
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

    /// Every record. What changes meanwhile is in the log, after the place that is noted first.
    fn read_all(&mut self, epoch: Option<u64>) -> Result<Vec<Bytes>> {
        let mut start = pipe();
        start.atomic();
        if epoch.is_none() {
            start.set_nx(self.key("epoch"), crate::compile::secret()[0]).ignore();
        }
        let (epoch, changes, last): (u64, Option<u64>, StreamRangeReply) = start
            .get(self.key("epoch"))
            .get(self.key("changes"))
            .xrevrange_count(self.key("log"), "+", "-", 1)
            .query(&mut self.connection)?;
        let entry = last.ids.into_iter().next().map_or_else(|| "0".into(), |last| last.id);
        self.cursor = Cursor { epoch: Some(epoch), changes: changes.unwrap_or(0), entry, rules_time: None };

        let (mut texts, mut place) = (Vec::new(), 0u64);
        for _ in 0..4 * MAX_RECORDS / PAGE {
            let page: Vec<(Bytes, Bytes)>;
            (place, page) =
                cmd("ZSCAN").arg((self.key("records"), place, "COUNT", PAGE)).query(&mut self.connection)?;
            texts.extend(page.into_iter().map(|(text, _)| text));
            if place == 0 {
                break;
            }
        }
        Ok(texts)
    }

    pub fn send(&mut self, outgoing: &Outgoing, now: StoreTime) -> Result<()> {
        let mut batch = pipe();
        if let Some(report) = &outgoing.report {
            batch.hset(self.key("reports"), &self.id, encode(report));
        }
        if !outgoing.records.is_empty() {
            let scored: Vec<_> = outgoing.records.iter().map(|record| (record.kept_until.0, encode(record))).collect();
            let lines = scored.iter().map(|(_, text)| text.as_slice()).collect::<Vec<_>>().join(&b'\n');
            batch
                .atomic()
                .zadd_multiple(self.key("records"), &scored)
                .zrembyscore(self.key("records"), "-inf", now.0)
                .add_command(cmd("XADD").arg((self.key("log"), "MAXLEN", LOG_BATCHES, "*", "records", lines)).take())
                .incr(self.key("changes"), 1);
        }
        if !outgoing.outdated.is_empty() {
            batch.zrem(self.key("records"), outgoing.outdated.iter().map(encode).collect::<Vec<_>>());
        }
        if !batch.is_empty() {
            batch.exec(&mut self.connection)?;
        }
        if let Some(own) = &outgoing.edition {
            self.publish(|stored, _| stored.is_none_or(|stored| stored.time < own.time).then(|| own.clone()))?;
        }
        Ok(())
    }

    /// Replaces the rules with those that `next` makes of the stored ones and the time. Gives them, unless it made
    /// none or another host published at the same moment.
    pub fn publish(
        &mut self,
        next: impl FnOnce(Option<Edition>, StoreTime) -> Option<Edition>,
    ) -> Result<Option<Edition>> {
        let (time, stored): (_, Option<Bytes>) =
            self.watching("rules").get(self.key("rules")).query(&mut self.connection)?;
        let now = store_time(time);
        let edition = next(stored.and_then(decode).filter(|stored: &Edition| stored.time.is_credible(now)), now);
        let mut change = pipe();
        if let Some(edition) = &edition {
            change.set(self.key("rules"), encode(edition)).set(self.key("rules-time"), edition.time.0);
        }
        Ok(self.commit(change)?.then_some(edition).flatten())
    }

    /// Lets `change` look at the board and alter it. None if another host got in first, so that nothing was changed.
    pub fn revise<T>(&mut self, change: impl FnOnce(&mut Board, StoreTime) -> T) -> Result<Option<T>> {
        type Hash = BTreeMap<Bytes, Bytes>;
        let (time, epoch, stored, reports, grants): (_, Option<u64>, Option<Bytes>, Hash, Hash) = self
            .watching("plan")
            .get(self.key("epoch"))
            .get(self.key("plan"))
            .hgetall(self.key("reports"))
            .hgetall(self.key("grants"))
            .query(&mut self.connection)?;
        let seat = |(id, report): (&Bytes, &Bytes)| {
            Some((
                String::from_utf8(id.clone()).ok()?,
                Seat { report: decode(report)?, grant: grants.get(id).and_then(decode) },
            ))
        };
        let plan: Plan = stored.and_then(decode).unwrap_or_default();
        let epoch = epoch.ok_or_else(|| anyhow!("it has lost its data"))?;
        let before = Board { epoch, plan, seats: reports.iter().filter_map(seat).collect() };
        let mut board = before.clone();
        let outcome = change(&mut board, store_time(time));

        let mut writes = pipe();
        let stays = |id: &&Bytes| str::from_utf8(id).is_ok_and(|id| board.seats.contains_key(id));
        let gone: Vec<_> = reports.keys().chain(grants.keys()).filter(|id| !stays(id)).collect();
        let answered = board.seats.iter().filter(|(id, seat)| seat.grant != before.seats[*id].grant);
        let answered: Vec<_> = answered.map(|(id, seat)| (id, encode(&seat.grant))).collect();
        if board.plan != before.plan || board.seats.len() != before.seats.len() {
            writes.set(self.key("plan"), encode(&board.plan));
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
