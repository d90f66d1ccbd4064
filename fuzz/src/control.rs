//! The control protocol. An input is some requests, a line each, and they meet the parts of the daemon that need no
//! kernel. `tests/tests/veth/requests.rs` sends mutations of the same seeds to a real one.

use std::{collections::HashSet, fs, time::Duration};

use limiter::{
    api::protocol::Request,
    breakers::breaker::{Breaker, Signal},
    compile::lists::BulkList,
    config::{BreakerTerms, Config, edit::Keys, fleet},
    daemon::rules::Running,
    lists::entries::{Edit, Entries, Owner, Terms},
    sim::example::Example,
    types::text::seconds,
};
use limiter_ebpf::base::time::Nanos;

use crate::{
    Target, assert_one_safe_line,
    config::{RULES, load, meaning, prints_itself, sends_packets},
};

pub const TARGET: Target = Target { name: "control", seeds, check };

const NOW: Nanos = Nanos(1 << 50);

pub fn requests() -> Vec<Vec<u8>> {
    include_str!("../seeds/requests.jsonl").lines().map(Vec::from).collect()
}

fn seeds() -> Vec<Vec<u8>> {
    requests().windows(3).map(|lines| lines.join(&b'\n')).collect()
}

fn check(input: &[u8]) -> bool {
    let lines = input.split(|&byte| byte == b'\n');
    let requests: Vec<Request> = lines.clone().filter_map(|line| serde_json::from_slice(line).ok()).collect();
    let (mut rules, mut entries, mut breaker) = (None, Entries::default(), Breaker::new(BreakerTerms::default()));
    for request in &requests {
        let line = serde_json::to_string(request).unwrap();
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Request>(&line).unwrap()).unwrap(), line);
        let mut change = |name, keys, duration| {
            edit(&mut rules.get_or_insert_with(|| load(RULES.as_bytes())).0, name, keys, duration);
        };
        match request {
            Request::Set { name, keys, duration } => change(name, Some(keys), *duration),
            Request::Unset { name, duration } => change(name, None, *duration),
            Request::AddEntries(addition) => {
                let until = addition.duration.map_or(Nanos(u64::MAX), |duration| NOW.after(duration));
                assert!(until >= NOW && addition.duration.is_none_or(|duration| !seconds(duration).is_empty()));
                let edit = Edit::Put(Terms { until, reason: None, forced: false, owner: Owner::default() }.into());
                entries.set(addition.kind, addition.ranges.iter().map(|&range| (range, edit.clone())));
                assert_eq!(entries.count(addition.kind, NOW), entries.iter(addition.kind, NOW).count());
                BulkList::new(entries.recent(NOW).into_iter().collect(), &[]);
            }
            Request::RemoveEntries { kind, ranges, .. } => {
                entries.set(*kind, ranges.iter().map(|&range| (range, Edit::Remove(None))));
                assert!(ranges.iter().all(|range| entries.get(*kind, range, NOW).next().is_none()));
            }
            Request::Report { calls, .. } => {
                breaker.record(Signal::Reports, *calls, NOW);
                assert_one_safe_line(&breaker.cause().to_string());
            }
            Request::Why(question) => match question.packet() {
                Ok((traffic, conditions)) => traffic.into_iter().for_each(|traffic| {
                    let (source, established) = (question.source, question.established);
                    let example =
                        Example { source, destination: source, traffic, conditions: conditions.clone(), established };
                    assert!(example.bytes().len() >= 20);
                }),
                Err(why) => assert_one_safe_line(&why),
            },
            Request::Publish { text } => match fleet::published(text) {
                Ok(published) => {
                    let mut config = Config::parse(RULES).unwrap();
                    if let Err(problem) = config.adopt(&published) {
                        assert!(problem.message.contains("no list named"), "{problem}");
                    }
                    let names: HashSet<_> = config.rules.iter().map(|rule| &rule.name).collect();
                    assert_eq!(names.len(), config.rules.len(), "two rules have one name");
                    sends_packets(&config).unwrap_or_else(|problem| assert_one_safe_line(&problem.message));
                }
                Err(problem) => assert_one_safe_line(&problem.message),
            },
            _ => {}
        }
    }
    requests.len() == lines.count()
}

/// A change is refused in one line and perhaps a fix, or is in force, saved in a form that loads, and touches no other
/// rule.
fn edit(running: &mut Running, name: &str, keys: Option<&Keys>, duration: Option<Duration>) {
    let (next, save) = match running.edited(name, keys, duration) {
        Ok((next, _)) if sends_packets(&next.config).is_err() => return,
        Ok(edited) => edited,
        Err(error) => return format!("{error:#}").splitn(2, "\n  fix: ").for_each(assert_one_safe_line),
    };
    assert_eq!(next.config.rules.iter().any(|rule| rule.name == limiter::types::text::bare(name)), keys.is_some());
    let others = |config: &Config| {
        let mut config = config.clone();
        config.rules.retain(|rule| rule.name != limiter::types::text::bare(name));
        config.rules.sort_by(|a, b| a.name.cmp(&b.name));
        meaning(&config)
    };
    assert_eq!(others(&next.config), others(&running.config));
    prints_itself(&next);
    assert_eq!(save.is_some(), duration.is_none());
    if let Some(save) = save {
        fs::write(save.path, save.after).unwrap();
        assert_eq!(meaning(&next.reloaded().unwrap().config), meaning(&next.config));
    }
    *running = next;
}
