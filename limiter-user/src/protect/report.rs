//! An attack as `attacks`, `status` and the events tell it.

use std::time::{Duration, SystemTime};

use limiter_ebpf::net::packet::{ACK, FIN, RST, SYN, TCP};
use serde::{Deserialize, Serialize};

use super::{
    attack::Attack,
    group::{Group, reflector},
    host::Host,
    response::{Response, RuleKeys, protocol_name},
};
use crate::{
    config::key,
    types::text::{counted, short, some},
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttackReport {
    pub id: u32,
    pub active: bool,
    /// The times, in RFC 3339.
    pub started: String,
    pub ended: Option<String>,
    /// What it is, like `UDP reflection from port 389 (CLDAP)`, and the same with its size and outcome.
    pub kind: String,
    pub summary: String,
    /// All of these are estimated from samples.
    pub sources: u64,
    pub packets: u64,
    pub bytes: u64,
    pub packets_per_second: u64,
    pub peak_packets_per_second: u64,
    pub peak_bits_per_second: u64,
    /// The share that was dropped or challenged, from when its rule took effect.
    pub dropped_share: f64,
    pub rule: RuleKeys,
    /// Otherwise its rule is only a suggestion.
    pub applied: bool,
    /// The path of a short capture of it.
    #[serde(default)]
    pub capture: Option<String>,
}

impl AttackReport {
    /// Gives its rule under a name that no other rule of `[protect]` has, and that is the same each time.
    pub fn suggestion(&self) -> RuleKeys {
        let mut rule = self.rule.clone();
        rule.set(key::NAME, format!("attack-{:04x}", crc32fast::hash(format!("{:?}", rule.keys()).as_bytes()) as u16));
        rule
    }
}

fn time(time: SystemTime) -> String {
    // A capture may have any time in it, and the format has four digits for the year.
    let range = [0, 250_000_000_000].map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds));
    humantime::format_rfc3339_seconds(time.clamp(range[0], range[1])).to_string()
}

impl Attack {
    pub fn report(&self, host: &Host, ended: Option<SystemTime>) -> AttackReport {
        let (size, kind) = (&self.size, self.kind());
        let dropped_share = if size.judged > 0.0 { size.dropped / size.judged } else { 0.0 };
        let verb = if matches!(self.response, Response::Challenge(_)) { "challenged" } else { "dropped" };
        let outcome = match &self.unapplied {
            Some(why) => format!(", {why}"),
            None if size.judged > 0.0 => format!(", {:.1}% {verb}", (1000.0 * dropped_share).floor() / 10.0),
            None => String::new(),
        };
        let (sources, bits) = (counted(size.sources as usize, "source"), short(size.peak_bits as u64));
        let (number, prefix) = bits.split_at(bits.find(char::is_alphabetic).unwrap_or(bits.len()));
        AttackReport {
            id: self.id,
            active: ended.is_none(),
            started: time(self.started),
            ended: ended.map(time),
            summary: format!(
                "{kind}, {sources}, {} packets/s, {number} {prefix}bit/s{outcome}",
                short(size.peak_rate as u64)
            ),
            kind,
            sources: size.sources,
            packets: size.packets as u64,
            bytes: size.bytes as u64,
            packets_per_second: if ended.is_none() { size.rate as u64 } else { 0 },
            peak_packets_per_second: size.peak_rate as u64,
            peak_bits_per_second: size.peak_bits as u64,
            dropped_share,
            rule: self.rule(host),
            applied: self.is_applied(),
            capture: None,
        }
    }

    fn kind(&self) -> String {
        let signature = &self.signature;
        let ports = |all: &[u16]| format!("port{} {}", if all.len() == 1 { "" } else { "s" }, some(all, 4));
        let [to, from] = [&signature.ports, &signature.source_ports].map(|all| Vec::from_iter(all.iter().copied()));
        let kind = match signature.group {
            Group::Reflection => {
                let names = Vec::from_iter(from.iter().filter_map(|&port| reflector(port)));
                format!("UDP reflection from {} ({})", ports(&from), some(&names, 4))
            }
            Group::StraySegments => match self.size.flags & (SYN | ACK | RST | FIN) {
                ACK => "ACK flood".into(),
                flags if flags == SYN | ACK => "SYN-ACK flood".into(),
                flags if flags & !ACK == RST => "RST flood".into(),
                _ => "flood of stray TCP segments".into(),
            },
            Group::StrayIcmp => "flood of unsolicited ICMP".into(),
            Group::ClosedPorts(protocol) => {
                let target = if to.is_empty() { "closed ports".into() } else { format!("closed {}", ports(&to)) };
                format!("{} flood on {target}", if protocol == TCP { "SYN" } else { "UDP" })
            }
            Group::Syns if to.is_empty() => "SYN flood".into(),
            Group::Syns => format!("SYN flood on {}", ports(&to)),
            Group::Service(port) => {
                let mark = match Vec::from_iter(&signature.lengths)[..] {
                    _ if !signature.sources.is_empty() => {
                        format!(" from {}", some(&Vec::from_iter(&signature.sources), 2))
                    }
                    [(least, most)] if least == most => format!(" in packets of {least} bytes"),
                    _ if !signature.payload.is_empty() => " with a fixed payload".into(),
                    _ if !signature.unless_payload.is_empty() => " with payloads that no client sends".into(),
                    _ => String::new(),
                };
                format!("UDP flood on port {port}{mark}")
            }
            Group::IcmpRequests => "ICMP flood".into(),
            Group::Protocol(number) => format!("{} flood", protocol_name(number).to_uppercase()),
        };
        kind + if self.size.has_fragments { ", fragmented" } else { "" }
    }
}
