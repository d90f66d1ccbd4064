//! Blocks and bans, as replicas come to agree on them.

use std::collections::BTreeSet;

use crate::fleet::{
    Label, StoreTime,
    lease::Report,
    replica::{Author, DenyEntry, DenyTarget, Key, Record, Replica},
};

fn target(text: &str) -> DenyTarget {
    DenyTarget::Block(text.parse().unwrap())
}

#[derive(Default)]
struct Host {
    replica: Replica,
    blocked: BTreeSet<Key>,
    /// How much of the log it has read, while it is connected.
    read: Option<usize>,
}

#[derive(Default)]
struct Store {
    records: BTreeSet<Record>,
    log: Vec<Record>,
}

impl Host {
    /// A key with no author is a bare `unblock`.
    fn change(&mut self, key: Key) {
        let lifts = key.1.is_none() || self.blocked.contains(&key);
        self.blocked.retain(|other| *other != key && (other.0 != key.0 || key.1.is_some()));
        self.blocked.extend((!lifts).then(|| key.clone()));
        self.replica.note(key, lifts);
    }

    /// Gives the records that it made. With `delivers` false, the connection breaks before they reach the store.
    fn beat(&mut self, store: &mut Store, now: StoreTime, delivers: bool) -> Vec<Record> {
        let update =
            self.read.map_or_else(|| store.records.iter().cloned().collect(), |read| store.log[read..].to_vec());
        for record in self.replica.merge(update, self.read.is_none(), now) {
            let has_spoken =
                |key: &Key| self.replica.is_pending(key) || self.replica.get(key.0).any(|it| it.key() == *key);
            self.blocked.retain(|key| *key != record.key() && (key.0 != record.target || has_spoken(key)));
            self.blocked.extend(record.entry.as_ref().map(|_| record.key()));
        }
        let entry = DenyEntry { until: StoreTime::NEVER, why: None, probation: None, spoofable: false };
        let current = |key: &Key| self.blocked.contains(key).then(|| entry.clone());
        let made = self.replica.record(3, &Label::new("host"), now, current);
        let [added, removed] = self.replica.outgoing(3, &mut fastrand::Rng::with_seed(now.0));
        self.read = delivers.then_some(store.log.len());
        if delivers {
            store.log.extend(added.clone());
            store.records.extend(added);
            store.records.retain(|record| !removed.contains(record));
        }
        made
    }
}

#[test]
fn after_any_run_of_faults_every_host_and_a_newcomer_have_each_author_s_latest_change_since_the_last_bare_unblock() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut hosts, mut store): ([Host; 4], Store) = Default::default();
        let mut made = Vec::new();
        for step in 0..200 {
            let number = random.usize(..3);
            let host = &mut hosts[number];
            match random.u8(..20) {
                0 => {
                    store = Store::default();
                    hosts.iter_mut().for_each(|host| host.read = None);
                }
                1..8 => {
                    let target = target(&format!("192.0.2.{}", random.u8(..6)));
                    let owner = random.bool().then(|| Label::new("jail"));
                    host.change((
                        target,
                        (random.u8(..5) > 0).then(|| Author { host: Label::new(&number.to_string()), owner }),
                    ));
                }
                roll => made.extend(host.beat(&mut store, StoreTime(10 * step), roll > 10)),
            }
        }
        for step in 200..320 {
            made.extend(hosts[step % 4].beat(&mut store, StoreTime(10 * step as u64), true));
        }
        made.sort();
        let mut expected = BTreeSet::new();
        for record in made {
            expected.retain(|key: &Key| *key != record.key() && (key.0 != record.target || record.author.is_some()));
            expected.extend(record.entry.as_ref().map(|_| record.key()));
        }
        hosts.iter().for_each(|host| assert_eq!(host.blocked, expected, "seed {seed}"));
    }
}

#[test]
fn a_range_that_no_host_could_vouch_for_does_not_travel() {
    for (range, travels) in [("10.0.0.0/8", true), ("0.0.0.0/7", false), ("2001::/16", true), ("::/0", false)] {
        assert_eq!(target(range).can_travel(), travels, "{range}");
    }
    assert!(!DenyTarget::Ban("192.0.2.1-192.0.2.9".parse().unwrap()).can_travel());
}

#[test]
fn a_report_with_a_control_character_or_more_than_the_whole_is_not_read() {
    let report = |host: &str, held: u64| {
        let claim = serde_json::json!({ "subject": "dns", "demand": 0, "held": held, "fallback": 0, "freed": 0 });
        let report = serde_json::json!({ "number": 1, "time": 1, "host": host, "version": 0, "claims": [claim] });
        serde_json::from_value::<Report>(report).is_ok()
    };
    assert_eq!([report("a", 1 << 20), report("a\x1b[2J", 1), report("a", (1 << 20) + 1)], [true, false, false]);
}
