use std::time::Duration;

use crate::{
    bans::{BanOutcome, Bans},
    config::BanTerms,
    types::addresses::AddressRange,
};
use limiter_ebpf::{abi::bans::MAX_BANS, base::time::Nanos};

use crate::testing::source;

const TERMS: BanTerms = BanTerms {
    after: 10,
    within: Duration::from_secs(10),
    first: Duration::from_secs(60),
    max: Duration::from_secs(300),
};

/// The length in seconds of the ban for an offence at this second.
fn offend(bans: &mut Bans, range: AddressRange, second: u64) -> Result<u64, BanOutcome> {
    let now = Nanos(second * Nanos::SECOND);
    while bans.release(now).is_some() {}
    match bans.ban(range, &"dns".into(), &TERMS, false, now) {
        BanOutcome::Banned(record, _) => Ok(record.length.as_secs()),
        other => Err(other),
    }
}

#[test]
fn repeats_double_a_ban_up_to_its_max_and_good_behaviour_brings_it_down() {
    let mut bans = Bans::default();
    let lengths =
        [0, 59, 60, 180, 420, 720, 1020 + 1200, 100_000].map(|second| offend(&mut bans, source(1).into(), second));
    assert_eq!(lengths, [Ok(60), Err(BanOutcome::AlreadyBanned), Ok(120), Ok(240), Ok(300), Ok(300), Ok(150), Ok(60)]);
}

#[test]
fn a_clean_record_takes_no_memory() {
    let mut bans = Bans::default();
    offend(&mut bans, source(1).into(), 0).unwrap();
    for second in [60, 180] {
        while bans.release(Nanos(second * Nanos::SECOND)).is_some() {}
        assert_eq!((bans.active(), bans.records().count()), (0, usize::from(second == 60)));
    }
    assert_eq!(bans.lengths(), <[_; 3]>::default());
}

#[test]
fn a_full_table_ends_a_spoofable_ban_first_and_a_source_that_floods_on_outlasts_the_others() {
    let mut bans = Bans::default();
    let mut ban = |number, is_spoofable, second: u64| match bans.ban(
        source(number).into(),
        &"dns".into(),
        &TERMS,
        is_spoofable,
        Nanos(second * Nanos::SECOND),
    ) {
        BanOutcome::Banned(record, displaced) => (record.length.as_secs(), displaced),
        other => panic!("{other:?}"),
    };
    assert!((0..MAX_BANS).all(|n| ban(n, n >= MAX_BANS - 2, u64::from(n) / 100_000) == (60, None)));
    let [first, second, real] = [MAX_BANS - 2, MAX_BANS - 1, MAX_BANS];
    assert_eq!(ban(real, true, 3), (60, Some(source(first).into())));
    assert_eq!(ban(first, true, 3), (120, Some(source(second).into())));
    assert_eq!(ban(real + 1, false, 4), (60, Some(source(real).into())));
    assert_eq!(ban(real + 2, false, 4), (60, Some(source(first).into())));
    assert_eq!(ban(real + 3, true, 4), (60, Some(source(0).into())));
    assert_eq!(bans.active(), MAX_BANS as usize);
}

#[test]
fn an_unban_finds_the_bans_around_and_inside_a_range() {
    let mut bans = Bans::default();
    for range in ["2001:db8::/48", "2001:db8:0:5::/64", "2001:db8:1::/64", "10.0.0.0/24", "10.0.0.0", "10.0.1.1"] {
        offend(&mut bans, range.parse().unwrap(), 0).unwrap();
    }
    let found = |range: &str| {
        bans.overlapping(range.parse().unwrap()).iter().map(|(range, _)| range.to_string()).collect::<Vec<_>>()
    };
    assert_eq!(found("2001:db8:0:5::9"), ["2001:db8::/48", "2001:db8:0:5::/64"]);
    assert_eq!(found("10.0.0.0/23"), ["10.0.0.0", "10.0.0.0/24", "10.0.1.1"]);
}
