//! A fixture that runs a real Prometheus on loopback, with the config from `docs/monitoring.md`.

use crate::manual::pages::{Page, checkout};
use awc_tests::{Daemon, Process, Sandbox, eventually_some, tool};
use serde_json::Value;
use std::fs::{self, File};

pub(super) struct Prometheus {
    url: String,
    _server: Process,
}

impl Prometheus {
    pub(super) fn scraping(sandbox: &Sandbox, daemon: &Daemon) -> Self {
        let dir = sandbox.new_dir("prometheus");
        let status = daemon.awc(&["status"]);
        let dist = checkout().join("awc-user/dist");
        let (_, config) = &Page::open("docs/monitoring.md").blocks[0];
        let config = config
            .replace(
                "127.0.0.1:9478",
                status["metrics_address"].as_str().unwrap(),
            )
            .replace("/usr/share/awc", dist.to_str().unwrap())
            .replace("10s", "1s");
        fs::write(dir.join("prometheus.yml"), config).unwrap();

        let mut prometheus = tool("prometheus");
        prometheus
            .current_dir(&dir)
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"])
            .args(["--web.listen-address=127.0.0.1:0", "--log.format=json"])
            .stderr(File::create(dir.join("log")).unwrap());
        let mut server = Process::spawn(&mut prometheus);
        let address = eventually_some("Prometheus is ready", || {
            let log = fs::read_to_string(dir.join("log")).unwrap();
            assert_eq!(server.exited(), None, "{log}");
            log.contains("Server is ready").then_some(())?;
            let line = log.lines().find(|line| line.contains("\"Listening on\""))?;
            let line: Value = serde_json::from_str(line).ok()?;
            Some(line["address"].as_str()?.to_owned())
        });
        Self {
            url: format!("http://{address}"),
            _server: server,
        }
    }

    /// Returns the labels of each series for which `query` had a value other than NaN in the last
    /// five minutes.
    #[track_caller]
    pub(super) fn series(&self, query: &str) -> Vec<Value> {
        let mut promtool = tool("promtool");
        promtool.args(["query", "--format=json", "range", "--step=1s"]);
        let printed = awc_tests::run(promtool.args([&self.url, query]));
        let series: Vec<Value> = serde_json::from_str(&printed).unwrap();
        let has_number = |series: &Value| {
            let points = series["values"].as_array().unwrap();
            points.iter().any(|point| point[1] != "NaN")
        };
        let numbered = series.into_iter().filter(has_number);
        numbered.map(|mut series| series["metric"].take()).collect()
    }
}
