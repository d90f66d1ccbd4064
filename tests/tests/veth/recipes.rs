//! The manual's recipes before real servers, under the floods that each is for.

use anyhow::Result;
use limiter_tests::{
    dns,
    floods::Flood,
    process::run,
    recipes::{REQUESTS, Recipe},
};

use crate::lab::{Lab, rule};

/// Each flood comes with the least share of it that limiter must stop.
fn serves(recipe: Recipe, floods: &[(Flood, f64)]) -> Result<()> {
    for &(flood, least) in floods {
        let outcome = recipe.try_under(flood, true, 65_536)?;
        assert!(outcome.served >= REQUESTS - 5 && outcome.stopped >= least, "{recipe:?}, {flood:?}: {outcome:?}");
    }
    Ok(())
}

#[test]
fn nginx_serves_new_clients_and_a_spoofed_one_at_the_first_try() -> Result<()> {
    serves(Recipe::Https, &[(Flood::Syns, 0.0), (Flood::StraySegments, 0.99), (Flood::SynsAsCustomer, 0.0)])
}

#[test]
fn unbound_serves_a_resolver_whose_address_is_spoofed() -> Result<()> {
    serves(Recipe::Dns, &[(Flood::QueriesAsCustomer, 0.8), (Flood::Syns, 0.0)])
}

#[test]
fn a_player_plays_on() -> Result<()> {
    serves(Recipe::Game, &[(Flood::QueriesAsCustomer, 0.95), (Flood::Queries, 0.5)])
}

#[test]
fn a_real_dns_client_falls_back_to_tcp_in_both_families() -> Result<()> {
    let (lab, _daemon, _peer) = Lab::refusing(&(rule("dns", "udp/53", "0/s") + "action = 'challenge'"))?;
    let _server = dns::unbound(&lab.network.server, lab.limiter.folder())?;
    for (server, option) in [("@192.0.2.1", "+noedns"), ("@2001:db8::1", "+cookie")] {
        let answer = run(lab.network.client.command("kdig").args([server, option, "www.example"]))?.success()?;
        assert!(answer.contains("203.0.113.80") && answer.contains("(TCP)"), "{answer}");
    }
    assert_eq!(lab.limiter.status()?.reasons["challenged"].packets, 2);
    Ok(())
}
