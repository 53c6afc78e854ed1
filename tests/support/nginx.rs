//! A real nginx with `deploy/nginx.conf`, in which only the addresses are changed.

use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::LazyLock;

use reqwest::blocking::{Client, RequestBuilder};
use tempfile::TempDir;

use super::server::DEADLINE;
use super::{Server, repository, stdout_of, wait_for};

/// The main configuration: a single process that keeps all its files in its own folder.
///
/// Under root, nginx looks up the user that it was built with, whose group conda-forge's build does not
/// find on Debian. Under any other user, it ignores `user`.
const MAIN: &str = "user root; daemon off; master_process off; pid pid; error_log stderr; events {}
    http {
        access_log off; client_body_temp_path body; proxy_temp_path proxy;
        fastcgi_temp_path fastcgi; scgi_temp_path scgi; uwsgi_temp_path uwsgi;
        include site.conf;
    }";

pub struct Nginx {
    process: Child,
    folder: TempDir,
    client: Client,
}

impl Nginx {
    pub fn before(replicas: [&Server; 2]) -> Self {
        static PROGRAM: LazyLock<String> = LazyLock::new(|| {
            stdout_of(Command::new(repository().join("scripts/find-nginx")).output().unwrap()).trim().into()
        });
        // nginx cannot be asked for any free port, so it gets a socket file, whose path must be short.
        let folder = TempDir::new().unwrap();
        let path = |file| folder.path().join(file);
        let mut site = fs::read_to_string(repository().join("deploy/nginx.conf")).unwrap();
        for (example, address) in [
            ("127.0.0.1:8080", &format!("unix:{}", path("socket").display())),
            ("127.0.0.1:8081", &replicas[0].address),
            ("127.0.0.1:8082", &replicas[1].address),
        ] {
            assert!(site.contains(example));
            site = site.replace(example, address);
        }
        fs::write(path("site.conf"), site).unwrap();
        fs::write(path("main.conf"), MAIN).unwrap();

        let mut command = Command::new(&*PROGRAM);
        command.args(["-e", "stderr", "-p"]).arg(folder.path()).arg("-c").arg(path("main.conf"));
        let (socket, log) = (path("socket"), File::create(path("log")).unwrap());
        let client =
            Client::builder().timeout(DEADLINE).no_proxy().unix_socket(socket.clone()).build().unwrap();
        let mut nginx = Self { process: command.stderr(log).spawn().unwrap(), folder, client };
        wait_for("nginx to listen", || {
            assert!(nginx.process.try_wait().unwrap().is_none(), "nginx ended");
            UnixStream::connect(&socket).is_ok()
        });
        nginx
    }

    pub fn request(&self, method: &str, path: &str) -> RequestBuilder {
        self.client.request(method.parse().unwrap(), format!("http://localhost{path}"))
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
        if std::thread::panicking() {
            eprintln!("nginx's log:\n{}", fs::read_to_string(self.folder.path().join("log")).unwrap());
        }
    }
}
