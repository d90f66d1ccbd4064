//! Feeds in the shapes in which they are published. The addresses and the names in them are made up.

use std::{io::Write, path::Path};

use super::List;
use crate::config::Config;

const BOTH: &str = "192.0.2.0/24 198.51.100.7";

/// `keys` are those of a `[[list]]`, with a semicolon for a new line.
fn read(bytes: impl AsRef<[u8]>, keys: &str) -> Result<String, String> {
    let config = Config::parse(&format!("[[list]]\nname = 'a'\nfile = 'feed'\n{}", keys.replace(';', "\n"))).unwrap();
    let list = List::read_from(Path::new("feed"), bytes.as_ref(), &config.lists[0].selection);
    Ok(Vec::from_iter(list.map_err(|error| format!("{error:#}"))?.ranges().map(String::from)).join(" "))
}

const AWS: &str = r#"{ "syncToken": "1", "createDate": "2027-01-02-03-04-05",
  "prefixes": [
    { "ip_prefix": "192.0.2.0/24", "region": "GLOBAL", "service": "CLOUDFRONT", "network_border_group": "GLOBAL" },
    { "ip_prefix": "198.51.100.7/32", "region": "a-1", "service": "EC2", "network_border_group": "a-1" } ],
  "ipv6_prefixes": [ { "ipv6_prefix": "2001:db8::/40", "region": "GLOBAL", "service": "CLOUDFRONT" } ] }"#;

const STATISTICS: &str = "# A comment\n2.3|test|1|6|19700101|20270101|+0100\ntest|*|ipv4|*|4|summary\n\
    test|DE|asn|64500|4|20100301|allocated|h1\ntest|DE|ipv4|192.0.2.0|256|20100301|allocated|h1\n\
    test|DE|ipv4|198.51.100.7|1|20120301|assigned|h2\ntest||ipv4|198.51.100.8|8||available|\n\
    test|FR|ipv4|203.0.113.0|192|20140301|allocated|h3\ntest|FR|ipv6|2001:db8::|32|20140301|allocated|h1\n";

const RULESET: &str = "table inet filter {\n set ports { type inet_service\n elements = { 22, 80 } }\n\
    set good { type ipv4_addr; elements = { 203.0.113.1 } }\n\
    set bad {\n  type ipv4_addr\n  flags interval,timeout\n  elements = { 192.0.2.0-192.0.2.255 comment \"a, b\",\n\
    198.51.100.7 counter packets 1 bytes 9 timeout 1d expires 23h59m1s20ms }\n }\n\
    chain input { ip saddr 203.0.113.9 tcp dport { 80, 443 } drop }\n}\n";

