//! What `set` does to the configuration file, and what `config` shows of it.

use std::{fs, os::unix::fs::MetadataExt};

use anyhow::Result;
use limiter_tests::{instance::CONFIG, network::CLIENT_V4, process::run};

use crate::{
    calls::service,
    lab::{Lab, config, ten_a_day},
};

#[test]
fn a_mistyped_name_makes_no_rule_on_all_traffic() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    for words in ["set mian --rate 50/s", "set mian --rate 50/s --for 1h", "set mian --rate 50/s --from 10.0.0.1"] {
        lab.limiter.attempt(words)?.assert_fails(1, &["did you mean \"main\"", "--match"]);
    }
    assert_eq!(lab.limiter.read(CONFIG)?, config(&ten_a_day()));
    lab.limiter.cli("set everything --match all --rate 3/day")?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 3);
    Ok(())
}

#[test]
fn a_limit_that_is_tightened_while_no_daemon_runs_hands_out_no_fresh_allowance() -> Result<()> {
    let (lab, daemon) = Lab::running(&ten_a_day())?;
    assert_eq!(lab.send(CLIENT_V4, 4)?, 4);
    lab.limiter.cli("set main --rate 8/day")?;
    assert_eq!(lab.send(CLIENT_V4, 1)?, 1);
    daemon.kill()?;
    let _daemon = lab.limiter.start_with(&config(&ten_a_day().replace("10/day", "7/day")))?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 2);
    Ok(())
}

#[test]
fn the_file_s_other_bytes_and_its_access_stay_and_no_change_writes_nothing() -> Result<()> {
    let lab = Lab::new()?;
    let (file, text) =
        (lab.limiter.folder().join(CONFIG), config(&ten_a_day().replace("day\"", "day\" # f\u{fc}r alle")));
    let latin1 = |text: &str| text.chars().map(|character| character as u8).collect();
    let utf16 = |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let windows = |text: &str| format!("\u{feff}{}", text.trim_end().replace('\n', "\r\n")).into_bytes();
    let shell = |script: &str| run(&mut lab.limiter.script(script, ""))?.success();
    for encode in [latin1, utf16, windows] as [fn(&str) -> Vec<u8>; 3] {
        fs::write(&file, encode(&text))?;
        shell("chown 7:4 limiter.toml; chmod 600 limiter.toml; setfacl -m u:9:rw limiter.toml; setfacl -dm u:11:rw .")?;
        let (_daemon, access) = (lab.limiter.restart()?, shell("getfacl -n limiter.toml")?);
        lab.limiter.cli("set main --rate 7/day")?;
        assert_eq!(
            fs::read(&file)?.escape_ascii().to_string(),
            encode(&text.replace("10/day", "7/day")).escape_ascii().to_string()
        );
        assert_eq!(shell("getfacl -n limiter.toml")?, access);

        let before = file.metadata()?.ino();
        assert!(lab.limiter.cli("set main --rate 7/day --match udp/9000")?.contains("already"));
        assert_eq!(file.metadata()?.ino(), before);
    }
    Ok(())
}

#[test]
fn no_comment_and_no_token_of_a_check_is_printed() -> Result<()> {
    let api = service("api", "tcp/8080")
        + "check = { url = 'http://127.0.0.1:8080/v1/health/hunter2?key=hunter2' } # hunter2\n";
    let (lab, daemon) =
        Lab::running(&format!("# hunter2\nallow = [ # hunter2\n'10.0.0.1', # hunter2\n]\n{api}# hunter2"))?;
    let printed = lab.limiter.cli("config")?;
    assert!(printed.contains("/v1/health/REDACTED?key=REDACTED"), "{printed}");
    lab.limiter.write("printed.toml", &printed)?;
    lab.limiter.cli("check printed.toml")?;
    let mut shown = vec![printed, lab.limiter.cli("config --json")?, lab.limiter.cli("status")?];
    for bad in
        [api.replace("http://", "http://user:hunter2@"), api.replace("check", "chekc"), "memory = 1 # hunter2".into()]
    {
        lab.limiter.write(CONFIG, &config(&bad))?;
        shown.push(lab.limiter.attempt("reload")?.stderr);
    }
    shown.push(daemon.log()?);
    assert!(shown.iter().all(|text| !text.contains("hunter2")), "{shown:?}");
    Ok(())
}
