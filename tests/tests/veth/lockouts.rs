//! Blocks that would cut the host off from what it needs.

use anyhow::Result;
use limiter_tests::{instance::CONFIG, process::run};

use crate::lab::{Lab, config};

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
    lab.limiter.write("bogons.txt", "198.51.100.0/24\n192.0.2.0/24\n")?;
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
