//! What the cases of one run share: the mapped plugin, and the measurements.

use std::time::Duration;

use super::Subject;
use crate::{
    Constraint, Error, Filter, Image, Init, Plugin, Prepared, Sandbox, Token, Tokenizer, Usage, blocking,
};

pub(super) struct Bench<'a> {
    sandbox: &'a Sandbox,
    pub(super) subject: &'a Subject,
    loaded: Option<(Prepared, Image)>,
    pub(super) step_times: Vec<Duration>,
    pub(super) peak_bytes: u64,
    /// That of the instance that was called last.
    pub(super) log: Vec<String>,
}

impl<'a> Bench<'a> {
    pub(super) fn new(sandbox: &'a Sandbox, subject: &'a Subject) -> Self {
        Bench { sandbox, subject, loaded: None, step_times: Vec::new(), peak_bytes: 0, log: Vec::new() }
    }

    pub(super) async fn load(&mut self, plugin: &Plugin) -> Result<(Prepared, Image), Error> {
        let prepared = self.sandbox.prepare(plugin, self.subject.init.clone()).await?;
        let loaded = match self.loaded.take() {
            Some((last, image)) if last.key() == prepared.key() => (prepared, image),
            _ => blocking(move || prepared.map().map(|image| (prepared, image))).await?,
        };
        Ok(self.loaded.insert(loaded).clone())
    }

    pub(super) fn tokenizer(&self) -> Result<Tokenizer, Error> {
        match &self.subject.init {
            Init::Filter(tokenizer) => Ok(tokenizer.clone()),
            _ => Err(Error::Internal("a filter's test was given no tokenizer".into())),
        }
    }

    /// Steps a filter and records the call, even one that fails, since its log may say why.
    pub(super) async fn step(
        &mut self,
        filter: &mut Filter,
        appended: Option<Token>,
    ) -> Result<Constraint, Error> {
        let cpu_before = filter.usage().cpu;
        let constraint = filter.step(appended.as_slice()).await;
        self.record(filter.usage(), cpu_before);
        constraint
    }

    /// Records a call, before which the instance had used `cpu_before`.
    pub(super) fn record(&mut self, usage: Usage, cpu_before: Duration) {
        self.step_times.push(usage.cpu.saturating_sub(cpu_before));
        self.peak_bytes = self.peak_bytes.max(usage.peak_bytes);
        self.log = usage.log;
    }
}
