//! `limiter top`: its snapshot, and its screen in tmux.

use anyhow::Result;
use limiter_tests::{
    network::CLIENT_V4,
    packet::Packet,
    process::{Process, Signal, run, wait_for},
};
use serde_json::Value;

use crate::{
    lab::{Lab, PORT, ip, spoofed, ten_a_day},
    protect::{reflected, under},
};

/// A terminal of 80 by 24, on a server of its own that ends with it.
struct Terminal<'a>(&'a Lab);

impl Terminal<'_> {
    fn tmux(&self, words: &str) -> Result<String> {
        run(&mut self.0.limiter.script(&format!("tmux -u -f /dev/null -S tmux.sock {words}"), "top"))?.success()
    }

    /// Waits for a line that has all these words.
    fn await_line(&self, words: &[&str]) -> Result<String> {
        let shows = |screen: &String| screen.lines().any(|line| words.iter().all(|word| line.contains(word)));
        wait_for(&format!("{words:?} on the screen"), || Ok(Some(self.tmux("capture-pane -p")?).filter(shows)))
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        _ = self.tmux("kill-server");
    }
}

#[test]
fn keys_block_and_unblock_the_selected_source() -> Result<()> {
    let (lab, daemon) = Lab::running(&(ten_a_day() + "[[service]]\nname = 'api'\nmatch = 'udp/8080'"))?;
    let terminal = Terminal(&lab);
    terminal.tmux("new-session -d -x 80 -y 24 \"$@\"")?;
    let (heavy, light) = (Packet::udp(CLIENT_V4, PORT), Packet::udp(ip("198.51.100.1"), PORT));
    lab.under_traffic(&[heavy.clone(), heavy, light], || {
        let screen = terminal.await_line(&["198.51.100.1", "udp/9000", "rule main"])?;
        assert!(screen.contains("dropped") && screen.contains("10/day per source") && screen.contains("q quit"));
        terminal.tmux("send-keys Home Down b")?;
        lab.await_listed(&["block 198.51.100.1"])?;
        terminal.await_line(&["198.51.100.1", "block", "from top", "m"])?;
        terminal.tmux("send-keys u")?;
        lab.await_listed(&[])
    })?;

    lab.limiter.cli("breaker api open")?;
    terminal.await_line(&["BREAKERS", "api open"])?;
    lab.wire.send(&Packet::udp(ip("198.51.100.2"), 8080).bytes(), 1)?;
    terminal.await_line(&["198.51.100.2", " service api"])?;

    daemon.stop(Signal::USR2)?.success()?;
    terminal.await_line(&["NOT LIVE"])?;
    let _daemon = lab.limiter.restart()?;
    terminal.await_line(&["veth0 native"])?;
    terminal.tmux("send-keys q")?;
    wait_for("top to end", || Ok(terminal.tmux("has-session").is_err().then_some(())))
}

#[test]
fn a_snapshot_finds_the_ten_heaviest_in_a_flood_of_spoofed_sources() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day().replace("9000", "9001"))?;
    let mut top = Process::spawn(&mut lab.limiter.command("top --json --for 3s"))?;
    let mut frame = Packet::udp(CLIENT_V4, PORT + 1).bytes();
    let mut sent = 0;
    // Each of the ten sends one packet in a hundred, and every other packet has a source of its own.
    while sent < 4_000_000 && top.is_running()? {
        for n in sent..sent + 1000 {
            let source = if n % 10 == 0 { [203, 0, 113, (n / 10 % 10) as u8] } else { spoofed(n).octets() };
            frame[26..30].copy_from_slice(&source);
            lab.wire.send(&frame, 1)?;
        }
        sent += 1000;
    }
    let snapshot: Value = serde_json::from_str(&top.wait()?.success()?)?;
    let ten = &snapshot["sources"].as_array().expect("a list")[..10];
    for source in ten {
        assert!(source["address"].as_str().is_some_and(|address| address.starts_with("203.0.113.")), "{source}");
        assert_eq!([&source["dropped_by"], &source["traffic"]], ["rule main", "udp/9001"]);
        let [dropped, margin] = ["dropped", "margin"].map(|field| source[field].as_u64().unwrap_or_default());
        assert!(dropped > 0 && dropped <= u64::from(sent / 100) + 3 * margin, "{source} of {sent}");
        assert!(margin == 0 || source["estimated"] == true);
    }
    assert!(snapshot["unlisted_per_second"].as_u64() > ten[0]["dropped_per_second"].as_u64());
    Ok(())
}

#[test]
fn a_key_applies_the_rule_against_the_attack_shown() -> Result<()> {
    let (lab, _daemon) = Lab::running("")?;
    let terminal = Terminal(&lab);
    terminal.tmux("new-session -d -x 80 -y 24 \"$@\"")?;
    under(&lab, reflected, || {
        terminal.await_line(&["ATTACK UDP reflection from port 389"])?;
        terminal.tmux("send-keys v v v a")?;
        terminal.await_line(&["source_port 389", "for 10m"])?;
        terminal.await_line(&["udp/389", "100.0%"]).map(drop)
    })?;
    assert!(lab.limiter.status()?.rules[0].name.starts_with("attack-"));
    Ok(())
}
