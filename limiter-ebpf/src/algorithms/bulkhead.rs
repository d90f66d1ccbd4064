//! Caps on a service's open connections.
//!
//! A connection takes a slot in a table with the segment that completes its handshake, so SYNs that come to nothing
//! take none. No packet gives a slot back. When a cap is reached, the kernel is asked which of the connections in
//! the table it still holds, and the rest are freed. So the count cannot drift, whatever is spoofed or lost.
//!
//! While some sources hold several slots of a full cap, the daemon lends a few more to the sources that hold none, and
//! closes as many of the others' connections.

use bytemuck::{Pod, Zeroable};

use super::tracker::{FlowKey, Namespace};
use crate::{
    base::{
        time::Nanos,
        verifier::{reloaded, untracked},
        word::{AtomicWords, CacheLine, Word, after},
    },
    collections::{
        hash::Prefix,
        set::WAYS,
        table::{Memory, Table},
    },
    net::address::{Address, ByKind, Family, SourceKind},
};

/// The most slots that one packet looks at for a connection that has closed.
const SWEEP: u32 = 16_384;
/// The pause after looking in vain, for each slot looked at. It holds that work to a few percent of one CPU.
const REST: u64 = 500;
/// The kernel may take this long to act on the segment that took a slot.
const GRACE: u64 = 2 * Nanos::MILLISECOND;

/// A slot's tag is zero while it is free, and this while it is being filled.
const FILLING: u64 = 1;
/// The word, after a connection's own, that holds when it took its slot, and in its lowest bit whether by a cookie.
const CREATED: usize = 5;
/// The next word has its [`Place`].
pub const PLACE: usize = 6;

/// Where to ask whether a connection is still open: a namespace, or else the tracker, under this hash.
///
/// ```text
///     63    62                          0
/// |    0    | the namespace's id, plus one |
/// | tracked | hash                         |
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Place(pub u64);

impl Place {
    const TRACKED: u64 = 1 << 63;

    #[inline(always)]
    pub fn within(Namespace(id): Namespace) -> Self {
        Self((id.wrapping_add(1) as u32).into())
    }

    /// The tracker has no use for the highest bit of a hash.
    #[inline(always)]
    pub fn tracked(key: &FlowKey) -> Self {
        Self(key.hash | Self::TRACKED)
    }

    #[inline(always)]
    pub fn namespace(self) -> Option<Namespace> {
        (self.0 & Self::TRACKED == 0).then_some(Namespace((self.0 as i32).wrapping_sub(1)))
    }
}

/// What the kernel has for a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Socket {
    /// There is nothing, or a socket that the server has closed.
    Gone,
    /// There is only the listener.
    Listener,
    /// It waits for the last segment of the handshake.
    Opening,
    /// It is established, or closed in one direction alone.
    Open,
}

/// The memory, and the kernel's sockets.
pub trait Sockets: Memory + Sized {
    /// `slot` starts with a [`Connection`].
    fn socket(&self, slot: &CacheLine) -> Socket;
    /// Says whether the source with this hash is known to hold a slot.
    #[inline(always)]
    fn is_holder(&self, _: u64) -> bool {
        true
    }
    /// Calls `iteration` with 0, 1 and so on, up to `count` times or until it gives `None`.
    fn repeat(&self, count: u32, iteration: impl FnMut(u32) -> Option<()>);
}

/// The kernel's `bpf_sock_tuple`, and in the last four bytes its size.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Connection(pub [u64; CREATED]);

impl Connection {
    pub const V4_SIZE: u32 = 12;
    pub const V6_SIZE: u32 = 36;

    #[inline(always)]
    pub fn new(family: Family, client: Address, server: Address, ports: [u16; 2]) -> Self {
        let ports = u64::from(ports[0]) << 48 | u64::from(ports[1]) << 32;
        let words = match family {
            Family::V4 => [client.high | server.high >> 32, ports, 0, 0, Self::V4_SIZE.into()],
            _ => [client.high, client.low, server.high, server.low, ports | u64::from(Self::V6_SIZE)],
        };
        Self(words.map(u64::to_be))
    }

