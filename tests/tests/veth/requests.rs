//! Requests that no command would make, on the control socket.

use std::{
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    time::Duration,
};

use anyhow::{Context, Result};
use limiter::types::text::is_disruptive;
use limiter_fuzz::{config::RULES, control::requests, mutation::mutant};
use limiter_tests::{instance::CONFIG, network::DEVICE, process::Signal};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::Value;

use crate::{calls::service, lab::Lab};

fn connect(lab: &Lab) -> Result<UnixStream> {
    let stream = UnixStream::connect(lab.limiter.socket())?;
    stream.set_read_timeout(Some(Duration::from_secs(90)))?;
    Ok(stream)
}

fn answer(stream: UnixStream) -> Result<Value> {
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

#[test]
fn every_mutated_request_is_answered_and_what_it_leaves_loads_again() -> Result<()> {
    let lab = Lab::new()?;
    let daemon = lab.limiter.start_with(&(RULES.replace("eth0", DEVICE) + &service("api", "tcp/8080")))?;
    let (seeds, mut random) = (requests(), fastrand::Rng::with_seed(9));
    // Each number in turn at its largest, which blind mutation seldom finds.
    let extremes = seeds.iter().flat_map(|seed| {
        let text = String::from_utf8_lossy(seed).into_owned();
        let starts = text.match_indices("\":").map(|(index, _)| index + 2);
        let numbers = starts.map(|start| start..start + text[start..].bytes().take_while(u8::is_ascii_digit).count());
        let numbers = numbers.filter(|number| !number.is_empty());
        Vec::from_iter(numbers.map(|at| format!("{}{}{}", &text[..at.start], u64::MAX, &text[at.end..]).into_bytes()))
    });
    let mutants = (0..1000).map(|_| mutant(&mut random, &seeds));
    let (mut done, mut refused) = (0, 0);
    for request in seeds.iter().cloned().chain(extremes).chain(mutants) {
        let mut stream = connect(&lab)?;
        stream.write_all(&[&request[..], b"\n"].concat())?;
        let failure = || format!("{}\n{}", request.escape_ascii(), daemon.log().unwrap_or_default());
        *if answer(stream).with_context(failure)?.get("ok").is_some() { &mut done } else { &mut refused } += 1;
    }
    assert!(done > 30 && refused > 500, "{done} done and {refused} refused");

    lab.limiter.write("printed.toml", &lab.limiter.cli("config")?)?;
    for words in ["check printed.toml", &format!("check {CONFIG}"), "status", "list"] {
        lab.limiter.cli(words)?;
    }
    let log = daemon.stop(Signal::USR2)?;
    assert!(log.status.success() && !log.stderr.replace('\n', "").contains(is_disruptive), "{log}");
    assert!(!lab.limiter.restart()?.log()?.contains("damaged"));
    Ok(())
}

#[test]
fn a_request_with_no_end_is_refused_under_a_cap_on_memory() -> Result<()> {
    let (lab, daemon) = Lab::running("")?;
    let cap = Some((daemon.statistic("VmSize")? << 10) + (128 << 20));
    prlimit(Pid::from_raw(daemon.pid().cast_signed()), Resource::As, Rlimit { current: cap, maximum: cap })?;
    for (start, why) in [("", "16 MiB"), (r#"{"set":"#, "16 MiB"), (r#"{"add_entries":"#, "no memory")] {
        let mut stream = connect(&lab)?;
        stream.write_all(start.as_bytes())?;
        assert!((0..8192).any(|_| stream.write_all(&[b' '; 1 << 16]).is_err()), "it took 512 MiB");
        let answer = answer(stream)?;
        assert!(answer["error"]["message"].as_str().is_some_and(|error| error.contains(why)), "{answer}");
    }
    lab.limiter.status().map(drop)
}
