//! What configuration management needs: files that are included, and commands that say what they changed.

use std::fs;

use anyhow::Result;
use limiter_tests::{instance::CONFIG, network::CLIENT_V4};
use serde_json::{Value, json};

use crate::lab::{Lab, config, rule, ten_a_day};

fn with_parts(main: &str, parts: &[(&str, &str)]) -> Result<Lab> {
    let lab = Lab::new()?;
    fs::create_dir(lab.limiter.folder().join("limiter.d"))?;
    lab.limiter.write(CONFIG, &config(&format!("include = ['limiter.d/*.toml', '*.toml']\n{main}")))?;
    parts.iter().try_for_each(|(name, text)| lab.limiter.write(&format!("limiter.d/{name}"), text))?;
    Ok(lab)
}

fn report(lab: &Lab, words: &str) -> Result<Value> {
    Ok(serde_json::from_str(&lab.limiter.cli(&format!("{words} --json"))?)?)
}

#[test]
fn set_edits_the_file_that_holds_the_rule_and_config_prints_them_all_as_one() -> Result<()> {
    let lists = "[[list]]\nname = 'bad'\nfile = 'bad.txt'\n[[service]]\nname = 'api'\nmatch = 'tcp/80'\n[service.breaker]\nopen = '9s'\n";
    let parts =
        [("a.toml", &*ten_a_day()), ("b.toml", lists), ("bad.txt", "198.51.100.1"), (".hidden.toml", "nonsense")];
    let lab = with_parts(&format!("block = '@bad'\n{}", rule("own", "udp/1", "1/s")), &parts)?;
    let _daemon = lab.limiter.restart()?;
    assert_eq!((lab.send(CLIENT_V4, 30)?, lab.probe("198.51.100.1")?), (10, "D".into()));

    let main = lab.limiter.read(CONFIG)?;
    lab.limiter.cli("set main --burst 3 --for 1h")?;
    assert!(lab.limiter.cli("set main --rate 20/day")?.contains("limiter.d/a.toml"));
    assert_eq!(
        (lab.limiter.read(CONFIG)?, lab.limiter.read("limiter.d/a.toml")?),
        (main, ten_a_day().replace("10", "20"))
    );
    lab.limiter.cli("set new --match udp/2 --rate 1/s")?;
    assert!(lab.limiter.read(CONFIG)?.contains("udp/2"));

    lab.limiter.write("printed", &lab.limiter.cli("config")?)?;
    let printed = report(&lab, "check printed")?;
    assert!(
        printed["message"].as_str().is_some_and(|text| text.contains("3 rules, 1 block, 1 named list, 1 service")),
        "{printed}"
    );
    assert_eq!(printed["rules"]["changed"], json!([]));

    // A rule that has moved to another file on disk is not saved a second time.
    lab.limiter.write("limiter.d/c.toml", &lab.limiter.read("limiter.d/a.toml")?)?;
    lab.limiter.write("limiter.d/a.toml", "")?;
    lab.limiter.attempt("set main --rate 30/day")?.assert_fails(1, &["cannot be saved", "already named"]);
    lab.limiter.cli("reload")?;
    lab.limiter.cli("unset main")?;
    assert_eq!(lab.limiter.read("limiter.d/c.toml")?.trim(), "");
    Ok(())
}

#[test]
fn a_problem_in_an_included_file_has_that_file_s_name_and_line() -> Result<()> {
    let lab = with_parts(&ten_a_day(), &[("a.toml", &rule("a", "udp/1", "1/s"))])?;
    for (text, words) in [
        (rule("b", "udp/2", "1"), "b.toml: line 5"),
        (ten_a_day(), "already named"),
        ("\n[[rule]\n".into(), "b.toml: line 2"),
        ("memory = '1MB'".into(), "belongs in the main file"),
        (rule("b", "udp/2", "1/s") + "unless = { match = 'udp' }", "b.toml: line 2"),
    ] {
        lab.limiter.write("limiter.d/b.toml", &text)?;
        lab.limiter.attempt("check limiter.toml")?.assert_fails(1, &["b.toml", words]);
    }
    lab.limiter.write(CONFIG, "include = 'absent.toml'")?;
    lab.limiter.attempt("check limiter.toml")?.assert_fails(1, &["absent.toml"]);
    Ok(())
}

#[test]
fn each_command_says_whether_it_changed_anything_and_check_and_reload_say_what() -> Result<()> {
    let service = "[[service]]\nname = 'api'\nmatch = 'tcp/80'\n";
    let rules = rule("a", "udp/1", "1/s") + &rule("b", "udp/2", "1/s");
    let lab = with_parts(
        &format!("block_files = 'limiter.d/list'\n{service}"),
        &[("a.toml", &rules), ("list", "198.51.100.9")],
    )?;
    let _daemon = lab.limiter.restart()?;
    let commands = [
        "set a --rate 2/s",
        "block 198.51.100.1",
        "unblock 198.51.100.1",
        "allow 198.51.100.2",
        "disallow 198.51.100.2",
        "breaker api open",
        "breaker api auto",
        "degrade low",
        "degrade auto",
    ];
    for words in commands {
        assert_eq!(
            [report(&lab, words)?, report(&lab, words)?].map(|done| done["changed"].clone()),
            [true, false],
            "{words}"
        );
    }

    lab.limiter.write(
        "limiter.d/a.toml",
        &(rule("c", "udp/3", "1/s") + &rule("b", "udp/2", "1/1s") + &rule("a", "udp/1", "3/s")),
    )?;
    assert!(lab.limiter.cli("check limiter.toml")?.contains("rules added: c\n  rules changed: a"));
    for words in ["check limiter.toml", "reload"] {
        let done = report(&lab, words)?;
        assert_eq!(
            (&done["changed"], &done["rules"]),
            (&true.into(), &json!({"added": ["c"], "changed": ["a"], "removed": []}))
        );
    }
    assert_eq!([&report(&lab, "reload")?["changed"], &report(&lab, "check limiter.toml")?["changed"]], [false; 2]);
    lab.limiter.write("limiter.d/list", "198.51.100.8")?;
    assert_eq!(report(&lab, "reload")?["changed"], true);
    lab.limiter.write("limiter.d/a.toml", "")?;
    assert!(lab.limiter.cli("reload")?.contains("rules removed: a, b, c"));
    assert_eq!([&report(&lab, "detach")?["changed"], &report(&lab, "detach")?["changed"]], [true, false]);
    Ok(())
}
