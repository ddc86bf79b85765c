//! Reads the config again at each SIGHUP. A file that is not valid as a whole changes nothing.

use std::{path::PathBuf, sync::Arc};

use awc_text::Visible;
use tokio::{signal::unix::Signal, task::spawn_blocking};

use crate::{config::Config, service::Host};

const METRIC: &str = "awc_config_reloads_total";

pub(super) async fn on_hangup(mut hangups: Signal, file: Option<PathBuf>, host: Arc<Host>) {
    let help = "Times that the config was read again, by what came of it.";
    metrics::describe_counter!(METRIC, help);
    let [applied, refused] =
        ["applied", "refused"].map(|outcome| metrics::counter!(METRIC, "outcome" => outcome));
    while hangups.recv().await.is_some() {
        let (file, reloaded) = (file.clone(), host.clone());
        let outcome = spawn_blocking(move || reload(file, &reloaded)).await;
        let (counter, warning) = match outcome.unwrap_or_else(|panic| Err(panic.to_string())) {
            Ok(waiting) if waiting.is_empty() => (&applied, None),
            Ok(waiting) => {
                let keys = waiting.join(", ");
                let warning =
                    format!("the config was reloaded, but {keys} can change only with a restart");
                (&applied, Some(warning))
            }
            Err(problem) => {
                let warning =
                    format!("the config was not reloaded, and the old one is in force: {problem}");
                (&refused, Some(warning))
            }
        };
        match &warning {
            Some(warning) => tracing::warn!("{}", Visible(warning)),
            None => tracing::info!("the config was reloaded"),
        }
        *host.reload_warning.lock() = warning;
        counter.increment(1);
    }
}

/// Returns the changed keys that need a restart.
fn reload(file: Option<PathBuf>, host: &Host) -> Result<Vec<String>, String> {
    let file = file.ok_or("awcd was started without a config; restart it with --config")?;
    let newer =
        Config::load(Some(&file)).map_err(|error| format!("{}: {error}", file.display()))?;
    let waiting = host.config.replace_with(&newer);
    if let Some(observer) = &host.observer {
        observer.set_subtrees(newer.observe.tenants);
    }
    host.containment.settings_changed();
    Ok(waiting)
}
