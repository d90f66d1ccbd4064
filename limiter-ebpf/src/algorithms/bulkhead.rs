//! Caps on a service's open connections.
//!
//! A connection takes a place in a table with the segment that completes its handshake, so SYNs that come to nothing
//! take none. No packet gives a place back. When a cap is reached, the kernel is asked which of the connections in
//! the table it still holds, and the rest are freed. So the count cannot drift, whatever is spoofed or lost.

use bytemuck::{Pod, Zeroable};

use crate::{
    base::{
        time::Nanos,
        word::{CacheLine, Word, after, blur},
    },
    collections::{
        arena::Arena,
        table::{Table, WAYS},
    },
    net::address::{Address, ByKind, Family, Prefix, SourceKind},
};

/// The most places that one packet looks at for a connection that has closed.
const SWEEP: u32 = 16_384;
/// The pause after looking in vain, for each place looked at. It holds that work to a few percent of one CPU.
const REST: u64 = 500;
/// How long the kernel may take to act on the segment that took a place.
const GRACE: u64 = 2 * Nanos::MILLISECOND;

/// A place's tag is zero while it is free, and this while it is being filled.
const FILLING: u64 = 1;
/// The word, after a connection's own, that holds when it took its place, and in its lowest bit whether by a cookie.
const BORN: usize = 5;

/// What the kernel has for a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Socket {
    /// Nothing, or a socket that the server has closed.
    Gone,
    /// Only the listener.
    Listener,
    /// It waits for the last segment of the handshake.
    Opening,
    /// Established, or closed by the client alone.
    Open,
}

/// The arena, and the kernel's sockets.
pub trait Sockets: Arena {
    /// `place` starts with a [`Connection`].
    fn socket(&self, place: &CacheLine) -> Socket;
    /// Calls `turn` with 0, 1 and so on, up to `count` times or until it gives `None`.
    fn repeat(&self, count: u32, turn: impl FnMut(u32) -> Option<()>);
}

/// The kernel's `bpf_sock_tuple`, and in the last four bytes its size.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Connection(pub [u64; BORN]);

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

    /// The size, from the last word.
    #[inline(always)]
    pub fn size(last: u64) -> u32 {
        u64::from_be(last) as u32
    }
}

/// A place is a slot's key, which holds a tag, and a line of side words. The line before the table holds the number
/// of places taken, where the next sweep starts, and when it may.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Bulkhead {
    /// Its number of sets is a power of two. None means no caps.
    pub table: Table,
    /// The caps, or zero.
    pub total: u32,
    pub per_source: u32,
    /// A connection lies within this many places of its home, which under `per_source` is its source's.
    pub reach: u64,
    pub source: ByKind<Prefix>,
}

/// A connection's names in one table.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    /// Its source's hash in the upper half, and its own in the lower.
    tag: u64,
    home: u32,
}

impl Bulkhead {
    #[inline(always)]
    pub fn ticket(&self, kind: SourceKind, client: Address, connection: &Connection) -> Ticket {
        let secret = &self.table.secret;
        let source = secret.hash(self.source[kind.index()].digest(client, secret)) >> 32;
        let own = secret.hash(connection.0.iter().fold(0, |digest, &word| secret.chain(digest, word))) >> 32;
        Ticket { tag: source << 32 | own | 2, home: if self.per_source == 0 { own } else { source } as u32 }
    }

    #[inline(always)]
    fn places(&self) -> u32 {
        self.table.sets.wrapping_mul(WAYS)
    }

