//! Maps a compiled plugin, and calls fresh instances of it.

use std::sync::Arc;
use std::time::Duration;

use crate::compile::Artifact;
use crate::constraint::Constraint;
use crate::digest::CacheKey;
use crate::error::{Error, Fault};
use crate::init::{Init, InitArgument};
use crate::plugin::Plugin;
use crate::runtime::{
    INSTANCE_OVERHEAD_BYTES, Instance, InstanceLimits, LinkedComponent, Meter, WasmRuntime,
};
use crate::types::{Decision, Ending, FilterRequest, Prompt, RouterModel, RouterRequest, TemplateRequest};
use crate::usage::{SharedTotals, Usage};
use crate::vocabulary::{Token, Tokenize, Tokenizer};

/// A compiled plugin after `init`, on disk. It can be mapped even after the cache has evicted it.
#[derive(Clone)]
pub struct Prepared {
    inner: Arc<Inner>,
    /// How far an instance's memory may grow. See [`Prepared::on_trial`].
    growth_bytes: u64,
}

struct Inner {
    runtime: Arc<WasmRuntime>,
    plugin: Plugin,
    artifact: Arc<Artifact>,
    totals: SharedTotals,
    init_key: CacheKey,
    /// Kept if the plugin could not be snapshotted, since each instance must then call `init`. A filter's
    /// vocabulary is too large to keep here, so `start_filter` is given it again.
    argument: Option<InitArgument>,
}

/// A [`Prepared`] plugin mapped into memory. Its instances keep it mapped.
#[derive(Clone)]
pub struct Image {
    key: CacheKey,
    linked: Arc<LinkedComponent>,
}

impl Prepared {
    pub(crate) fn new(
        runtime: Arc<WasmRuntime>,
        plugin: Plugin,
        artifact: Arc<Artifact>,
        totals: SharedTotals,
        init: &Init,
    ) -> Prepared {
        let keeps_argument = !artifact.metadata.is_snapshot && !matches!(init, Init::Filter(_));
        let argument = keeps_argument.then(|| init.argument());
        let growth_bytes = plugin.limits.memory_bytes;
        let inner = Arc::new(Inner { runtime, plugin, artifact, totals, init_key: init.key(), argument });
        Prepared { inner, growth_bytes }
    }

    /// The same plugin with a memory limit of at most `growth_bytes`, which lowers its
    /// [`instance_bytes`](Self::instance_bytes). A call that needs more is not the plugin's failure. It
    /// ends with [`Error::TrialTooSmall`], and can be made again on the plugin with its whole limit.
    pub fn on_trial(&self, growth_bytes: u64) -> Prepared {
        Prepared { inner: self.inner.clone(), growth_bytes: growth_bytes.min(self.growth_bytes) }
    }

    /// Prepared plugins with equal keys can share an [`Image`].
    pub fn key(&self) -> [u8; 32] {
        self.inner.artifact.key
    }

    /// The most memory that the plugin's image can make resident.
    pub fn image_bytes(&self) -> u64 {
        self.inner.artifact.size_bytes
    }

    /// The most memory that one instance can make resident. The snapshot counts in full, because the
    /// instance may write to every copy-on-write page.
    pub fn instance_bytes(&self) -> u64 {
        let limits = &self.inner.plugin.limits;
        [self.inner.artifact.metadata.memory_bytes, self.growth_bytes, limits.log_bytes]
            .into_iter()
            .fold(INSTANCE_OVERHEAD_BYTES, u64::saturating_add)
    }

    /// Maps the compiled file and links it. This blocks.
    pub fn map(&self) -> Result<Image, Error> {
        let Inner { runtime, plugin, artifact, .. } = &*self.inner;
        let linked =
            artifact.load(&runtime.engine).and_then(|component| runtime.link(&component, plugin.kind));
        let linked = linked.map_err(|error| {
            let path = artifact.path.display();
            Fault::Internal(format!("its compiled form does not load ({error:#}); delete {path} and restart"))
                .for_plugin(&plugin.name)
        })?;
        Ok(Image { key: self.key(), linked: Arc::new(linked) })
    }

