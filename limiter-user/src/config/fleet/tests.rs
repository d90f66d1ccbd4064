//! `[fleet]`, and published rules.

use crate::config::{Config, fleet::published};

use crate::testing::rules;

fn refusal(text: &str) -> String {
    Config::parse(text).unwrap_err().in_file("f.toml", text).to_string()
}

#[test]
fn a_password_is_in_no_form_of_a_url() {
    for (url, shown) in [
        ("redis://:hunter2@10.0.0.1:6379/2", "redis://10.0.0.1:6379/2"),
        ("rediss://edge:hunter2@store.example", "rediss://store.example"),
        ("unix:///run/redis.sock?pass=hunter2&db=3", "unix:///run/redis.sock?db=3"),
    ] {
        let config = Config::parse(&format!("[fleet]\nurl = '{url}'")).unwrap();
        assert!(!format!("{config:?}").contains("hunter2"));
        assert_eq!(config.fleet.unwrap().url.to_string(), shown);
    }
}

#[test]
fn a_mistake_near_a_password_is_named_without_it() {
    for (keys, cause) in [
        ("url = 'http://:hunter2@10.0.0.1'", "expected redis://"),
        ("url = 'redis://:hunter2@10.0.0.1:port'", "expected redis://"),
        ("url = 'redis://edge:12/hunter2@10.0.0.1'", "password_file"),
        ("url = 'redis://edge:12#hunter2@10.0.0.1'", "password_file"),
        ("url = 'redis://hunter2@10.0.0.1'", "a user or a password"),
        ("url = redis://:hunter2@10.0.0.1", "line 2"),
        ("uri = 'redis://:hunter2@10.0.0.1'", "did you mean `url`"),
        ("url = 'redis://10.0.0.1'\npassword = 'hunter2'", "did you mean `password_file`"),
        ("url = 'redis://:hunter2@10.0.0.1'\npassword_file = 'p'", "keep one"),
        ("url = 'redis://:hunter2@10.0.0.1'\nca_file = 'ca.pem'", "rediss://"),
        ("url = 'redis://:hunter2@10.0.0.1'\nname = '../x'", "letters"),
    ] {
        let error = refusal(&format!("[fleet]\n{keys}\n"));
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn a_rule_for_the_fleet_needs_a_fleet() {
    let rule = rules(&["rate = '5/s'; scope = 'fleet'"]);
    assert!(refusal(&format!("interfaces = 'eth0'\n{rule}")).contains("no [fleet] section"));
    assert_eq!(published(&rule).unwrap().len(), 1);
}

#[test]
fn only_rules_are_published_and_they_never_replace_a_hosts_own() {
    assert!(published("allow = '10.0.0.0/8'").unwrap_err().message.contains("each host's own file"));
    let mut config = Config::parse(&rules(&["rate = '5/s'"])).unwrap();
    config.adopt(&published(&rules(&["rate = '6/s'", "rate = '7/s'"])).unwrap()).unwrap();
    let held: Vec<_> = config.rules.iter().map(|rule| (rule.name.as_str(), rule.limit.rate.count)).collect();
    assert_eq!(held, [("a", 5), ("fleet/a", 6), ("b", 7)]);
}
