//! Makes a rule of a signature.

use std::collections::BTreeSet;

use indexmap::IndexMap;
use limiter_ebpf::net::packet::{TCP, UDP};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use toml_edit::{ArrayOfTables, DocumentMut, Item};

use super::{
    group::{Group, reflector},
    host::Host,
    signature::Signature,
};
use crate::config::{Protocol, Traffic, edit::Keys, key};

/// What is done with the packets that match. Each rate is a total, in packets a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response {
    Drop,
    /// A few pass, for the sake of whoever matches by chance.
    Throttle(u64),
    /// The others must prove their address.
    Challenge(u64),
    /// Real clients match too, so as many pass as the service can read.
    Share(u64),
}

impl Response {
    pub fn is_like(self, other: Self) -> bool {
        std::mem::discriminant(&self) == std::mem::discriminant(&other)
    }
}

/// A rule, by the keys of the configuration.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RuleKeys(IndexMap<String, Value>);

fn joined<T: ToString>(values: impl IntoIterator<Item = T>) -> String {
    Vec::from_iter(values.into_iter().map(|value| value.to_string())).join(",")
}

fn ranges(all: &BTreeSet<(u16, u16)>) -> String {
    joined(all.iter().map(|(least, most)| if least == most { least.to_string() } else { format!("{least}-{most}") }))
}

pub fn protocol_name(number: u8) -> String {
    let protocol = match number {
        TCP => Protocol::Tcp,
        UDP => Protocol::Udp,
        other => Protocol::Other(other),
    };
    Traffic { protocol, ports: None }.to_string()
}

/// Writes a protocol with these ports, or with any.
fn traffic(protocol: u8, ports: impl IntoIterator<Item = u16>) -> String {
    format!("{}/{}", protocol_name(protocol), joined(ports)).trim_end_matches('/').into()
}

impl RuleKeys {
    pub(super) fn new(name: String, signature: &Signature, response: Response, host: &Host) -> Self {
        let mut rule = Self::default();
        rule.set(key::NAME, name);
        rule.set_scope(signature, host);
        let is_dns = signature.group == Group::Service(53);
        let (rate, challenges) = match response {
            Response::Drop => (0, false),
            Response::Challenge(rate) => (rate, true),
            Response::Throttle(rate) | Response::Share(rate) => (rate, is_dns),
        };
        rule.set(key::RATE, format!("{rate}/s"));
        if rate != 0 {
            rule.set(key::PER, "total".into());
            let is_stray = matches!(signature.group, Group::StraySegments | Group::StrayIcmp);
            rule.set(key::SHED, if is_stray { "random" } else { "" }.into());
        }
        rule.set(key::ACTION, if challenges { "challenge" } else { "" }.into());
        rule
    }

    fn set_scope(&mut self, signature: &Signature, host: &Host) {
        let Signature { group, ports, source_ports, payload, .. } = signature;
        let (matched, state) = match *group {
            Group::Reflection => (traffic(UDP, []), ""),
            Group::StraySegments => (traffic(TCP, []), "invalid"),
            Group::StrayIcmp => ("icmp".into(), "invalid"),
            Group::ClosedPorts(protocol) => {
                (traffic(protocol, ports.iter().copied()), if protocol == UDP { "new" } else { "" })
            }
            Group::Syns => (traffic(TCP, ports.iter().copied()), ""),
            Group::Service(port) => (traffic(UDP, [port]), if signature.only_new { "new" } else { "" }),
            Group::IcmpRequests => ("icmp".into(), if signature.icmp_types.is_empty() { "new" } else { "" }),
            Group::Protocol(number) => (protocol_name(number), ""),
        };
        self.set(key::MATCH, matched);
        self.set(key::FROM, joined(&signature.sources));
        self.set(key::TO, joined(&signature.destinations));
        self.set(key::EXCEPT, joined(&signature.except));
        self.set(key::SOURCE_PORT, joined(source_ports));
        self.set(key::LENGTH, ranges(&signature.lengths));
        self.set(key::TTL, ranges(&signature.ttls));
        self.set(
            key::TCP_FLAGS,
            if matches!(group, Group::Syns | Group::ClosedPorts(TCP)) { "syn,!ack" } else { "" }.into(),
        );
        let name = |&kind: &u8| if matches!(kind, 8 | 128) { "echo-request".into() } else { kind.to_string() };
        self.set(key::ICMP_TYPE, joined(BTreeSet::from_iter(signature.icmp_types.iter().map(name))));
        self.set_payload(payload);
        self.set(key::STATE, state.into());

        let spared = match *group {
            Group::ClosedPorts(protocol) => {
                let open = host.ports(protocol).iter().filter(|port| ports.is_empty() || ports.contains(port));
                Some((protocol, Vec::from_iter(open.copied())))
            }
            Group::Reflection => {
                let peers = source_ports.intersection(&host.udp_ports).filter(|&&port| reflector(port).is_some());
                Some((UDP, peers.copied().collect()))
            }
            _ => None,
        };
        let mut unless = Self::default();
        unless.set_payload(&signature.unless_payload);
        if let Some((protocol, ports)) = spared.filter(|(_, ports)| !ports.is_empty()) {
            unless.set(key::MATCH, traffic(protocol, ports));
        }
        if unless != Self::default() {
            self.0.insert(key::UNLESS.into(), json!([unless]));
        }
    }

    fn set_payload(&mut self, pattern: &[Option<u8>]) {
        let offset = pattern.iter().take_while(|byte| byte.is_none()).count();
        let bytes = pattern[offset..].iter().map(|byte| byte.map_or("??".into(), |byte| format!("{byte:02x}")));
        self.set(key::PAYLOAD, Vec::from_iter(bytes).join(" "));
        self.set(key::PAYLOAD_OFFSET, joined(Some(offset).filter(|&offset| offset != 0)));
    }

    /// An empty value leaves the key out.
    pub fn set(&mut self, key: &str, value: String) {
        if !value.is_empty() {
            self.0.insert(key.into(), value.into());
        }
    }

    pub fn name(&self) -> &str {
        self.0.get(key::NAME).and_then(Value::as_str).unwrap_or_default()
    }

    /// Gives all but its name, as `set` takes them.
    pub fn keys(&self) -> Keys {
        fn text(value: &Value) -> String {
            let pairs = |table: &Map<_, _>| joined(table.iter().map(|(key, value)| format!("{key}={}", text(value))));
            value[0].as_object().map_or_else(|| value.as_str().unwrap_or_default().into(), pairs)
        }
        Keys(
            self.0
                .iter()
                .filter(|(key, _)| *key != key::NAME)
                .map(|(key, value)| (key.clone(), vec![text(value)]))
                .collect(),
        )
    }

    /// Gives it as a `[[rule]]` table.
    pub fn toml(&self) -> String {
        let mut document = DocumentMut::new();
        document
            .insert(key::RULE, Item::ArrayOfTables(ArrayOfTables::from_iter([self.keys().over(self.name(), None)])));
        document.to_string()
    }
}