    /// Makes an instance of a filter and calls its `start`.
    pub async fn start_filter(
        &self,
        image: &Image,
        tokenizer: Tokenizer,
        request: FilterRequest,
    ) -> Result<Filter, Error> {
        let Tokenizer { vocabulary, encoder } = tokenizer.clone();
        if Init::Filter(tokenizer).key() != self.inner.init_key {
            return Err(Fault::internal("it was not prepared as a filter for this vocabulary")
                .for_plugin(&self.inner.plugin.name));
        }
        let (invoker, vocabulary_size) = (Invoker::new(self), vocabulary.size());
        let instance = invoker.instantiate(image, Some(InitArgument::Filter(vocabulary)), Some(encoder));
        let instance = invoker.call("start", self.start_limit(), async move {
            let mut instance = instance.await?;
            instance.start(request).await?;
            Ok(instance)
        });
        Ok(Filter { instance: Some(instance.await?), invoker, vocabulary_size })
    }

    /// Renders a conversation in a fresh instance of a template.
    pub async fn render(&self, image: &Image, request: TemplateRequest) -> Result<(Prompt, Usage), Error> {
        let invoker = Invoker::new(self);
        let instance = invoker.instantiate(image, self.inner.argument.clone(), None);
        let render = async move { instance.await?.render(request).await?.checked() };
        Ok((invoker.call("render", self.start_limit(), render).await?, invoker.usage()))
    }

    /// Asks a fresh instance of a router to choose among `models`.
    pub async fn route(
        &self,
        image: &Image,
        request: RouterRequest,
        models: Vec<RouterModel>,
    ) -> Result<(Decision, Usage), Error> {
        let invoker = Invoker::new(self);
        let instance = invoker.instantiate(image, self.inner.argument.clone(), None);
        let offered: Vec<_> = models.iter().map(|model| model.name.clone()).collect();
        let route = async move { instance.await?.route(request, models).await?.checked(&offered) };
        Ok((invoker.call("route", self.start_limit(), route).await?, invoker.usage()))
    }

    /// The CPU time of making an instance from a snapshot, with no call into it. For benchmarks.
    pub async fn time_instantiation(&self, image: &Image) -> Result<Duration, Error> {
        let invoker = Invoker::new(self);
        let instance = invoker.instantiate(image, None, None);
        invoker.call("instantiate", self.start_limit(), instance).await.map(|_| invoker.meter.cpu())
    }

    /// The CPU time limit of the first call, which includes `init` if there is no snapshot.
    fn start_limit(&self) -> Duration {
        let plugin = &self.inner.plugin;
        let init_time =
            if self.inner.artifact.metadata.is_snapshot { Duration::ZERO } else { plugin.init_time() };
        plugin.limits.start.saturating_add(init_time)
    }
}

/// A filter's instance, which follows one sequence. Dropping it returns its memory to the system.
///
/// If a call fails or its future is dropped, the instance is dropped too and later calls fail.
pub struct Filter {
    instance: Option<Instance>,
    invoker: Invoker,
    vocabulary_size: usize,
}

impl Filter {
    /// Passes the tokens appended since the last call, and returns the constraint on the next token.
    pub async fn step(&mut self, appended: &[Token]) -> Result<Constraint, Error> {
        let (mut instance, appended, size) = (self.take_instance()?, appended.to_vec(), self.vocabulary_size);
        let step = async move { Ok((Constraint::checked(instance.step(&appended).await?, size)?, instance)) };
        let (constraint, instance) =
            self.invoker.call("step", self.invoker.plugin().limits.step, step).await?;
        self.instance = Some(instance);
        Ok(constraint)
    }

    /// Passes the last tokens and ends the instance. An error must fail the request.
    pub async fn finish(&mut self, appended: &[Token], ending: Ending) -> Result<(), Error> {
        self.finish_with_verdict(appended, ending).await?
    }

