//! From a snapshot on disk to calls into a fresh instance.

use std::sync::Arc;
use std::time::Duration;

use crate::compile::Artifact;
use crate::digest::Key;
use crate::error::Fault;
use crate::init::Argument;
use crate::runtime::{Allowance, Instance, Linked, Meter, OVERHEAD_BYTES, Runtime};
use crate::totals::Account;
use crate::{
    Constraint, Decision, Encoder, Ending, Error, FilterRequest, Init, Plugin, Prompt, RouterModel,
    RouterRequest, TemplateRequest, Token, Tokenizer, Usage,
};

/// A compiled plugin after `init`, on disk. It can be mapped even after the cache has evicted it.
#[derive(Clone)]
pub struct Prepared(Arc<Parts>);

struct Parts {
    runtime: Arc<Runtime>,
    plugin: Plugin,
    artifact: Arc<Artifact>,
    account: Account,
    init_key: Key,
    /// What a template or router that has no snapshot gives to `init` in each instance.
    argument: Option<Argument>,
}

/// A [`Prepared`] plugin mapped into memory. Its instances keep it mapped.
#[derive(Clone)]
pub struct Image {
    key: Key,
    linked: Arc<Linked>,
}

impl Prepared {
    pub(crate) fn new(
        runtime: Arc<Runtime>,
        plugin: Plugin,
        artifact: Arc<Artifact>,
        account: Account,
        init: &Init,
    ) -> Prepared {
        let keeps_argument = !artifact.facts.is_snapshot && !matches!(init, Init::Filter(_));
        let argument = keeps_argument.then(|| init.argument());
        Prepared(Arc::new(Parts { runtime, plugin, artifact, account, init_key: init.key(), argument }))
    }

    /// Those with equal keys can share an [`Image`].
    pub fn key(&self) -> [u8; 32] {
        self.0.artifact.key
    }

    /// The most memory that its image can make resident.
    pub fn image_bytes(&self) -> u64 {
        self.0.artifact.size_bytes
    }

    /// The most memory that one instance can make resident. It may write to all of its snapshot.
    pub fn instance_bytes(&self) -> u64 {
        let limits = &self.0.plugin.limits;
        [self.0.artifact.facts.memory_bytes, limits.memory_bytes, limits.log_bytes]
            .into_iter()
            .fold(OVERHEAD_BYTES, u64::saturating_add)
    }

