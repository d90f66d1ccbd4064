//! Lists that are fetched from a real server, over HTTPS on loopback.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use limiter_tests::{
    instance::CONFIG,
    nginx::Nginx,
    page,
    process::{run, wait_for},
};
use serde_json::Value;

use crate::lab::{Lab, config, ten_a_day};

const TOKEN: &str = "S3cr3tT0k3n";
const SOURCES: &str = "198.51.100.1 198.51.100.2";

struct Feeds {
    lab: Lab,
    directives: String,
}

impl Feeds {
    fn new() -> Result<Self> {
        let lab = Lab::new()?;
        let tls = Nginx::certify(&lab.network.server, lab.limiter.folder(), "ca")?;
        let directives = format!(
            "listen 127.0.0.1:8443 ssl; listen 127.0.0.1:8080; {tls} gzip on; gzip_min_length 1; gzip_types *;
             location /moved {{ return 302 /feed; }}
             location /insecure {{ return 302 http://127.0.0.1:8080/feed; }}
             location /busy {{ add_header Retry-After 3600 always; return 429; }}
             location /huge {{ gzip off; }}
             location /slow {{ gzip off; limit_rate 1; alias feed; }}"
        );
        Ok(Self { lab, directives })
    }

    fn serve(&self) -> Result<Nginx> {
        Nginx::start(&self.lab.network.server, self.lab.limiter.folder(), &self.directives)
    }

    /// nginx tells versions apart by the second of their time.
    fn publish(&self, version: u64, text: &str) -> Result<()> {
        self.lab.limiter.write("next", text)?;
        let path = |name| self.lab.limiter.folder().join(name);
        fs::File::open(path("next"))?.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(version))?;
        Ok(fs::rename(path("next"), path("feed"))?)
    }

    /// Waits for the status of the list with this number to pass a test.
    fn await_list(&self, number: usize, test: impl Fn(&Value) -> bool) -> Result<Value> {
        wait_for("the list's status", || {
            let status: Value = serde_json::from_str(&self.lab.limiter.cli("status --json")?)?;
            Ok(Some(status["named_lists"][number].clone()).filter(&test))
        })
    }

    fn await_error(&self, number: usize, words: &str) -> Result<Value> {
        self.await_list(number, |list| list["error"].as_str().is_some_and(|error| error.contains(words)))
    }

    fn requests(&self, part: &str) -> Result<usize> {
        Ok(self.lab.limiter.read("access.log")?.matches(part).count())
    }
}

fn list(name: &str, path: &str, more: &str) -> String {
    format!("[[list]]\nname = '{name}'\nurl = 'https://user:{TOKEN}@127.0.0.1:8443/{path}?key={TOKEN}'\n{more}\n")
}

#[test]
fn a_host_starts_without_its_feed_follows_it_and_keeps_its_last_good_copy() -> Result<()> {
    let feeds = Feeds::new()?;
    let lab = &feeds.lab;
    let drop_list = list("drop", "moved", "ca_file = 'ca.pem'\nrefresh = '1s'");
    let daemon = lab.limiter.start_with(&config(&format!(
        "block = '@drop'\nmetrics = '127.0.0.1:9640'\n{drop_list}{}",
        ten_a_day().replace("10/day", "10k/s")
    )))?;
    let metrics = || anyhow::Ok(page::get(&lab.network.server, 9640, "/metrics")?.1);
    assert_eq!(feeds.await_error(0, "refused")?["loaded"], false);
    assert!(metrics()?.contains("limiter_list_stale{list=\"drop\"} 1"));

    feeds.publish(1, "198.51.100.1\n")?;
    let server = feeds.serve()?;
    lab.await_probe(SOURCES, "DP")?;
    wait_for("a conditional request", || Ok((feeds.requests("\" 304 ")? > 0).then_some(())))?;
    assert_eq!(feeds.requests("\" 200 ")?, 1);
    assert!(
        metrics()?.contains("limiter_list_age_seconds{list=\"drop\"} ") && lab.limiter.cli("status")?.contains("s ago")
    );
    feeds.publish(2, "[\"198.51.100.2\"]")?;
    lab.await_probe(SOURCES, "PD")?;

    for (version, (text, words)) in
        (3..).zip([("<html>404</html>", "line 1"), ("", "failed download"), ("64.0.0.0/2", "of the IPv4 Internet")])
    {
        feeds.publish(version, text)?;
        // A reload asks at once, whatever the back-off.
        lab.limiter.cli("reload")?;
        assert_eq!(feeds.await_error(0, words)?["entries"], 1);
    }
    assert_eq!(lab.probe(SOURCES)?, "PD");
    let shown =
        [daemon.log()?, lab.limiter.cli("status")?, lab.limiter.cli("config")?, lab.limiter.cli("list")?].concat();
    assert!(!shown.contains(TOKEN) && shown.contains("last good copy is in force"), "{shown}");

    drop(server);
    daemon.kill()?;
    lab.limiter.cli("detach")?;
    let _daemon = lab.limiter.restart()?;
    assert_eq!(lab.probe(SOURCES)?, "PD");
    assert!(lab.limiter.cli(&format!("check {CONFIG}"))?.contains("1 block"));
    lab.limiter.write(CONFIG, &config(""))?;
    lab.limiter.cli("reload")?;
    assert_eq!(fs::read_dir(lab.limiter.store().join("feeds"))?.count(), 0);
    Ok(())
}

#[test]
fn a_server_that_is_untrusted_busy_slow_or_too_large_holds_up_no_other() -> Result<()> {
    let feeds = Feeds::new()?;
    let (lab, _server) = (&feeds.lab, feeds.serve()?);
    feeds.publish(1, "198.51.100.1\n")?;
    run(&mut lab.limiter.script("gzip < feed > feed.gz; truncate -s 300M huge", ""))?.success()?;
    Nginx::certify(&lab.network.server, lab.limiter.folder(), "other")?;
    let lists = [
        list("slow", "slow", ""),
        list("untrusted", "feed", "ca_file = 'other.pem'"),
        list("insecure", "insecure", ""),
        list("busy", "busy", "refresh = '1s'"),
        list("huge", "huge", ""),
        list("good", "feed.gz", ""),
    ];
    lab.limiter.write(CONFIG, &config(&format!("block = '@good'\n{}", lists.concat())))?;
    // The system's certificates are those in this file.
    let daemon = lab.limiter.restart_after("export SSL_CERT_FILE=ca.pem")?;
    for (number, words) in (1..).zip(["certificate", "redirects to plain HTTP", "429", "limit of 256 MiB"]) {
        feeds.await_error(number, words)?;
    }
    lab.await_probe(SOURCES, "DP")?;
    wait_for("a second try", || Ok((feeds.requests("/huge")? > 1).then_some(())))?;
    assert_eq!((feeds.requests("/busy")?, &feeds.await_list(0, |_| true)?["loaded"]), (1, &false.into()));

    // A copy that is younger than its interval is not fetched again at a start.
    daemon.kill()?;
    let _daemon = lab.limiter.restart_after("export SSL_CERT_FILE=ca.pem")?;
    feeds.await_error(4, "limit of")?;
    assert_eq!(feeds.requests("/feed.gz")?, 1);
    Ok(())
}
