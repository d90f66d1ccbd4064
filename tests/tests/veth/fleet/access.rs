//! The ways to reach a store, and its password.

use anyhow::Result;
use limiter_tests::{
    instance::CONFIG,
    page,
    process::{run, wait_for},
    redis::Redis,
};

use super::{await_status, roster};
use crate::lab::{Lab, config};

const PASSWORD: &str = "hunter2-hunter2";

fn with_fleet(keys: &str) -> String {
    config(&format!("metrics = '127.0.0.1:9640'\n[fleet]\n{keys}\n"))
}

#[test]
fn a_password_works_from_a_url_or_a_file_and_is_never_shown() -> Result<()> {
    let (host, mut store) = (Lab::new()?, Redis::new()?);
    store.wire(0, &host.network.server)?;
    let (address, socket) = (Redis::address(0), store.path("redis.sock"));
    host.limiter.write("password", &format!("\u{feff}{PASSWORD}\r\n"))?;
    let forms = [
        format!("url = 'redis://:{PASSWORD}@{address}' # was {PASSWORD}"),
        format!("url = 'redis://{address}/3'\npassword_file = 'password'"),
        format!("url = 'unix://{}?pass={PASSWORD}'", socket.display()),
    ];
    // A server that lacks the command quotes its arguments.
    let servers = [
        (format!("--requirepass {PASSWORD}"), true),
        ("--requirepass other".into(), false),
        ("--rename-command AUTH x".into(), false),
    ];
    for (words, connects) in servers {
        store.start(&words)?;
        for keys in &forms {
            let daemon = host.limiter.start_with(&with_fleet(keys))?;
            assert_eq!(roster(&host)?["fleet"]["connected"], connects, "{keys} with {words}");
            let (_, page) = page::get(&host.network.server, 9640, "/metrics")?;
            assert!(page.contains(&format!("limiter_fleet_connected {}", u8::from(connects))), "{page}");
            let commands = ["config", "status", "status --json", "fleet status", "check limiter.toml"];
            for shown in commands.map(|words| host.limiter.cli(words)).into_iter().chain([daemon.log(), Ok(page)]) {
                let shown = shown?;
                assert!(!shown.contains("hunter2"), "{shown}");
            }
            host.limiter.write("printed.toml", &host.limiter.cli("config")?)?;
            host.limiter.cli("check printed.toml")?;
        }
    }
    Ok(())
}

#[test]
fn tls_takes_the_certificate_that_it_is_told_to_trust_and_no_other() -> Result<()> {
    let (host, mut store) = (Lab::new()?, Redis::new()?);
    store.wire(0, &host.network.server)?;
    let address = Redis::address(0);
    let words = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=store -keyout key.pem -out \
         cert.pem -addext subjectAltName=IP:{address} -addext basicConstraints=critical,CA:FALSE"
    );
    run(store.namespace.command("openssl").args(words.split_whitespace()).current_dir(store.path("")))?.success()?;
    store.start("--port 0 --tls-port 6379 --tls-cert-file cert.pem --tls-key-file key.pem --tls-auth-clients no")?;

    let url = format!("url = 'rediss://{address}'");
    let daemon = host.limiter.start_with(&with_fleet(&url))?;
    wait_for("the refusal", || Ok(daemon.log()?.contains("certificate").then_some(())))?;
    host.limiter.write(CONFIG, &with_fleet(&format!("{url}\nca_file = 'nowhere.pem'")))?;
    host.limiter.attempt("reload")?.assert_fails(1, &["nowhere.pem"]);
    host.limiter.write(CONFIG, &with_fleet(&format!("{url}\nca_file = '{}'", store.path("cert.pem").display())))?;
    host.limiter.cli("reload")?;
    await_status(&host, "connected", true)?;

    host.limiter.write(CONFIG, &config(""))?;
    host.limiter.cli("reload")?;
    host.limiter.attempt("fleet status")?.assert_fails(1, &["no fleet"]);
    Ok(())
}

#[test]
fn a_store_that_demands_a_client_certificate_gets_one() -> Result<()> {
    client_certificates_work(Redis::new()?)
}

pub fn client_certificates_work(mut store: Redis) -> Result<()> {
    let (host, address) = (Lab::new()?, Redis::address(0));
    store.wire(0, &host.network.server)?;
    let script = format!(
        "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
        $new -subj /CN=ca -keyout ca.key -out ca.pem -addext basicConstraints=critical,CA:TRUE
        for name in store host; do
            $new -subj /CN=$name -CA ca.pem -CAkey ca.key -keyout $name.key -out $name.pem \
            -addext subjectAltName=IP:{address} -addext basicConstraints=critical,CA:FALSE
        done
        cat host.key host.pem > both.pem; cp *.pem *.key {}",
        host.limiter.folder().display()
    );
    run(store.namespace.command("sh").args(["-ec", &script]).current_dir(store.path("")))?.success()?;
    store.start(
        "--port 0 --tls-port 6379 --tls-cert-file store.pem --tls-key-file store.key --tls-ca-cert-file ca.pem",
    )?;

    let keys = |more: &str| with_fleet(&format!("url = 'rediss://{address}'\nca_file = 'ca.pem'\n{more}"));
    let daemon = host.limiter.start_with(&keys(""))?;
    daemon.await_logged("as cert_file and key_file")?;
    host.limiter.write(CONFIG, &keys("cert_file = 'host.pem'"))?;
    host.limiter.attempt("reload")?.assert_fails(1, &["host.pem holds no private key"]);
    for more in ["cert_file = 'host.pem'\nkey_file = 'host.key'", "cert_file = 'both.pem'"] {
        host.limiter.write(CONFIG, &keys(more))?;
        host.limiter.cli("reload")?;
        await_status(&host, "connected", true)?;
    }
    Ok(())
}
