//! Named lists from files and databases, under the real daemon.

use std::fs;

use anyhow::Result;
use limiter_tests::{instance::CONFIG, mmdb, process::wait_for};

use crate::lab::{Lab, config, rule, spoofed};

fn list(name: &str, keys: &str) -> String {
    format!("[[list]]\nname = '{name}'\n{keys}\n")
}

#[test]
fn countries_and_as_numbers_come_from_a_database_which_is_read_again_when_it_changes() -> Result<()> {
    let lab = Lab::new()?;
    let write = |country| {
        let networks = [("198.51.100.0/25", "DE", 1), ("198.51.100.128/25", country, 2), ("2001:db8:1::/48", "AT", 3)];
        fs::write(lab.limiter.folder().join("geo.mmdb"), mmdb::build(&networks))
    };
    write("FR")?;
    let lists = list("home", "file = 'geo.mmdb'\ncountry = ['DE', 'AT']\nrefresh = '1s'")
        + &list("noisy", "file = 'geo.mmdb'\nasn = 3");
    let daemon = lab.limiter.start_with(&config(&(lists + &rule("abroad", "udp/9000", "0/s") + "except = '@home'")))?;
    let sources = "198.51.100.1 198.51.100.200 2001:db8:1::1 2001:db8:2::1";
    assert_eq!(lab.probe(sources)?, "PDPD");
    write("DE")?;
    lab.await_probe(sources, "PPPD")?;

    lab.limiter.cli("set noise --match udp --from @noisy --rate 0/s")?;
    assert_eq!(lab.probe(sources)?, "PPDD");
    lab.limiter.attempt("set noise --from @nosy")?.assert_fails(1, &["did you mean @noisy"]);
    lab.limiter.cli("unset noise")?;
    assert!(lab.limiter.attempt("block @noisy --for 1h")?.stderr.contains("that @noisy has now"));
    assert_eq!((lab.listed()?, lab.probe(sources)?), (vec!["block 2001:db8:1::/48".into()], "PPDD".into()));
    lab.limiter.cli("unblock @noisy")?;

    // A host starts with the last good copy of a database too.
    daemon.kill()?;
    lab.limiter.write("geo.mmdb", "<html>")?;
    let _daemon = lab.limiter.restart()?;
    assert_eq!(lab.probe(sources)?, "PPPD");
    lab.limiter.attempt(&format!("check {CONFIG}"))?.assert_fails(1, &["geo.mmdb"]);
    Ok(())
}

#[test]
fn large_lists_are_blocked_allowed_and_matched_together() -> Result<()> {
    let lab = Lab::new()?;
    for (name, step) in [("even", 2), ("third", 3)] {
        lab.limiter.write(name, &(0..20_000).map(|n| format!("{}\n", spoofed(step * n))).collect::<String>())?;
    }
    let lists =
        list("even", "file = 'even'") + &list("third", "file = 'third'") + &list("vip", "addresses = '100.64.0.6'");
    let rules = rule("thirds", "udp/9000", "0/s") + "from = '@third'";
    let _daemon = lab.limiter.start_with(&config(&format!("block = '@even'\nallow = '@vip'\n{lists}{rules}")))?;
    assert_eq!(lab.probe("100.64.0.1 100.64.0.2 100.64.0.3 100.64.0.6")?, "PDDP");
    assert!(lab.limiter.cli("why 100.64.0.2")?.contains("even: line 2"));
    assert_eq!(lab.limiter.status()?.lists.blocks, 20_000);
    Ok(())
}

#[test]
fn an_entry_with_a_timeout_leaves_a_rule_s_list_when_that_is_over() -> Result<()> {
    let lab = Lab::new()?;
    lab.limiter.write("dump", "add other 198.51.100.3\nadd bad 198.51.100.1 timeout 1\nadd bad 198.51.100.2\n")?;
    let text = list("bad", "file = 'dump'\nipset = 'bad'") + &rule("bad", "udp", "0/s") + "from = '@bad'";
    let _daemon = lab.limiter.start_with(&config(&text))?;
    wait_for("the timeout", || Ok((lab.probe("198.51.100.1 198.51.100.2 198.51.100.3")? == "PDP").then_some(())))
}
