//! What a host reads from a fleet's store. An input has a value on each line.

use limiter::fleet::{
    StoreTime,
    encoding::{decode, encode},
    lease::Report,
    plan::{FleetState, MemberState},
    replica::{Record, Replica},
};
use limiter_ebpf::algorithms::share::Share;

use crate::{Target, assert_one_safe_line};

pub const TARGET: Target = Target { name: "fleet", seeds, check };

const NOW: StoreTime = StoreTime(1_000_000);

fn seeds() -> Vec<Vec<u8>> {
    [include_str!("../seeds/shares.jsonl"), include_str!("../seeds/records.jsonl")].map(Vec::from).into()
}

fn check(input: &[u8]) -> bool {
    let lines = || input.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
    let (mut state, mut records, mut read) = (FleetState::default(), Vec::new(), 0);
    for line in lines() {
        if let Some(report) = decode::<Report>(line) {
            assert_one_safe_line(report.host.as_str());
            assert_eq!(decode(encode(&report)).as_ref(), Some(&report));
            state.members.insert(read.to_string(), MemberState { report, grant: None });
        } else if let (Some(grant), Some(mut member)) = (decode(line), state.members.last_entry()) {
            member.get_mut().grant = Some(grant);
        } else if let Some(plan) = decode(line) {
            state.plan = plan;
        } else if let Ok(record) = serde_json::from_slice::<Record>(line) {
            records.extend((record.target.can_travel() && record.time.is_credible(NOW)).then_some(record));
        } else {
            continue;
        }
        read += 1;
    }
    answers_every_report(state);
    merges_in_any_order(records);
    read == lines().count()
}

fn answers_every_report(mut state: FleetState) {
    state.settle(NOW);
    for member in state.members.values() {
        let leases = &member.answer().expect("a report has no answer").leases;
        assert_eq!(leases.len(), member.report.claims.len());
        assert!(leases.iter().all(|lease| lease.share <= Share::WHOLE), "{leases:?}");
    }
}

fn merges_in_any_order(mut records: Vec<Record>) {
    let [forwards, backwards] = [(); 2].map(|()| {
        let mut replica = Replica::default();
        records.reverse();
        replica.merge(records.clone(), true, NOW);
        Vec::from_iter(replica.records().cloned())
    });
    assert_eq!(forwards, backwards);
}
