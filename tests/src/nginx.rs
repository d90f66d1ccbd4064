//! A real nginx, in a namespace that has no way out.

use std::{fs, path::Path};

use anyhow::{Result, bail};

use crate::{
    namespace::Namespace,
    process::{Process, run, wait_for},
};

/// It is killed on drop.
pub struct Nginx(Process);

impl Nginx {
    /// Serves the files in `folder`, and logs each request to its `access.log`. `server` has the further directives.
    pub fn start(namespace: &Namespace, folder: &Path, server: &str) -> Result<Self> {
        let temporary =
            ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path temp;"));
        let config = format!(
            "daemon off; master_process off; pid nginx.pid; user root root; worker_rlimit_nofile 8192;
             events {{ worker_connections 4096; }}
             http {{ {} access_log access.log; server {{ root .; {server} }} }}",
            temporary.concat()
        );
        fs::write(folder.join("nginx.conf"), config)?;
        _ = fs::remove_file(folder.join("nginx.pid"));
        // `cargo xtask setup` unpacks it there. A guest has it installed.
        let unpacked = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/nginx/usr/sbin/nginx");
        let mut command = namespace.command(if unpacked.exists() { &unpacked } else { Path::new("nginx") });
        let mut process = Process::spawn(command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder))?;
        wait_for("nginx to listen", || match process.is_running()? {
            true => Ok(folder.join("nginx.pid").exists().then_some(())),
            false => bail!("nginx ended: {}", process.wait()?),
        })?;
        Ok(Self(process))
    }

    pub fn pid(&self) -> u32 {
        self.0.pid()
    }

    /// Makes `NAME.pem`, an authority that has signed a certificate for 127.0.0.1, and gives the directives that use
    /// it.
    pub fn certify(namespace: &Namespace, folder: &Path, name: &str) -> Result<String> {
        let request = "openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -config /dev/null";
        let script = format!(
            "{request} -subj /CN={name} -keyout {name}.key -out {name}.pem -addext basicConstraints=CA:true
             {request} -subj /CN=server -keyout server.key -out server.pem -CA {name}.pem -CAkey {name}.key \
                 -addext subjectAltName=IP:127.0.0.1"
        );
        run(namespace.command("sh").args(["-ec", &script]).current_dir(folder))?.success()?;
        Ok("ssl_certificate server.pem; ssl_certificate_key server.key;".into())
    }
}
