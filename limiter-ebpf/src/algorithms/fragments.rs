//! What is known of the fragmented datagrams that are under way, so that each is judged whole.
//!
//! A fragment that comes before its first one is early, or an orphan if the first never comes. The kernel keeps it for
//! a timeout of 30 s, or 60 s in IPv6, in 4 MB for each family. So early fragments draw on two allowances: their
//! source's, and one that all sources share. Both get them back when the first fragment passes.
//!
//! The allowances count in pages, which is what a fragment takes under XDP. There are two shared ones, so that orphans
//! from spoofed sources leave room for the sources whose datagrams have lately passed. Each holds 128 pages and gains
//! 120 in a timeout, so together they fill at most half of that memory.

use super::gcra::{self, Bucket};
use crate::net::packet::Tunnel;
use crate::{
    base::{
        time::Nanos,
        verifier::bounded_index,
        word::{AtomicWords, Word},
    },
    collections::{
        expiring::{ExpiringSet, Time},
        hash::Secret,
    },
    net::packet::{Amount, Packet},
};

/// At a million first fragments a second, a datagram is remembered for about 16 ms.
const DATAGRAMS: usize = 1 << 14;
const SOURCES: usize = 1 << 12;
/// A datagram is forgotten this long after its latest fragment.
const MEMORY: u64 = 4 * Nanos::SECOND;
/// A source is known for this many seconds after one of its first fragments has passed.
const KNOWN: u64 = 120;

/// This many bytes of a fragment fit in a page.
const PAGE: u64 = 3800;
/// A new datagram may begin while its source owes at most the first of these pages, and all together the second.
const SOURCE_PAGES: u64 = 16;
const SHARED_PAGES: u64 = 64;
/// One that has begun may go on for this many more, which is enough for the largest.
const FURTHER_PAGES: u64 = 64;
/// For IPv4, a source's allowance and a shared one gain a page in these times. For IPv6 they take twice as long.
const SOURCE_INTERVAL: u64 = Nanos::SECOND;
const SHARED_INTERVAL: u64 = Nanos::SECOND / 4;

/// All zeroes are an empty one.
#[repr(C)]
#[derive(Debug)]
pub struct Fragments {
    secret: [Word; 2],
    /// The shared allowances, by family and by whether the source is known.
    shared: [Word; 4],
    padding: [Word; 2],
    /// Sources that have the same hash share an allowance.
    sources: [Word; SOURCES],
    known: ExpiringSet<SOURCES, 2>,
    datagrams: [Datagram; DATAGRAMS],
}

// SAFETY: it is a `repr(C)` struct of words.
unsafe impl AtomicWords for Fragments {}
// SAFETY: a word may be zero.
unsafe impl bytemuck::Zeroable for Fragments {}

/// How far a datagram has come.
#[repr(u64)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Early fragments have passed, from a source that was new or known.
    EarlyFromNew = 0,
    EarlyFromKnown = 1,
    /// An early fragment has been dropped.
    Incomplete,
    /// Its first fragment has a verdict.
    Judged,
}

/// A fragment that races with the replacement of its record may follow the other datagram.
#[repr(C)]
#[derive(Debug)]
pub struct Datagram {
    hash: Word,
    latest: Word,
    /// Its [`Progress`], and above that the [`Amount`] of its early fragments, or of those that are paid for.
    progress: Word,
    /// These are of the first fragment: its verdict, its selector and source port, and where its rules are listed.
    pub verdict: Word,
    pub ports: Word,
    pub policy: Word,
    pub rules: Word,
    pub matched: Word,
}

impl Datagram {
    #[inline(always)]
    pub fn is(&self, progress: Progress) -> bool {
        self.progress.get() as u32 == progress as u32
    }

    #[inline(always)]
    fn is_early(&self) -> bool {
        self.progress.get() as u32 <= Progress::EarlyFromKnown as u32
    }

    #[inline(always)]
    pub fn amount(&self) -> Amount {
        Amount((self.progress.get() >> 32) as u32)
    }

    /// Gives what has passed before the first fragment.
    #[inline(always)]
    pub fn early(&self) -> Amount {
        if self.is_early() { self.amount() } else { Amount(0) }
    }

    #[inline(always)]
    pub fn advance(&self, progress: Progress, amount: Amount) {
        self.progress.set(u64::from(amount.0) << 32 | progress as u64);
    }
}

impl Fragments {
    /// Readies an empty one.
    pub fn initialise(&self, secret: [u64; 2]) {
        self.secret.iter().zip(secret).for_each(|(word, value)| word.set(value));
    }

    #[inline(always)]
    fn secret(&self) -> Secret {
        Secret::new([self.secret[0].get(), self.secret[1].get()])
    }