#[test]
fn each_publisher_s_form_loads_with_no_option() {
    let feeds = [
        ("Spamhaus, text", "; A list\n; Expires: Sat, 02 Jan 2027\n192.0.2.0/24 ; SBL1\n198.51.100.7/32 ; SBL2\n"),
        (
            "Spamhaus, JSON",
            "{\"cidr\":\"192.0.2.0/24\",\"sblid\":\"SBL1\",\"rir\":\"arin\"}\n{\"cidr\":\"198.51.100.7/32\",\"sblid\":\"SBL2\",\"rir\":null}\n\
             {\"type\":\"metadata\",\"timestamp\":1,\"size\":9,\"records\":2,\"terms\":\"https://example.net/terms/\"}\n",
        ),
        (
            "FireHOL",
            "#\n# level1\n#\n# ipv4 hash:net ipset\n# Entries : 2 subnets, 257 unique IPs\n#\n192.0.2.0/24\n198.51.100.7\n",
        ),
        (
            "DShield, with a header",
            "#  (1) start of netblock\nStart\tEnd\tNetblock\tAttacks\tName\tCountry\temail\n\
             192.0.2.0\t192.0.2.255\t24\t788\tNET No.3,A Street\tUS\ta@example.net\n198.51.100.7\t198.51.100.7\t32\t5\t\t\t\n",
        ),
        (
            "DShield, without",
            "#  (1) start of netblock\n#\n192.0.2.0\t192.0.2.255\t24\t788\tNET\tUS\tNone\n198.51.100.7\t198.51.100.7\t32\t5\t-\t-\t-\n",
        ),
        (
            "Feodo Tracker, CSV",
            "#####\r\n# A list #\r\n#\r\n\"first_seen_utc\",\"dst_ip\",\"dst_port\",\"c2_status\",\"last_online\",\"malware\"\r\n\
             \"2026-01-17 07:44:46\",\"192.0.2.0/24\",\"4643\",\"online\",\"2027-01-01\",\"A\"\r\n\
             \"2026-01-17 07:45:58\",\"198.51.100.7\",\"443\",\"offline\",\"\",\"B\"\r\n# END 2 entries\r\n",
        ),
        (
            "Feodo Tracker, JSON",
            r#"[{"ip_address":"192.0.2.0/24","port":443,"hostname":null,"as_number":64500},
                {"ip_address":"198.51.100.7","port":80,"hostname":"198.51.100.7.static.example.net","country":"DE"}]"#,
        ),
        (
            "SSLBL",
            "# A list\n#\n# Firstseen,DstIP,DstPort\n2026-07-01 10:00:00,192.0.2.0/24,443\n2026-07-02 11:00:00,198.51.100.7,447\n",
        ),
        (
            "ThreatFox",
            "####\n# \"first_seen_utc\",\"ioc_id\",\"ioc_value\",\"ioc_type\",\"tags\"\n\
             \"2026-07-19 01:05:07\", \"3\", \"http://203.0.113.1/a\", \"url\", \"203.0.113.1\"\n\
             \"2026-07-19 01:05:06\", \"2\", \"192.0.2.0/24:4369\", \"ip:port\", \"a,203.0.113.2\"\n\
             \"2026-07-19 01:05:05\", \"1\", \"198.51.100.7:3478\", \"ip:port\", \"None\"\n# Number of entries: 3\n",
        ),
        (
            "Google",
            r#"{"syncToken":"1","creationTime":"2027-01-02T03:04:05.6","prefixes":[{"ipv4Prefix":"192.0.2.0/24",
                "service":"Cloud","scope":"a-1"},{"ipv4Prefix":"198.51.100.7/32"}]}"#,
        ),
        ("Cloudflare, text", "192.0.2.0/24\n198.51.100.7/32"),
        (
            "Cloudflare, JSON",
            r#"{"result":{"ipv4_cidrs":["192.0.2.0/24","198.51.100.7/32"],"ipv6_cidrs":[],"etag":"38f7"},"success":true,"errors":[]}"#,
        ),
        (
            "CrowdSec, raw",
            "id,source,ip,reason,action,country,as,events_count,expiration,simulated,alert_id\n\
             1,cscli,Range:192.0.2.0/24,manual,ban,,,1,3h59m1s,false,1\n2,cscli,Country:XX,manual,ban,,,1,1h,false,2\n\
             3,crowdsec,Ip:198.51.100.7,a/ssh-bf,ban,DE,\"64500 A, Inc\",6,2h,false,3\n\
             4,crowdsec,Ip:203.0.113.1,a/b,captcha,,,1,1h,false,4\n5,crowdsec,Ip:203.0.113.2,a/b,ban,,,1,1h,true,5\n",
        ),
        (
            "CrowdSec, alerts",
            r#"[{"decisions":[{"duration":"3h59m","scope":"Range","simulated":false,"type":"ban","value":"192.0.2.0/24"}],
                 "events":[{"meta":[{"key":"source_ip","value":"203.0.113.1"}]}],"source":{"ip":"203.0.113.1"}},
                {"decisions":null,"source":{"ip":"203.0.113.2"}},
                {"decisions":[{"duration":"-2s","scope":"Ip","type":"ban","value":"203.0.113.3"},
                              {"duration":"1h","scope":"Ip","type":"ban","value":"198.51.100.7"}]}]"#,
        ),
        (
            "CrowdSec, stream",
            r#"{"deleted":[{"scope":"Ip","value":"203.0.113.1"}],
                "new":[{"scope":"Range","value":"192.0.2.0/24"},{"scope":"Ip","value":"198.51.100.7"}]}"#,
        ),
        (
            "columns under a comment",
            "# ASN | name | address | seen\n64500 | A |  192.0.2.0/24 | 2026-12-05 14:01:21\n64501 | B | 198.51.100.7 | -\n",
        ),
        (
            "nft list set",
            "table inet f {\n\tset bad {\n\t\ttype ipv4_addr\n\t\telements = { 192.0.2.0/24,\n\t\t\t 198.51.100.7 }\n\t}\n}\n",
        ),
        ("an nft script", "#!/usr/sbin/nft -f\ndefine bad = {\n192.0.2.0/24, # one\n198.51.100.7,\n}\n"),
    ];
    for (name, text) in feeds {
        let mut compressed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        compressed.write_all(text.as_bytes()).unwrap();
        let windows = format!("\u{feff}{}", text.replace("\r\n", "\n").replace('\n', "\r\n"));
        for bytes in [text.into(), windows.into_bytes(), compressed.finish().unwrap()] {
            assert_eq!(read(bytes, "").as_deref(), Ok(BOTH), "{name}");
        }
    }
    assert_eq!(["null\n", "[]", "{\"new\":null,\"deleted\":null}"].map(|text| read(text, "").unwrap()), [""; 3]);
}

