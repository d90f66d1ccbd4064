//! What a terminal obeys reaches no output, log or metric label, whichever way it comes in.

use std::fs;

use anyhow::Result;
use limiter_tests::{
    daemon::Daemon,
    instance::CONFIG,
    network::DEVICE,
    page,
    process::{Outcome, Process, run, wait_for},
};

use crate::lab::{Lab, config, ten_a_day};

/// ESC, the bell, DEL, the one-character CSI, and bidi's override, isolate and marks.
const DANGERS: [char; 8] = ['\x1b', '\x07', '\x7f', '\u{9b}', '\u{202e}', '\u{2066}', '\u{200f}', '\u{61c}'];

fn hostile() -> String {
    format!("a{}z", String::from_iter(DANGERS))
}

#[track_caller]
fn assert_harmless(text: &str) {
    assert!(!text.contains(DANGERS), "{text:?}");
}

/// Runs a command as text and as JSON, with `text` for each `@`, and checks all that it prints.
fn attempt(lab: &Lab, words: &str, text: &str) -> Result<Outcome> {
    let one = |format| {
        let words = words.split(' ').map(|word| word.replace('@', text));
        let outcome = run(lab.limiter.command(format).args(words))?;
        assert_harmless(&format!("{}{}", outcome.stdout, outcome.stderr));
        anyhow::Ok(outcome)
    };
    one("")?;
    one("--json")
}

fn assert_reports_are_harmless(lab: &Lab, daemon: &Daemon) -> Result<()> {
    for words in ["status", "list --all", "config", "why 198.51.100.1", "top --for 100ms", "doctor", "reload"] {
        assert!(!attempt(lab, words, "")?.stdout.is_empty(), "{words}");
    }
    for format in ["", "--json"] {
        let events = Process::spawn(&mut lab.limiter.command(&format!("events -n 1000 {format}")))?;
        assert_harmless(&wait_for("the events", || {
            Ok(Some(events.stdout()?).filter(|text| text.contains("reloaded")))
        })?);
    }
    assert_harmless(&page::get(&lab.network.server, 9640, "/metrics")?.1);
    assert_harmless(&daemon.log()?);
    Ok(())
}

#[test]
fn names_and_reasons_that_hold_them_are_refused() -> Result<()> {
    let (lab, daemon) = Lab::running(&format!("metrics = '127.0.0.1:9640'\n{}", ten_a_day()))?;
    // The marks are only left out.
    for danger in &DANGERS[..6] {
        for words in ["set @ --match all --rate 1/s", "block 198.51.100.1 --reason @"] {
            attempt(&lab, words, &format!("a{danger}z"))?.assert_fails(1, &["control character"]);
        }
    }
    let others = [
        "set main --rate @",
        "set main --ban @=1",
        "@",
        "--@",
        "block 192.0.2.2 --for @",
        "unset @",
        "breaker @ open",
        "report @ --ok 1",
        "block @",
        "why 192.0.2.2 @",
        "doctor @",
        "check @",
        "replay @ --config limiter.toml",
        "capture -w /@/@",
        "run @ --rate 1/s",
    ];
    for words in others {
        assert!(!attempt(&lab, words, &hostile())?.status.success(), "{words}");
    }
    assert!(!attempt(&lab, "check @", "a\nforged")?.stderr.contains("\nforged"));
    for line in ["@ = 1", "'@' = 1", "block_files = '@'", "[[service]]\nname = '@'", "[[rule]]\nname = 1 @"] {
        lab.limiter.write(CONFIG, &line.replace('@', &hostile()))?;
        attempt(&lab, "reload", "")?.assert_fails(1, &["line"]);
    }
    lab.limiter.write(CONFIG, &config("metrics = '127.0.0.1:9640'"))?;
    assert_reports_are_harmless(&lab, &daemon)
}

#[test]
fn folders_interfaces_comments_lists_and_the_store_may_hold_them() -> Result<()> {
    let (lab, hostile, device) = (Lab::new()?, hostile(), "v\x1b\u{9b}\u{202e}");
    lab.network.server.ip(&format!("link set {DEVICE} down"))?;
    lab.network.server.ip(&format!("link set {DEVICE} name {device} up"))?;
    fs::create_dir(lab.limiter.folder().join(&hostile))?;
    lab.limiter.write(&format!("{hostile}/list"), &format!("198.51.100.1 # {hostile}\n192.0.2.0/24"))?;
    let text = format!("# \u{202e}\u{9b}\nmetrics = '127.0.0.1:9640'\nblock_files = 'list'\n{}", ten_a_day());
    lab.limiter.write(&format!("{hostile}/{CONFIG}"), &text)?;
    limiter::files::private_folder(&lab.limiter.store())?;
    let block =
        serde_json::json!({"add": {"kind": "block", "ranges": ["198.51.100.1"], "reason": hostile, "forced": false}});
    fs::write(lab.limiter.store().join("store.jsonl"), format!("{{\"version\":1}}\n{block}\n"))?;

    let daemon = lab.limiter.start(&format!("{device} --config {hostile}/{CONFIG}"))?;
    // JSON still gives the very text.
    assert_eq!(lab.limiter.status()?.interfaces[0].name, device);
    assert_eq!(lab.limiter.list()?[0].reason.as_ref(), Some(&hostile));
    for words in ["set main --rate 5/s", "check @/limiter.toml"] {
        attempt(&lab, words, &hostile)?.success()?;
    }
    assert_reports_are_harmless(&lab, &daemon)?;
    lab.limiter.write(&format!("{hostile}/list"), &hostile)?;
    attempt(&lab, "reload", "")?.assert_fails(1, &["line 1"]);
    assert_harmless(&daemon.log()?);
    Ok(())
}