    /// Gives the size, from the last word.
    #[inline(always)]
    pub fn size(last: u64) -> u32 {
        u64::from_be(last) as u32
    }
}

/// The line before the table.
#[repr(C)]
struct BulkheadHeader {
    /// The number of slots that are taken.
    taken: Word,
    /// The next sweep starts at this slot, and not before this time.
    cursor: Word,
    rest_until: Word,
    /// This many slots past the cap are lent to newcomers, until this time.
    lent: Word,
    lent_until: Word,
}

// SAFETY: it is a `repr(C)` struct of words.
unsafe impl AtomicWords for BulkheadHeader {}

/// The caps of one service. Each slot of its table has a tag for its key, and a line of side words for the connection.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Bulkhead {
    /// Its number of sets is a power of two.
    pub table: Table,
    /// The caps, or zero.
    pub total: u32,
    pub per_source: u32,
    /// A connection lies within this many slots of its home, which under `per_source` is its source's.
    pub probe_limit: u64,
    pub source: ByKind<Prefix>,
}

/// What a connection hashes to in one table.
#[derive(Clone, Copy, Debug)]
pub struct Fingerprint {
    /// ```text
    ///  63                32 31                     0
    /// | hash of the source | hash of the connection |   bit 1 is always set
    /// ```
    tag: u64,
    home: u32,
}

impl Fingerprint {
    /// Gives the first slot of the line that its home is in.
    #[inline(always)]
    fn first(&self) -> u32 {
        self.home & !(WAYS - 1)
    }

    #[inline(always)]
    pub fn source(&self) -> u64 {
        self.tag >> 32
    }

    #[inline(always)]
    fn has_source_of(&self, tag: &Word) -> bool {
        (tag.get() ^ self.tag) >> 32 == 0
    }
}

impl Bulkhead {
    #[inline(always)]
    pub fn fingerprint(&self, kind: SourceKind, client: Address, connection: &Connection) -> Fingerprint {
        let secret = &self.table.secret;
        let source = secret.hash(self.source[kind.index()].digest(client, secret)) >> 32;
        let own = secret.hash(connection.0.iter().fold(0, |digest, &word| secret.chain(digest, word))) >> 32;
        Fingerprint { tag: source << 32 | own | 2, home: if self.per_source == 0 { own } else { source } as u32 }
    }

    #[inline(always)]
    fn slots(&self) -> u32 {
        self.table.sets.wrapping_mul(WAYS)
    }

    #[inline(always)]
    fn tags<'a>(&self, sockets: &'a impl Sockets, slot: u32) -> Option<&'a CacheLine> {
        sockets.line(self.table.first.wrapping_add((slot & self.slots().wrapping_sub(1)) / WAYS))
    }

    #[inline(always)]
    fn tag<'a>(&self, sockets: &'a impl Sockets, slot: u32) -> Option<&'a Word> {
        Some(&self.tags(sockets, slot)?.0[(slot % WAYS * 2) as usize])
    }

    #[inline(always)]
    fn contents<'a>(&self, sockets: &'a impl Sockets, slot: u32) -> Option<&'a CacheLine> {
        sockets.line((self.table.side / CacheLine::WORDS).wrapping_add(slot & self.slots().wrapping_sub(1)))
    }

    #[inline(always)]
    fn header<'a>(&self, memory: &'a (impl Memory + ?Sized)) -> Option<&'a BulkheadHeader> {
        Some(memory.line(self.table.first.wrapping_sub(1))?.view())
    }

    /// Says whether every slot of the cap on all connections is taken, perhaps by connections that have closed.
    pub fn is_full(&self, lines: &[CacheLine]) -> bool {
        self.total != 0 && self.header(lines).is_some_and(|header| header.taken.get() >= self.total.into())
    }

    /// Lets newcomers have this many slots past the cap, until a time on the fine clock.
    pub fn lend(&self, lines: &[CacheLine], slots: u64, until: Nanos) {
        if let Some(header) = self.header(lines) {
            header.lent.set(slots);
            header.lent_until.set(until.0);
        }
    }

    /// Makes the count agree with a table that has been copied, since connections came and went meanwhile.
    pub fn recount(&self, lines: &[CacheLine]) {
        let tags = || self.table.slots(lines).map(|slot| slot.key);
        tags().for_each(|tag| _ = tag.compare_exchange(FILLING, 0));
        if let Some(header) = self.header(lines) {
            header.taken.set(tags().filter(|tag| tag.get() != 0).count() as u64);
        }
    }

    #[inline(always)]
    fn release(&self, sockets: &impl Sockets, slot: u32, tag: u64) -> Option<()> {
        if self.tag(sockets, slot)?.compare_exchange(tag, 0) {
            self.header(sockets)?.taken.add(u64::MAX);
        }
        Some(())
    }

    /// Starts to check a connection at `now`. The lowest bit of that time says whether it came with a SYN cookie.
    #[inline(always)]
    pub fn check<S: Sockets>(&self, sockets: S, fingerprint: Fingerprint, now: Nanos) -> CapCheck<'_, S> {
        CapCheck { bulkhead: self, sockets, fingerprint, now }
    }
}