    /// Maps the file. This blocks.
    pub fn map(&self) -> Result<Image, Error> {
        let Parts { runtime, plugin, artifact, .. } = &*self.0;
        let linked =
            artifact.load(&runtime.engine).and_then(|component| runtime.link(&component, plugin.kind));
        let linked = linked.map_err(|error| {
            Fault::Internal(format!("its compiled form does not load ({error:#}); empty the cache folder"))
                .blame(&plugin.name)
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
        if Init::Filter(tokenizer).key() != self.0.init_key {
            return Err(Fault::internal("it was not prepared as a filter for this vocabulary")
                .blame(&self.0.plugin.name));
        }
        let (session, vocabulary_size) = (Session::new(self), vocabulary.size());
        let instance = session.instantiate(image, Some(Argument::Filter(vocabulary)), Some(encoder));
        let instance = session.call("start", self.start_time(), async move {
            let mut instance = instance.await?;
            instance.start(request).await?;
            Ok(instance)
        });
        Ok(Filter { instance: Some(instance.await?), session, vocabulary_size })
    }

    /// Renders a conversation in a fresh instance of a template.
    pub async fn render(&self, image: &Image, request: TemplateRequest) -> Result<(Prompt, Usage), Error> {
        let session = Session::new(self);
        let instance = session.instantiate(image, self.0.argument.clone(), None);
        let render = async move { instance.await?.render(request).await?.checked() };
        Ok((session.call("render", self.start_time(), render).await?, session.usage()))
    }

    /// Asks a fresh instance of a router to choose among `models`.
    pub async fn route(
        &self,
        image: &Image,
        request: RouterRequest,
        models: Vec<RouterModel>,
    ) -> Result<(Decision, Usage), Error> {
        let session = Session::new(self);
        let instance = session.instantiate(image, self.0.argument.clone(), None);
        let offered: Vec<_> = models.iter().map(|model| model.name.clone()).collect();
        let route = async move { instance.await?.route(request, models).await?.checked(&offered) };
        Ok((session.call("route", self.start_time(), route).await?, session.usage()))
    }

    /// The CPU time of making an instance from a snapshot, with no call into it. For benchmarks.
    pub async fn time_instantiation(&self, image: &Image) -> Result<Duration, Error> {
        let session = Session::new(self);
        let instance = session.instantiate(image, None, None);
        session.call("instantiate", self.start_time(), instance).await.map(|_| session.meter.cpu())
    }

    fn start_time(&self) -> Duration {
        let plugin = &self.0.plugin;
        let init_time = if self.0.artifact.facts.is_snapshot { Duration::ZERO } else { plugin.init_time() };
        plugin.limits.start.saturating_add(init_time)
    }
}

/// A filter's instance, which follows one sequence. Dropping it returns its memory to the system.
///
/// A call that fails or is dropped takes the instance with it, and later calls fail.
pub struct Filter {
    instance: Option<Instance>,
    session: Session,
    vocabulary_size: usize,
}

impl Filter {
    /// Gives the tokens appended since the last call, and gets the constraint on the next one.
    pub async fn step(&mut self, appended: &[Token]) -> Result<Constraint, Error> {
        let (mut instance, appended, size) = (self.take_instance()?, appended.to_vec(), self.vocabulary_size);
        let step = async move { Ok((Constraint::checked(instance.step(&appended).await?, size)?, instance)) };
        let (constraint, instance) =
            self.session.call("step", self.session.plugin().limits.step, step).await?;
        self.instance = Some(instance);
        Ok(constraint)
    }

    /// Gives the last tokens and ends the instance. An error must fail the request.
    pub async fn finish(&mut self, appended: &[Token], ending: Ending) -> Result<(), Error> {
        self.finish_with_verdict(appended, ending).await?
    }

    /// The same, with an error that the filter returned kept apart from a trap or a passed limit.
    pub async fn finish_with_verdict(
        &mut self,
        appended: &[Token],
        ending: Ending,
    ) -> Result<Result<(), Error>, Error> {
        let (mut instance, appended) = (self.take_instance()?, appended.to_vec());
        let finish = async move { instance.finish(&appended, ending).await };
        let answer = self.session.call("finish", self.session.plugin().limits.step, finish).await?;
        Ok(answer.map_err(|fault| self.session.blame(fault)))
    }

    /// What the instance has used so far. It can be asked after a failure too.
    pub fn usage(&self) -> Usage {
        self.session.usage()
    }

    fn take_instance(&mut self) -> Result<Instance, Error> {
        let ended =
            || Fault::Failed("its instance has already ended".into()).blame(&self.session.plugin().name);
        self.instance.take().ok_or_else(ended)
    }
}

/// The calls of one instance, and what they have used.
struct Session {
    prepared: Prepared,
    meter: Arc<Meter>,
}

impl Session {
    fn new(prepared: &Prepared) -> Session {
        Session {
            prepared: prepared.clone(),
            meter: Arc::new(Meter::new(prepared.0.plugin.limits.log_bytes, prepared.0.account.clone())),
        }
    }

    /// A fresh instance in the state that `init` leaves.
    fn instantiate(
        &self,
        image: &Image,
        argument: Option<Argument>,
        encoder: Option<Arc<dyn Encoder>>,
    ) -> impl Future<Output = Result<Instance, Fault>> + use<> {
        let (prepared, image, meter) = (self.prepared.clone(), image.clone(), self.meter.clone());
        async move {
            let Parts { plugin, artifact, .. } = &*prepared.0;
            if image.key != artifact.key {
                return Err(Fault::internal("it was given another plugin's image"));
            }
            let allowance = Allowance {
                base_bytes: artifact.facts.memory_bytes,
                growth_bytes: plugin.limits.memory_bytes,
                value_bytes: plugin.limits.value_bytes,
            };
            let mut instance = Instance::new(&image.linked, allowance, meter, encoder).await?;
            if let Some(argument) = argument.filter(|_| !artifact.facts.is_snapshot) {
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
        let outcome = self.prepared.0.runtime.executor.run(name, limit, self.meter.clone(), work).await;
        outcome.map_err(|fault| self.blame(fault))
    }

    fn blame(&self, fault: Fault) -> Error {
        if matches!(fault, Fault::Failed(_)) {
            self.meter.count_failure();
        }
        fault.blame(&self.plugin().name)
    }

    fn plugin(&self) -> &Plugin {
        &self.prepared.0.plugin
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
