//! `bulkhead serve`.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use bulkhead_engine::{Config, Engine};
use tokio::net::TcpSocket;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, oneshot};

use super::reload::{Applied, Reloader};
use super::settings::Settings;
use crate::flags;
use crate::http::app::App;
use crate::http::listen;
use crate::units::size;

const DEFAULT_SHUTDOWN_WAIT: Duration = Duration::from_secs(30);
const BACKLOG: u32 = 1024;

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file of settings, models, teams and limits, which SIGHUP reads again
    #[arg(long, env = "BULKHEAD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    // From here on SIGHUP does not kill the process. One that comes during the start is acted on after it.
    let hangups = signal(SignalKind::hangup())?;
    let Args { config: file, settings: flags } = args;
    let settings = match &file {
        Some(path) => flags.clone().fill_from_file(path)?,
        None => flags.clone(),
    };
    // The port is taken first, so that a clash is reported before a long download and not after.
    let socket = bind(&settings).await?;
    let address = socket.local_addr()?;
    let (is_local, config) = (address.ip().is_loopback(), settings.engine_config()?);
    let (access, limits) =
        (settings.access(is_local, &config.limits)?, settings.limits.http(&settings.key_lines)?);
    _ = rlimit::increase_nofile_limit(u64::from(limits.connections) * 2);
    let engine = settings.start_engine(config.clone())?;
    // This does not stop the start, because a plugin can be uploaded only to a running server.
    for (_, error) in settings.teams_with_missing_plugins(&access, &engine) {
        tracing::warn!("{}", flags::message_with_causes(&error));
    }
    settings.unmatched_team_models(&engine).iter().for_each(|warning| tracing::warn!("{warning}"));
    let mut signals = Signals::new()?;
    tokio::select! {
        loaded = load_at_start(&engine, &config, &settings) => loaded?,
        () = signals.next() => return Ok(()),
    }
    // Until now connections were refused, which sends a load balancer on to a replica that is ready.
    let socket = socket.listen(BACKLOG).with_context(|| format!("cannot listen on {address}"))?;
    let status = engine.status()?;
    let gpus = status.devices.iter().skip(1);
    let on_gpus: String =
        gpus.map(|gpu| format!(", and {} on {}", size(gpu.memory.budget), gpu.name)).collect();
    tracing::info!(
        "listening on http://{address} with {} and a budget of {}{on_gpus}",
        status.backend,
        size(status.memory.budget)
    );

    let (reloads, reload_requests) = mpsc::channel(1);
    let reloader = Reloader {
        app: Arc::new(App::new(engine.clone(), config.clone(), limits, access).with_reloads(reloads)),
        engine,
        limits: config.limits,
        is_local,
        file,
        flags,
        at_start: settings.clone(),
        applied: Applied { settings, models: config.models }.into(),
    };
    let (stop, stopped) = oneshot::channel();
    let serving = listen::serve(socket, reloader.app.clone(), async { _ = stopped.await });
    let shutdown = async {
        signals.next().await;
        let wait = reloader.applied.lock().settings.shutdown_wait.unwrap_or(DEFAULT_SHUTDOWN_WAIT);
        tracing::info!(
            "stopping; running requests have {}, or signal again",
            humantime::format_duration(wait)
        );
        _ = stop.send(());
        _ = tokio::time::timeout(wait, signals.next()).await;
        tracing::warn!("stopped with requests unfinished");
    };
    tokio::select! { () = serving => {}, () = shutdown => {}, () = reloader.run(hangups, reload_requests) => {} }
    Ok(())
}

async fn bind(settings: &Settings) -> anyhow::Result<TcpSocket> {
    let (host, port) = (settings.host.as_deref().unwrap_or("127.0.0.1"), settings.port.unwrap_or(8080));
    let bind = async {
        let address = tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await?.min();
        let address = address.ok_or(ErrorKind::AddrNotAvailable)?;
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address).map(|()| socket)
    };
    bind.await.map_err(|error| {
        let is_ports_fault = matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::PermissionDenied);
        let key = if is_ports_fault { "port" } else { "host" };
        settings
            .key_lines
            .locate(key, anyhow!("cannot listen on {host}:{port}: {error}; try another --{key}"))
    })
}

/// Loads the default model and the pinned models. A failure stops the server only if it is the default model
/// as the flags or the file give it, because a stored model can be fixed or removed only on a running server.
async fn load_at_start(engine: &Engine, config: &Config, settings: &Settings) -> anyhow::Result<()> {
    for (index, model) in engine.status()?.models.into_iter().enumerate() {
        if model.options.router.is_some() || !(index == 0 || model.options.pinned) {
            continue;
        }
        match engine.load(&model.name).await {
            Ok(()) => {}
            Err(error) if index == 0 && *model.options == config.models[0].1 => {
                let problem =
                    anyhow!(error.clone()).context(format!("cannot load the default model {:?}", model.name));
                return Err(settings.locate_model_error(&model.name, error.field(), problem));
            }
            Err(error) => tracing::error!(model = model.name, "cannot load it: {}", flags::message(&error)),
        }
    }
    Ok(())
}

struct Signals([Signal; 2]);

impl Signals {
    fn new() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    }
}
