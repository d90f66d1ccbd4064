//! Blocks that would cut the host off from what it needs.

use anyhow::Result;
use limiter_tests::{
    instance::CONFIG,
    packet::Packet,
    process::{Process, run, wait_for},
};

use crate::{
    bans::{banning, offend},
    calls::dependency,
    lab::{Lab, config, ip},
};

#[test]
fn block_needs_force_to_cover_the_host_a_gateway_or_a_resolver() -> Result<()> {
    let lab = Lab::new()?;
    lab.network.server.ip("route add default via 192.0.2.254")?;
    lab.network.server.ip("route add default via 2001:db8:9::1")?;
    lab.limiter.write(CONFIG, &config(""))?;
    let _daemon = lab.restart_with_resolver("198.51.100.53")?;
    let refused = [
        ("192.0.2.0/25", "own address"),
        ("2001:db8::/64", "own address"),
        ("192.0.2.128/25", "gateway"),
        ("2001:db8:9::/48", "gateway"),
        ("203.0.113.1 198.51.100.0/24", "resolver"),
    ];
    for (ranges, role) in refused {
        lab.limiter.attempt(&format!("block {ranges}"))?.assert_fails(1, &[role, "--force"]);
    }
    assert!(lab.listed()?.is_empty());
    lab.limiter.cli("block 192.0.2.128/25 --force")?;
    assert_eq!(lab.probe("192.0.2.254 203.0.113.1")?, "DP");
    Ok(())
}

#[test]
fn block_needs_force_to_cover_the_ssh_client_even_through_sudo() -> Result<()> {
    let (lab, _daemon) = Lab::running("")?;
    for variable in ["SSH_CLIENT", "SSH_CONNECTION"] {
        // As under sudo, only the parent has the variable.
        let typed = |words| {
            let mut shell = lab.limiter.script(&format!("env -u {variable} \"$@\"; exit"), words);
            run(shell.env(variable, "198.51.100.7 50000 22"))
        };
        typed("block 198.51.100.0/24")?.assert_fails(1, &["SSH", "198.51.100.7", "--force"]);
        typed("block 198.51.100.8")?.success()?;
        assert_eq!(lab.probe("198.51.100.7 198.51.100.8")?, "PD");
    }
    Ok(())
}

#[test]
fn a_list_that_covers_the_gateway_loads_without_it_and_names_the_line() -> Result<()> {
    let lab = Lab::new()?;
    lab.network.server.ip("route add default via 192.0.2.254")?;
    lab.limiter.write("bogons.txt", "198.51.100.0/24\n192.0.2.128/25\n")?;
    lab.limiter.write(CONFIG, &config("block_files = 'bogons.txt'"))?;
    let daemon = lab.restart_with_resolver("198.51.100.53")?;
    assert_eq!(lab.probe("192.0.2.254 192.0.2.253 198.51.100.53 198.51.100.54")?, "PDPD");
    for said in
        [daemon.log()?, lab.limiter.attempt("reload")?.stderr, lab.limiter.attempt("check limiter.toml")?.stderr]
    {
        let names_it = |line: &str| line.contains("bogons.txt: line 2") && line.contains("gateway 192.0.2.254");
        assert!(said.lines().any(names_it), "{said}");
    }
    Ok(())
}

#[test]
fn a_gateway_or_resolver_that_comes_later_is_spared_while_it_lasts() -> Result<()> {
    const SOURCES: &str = "192.0.2.254 198.51.100.53 198.51.100.54";
    let lab = Lab::new()?;
    lab.limiter.write(CONFIG, &config("block = '198.51.100.0/24'"))?;
    let _daemon = lab.restart_with_resolver("198.51.100.53")?;
    lab.limiter.cli("block 192.0.2.128/25")?;
    assert_eq!(lab.probe(SOURCES)?, "DPD");
    lab.network.server.ip("route add default via 192.0.2.254")?;
    lab.await_probe(SOURCES, "PPD")?;
    lab.limiter.write("resolv.conf", "nameserver 198.51.100.54\n")?;
    lab.network.server.ip("route delete default")?;
    lab.await_probe(SOURCES, "DDP")
}

