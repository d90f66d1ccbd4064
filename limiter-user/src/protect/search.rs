//! Looks for the narrowest signature that covers a group's excess, and almost none of its usual traffic.
//!
//! Each common value of a field is a seed. The packets that have it get every further condition that nearly all of them
//! meet. Of the signatures that then spare the baseline, the one that covers most wins.

use std::{collections::BTreeSet, hash::Hash};

use super::{
    baseline::Usual,
    observation::{Fields, Observation, PAYLOAD},
    signature::{MOST_VALUES, Signature},
    window::Traffic,
};
use crate::{
    config::{HOST_PREFIXES, SUBNET_PREFIXES},
    types::addresses::AddressRange,
};

/// Traffic up to this multiple of the usual may be a crowd of real clients, whose addresses and ports are all new.
pub const CROWD: f64 = 15.0;
/// A condition is added if this share of the packets meets it with a few values.
const NEARLY_ALL: f64 = 0.99;
const FEW: usize = 4;
/// A value has at least this many samples, so that it is not common by chance.
const REPEATS: usize = 4;
/// A signature with no payload may cover this share of the usual traffic. A payload marks a kind of message, which may
/// be rare and still be needed, so one with a payload may cover none.
const COINCIDENCE: f64 = 0.01;
/// No source that sends less than this a second is heavy.
const HEAVY: f64 = 200.0;

pub struct Search<'a> {
    pub traffic: Traffic<'a>,
    pub usual: Option<&'a Usual>,
    /// Packets of the present that must not match.
    pub spared: Vec<&'a Observation>,
    pub may_be_crowd: bool,
}

/// Gives the values that make up nearly all of the traffic, if there are no more than `most`.
pub fn common<T: Copy + Ord + Hash>(traffic: &Traffic, most: usize, field: impl Fn(&Observation) -> T) -> BTreeSet<T> {
    let top = Vec::from_iter(traffic.by(field).into_iter().take(most).filter(|tally| tally.samples >= REPEATS));
    let is_enough = top.iter().map(|tally| tally.rate).sum::<f64>() >= NEARLY_ALL * traffic.rate();
    top.into_iter()
        .filter(|tally| is_enough && tally.rate > (1.0 - NEARLY_ALL) * traffic.rate() / most as f64)
        .map(|tally| tally.value)
        .collect()
}

fn points(values: impl IntoIterator<Item = u16>) -> BTreeSet<(u16, u16)> {
    values.into_iter().map(|value| (value, value)).collect()
}

fn byte_at(fields: &Fields, at: usize) -> Option<u8> {
    fields.payload.bytes().get(at).copied()
}

/// Adds to a seed every condition that nearly all of its packets meet.
pub fn narrowed(mut seed: Signature, traffic: &Traffic) -> Signature {
    let own = traffic.filter(|seen| !seen.follows && seed.matches(seen));
    fn narrow<T>(condition: &mut BTreeSet<T>, values: BTreeSet<T>) {
        if !values.is_empty() {
            *condition = values;
        }
    }
    narrow(
        &mut seed.source_ports,
        common(&own, FEW, |seen| seen.fields.source_port).into_iter().filter(|&port| port != 0).collect(),
    );
    narrow(&mut seed.lengths, points(common(&own, FEW, |seen| seen.fields.length)));
    if seed.ttls.is_empty() {
        seed.ttls = points(common(&own, 1, |seen| u16::from(seen.fields.ttl)));
    }
    let bytes = (0..PAYLOAD).map(|at| common(&own, 1, |seen| byte_at(&seen.fields, at)).pop_first().flatten());
    seed.with_payload(bytes)
}