    /// Like [`finish`](Self::finish), but tells two kinds of failure apart. The inner error is the
    /// filter's own rejection of the output. The outer error is a trap or an exceeded limit.
    pub async fn finish_with_verdict(
        &mut self,
        appended: &[Token],
        ending: Ending,
    ) -> Result<Result<(), Error>, Error> {
        let (mut instance, appended) = (self.take_instance()?, appended.to_vec());
        let finish = async move { instance.finish(&appended, ending).await };
        let answer = self.invoker.call("finish", self.invoker.plugin().limits.step, finish).await?;
        Ok(answer.map_err(|fault| self.invoker.record_failure(fault)))
    }

    /// What the instance has used so far. This still works after a failure.
    pub fn usage(&self) -> Usage {
        self.invoker.usage()
    }

    fn take_instance(&mut self) -> Result<Instance, Error> {
        let ended =
            || Fault::Failed("its instance has already ended".into()).for_plugin(&self.invoker.plugin().name);
        self.instance.take().ok_or_else(ended)
    }
}

/// Runs one instance's calls on the executor, and meters them.
struct Invoker {
    prepared: Prepared,
    meter: Arc<Meter>,
}

impl Invoker {
    fn new(prepared: &Prepared) -> Invoker {
        Invoker {
            prepared: prepared.clone(),
            meter: Arc::new(Meter::new(
                prepared.inner.plugin.limits.log_bytes,
                prepared.inner.totals.clone(),
            )),
        }
    }

    /// Creates an instance in the state that `init` leaves. The future must be run by [`Self::call`].
    fn instantiate(
        &self,
        image: &Image,
        argument: Option<InitArgument>,
        encoder: Option<Arc<dyn Tokenize>>,
    ) -> impl Future<Output = Result<Instance, Fault>> + use<> {
        let (prepared, image, meter) = (self.prepared.clone(), image.clone(), self.meter.clone());
        async move {
            let Inner { plugin, artifact, .. } = &*prepared.inner;
            if image.key != artifact.key {
                return Err(Fault::internal("it was given another plugin's image"));
            }
            let limits = InstanceLimits {
                base_bytes: artifact.metadata.memory_bytes,
                growth_bytes: prepared.growth_bytes,
                value_bytes: plugin.limits.value_bytes,
            };
            let mut instance = Instance::new(&image.linked, limits, meter, encoder).await?;
            if let Some(argument) = argument.filter(|_| !artifact.metadata.is_snapshot) {
                instance.init(&plugin.config_json, &argument).await?;
            }
            Ok(instance)
        }
    }

    async fn call<T: Send + 'static>(
        &self,
        name: &str,
        limit: Duration,
        work: impl Future<Output = Result<T, Fault>> + Send + 'static,
    ) -> Result<T, Error> {
        let outcome = self.prepared.inner.runtime.executor.run(name, limit, self.meter.clone(), work).await;
        outcome.map_err(|fault| self.record_failure(fault))
    }

    /// Adds a fault to the plugin's totals if the plugin is to blame, and names the plugin in the error.
    fn record_failure(&self, fault: Fault) -> Error {
        let is_on_trial = self.prepared.growth_bytes < self.plugin().limits.memory_bytes;
        if is_on_trial && self.meter.ran_out_of_memory() {
            return Error::TrialTooSmall;
        }
        if matches!(fault, Fault::Failed(_)) {
            self.meter.count_failure();
        }
        fault.for_plugin(&self.plugin().name)
    }

    fn plugin(&self) -> &Plugin {
        &self.prepared.inner.plugin
    }

    fn usage(&self) -> Usage {
        Usage {
            name: self.plugin().name.clone(),
            digest: self.plugin().digest().to_owned(),
            cpu: self.meter.cpu(),
            peak_bytes: self.meter.memory_bytes(),
            log: self.meter.log(),
        }
    }
}
