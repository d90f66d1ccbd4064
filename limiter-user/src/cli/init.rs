//! `limiter init`.

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, Ipv6Addr},
};

use anyhow::{Result, ensure};
use clap::Args;
use toml_edit::Array;

use super::output::Output;
use crate::{
    linux::host::{
        self, Interface,
        services::{self, DHCP_CLIENTS},
        sshd::Sshd,
    },
    types::error::Hinted,
};

#[derive(Debug, Args)]
#[command(after_help = "Example:\n  sudo limiter init | sudo tee /etc/limiter/limiter.toml")]
pub struct Init {
    /// The interfaces to limit [default: those that the default routes leave by]
    #[arg(value_name = "IFACE", value_delimiter = ',')]
    interfaces: Vec<String>,
}

const HEAD: &str = "
# Finds floods, and stops just those. `limiter attacks` says what it has done.
[protect]

# The rules below hold each client to far more than a real one needs. Replies to what this host starts meet none of
# them. Behind a proxy or a load balancer every packet has its address: put that in `allow`, above [protect].
# To fit the rates to your traffic, see `limiter replay --help`.
";

/// The rules for a kind of service, in which `PORTS` stands for its ports.
const DNS: &str = r#"
# DNS. A query over the limit gets a truncated answer, and a real resolver asks again over TCP.
[[rule]]
name = "dns"
match = "udp/PORTS"
per = "subnet"
rate = "5000/s"
action = "challenge"
"#;
const SSH: &str = r#"
# SSH. Only completed handshakes count, so nobody can use up your allowance by spoofing your address.
[[rule]]
name = "ssh"
match = "tcp/PORTS"
count = "connections"
rate = "10/s"
burst = 200
action = "challenge"
"#;
const TCP: &str = r#"
# Other TCP services. Only completed handshakes count, and open connections keep their speed.
[[rule]]
name = "connections"
match = "tcp/PORTS"
count = "connections"
rate = "1000/s"
burst = 5000
action = "challenge"
"#;
const UDP: &str = r#"
# Other UDP services, by the packets of flows that have had no answer. A service that never answers, such as syslog,
# has only those, so this rule just counts. Remove `action` once `limiter status` shows that it limits nobody.
[[rule]]
name = "udp-new"
match = "udp/PORTS"
count = "connections"
rate = "1000/s"
action = "observe"
"#;

impl Init {
    pub fn run(self, output: Output) -> Result<()> {
        let interfaces = if self.interfaces.is_empty() { outer_interfaces()? } else { self.interfaces };
        interfaces.iter().try_for_each(|name| Interface::require(name).map(drop))?;
        let ssh = Sshd::default().ports();
        let (ssh, tcp) = services::tcp_ports()?.into_iter().partition(|port| *port == 22 || ssh.contains(port));
        let udp = services::udp_sockets()?.into_iter().map(|socket| socket.address.port());
        let (dns, udp) = udp.filter(|port| !DHCP_CLIENTS.contains(port)).partition(|&port| port == 53);

        let mut text = format!("interfaces = {}\n{HEAD}", Array::from_iter(interfaces));
        let kinds: [(_, BTreeSet<u16>); 4] = [(DNS, dns), (SSH, ssh), (TCP, tcp), (UDP, udp)];
        for (rule, ports) in kinds.into_iter().filter(|(_, ports)| !ports.is_empty()) {
            text += &rule.replace("PORTS", &Vec::from_iter(ports.iter().map(u16::to_string)).join(","));
        }
        output.report(&serde_json::json!({ "toml": text }), |_| text.trim_end().into())
    }
}

/// Gives the interfaces of the default routes, or without any, those that have an address.
fn outer_interfaces() -> Result<Vec<String>> {
    // The kernel is only asked for the routes to these, which are set aside for documentation.
    let far = [Ipv4Addr::new(203, 0, 113, 1).into(), Ipv6Addr::new(0x3fff, 0, 0, 0, 0, 0, 0, 1).into()];
    let mut all =
        Vec::from_iter(far.map(Interface::towards).into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten());
    if all.is_empty() {
        all = Interface::all()?;
        all.retain(|interface| host::addresses(std::slice::from_ref(interface)).is_ok_and(|own| !own.is_empty()));
    }
    all.retain(|interface| !interface.is_loopback());
    all.dedup();
    ensure!(!all.is_empty(), Hinted::new("no interface has an address").fix("name one: limiter init eth0"));
    Ok(all.into_iter().map(|interface| interface.name).collect())
}