    #[inline(always)]
    fn tags<'a>(&self, sockets: &'a impl Sockets, place: u32) -> Option<&'a CacheLine> {
        sockets.line(self.table.first.wrapping_add((place & self.places().wrapping_sub(1)) / WAYS))
    }

    #[inline(always)]
    fn tag<'a>(&self, sockets: &'a impl Sockets, place: u32) -> Option<&'a Word> {
        Some(&self.tags(sockets, place)?.0[(place % WAYS * 2) as usize])
    }

    #[inline(always)]
    fn contents<'a>(&self, sockets: &'a impl Sockets, place: u32) -> Option<&'a CacheLine> {
        sockets.line((self.table.side / CacheLine::WORDS).wrapping_add(place & self.places().wrapping_sub(1)))
    }

    #[inline(always)]
    fn books<'a>(&self, sockets: &'a impl Sockets) -> Option<&'a [Word; 3]> {
        sockets.line(self.table.first.wrapping_sub(1))?.0.first_chunk()
    }

    #[inline(always)]
    fn release(&self, sockets: &impl Sockets, place: u32, tag: u64) -> Option<()> {
        if self.tag(sockets, place)?.compare_exchange(tag, 0) {
            self.books(sockets)?[0].add(u64::MAX);
        }
        Some(())
    }

    /// Frees a place whose connection is gone, and says whether it is free.
    #[inline(always)]
    fn vacate(&self, sockets: &impl Sockets, place: u32, now: Nanos) -> Option<bool> {
        let tag = self.tag(sockets, place)?.get();
        if tag <= FILLING {
            return Some(tag == 0);
        }
        let contents = after(tag, self.contents(sockets, place)?);
        let born = contents.0[BORN].get();
        let young = now.0 < born.wrapping_add(GRACE);
        let held = match sockets.socket(contents) {
            Socket::Open => true,
            Socket::Opening => young,
            Socket::Listener => young && born & 1 != 0,
            Socket::Gone => false,
        };
        if !held {
            self.release(sockets, place, tag)?;
        }
        Some(!held)
    }

    /// Whether the caps would hold with `more` connections from the ticket's source.
    #[inline(always)]
    fn has_room(&self, sockets: &impl Sockets, ticket: Ticket, more: u64, now: Nanos) -> Option<bool> {
        if self.per_source != 0 {
            // Linux 6.1 follows a loop's body once, and would take a known start for the value of every turn.
            let (mut own, mut end) = (blur(more), blur(0) as u32);
            let start = ticket.home & !(WAYS - 1);
            let is_own = |tag: &Word| (tag.get() ^ ticket.tag) >> 32 == 0;
            // A turn of a loop is dear, so first find, a line at a time, how far the source's places go.
            sockets.repeat(self.reach as u32 / WAYS + 1, |number| {
                let line = self.tags(sockets, start.wrapping_add(number * WAYS))?;
                if line.0.iter().step_by(2).any(is_own) {
                    end = (number + 1) * WAYS;
                }
                Some(())
            });
            sockets.repeat(end, |step| {
                let place = start.wrapping_add(step);
                if is_own(self.tag(sockets, place)?) && !self.vacate(sockets, place, now)? {
                    own = own.wrapping_add(1);
                }
                Some(())
            });
            if own > self.per_source.into() {
                return Some(false);
            }
        }
        let [taken, hand, rest_until] = self.books(sockets)?;
        let fits = || self.total == 0 || taken.get().wrapping_add(more) <= self.total.into();
        if !fits() && now.0 >= rest_until.get() {
            let (start, length) = (hand.get() as u32, self.places().min(SWEEP));
            sockets.repeat(length, |step| {
                hand.set(start.wrapping_add(step).wrapping_add(1).into());
                self.vacate(sockets, start.wrapping_add(step), now).filter(|_| !fits()).map(drop)
            });
            if !fits() {
                rest_until.set(now.0.wrapping_add(REST * u64::from(length)));
            }
        }
        Some(fits())
    }

    /// Gives a connection a place, whatever the caps say. `born` is the time, with the bit for a cookie.
    #[inline(always)]
    pub fn enter(&self, sockets: &impl Sockets, ticket: Ticket, connection: &Connection, born: Nanos) -> Entry {
        let reach = self.reach as u32;
        let mut found = blur(u64::MAX);
        // The last segment of a handshake can come twice, and a new connection can reuse the ports of an old one.
        sockets.repeat(reach, |step| {
            if self.tag(sockets, ticket.home.wrapping_add(step))?.get() != ticket.tag {
                return Some(());
            }
            found = ticket.home.wrapping_add(step).into();
            None
        });
        let present = found != u64::MAX;
        if !present {
            // Once round for a free place, and once more to free one.
            sockets.repeat(2 * reach, |step| {
                let place = ticket.home.wrapping_add(if step < reach { step } else { step - reach });
                let free =
                    self.tag(sockets, place)?.get() == 0 || step >= reach && self.vacate(sockets, place, born)?;
                if !free || !self.tag(sockets, place)?.compare_exchange(0, FILLING) {
                    return Some(());
                }
                found = place.into();
                None
            });
        }
        let fill = |place| {
            let contents = self.contents(sockets, place)?;
            contents.0[BORN].set(born.0);
            if present {
                return Some(Entry::Present);
            }
            contents.0.iter().zip(&connection.0).for_each(|(word, &value)| word.set(value));
            self.books(sockets)?[0].add(1);
            // A barrier on both sides: whoever sees the tag sees the contents, and the caps are read after it.
            self.tag(sockets, place)?.compare_exchange(FILLING, ticket.tag);
            Some(Entry::Placed(place))
        };
        u32::try_from(found).ok().and_then(fill).unwrap_or(Entry::NoPlace)
    }

    /// Whether there is room for one more connection. One that is about to open is given, and is then counted.
    ///
    /// It takes its place before it looks at the caps, so CPUs that race for the last place cannot both have it.
    #[inline(always)]
    pub fn admit(
        &self,
        sockets: &impl Sockets,
        ticket: Ticket,
        opening: Option<&Connection>,
        now: Nanos,
    ) -> Option<bool> {
        let place = match opening.map(|connection| self.enter(sockets, ticket, connection, now)) {
            Some(Entry::Present) => return Some(true),
            Some(Entry::NoPlace) => return Some(self.total == 0),
            Some(Entry::Placed(place)) => place.into(),
            None => u64::MAX,
        };
        let place = blur(place);
        let fits = self.has_room(sockets, ticket, place >> 63, now)?;
        if let (false, Ok(place)) = (fits, u32::try_from(place)) {
            self.release(sockets, place, ticket.tag)?;
        }
        Some(fits)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    Placed(u32),
    Present,
    /// Every place within reach holds an open connection.
    NoPlace,
}
