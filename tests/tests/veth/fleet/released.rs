//! What the first release has stored, on a host and in Redis. Every later release must open it.

use std::{fs, time::SystemTime};

use anyhow::Result;
use limiter_tests::{process::wait_for, redis::Redis};

use super::{Fleet, await_status, section};
use crate::lab::{Lab, config};

const STORE: &str = r#"{"version":1}
{"add":{"kind":"block","ranges":["198.51.100.1"],"until":null,"reason":"scans","forced":false}}
{"add":{"kind":"block","ranges":["198.51.100.2"],"until":null,"reason":null,"forced":false}}
{"ban":{"range":"198.51.100.3","rule":"own","length_ms":3600000,"until":SOON,"forgotten":SOON}}
"#;
const IDENTITY: &str =
    r#"{"id":"67514c000edcf4a6","host":"h0","standing":{"epoch":7,"hosts":1,"part":1048576},"left":false}"#;
const RULES: &str =
    r#"{"time":THEN,"version":3,"text":"[[rule]]\nname = \"main\"\nmatch = \"udp/9001\"\nrate = \"90/day\""}"#;
/// The host has seen the first three, and the last is only in Redis.
const RECORDS: [&str; 4] = [
    r#"{"time":THEN,"target":{"block":"198.51.100.1"},"sanction":{"until":9007199254740992,"why":"scans","probation":null},"host":"h0","kept_until":9007199254740992}"#,
    r#"{"time":THEN,"target":{"block":"198.51.100.2"},"sanction":{"until":9007199254740992,"why":null,"probation":null},"host":"h1","kept_until":9007199254740992}"#,
    r#"{"time":THEN,"target":{"ban":"198.51.100.3"},"sanction":{"until":SOON,"why":"own","probation":[3600000,SOON]},"host":"h0","kept_until":SOON}"#,
    r#"{"time":THEN,"target":{"block":"198.51.100.4"},"sanction":{"until":SOON,"why":null,"probation":null},"host":"h2","kept_until":SOON}"#,
];

#[test]
fn a_host_s_copy_and_the_unversioned_records_open_whole() -> Result<()> {
    const SOURCES: &str = "198.51.100.1 198.51.100.2 198.51.100.3 198.51.100.4";
    let now = SystemTime::UNIX_EPOCH.elapsed()?.as_millis();
    let dated =
        |text: &str| text.replace("THEN", &(now - 60_000).to_string()).replace("SOON", &(now + 3_600_000).to_string());
    let (host, mut store) = (Lab::new()?, Redis::new()?);
    store.start("")?;
    for record in RECORDS {
        store.call(&["ZADD", "limiter:{edge}:records", "9007199254740992", &dated(record)])?;
    }
    let folder = host.limiter.store().join("fleet-edge");
    fs::create_dir_all(&folder)?;
    fs::write(host.limiter.store().join("store.jsonl"), dated(STORE))?;
    let records: String = RECORDS[..3].iter().map(|record| format!("{{\"record\":{record}}}\n")).collect();
    let copy = format!("{{\"version\":1}}\n{{\"identity\":{IDENTITY}}}\n{{\"rules\":{RULES}}}\n{records}");
    fs::write(folder.join("store.jsonl"), dated(&copy))?;

    let daemon = host.limiter.start_with(&(config("") + &section(0)))?;
    assert_eq!(host.probe(SOURCES)?, "DDDP");
    assert_eq!(host.limiter.status()?.rule_names(), ["main"]);
    store.wire(0, &host.network.server)?;
    await_status(&host, "connected", true)?;
    let origins: Vec<_> = host.limiter.list()?.into_iter().map(|row| row.origin).collect();
    assert_eq!(origins, ["rule own", "command", "command on h1", "command on h2"]);

    let mut fleet = Fleet { daemons: vec![daemon], hosts: vec![host], store };
    fleet.add("")?;
    fleet.await_all("version", 3)?;
    fleet.hosts[1].limiter.cli("unblock 198.51.100.2 198.51.100.4")?;
    wait_for("the lift", || Ok((fleet.hosts[0].probe(SOURCES)? == "DPDP").then_some(())))
}
