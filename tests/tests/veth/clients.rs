//! Ordinary programs as the client.

use anyhow::Result;
use limiter_tests::{
    packet::{SERVER_V4, SERVER_V6},
    process::{Process, run, wait_for},
};
use serde_json::Value;

use crate::lab::{Lab, rule};

#[test]
fn ping_gets_as_many_replies_as_the_rule_allows() -> Result<()> {
    let (lab, _daemon) = Lab::running(&rule("ping", "icmp", "5/day"))?;
    for server in [SERVER_V4.to_string(), SERVER_V6.to_string()] {
        let mut ping = lab.network.client.command("ping");
        ping.env("LC_ALL", "C").args(["-c", "20", "-i", "0.01", "-W", "1", &server]);
        let report = run(&mut ping)?.success()?;
        assert!(report.contains("20 packets transmitted, 5 received"), "{report}");
    }
    Ok(())
}

/// The closing part of the client's report.
fn iperf3(lab: &Lab, words: &str) -> Result<Value> {
    let mut server = lab.network.server.command("iperf3");
    let server = Process::spawn(server.args(["--server", "--one-off", "--forceflush"]))?;
    wait_for("iperf3 to listen", || Ok(server.stdout()?.contains("listening").then_some(())))?;
    let mut client = lab.network.client.command("iperf3");
    client.args(["--json", "--client", &SERVER_V4.to_string()]).args(words.split(' '));
    Ok(serde_json::from_str::<Value>(&run(&mut client)?.success()?)?["end"].take())
}

#[test]
fn iperf3_over_udp_is_cut_to_the_limit() -> Result<()> {
    let (lab, _daemon) = Lab::running(&rule("iperf", "udp/5201", "50/day"))?;
    let report = iperf3(&lab, "--udp --length 100 --bitrate 1M --blockcount 1000")?;
    let sent = report["sum_sent"]["packets"].as_u64().expect("a count");
    // One more datagram opens the stream.
    assert_eq!(report["sum_received"]["bytes"], 49 * 100, "{report}");
    assert_eq!(lab.limiter.status()?.rule("iperf").packets(), (50, sent - 49));
    Ok(())
}

#[test]
fn iperf3_over_tcp_loses_nothing_under_the_limit() -> Result<()> {
    let (lab, _daemon) = Lab::running(&rule("iperf", "tcp/5201", "10M/s"))?;
    let report = iperf3(&lab, "--bytes 20M")?;
    let received = report["sum_received"]["bytes"].as_u64().expect("a count");
    let status = lab.limiter.status()?;
    assert!(received > 0 && status.rule("iperf").passed.bytes > received, "{report}\n{status:?}");
    assert_eq!(status.dropped.packets, 0);
    Ok(())
}