    #[inline(always)]
    pub fn hash(&self, Packet { source, destination, family, fragment, delivery, .. }: &Packet) -> u64 {
        let secret = self.secret();
        if delivery.tunnel == Tunnel::FRAGMENTED {
            return secret.mix(secret.spread(fragment.id.into()));
        }
        let start = source.high ^ secret.spread(u64::from(fragment.id) << 1 | family.index() as u64);
        secret.mix(secret.chain(secret.chain(secret.chain(start, source.low), destination.high), destination.low))
    }

    #[inline(always)]
    fn candidate(&self, hash: u64, way: u64) -> &Datagram {
        &self.datagrams[bounded_index((hash ^ way) as usize, DATAGRAMS)]
    }

    #[inline(always)]
    pub fn find(&self, hash: u64, now: Nanos) -> Option<&Datagram> {
        let datagram = self.candidate(hash, (self.candidate(hash, 0).hash.get() != hash).into());
        let is_live = datagram.hash.get() == hash && now.0 < datagram.latest.get().wrapping_add(MEMORY);
        is_live.then_some(datagram).inspect(|datagram| datagram.latest.set(now.0))
    }

    /// Gives the datagram's record, which is that of one with no early fragments if it is new.
    #[inline(always)]
    pub fn find_or_insert(&self, hash: u64, now: Nanos) -> &Datagram {
        self.find(hash, now).unwrap_or_else(|| {
            let [first, second] = [0, 1].map(|way| self.candidate(hash, way));
            let is_second = first.hash.get() != hash && second.latest.get() < first.latest.get();
            let datagram = self.candidate(hash, is_second.into());
            datagram.advance(Progress::EarlyFromNew, Amount(0));
            datagram.latest.set(now.0);
            datagram.hash.set(hash);
            datagram
        })
    }

    #[inline(always)]
    fn source(&self, packet: &Packet) -> u64 {
        self.secret().source(packet.source_kind, packet.source)
    }

    /// Gives the source's allowance and the shared one, each with its interval and the pages that let a datagram begin.
    #[inline(always)]
    fn allowances(&self, packet: &Packet, datagram: &Datagram) -> [(&Word, u64, u64); 2] {
        let family = packet.family.index();
        let own = &self.sources[bounded_index(self.source(packet) as usize, SOURCES)];
        let shared = &self.shared[bounded_index(2 * family + (datagram.progress.get() & 1) as usize, 4)];
        [(own, SOURCE_INTERVAL << family, SOURCE_PAGES), (shared, SHARED_INTERVAL << family, SHARED_PAGES)]
    }

    /// Says whether an early fragment may pass, and takes note of it. `is_wanted` says that no rule has refused it.
    #[inline(always)]
    pub fn admit_early(&self, packet: &Packet, is_wanted: bool, now: Nanos) -> bool {
        let datagram = self.find_or_insert(self.hash(packet), now);
        if !datagram.is_early() {
            return is_wanted && datagram.is(Progress::Judged);
        }
        let before = datagram.amount();
        if before == Amount(0) && self.known.row(self.source(packet)).find(Time::of(now)).is_some() {
            datagram.advance(Progress::EarlyFromKnown, before);
        }
        let after = before.plus(packet.amount());
        let more = pages(after).saturating_sub(pages(before)).max(1);
        let further = if before == Amount(0) { 0 } else { FURTHER_PAGES };
        let take = |(state, interval, room): (&Word, u64, u64)| {
            let bucket = Bucket::every(interval, room + FURTHER_PAGES);
            Bucket { capacity: interval * (room + further), ..bucket }.take(state, now.0, more * interval)
        };
        let [own, shared] = self.allowances(packet, datagram);
        let fits = is_wanted && take(own) && {
            let fits = take(shared);
            if !fits {
                gcra::refund(own.0, more * own.1);
            }
            fits
        };
        let progress = if fits { datagram.progress.get() & 1 } else { Progress::Incomplete as u64 };
        datagram.progress.set(u64::from(after.0) << 32 | progress);
        fits
    }

    /// Takes note that a first fragment is within its limits.
    #[inline(always)]
    pub fn redeem(&self, packet: &Packet, datagram: &Datagram, now: Nanos) {
        self.known.row(self.source(packet)).insert(Time::of(now).after(KNOWN));
        let early = datagram.early();
        if early != Amount(0) {
            for (state, interval, _) in self.allowances(packet, datagram) {
                gcra::refund(state, pages(early) * interval);
            }
        }
    }
}

/// Each fragment takes a page, and a jumbo one more.
#[inline(always)]
fn pages(amount: Amount) -> u64 {
    amount.packets() + amount.bytes().saturating_sub(amount.packets() * PAGE / 2) / PAGE
}
