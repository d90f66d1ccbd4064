//! A host behind a tunnel.

use std::time::Duration;

use anyhow::Result;
use limiter_tests::{
    network::{CLIENT_V4, CLIENT_V6},
    packet::Packet,
    process::run,
    tcp,
    tunnel::Tunnel,
};
use serde_json::Value;

use crate::{
    lab::{Lab, PORT, config, ip, rule},
    states::{converse, no_strays},
};

#[test]
fn bans_and_top_name_the_inner_source() -> Result<()> {
    let rules = rule("main", "udp/9000", "10/day") + "ban = { after = 20 }";
    let (lab, _daemon) = Lab::running(&format!("tunnel_peers = '{CLIENT_V4}'\n{rules}"))?;
    let packet = Tunnel::Gre(0).carry(CLIENT_V4.into(), &Packet::udp(ip("203.0.113.7"), PORT));
    lab.under_traffic(&[packet], || {
        lab.await_listed(&["ban 203.0.113.7"])?;
        let top: Value = serde_json::from_str(&lab.limiter.cli("top --json --for 1s")?)?;
        assert!(top["sources"][0].to_string().contains("203.0.113.7"), "{}", top["sources"]);
        Ok(())
    })?;
    Ok(())
}

#[test]
#[ignore = "it needs GRE and IP-in-IP, so `cargo xtask vm` runs it"]
fn real_tunnels_carry_connections_and_replies_while_a_flooder_is_limited() -> Result<()> {
    let (v4, v6) = (["192.0.2.1", "192.0.2.2"], ["2001:db8::1", "2001:db8::2"]);
    let lab = Lab::new()?;
    let (server, client) = (&lab.network.server, &lab.network.client);
    let rules = rule("main", "udp/9000", "10/day") + &no_strays() + &rule("rest", "udp/9001-65535", "0/s");
    let _daemon =
        lab.limiter.start_with(&config(&format!("tunnel_peers = ['{CLIENT_V4}', '{CLIENT_V6}']\n{rules}")))?;
    let listener = lab.listen(PORT)?;
    for (number, (kind, ends)) in
        [("gre key 7", v4), ("ipip", v4), ("ip6gre", v6), ("ip6tnl mode any", v6)].into_iter().enumerate()
    {
        let inner = |host| format!("10.7.{number}.{host}");
        for (namespace, own) in [(server, 0), (client, 1)] {
            namespace.ip(&format!("link add t{number} up type {kind} local {} remote {}", ends[own], ends[1 - own]))?;
            namespace.ip(&format!("address add {}/24 dev t{number}", inner(own + 1)))?;
        }
        converse(lab.connect(ip(&inner(1)), PORT)??, &listener)?;
        let far = tcp::listen(client, PORT, 8)?;
        converse(tcp::connect(server, (ip(&inner(2)), PORT))?.expect("it connects"), &far)?;
        run(client.command("ping").args(["-c1", &inner(1)]))?.success()?;

        let [asker, flooder] = [server.udp(ip(&inner(1)), 0)?, client.udp(ip(&inner(2)), 0)?];
        asker.set_read_timeout(Some(Duration::from_secs(5)))?;
        asker.send_to(b"?", flooder.local_addr()?)?;
        flooder.send_to(b"!", flooder.recv_from(&mut [0])?.1)?;
        assert_eq!(asker.recv(&mut [0])?, 1, "{kind}");
        (0..30).try_for_each(|_| flooder.send_to(b"x", (ip(&inner(1)), PORT)).map(drop))?;
        assert_eq!(lab.sink.count()?, 10, "{kind}");
    }
    assert_eq!(lab.limiter.status()?.rule("stray").limited.packets, 0);
    Ok(())
}