impl Search<'_> {
    /// Gives the signature that covers most of the traffic, if that is at least `least` packets a second.
    pub fn best(&self, whole: &Signature, least: f64) -> Option<Signature> {
        let mut best = None::<(f64, Signature)>;
        for seed in self.seeds(whole) {
            let narrow = narrowed(seed, &self.traffic);
            let new = Signature { only_new: true, ..narrow.clone() };
            // Whoever spoofs a client's address has none of its flows.
            let choices = if narrow.sources.is_empty() { [narrow, new] } else { [new, narrow] };
            for signature in choices.into_iter().filter(|signature| self.is_safe(signature)) {
                let rate = self.traffic.filter(|seen| signature.matches(seen)).rate();
                // The seeds come in the order of preference.
                if rate >= best.as_ref().map_or(least, |(most, _)| most * 1.02) {
                    best = Some((rate, signature));
                }
            }
        }
        best.map(|(_, signature)| signature)
    }

    fn usual(&self) -> impl Iterator<Item = &Fields> {
        self.usual.into_iter().flat_map(Usual::all)
    }

    /// Gives the common values of a field, but for those that are usual too.
    fn unusual<T: Copy + Ord + Hash>(&self, most: usize, field: impl Fn(&Fields) -> T) -> BTreeSet<T> {
        let (usual, floor) = (Vec::from_iter(self.usual().map(&field)), self.traffic.rate() / (4 * most) as f64);
        let is_rare =
            |value| usual.iter().filter(|&&own| own == value).count() as f64 <= COINCIDENCE * usual.len() as f64;
        let tallies = self.traffic.filter(|seen| !seen.follows).by(|seen| field(&seen.fields)).into_iter();
        let common = tallies.take_while(|tally| tally.samples >= REPEATS && tally.rate >= floor);
        common.map(|tally| tally.value).filter(|&value| is_rare(value)).take(most).collect()
    }

    fn seeds(&self, whole: &Signature) -> Vec<Signature> {
        let (first, all) = (self.traffic.filter(|seen| !seen.follows), || whole.clone());
        let mut seeds = Vec::from_iter(self.payload_seed(whole, &first));
        seeds.extend([8, 1].map(|most| Signature { lengths: points(self.unusual(most, |it| it.length)), ..all() }));
        if let Some(tally) = first.by(|seen| seen.fields.length).first() {
            seeds.push(Signature { lengths: points([tally.value]), ..all() });
        }
        // Lengths well outside all that are usual.
        if let Some((least, most)) = self.usual().map(|it| it.length).min().zip(self.usual().map(|it| it.length).max())
        {
            for bounds in [
                most.saturating_add((most - least) / 8 + 8)..=u16::MAX,
                0..=least.saturating_sub((most - least) / 8 + 2),
            ] {
                let lengths = first.samples.iter().map(|seen| seen.fields.length).filter(|it| bounds.contains(it));
                let span = lengths.clone().min().zip(lengths.max()).map(|(low, high)| {
                    let margin = (high - low) / 16;
                    (low.saturating_sub(margin).max(*bounds.start()), high.saturating_add(margin).min(*bounds.end()))
                });
                seeds.extend(span.map(|span| Signature { lengths: [span].into(), ..all() }));
            }
        }
        let heavy = first.by(|seen| seen.fields.host()).into_iter().take(MOST_VALUES);
        let heavy =
            heavy.filter(|tally| tally.samples >= REPEATS && tally.rate >= self.heavy()).map(|tally| tally.value);
        seeds.push(Signature { sources: heavy.collect(), ..all() });
        seeds.push(Signature {
            source_ports: self.unusual(8, |it| it.source_port).into_iter().filter(|&port| port != 0).collect(),
            ..all()
        });
        seeds.push(Signature { sources: self.unusual(16, |it| it.prefix(SUBNET_PREFIXES)), ..all() });
        seeds.push(Signature { ttls: [(129, 255)].into(), ..all() });
        seeds.extend(self.usual_bytes().map(|unless_payload| Signature { unless_payload, ..all() }));
        seeds.dedup();
        seeds
    }

    /// Gives the first few bytes that all usual packets share, such as a protocol's magic number. Junk lacks them. The
    /// bytes that only a few clients share may be their own.
    fn usual_bytes(&self) -> Option<Vec<Option<u8>>> {
        let (first, sources) = (self.usual().next()?, BTreeSet::from_iter(self.usual().map(Fields::host)));
        let shared =
            |at| byte_at(first, at).filter(|&byte| self.usual().all(|fields| byte_at(fields, at) == Some(byte)));
        let mut bytes = Vec::from_iter((0..PAYLOAD).map(shared));
        let (last, _) = bytes.iter().enumerate().filter(|(_, byte)| byte.is_some()).take(FEW).skip(1).last()?;
        bytes.truncate(last + 1);
        // A crowd may have moved on from a byte of a counter or a time, but it would not vary in that byte.
        let variety = |at| self.traffic.by(|seen| byte_at(&seen.fields, at)).len();
        let is_junk = !self.may_be_crowd || (0..bytes.len()).all(|at| variety(at) > 2 * FEW);
        (sources.len() >= 2 * FEW && is_junk).then_some(bytes)
    }

    /// Gives the one byte that is most common in the traffic and rare in the baseline.
    fn payload_seed(&self, whole: &Signature, traffic: &Traffic) -> Option<Signature> {
        let candidates = (0..PAYLOAD).filter_map(|at| {
            let tally = traffic.by(|seen| byte_at(&seen.fields, at)).into_iter().find(|tally| tally.value.is_some())?;
            let usual = self.usual().filter(|fields| byte_at(fields, at) == tally.value).count();
            Some((tally.rate * (1.0 - usual as f64 / self.usual().count().max(1) as f64), at, tally.value))
        });
        let (_, at, byte) = candidates.max_by(|a, b| a.0.total_cmp(&b.0))?;
        Some(Signature { payload: std::iter::repeat_n(None, at).chain([byte]).collect(), ..whole.clone() })
    }

    /// Gives the rate from which a source is heavier than a real client.
    fn heavy(&self) -> f64 {
        HEAVY.max(if self.may_be_crowd { CROWD } else { 2.0 } * self.usual.map_or(0.0, |usual| usual.heaviest))
    }

    /// Says whether a signature spares real clients. It goes only by the conditions in which no newcomer would differ
    /// from the baseline.
    pub fn is_safe(&self, signature: &Signature) -> bool {
        let mut telling = Signature { payload: Vec::new(), ..signature.clone() };
        // A client's distance is chance, but no common system starts above 128.
        telling.ttls.retain(|_| signature.ttls.iter().all(|&(least, _)| least > 128));
        telling.ttls = telling.ttls.first().map(|_| (129, 255)).into_iter().collect();
        if self.may_be_crowd {
            let is_host =
                |prefix: &AddressRange| AddressRange::source(prefix.family, prefix.first, HOST_PREFIXES) == *prefix;
            if !signature.sources.iter().all(is_host) {
                telling.sources.clear();
            }
            telling.source_ports.retain(|_| !telling.sources.is_empty());
        }
        // A crowd may differ in a few bytes, such as those of a counter or a time.
        let slack = if self.may_be_crowd { (signature.known_bytes() / 2).min(6) } else { 0 };
        let holds = |fields: &Fields| telling.holds(fields) && signature.differing_bytes(fields) <= slack;
        let tolerance = if signature.payload.is_empty() && signature.sources.is_empty() { COINCIDENCE } else { 0.0 };
        let spares = |packets: &Vec<Fields>| {
            packets.iter().filter(|fields| holds(fields)).count() as f64 <= tolerance * packets.len() as f64
        };
        let is_told_apart = match self.usual {
            // Every client is new once, also if none in the baseline is.
            Some(usual) if usual.packets[1].is_empty() => {
                usual.packets[0].iter().all(|old| !holds(&Fields { is_new: true, ..*old }))
            }
            Some(usual) => usual.packets.iter().all(spares),
            None => {
                signature.known_bytes() >= PAYLOAD / 2 || signature.lengths.len() == 1 || !signature.sources.is_empty()
            }
        };
        is_told_apart && !self.spared.iter().any(|seen| signature.matches(seen))
    }
}