#[test]
fn a_list_picks_its_entries_by_country_holder_column_set_or_value() {
    let two = r#"{"hooks":["203.0.113.1"],"web":["192.0.2.0/24","198.51.100.7"],"keys":["abc"]}"#;
    let cases = [
        (AWS, "", "192.0.2.0/24 198.51.100.7 2001:db8::/40"),
        (AWS, "where = 'service=CLOUDFRONT'", "192.0.2.0/24 2001:db8::/40"),
        (AWS, "column = 'ip_prefix'", BOTH),
        (two, "column = 'web'", BOTH),
        (
            r#"{"values":[{"name":"A","properties":{"prefixes":["203.0.113.1"]}},{"name":"B","properties":{"prefixes":["192.0.2.0/24"]}}]}"#,
            "where = 'name=B'",
            "192.0.2.0/24",
        ),
        ("src_ip,dst_ip\n192.0.2.0/24,203.0.113.1\n198.51.100.7,203.0.113.1\n", "column = 'src_ip'", BOTH),
        ("network,country\n192.0.2.0/24,de\n203.0.113.0/24,FR\n198.51.100.7,AT\n", "country = 'DE, AT'", BOTH),
        (STATISTICS, "country = 'de'", BOTH),
        (STATISTICS, "country = 'FR'", "203.0.113.0-203.0.113.191 2001:db8::/32"),
        (STATISTICS, "asn = 'AS64503'", "192.0.2.0/24 2001:db8::/32"),
        (RULESET, "ipset = 'bad'", BOTH),
        ("add good 203.0.113.1,tcp:80\nadd bad 192.0.2.0/24\nadd bad 198.51.100.7\n", "ipset = 'bad'", BOTH),
    ];
    for (text, keys, expected) in cases {
        assert_eq!(read(text, keys).as_deref(), Ok(expected), "{keys}");
    }
    assert!(read(two, "").unwrap_err().contains("under \"hooks\" and \"web\""));
}

#[test]
fn a_feed_that_is_cut_short_or_lacks_what_is_asked_for_is_refused() {
    let cases = [
        (&AWS[..200], "", "cut short"),
        (&RULESET[..180], "ipset = 'bad'", "cut short"),
        (RULESET, "", "in no set"),
        (RULESET, "ipset = 'worse'", "no set \"worse\""),
        ("table t { set s { elements = { 192.0.2.1 . 80 } } }", "", "addresses alone"),
        (STATISTICS, "", "`country`"),
        (STATISTICS, "country = 'AT'", "no entry has country AT"),
        (&STATISTICS[..STATISTICS.len() - 30], "country = 'DE'", "line 9"),
        ("192.0.2.1\n", "country = 'DE'", "no header"),
        ("ip,note\n192.0.2.1,a\n", "column = 'source'", "no column \"source\""),
        (AWS, "where = 'service=S3'", "no entry has"),
        (r#"{"error":"rate limited"}"#, "", "no address"),
        (r#"[["192.0.2.0","192.0.2.255"]]"#, "", "list of lists"),
        (r#"{"nftables":[]}"#, "", "without `-j`"),
        ("\u{1f}", "", "line 1"),
    ];
    for (text, keys, words) in cases {
        assert!(read(text, keys).is_err_and(|why| why.contains(words)), "{text}: {:?}", read(text, keys));
    }
    assert!(read([0x1f, 0x8b, 8, 0], "").unwrap_err().contains("cannot read feed"));
}