#[test]
fn a_gateway_that_is_known_only_through_a_nexthop_object_is_spared() -> Result<()> {
    const SOURCES: &str = "192.0.2.254 192.0.2.253 2001:db8:9::1";
    let (lab, _daemon) = Lab::running("block = ['192.0.2.128/25', '2001:db8:9::/48']")?;
    let server = &lab.network.server;
    server.set("ipv4/nexthop_compat_mode", "0")?;
    assert_eq!(lab.probe(SOURCES)?, "DDD");
    for words in ["id 1 via 192.0.2.254 dev veth0", "id 2 via 2001:db8:9::1 dev veth0", "id 3 group 1/2"] {
        server.ip(&format!("nexthop add {words}"))?;
    }
    server.ip("route add default nhid 3")?;
    lab.await_probe(SOURCES, "PDP")?;
    lab.limiter.attempt("block 192.0.2.254")?.assert_fails(1, &["gateway"]);
    // No route is announced for this.
    server.ip("nexthop replace id 1 via 192.0.2.253 dev veth0")?;
    lab.await_probe(SOURCES, "DPP")
}

#[test]
fn a_dependency_and_the_dhcp_server_are_protected_like_a_gateway() -> Result<()> {
    let lab = Lab::new()?;
    lab.limiter.write(CONFIG, &config(&(banning("1h") + &dependency("db", &["198.51.100.5:5432".parse()?]))))?;
    let daemon = lab.limiter.restart_after("mount -t tmpfs none /var/lib; mkdir /var/lib/dhcp")?;
    let lease = "lease {\n  option dhcp-server-identifier 198.51.100.6;\n}";
    std::fs::write(daemon.view("/var/lib/dhcp/dhclient.leases".as_ref()), lease)?;
    for (address, role) in [("198.51.100.5", "a dependency"), ("198.51.100.6", "DHCP server")] {
        lab.limiter.attempt(&format!("block {address}"))?.assert_fails(1, &[role, "--force"]);
    }
    lab.limiter.cli("block 203.0.113.1")?;
    ["198.51.100.5", "198.51.100.6", "198.51.100.7"]
        .into_iter()
        .try_for_each(|source| offend(&lab, source, 30).map(drop))?;
    lab.await_listed(&["ban 198.51.100.7", "block 203.0.113.1"])
}

#[test]
fn a_ban_spares_the_ports_where_sshd_listens_or_will_unless_the_file_names_others() -> Result<()> {
    let lab = Lab::new()?;
    lab.limiter.write(CONFIG, &config(&banning("1h")))?;
    let files = "mkdir -p /etc/ssh; mount -t tmpfs none /etc/ssh; mkdir /etc/ssh/more
        echo 'Include more/*.conf' > /etc/ssh/sshd_config; echo 'Port 2200' > /etc/ssh/more/port.conf";
    let _daemon = lab.limiter.restart_after(files)?;
    offend(&lab, "198.51.100.7", 30)?;
    lab.await_listed(&["ban 198.51.100.7"])?;
    let spared = |port| {
        let before = lab.limiter.status()?.dropped.packets;
        lab.inject(&Packet::tcp(ip("198.51.100.7"), port), 1)?;
        anyhow::Ok(lab.limiter.status()?.dropped.packets == before)
    };
    assert_eq!([spared(22)?, spared(2200)?, spared(2222)?], [true, true, false]);

    // It is known by its name. The machine tier has the real one.
    let _other = lab.listen(2223)?;
    let _sshd = Process::spawn(&mut lab.limiter.script("install $(which iperf3) sshd; exec ./sshd -s -p 2222", ""))?;
    wait_for("its port to be spared", || Ok(spared(2222)?.then_some(())))?;
    assert!(!spared(2223)?);
    lab.limiter.write(CONFIG, &config(&format!("management = 'tcp/22'\n{}", banning("1h"))))?;
    lab.limiter.cli("reload")?;
    assert_eq!([spared(22)?, spared(2200)?, spared(2222)?], [true, false, false]);
    Ok(())
}

#[test]
fn a_ban_of_a_host_behind_nat64_spares_its_neighbours() -> Result<()> {
    let (lab, _daemon) = Lab::running(&banning("1h"))?;
    offend(&lab, "64:ff9b::c000:201", 30)?;
    lab.await_listed(&["ban 64:ff9b::c000:201"])?;
    let elsewhere = limiter_tests::traffic::Sink::new(&lab.network.server, 9001)?;
    assert_eq!(lab.probe_at(&elsewhere, 9001, "64:ff9b::c000:201 64:ff9b::c000:202")?, "DP");
    Ok(())
}
