//! What the cases of one run share: the mapped plugin, and the measurements.

use std::time::Duration;

use bulkhead_sandbox::{
    Constraint, Error, Filter, Image, Init, Plugin, Prepared, Sandbox, Token, Tokenizer, Usage,
};

/// The plugin as one case configures it, and the params that the case calls it with.
pub(super) struct Setup {
    pub plugin: Plugin,
    pub params_json: String,
}

pub(super) struct Runner<'a> {
    sandbox: &'a Sandbox,
    init: &'a Init,
    /// The last case's plugin, which the next case reuses if it has the same config.
    loaded: Option<(Prepared, Image)>,
    pub step_times: Vec<Duration>,
    pub peak_bytes: u64,
    /// The log of the instance that was called last.
    pub log: Vec<String>,
}

impl<'a> Runner<'a> {
    pub fn new(sandbox: &'a Sandbox, init: &'a Init) -> Self {
        Runner { sandbox, init, loaded: None, step_times: Vec::new(), peak_bytes: 0, log: Vec::new() }
    }

    pub async fn load(&mut self, plugin: &Plugin) -> Result<(Prepared, Image), Error> {
        let prepared = self.sandbox.prepare(plugin, self.init.clone()).await?;
        let loaded = match self.loaded.take() {
            Some((last, image)) if last.key() == prepared.key() => (prepared, image),
            _ => tokio::task::spawn_blocking(move || prepared.map().map(|image| (prepared, image)))
                .await
                .map_err(|error| Error::Internal(error.to_string()))??,
        };
        Ok(self.loaded.insert(loaded).clone())
    }

    pub fn tokenizer(&self) -> Result<Tokenizer, Error> {
        match self.init {
            Init::Filter(tokenizer) => Ok(tokenizer.clone()),
            _ => Err(Error::Internal("a filter's test was given no tokenizer".into())),
        }
    }

    /// Steps a filter and records the call, even if it fails, since the log may say why.
    pub async fn step(&mut self, filter: &mut Filter, appended: Option<Token>) -> Result<Constraint, Error> {
        let cpu_before = filter.usage().cpu;
        let constraint = filter.step(appended.as_slice()).await;
        self.record(filter.usage(), cpu_before);
        constraint
    }

    /// Records a call, before which the instance had used `cpu_before`.
    pub fn record(&mut self, usage: Usage, cpu_before: Duration) {
        self.step_times.push(usage.cpu.saturating_sub(cpu_before));
        self.peak_bytes = self.peak_bytes.max(usage.peak_bytes);
        self.log = usage.log;
    }
}
