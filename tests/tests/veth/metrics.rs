//! `/metrics`, with the alert rules and the dashboard, under a real Prometheus.

use std::io::{Read, Write};

use anyhow::{Result, ensure};
use limiter_tests::{
    instance::CONFIG,
    network::CLIENT_V4,
    packet::Packet,
    page,
    process::{Process, run, wait_for},
};
use serde_json::Value;

use crate::lab::{Lab, PORT, config, ten_a_day};

const ALERTS: &str = include_str!("../../../packaging/prometheus/alerts.yml");
const DASHBOARD: &str = include_str!("../../../packaging/grafana/dashboard.json");
const PROMETHEUS: &str = "
global: { scrape_interval: 200ms, evaluation_interval: 200ms }
rule_files: [alerts.yml]
scrape_configs: [{ job_name: limiter, static_configs: [{ targets: ['127.0.0.1:9640'] }] }]
";
const SERVICE: &str = "[[service]]\nname = 'api'\nmatch = 'tcp/8080'";
const AWKWARD: &str = r#"a"b\n} 1 é"#;

fn api(lab: &Lab, path: &str) -> Result<Value> {
    let (code, body) = page::get(&lab.network.server, 9090, &format!("/api/v1/{path}"))?;
    ensure!(code == 200, "{path}: {body}");
    Ok(serde_json::from_str::<Value>(&body)?["data"].take())
}

fn query(lab: &Lab, expression: &str) -> Result<Vec<Value>> {
    let encoded: String = expression.bytes().map(|byte| format!("%{byte:02x}")).collect();
    Ok(serde_json::from_value(api(lab, &format!("query?query={encoded}"))?["result"].take())?)
}

#[test]
fn prometheus_scrapes_the_counts_and_runs_the_alerts_and_the_dashboard() -> Result<()> {
    let awkward = format!("[[rule]]\nname = '{AWKWARD}'\nmatch = 'gre'\nrate = '1/s'\n{SERVICE}");
    let adrift = "\n[protect]\nthreshold = '1G/s'\n[fleet]\nurl = 'unix:///absent'";
    let (lab, _daemon) = Lab::running(&format!("metrics = '127.0.0.1:9640'\n{}{awkward}{adrift}", ten_a_day()))?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    lab.limiter.cli("breaker api open")?;
    let (_, page) = page::get(&lab.network.server, 9640, "/metrics")?;
    for (file, text) in [("page", &*page), ("alerts.yml", ALERTS), ("prometheus.yml", PROMETHEUS)] {
        lab.limiter.write(file, text)?;
    }
    run(&mut lab.limiter.script("promtool check metrics < page; promtool check rules alerts.yml", ""))?.success()?;
    let names = [ALERTS, DASHBOARD].into_iter().flat_map(|text| text.split(|c: char| !c.is_alphanumeric() && c != '_'));
    for name in names.filter(|word| word.starts_with("limiter_")) {
        assert!(page.contains(&format!("# TYPE {name} ")), "{name}");
    }

    let start =
        "exec prometheus --config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address=127.0.0.1:9090";
    let _prometheus = Process::spawn(&mut lab.limiter.script(start, ""))?;
    let limited = "limiter_rule_packets_total{outcome='limited'}";
    let series = wait_for("a scrape", || Ok(query(&lab, limited).ok().filter(|series| !series.is_empty())))?;
    let mut counts: Vec<_> =
        series.iter().map(|one| [one["metric"]["rule"].as_str(), one["value"][1].as_str()]).collect();
    counts.sort();
    assert_eq!(counts, [[AWKWARD, "0"].map(Some), ["main", "20"].map(Some)]);

    let flood = Packet::udp(CLIENT_V4, PORT).bytes();
    let alerts = wait_for("three alerts", || {
        lab.wire.send(&flood, 5000)?;
        Ok(Some(api(&lab, "alerts")?["alerts"].take()).filter(|alerts| !alerts[2].is_null()))
    })?;
    let mut pending = [0, 1, 2, 3].map(|place| alerts[place]["labels"]["alertname"].as_str());
    pending.sort();
    assert_eq!(pending, [None, Some("LimiterBreakerOpen"), Some("LimiterDroppingMuch"), Some("LimiterFleetAdrift")]);
    let rules = api(&lab, "rules")?;
    assert!(
        rules["groups"][0]["rules"].as_array().expect("a list").iter().all(|rule| rule["health"] == "ok"),
        "{rules}"
    );
    for panel in serde_json::from_str::<Value>(DASHBOARD)?["panels"].as_array().expect("a list") {
        let expression = panel["targets"][0]["expr"].as_str().expect("a query");
        let expression = expression.replace("$instance", ".*").replace("$__rate_interval", "1m");
        assert!(!query(&lab, &expression)?.is_empty(), "{expression}");
    }
    Ok(())
}

#[test]
fn the_listener_follows_reloads_and_outlasts_bad_clients() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    let server = &lab.network.server;
    let reload = |line: &str| lab.limiter.write(CONFIG, &config(line)).and_then(|()| lab.limiter.attempt("reload"));
    assert!(page::connect(server, 9640).is_err());

    let _taken = lab.listen(9641)?;
    reload("metrics = '127.0.0.1:9641'")?.assert_fails(1, &["127.0.0.1:9641", "fix"]);
    reload("metrics = 9640")?.assert_fails(1, &["127.0.0.1:9640"]);
    assert_eq!(lab.limiter.status()?.rule_names(), ["main"]);

    reload("metrics = 'localhost:9640'")?.success()?;
    let _silent = (0..20).map(|_| page::connect(server, 9640)).collect::<Result<Vec<_>>>()?;
    let (mut garbled, mut response) = (page::connect(server, 9640)?, String::new());
    garbled.write_all(b"\x16\x03\x01\r\n\r\n")?;
    garbled.read_to_string(&mut response)?;
    assert!(response.starts_with("HTTP/1.1 400"));
    assert_eq!([page::get(server, 9640, "/")?.0, page::get(server, 9640, "/metrics?x")?.0], [404, 200]);

    reload("")?.success()?;
    wait_for("the listener to close", || Ok(page::connect(server, 9640).is_err().then_some(())))
}