/// One connection before the caps. Each loop's body captures just this, which keeps its closure small on the stack.
pub struct CapCheck<'a, S> {
    bulkhead: &'a Bulkhead,
    sockets: S,
    fingerprint: Fingerprint,
    now: Nanos,
}

impl<S: Sockets> CapCheck<'_, S> {
    #[inline(always)]
    fn tag(&self, slot: u32) -> Option<&Word> {
        self.bulkhead.tag(&self.sockets, slot)
    }

    #[inline(always)]
    fn header(&self) -> Option<&BulkheadHeader> {
        self.bulkhead.header(&self.sockets)
    }

    /// Frees a slot whose connection is gone, and says whether it is free.
    #[inline(always)]
    fn free_if_closed(&self, slot: u32) -> Option<bool> {
        let tag = self.tag(slot)?.get();
        if tag <= FILLING {
            return Some(tag == 0);
        }
        let contents = after(tag, self.bulkhead.contents(&self.sockets, slot)?);
        let created = contents.0[CREATED].get();
        let young = self.now.0 < created.wrapping_add(GRACE);
        let held = match self.sockets.socket(contents) {
            Socket::Open => true,
            Socket::Opening => young,
            Socket::Listener => young && created & 1 != 0,
            Socket::Gone => false,
        };
        if !held {
            self.bulkhead.release(&self.sockets, slot, tag)?;
        }
        Some(!held)
    }

    /// Says whether the cap on its source would hold with `more` connections.
    #[inline(always)]
    fn fits_source(&self, more: u64) -> bool {
        // Linux 6.1 follows a loop's body once, and would take a known start for the value of every iteration.
        let (mut own, mut end) = (untracked(more), untracked(0) as u32);
        // An iteration is slow, so first find, a line at a time, how far the source's slots go.
        self.sockets.repeat(self.bulkhead.probe_limit as u32 / WAYS + 1, |number| {
            let line = self.bulkhead.tags(&self.sockets, self.fingerprint.first().wrapping_add(number * WAYS))?;
            if line.0.iter().step_by(2).any(|tag| self.fingerprint.has_source_of(tag)) {
                end = (number + 1) * WAYS;
            }
            Some(())
        });
        self.sockets.repeat(end, |step| {
            let slot = self.fingerprint.first().wrapping_add(step);
            if self.fingerprint.has_source_of(self.tag(slot)?) && !self.free_if_closed(slot)? {
                own = own.wrapping_add(1);
            }
            Some(())
        });
        own <= self.bulkhead.per_source.into()
    }

    /// Says whether the cap on all connections would hold with `more`. If it is full, it sweeps for closed ones.
    #[inline(always)]
    fn fits_total(&self, more: u64) -> Option<bool> {
        let fits = |check: &Self, more| Some(check.header()?.taken.get() + more <= check.bulkhead.total.into());
        if !fits(self, more)? && self.now.0 >= self.header()?.rest_until.get() {
            let (start, length) = (self.header()?.cursor.get() as u32, self.bulkhead.slots().min(SWEEP));
            self.sockets.repeat(length, move |step| {
                self.header()?.cursor.set(start.wrapping_add(step).wrapping_add(1).into());
                self.free_if_closed(start.wrapping_add(step))?;
                (!fits(self, more)?).then_some(())
            });
            if !fits(self, more)? {
                self.header()?.rest_until.set(self.now.0.wrapping_add(REST * u64::from(length)));
            }
        }
        let header = self.header()?;
        let may_borrow = self.now.0 < header.lent_until.get() && !self.sockets.is_holder(self.fingerprint.source());
        Some(
            header.taken.get() + more
                <= u64::from(self.bulkhead.total) + if may_borrow { header.lent.get() } else { 0 },
        )
    }

    /// Gives a connection a slot, whatever the caps say.
    #[inline(always)]
    pub fn insert(&self, connection: &Connection, place: Place) -> Insertion {
        let mut found = untracked(u64::MAX);
        // The last segment of a handshake can come twice, and a new connection can reuse the ports of an old one.
        self.sockets.repeat(self.bulkhead.probe_limit as u32, |step| {
            let slot = self.fingerprint.home.wrapping_add(step);
            if self.tag(slot)?.get() != self.fingerprint.tag {
                return Some(());
            }
            found = slot.into();
            None
        });
        let present = found != u64::MAX;
        if !present {
            // It goes round once for a free slot, and once more to free one.
            self.sockets.repeat(2 * self.bulkhead.probe_limit as u32, |step| {
                let limit = self.bulkhead.probe_limit as u32;
                let slot = self.fingerprint.home.wrapping_add(if step < limit { step } else { step - limit });
                let free = self.tag(slot)?.get() == 0 || step >= limit && self.free_if_closed(slot)?;
                if !free || !self.tag(slot)?.compare_exchange(0, FILLING) {
                    return Some(());
                }
                found = slot.into();
                None
            });
        }
        let fill = |slot| {
            let contents = self.bulkhead.contents(&self.sockets, slot)?;
            contents.0[CREATED].set(self.now.0);
            contents.0[PLACE].set(place.0);
            if present {
                return Some(Insertion::Present);
            }
            contents.0.iter().zip(&reloaded(connection).0).for_each(|(word, &value)| word.set(value));
            self.header()?.taken.add(1);
            // This is a barrier on both sides: whoever sees the tag sees the contents, and the caps are read after it.
            self.tag(slot)?.compare_exchange(FILLING, self.fingerprint.tag);
            Some(Insertion::Inserted(slot))
        };
        u32::try_from(found).ok().and_then(fill).unwrap_or(Insertion::Full)
    }

    /// Says whether there is room for one more connection. One that is about to open is given, and is then counted.
    ///
    /// It takes its slot before it looks at the caps, so CPUs that race for the last slot cannot both have it.
    #[inline(always)]
    pub fn admit(&self, opening: Option<&Connection>, place: Place) -> Option<bool> {
        let slot = untracked(match opening.map(|connection| self.insert(connection, place)) {
            Some(Insertion::Present) => return Some(true),
            Some(Insertion::Full) => return Some(self.bulkhead.total == 0),
            Some(Insertion::Inserted(slot)) => slot.into(),
            None => u64::MAX,
        });
        let more = slot >> 63;
        let fits = (self.bulkhead.per_source == 0 || self.fits_source(more))
            && (self.bulkhead.total == 0 || self.fits_total(more)?);
        if let (false, Ok(slot)) = (fits, u32::try_from(slot)) {
            self.bulkhead.release(&self.sockets, slot, self.fingerprint.tag)?;
        }
        Some(fits)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Insertion {
    Inserted(u32),
    Present,
    /// Every slot within the probe limit holds an open connection.
    Full,
}
