//! A claim is the one owner of a job's leases, pages and memory, so every exit frees them alike.

use std::collections::HashMap;
use std::sync::Arc;

use bulkhead_sandbox::{Image, Prepared};
use bulkhead_scheduler::{Bytes, JobId, JobSpec, Key, Refusal, SequenceSpec, Time};
use tokio::sync::{mpsc, oneshot};

use super::resident::Loaded;
use super::sampler::{Event, Sampler};
use super::{Driver, Lexicon, Placement, Recipe, State, stopped};
use crate::setting::Setting;
use crate::units::size;
use crate::{Error, ErrorKind};

/// What to claim.
#[derive(Default)]
pub(crate) struct Demand {
    pub arrival: Time,
    pub residents: Vec<Recipe>,
    /// One for each instance. Their images need not be listed in `residents`.
    pub plugins: Vec<Prepared>,
    pub other_bytes: Bytes,
    pub sequence: Option<SequenceSpec>,
}

/// Whatever is made from it, such as a plugin instance, must be dropped before it.
pub(crate) struct Claim {
    driver: Arc<Driver>,
    job: JobId,
    /// Never a model: a parked sequence must not keep its weights alive.
    held: Held,
}

type Held = HashMap<Key, Loaded>;

/// The driver's side of a claim.
pub(super) struct Seat {
    pub recipes: Vec<Recipe>,
    /// Here while its sequence waits for a step.
    pub sampler: Option<Box<Sampler>>,
    /// To the sequence's task, until the sequence fails. The sampler must not own it, because a sampler
    /// that was sent to a task which had just gone would then keep its own channel alive.
    pub events: Option<mpsc::Sender<Event>>,
    grant: Option<oneshot::Sender<Result<Held, Error>>>,
    pub failure: Option<Error>,
}

impl Driver {
    /// Waits until all of `demand` is charged and loaded.
    pub async fn claim(self: &Arc<Self>, mut demand: Demand) -> Result<Claim, Error> {
        let (recipes, spec) = demand.itemize();
        let spec = JobSpec { sequence: demand.sequence.take(), ..spec };
        let (grant, granted) = oneshot::channel();
        let job = self.update(|state, _| {
            if let Some(error) = spec.needs.iter().find_map(|need| self.loss(need.device())) {
                return Err(error.clone());
            }
            let job = state.scheduler.submit(spec);
            state.seats.insert(
                job,
                Seat { recipes, sampler: None, events: None, grant: Some(grant), failure: None },
            );
            Ok(job)
        })??;
        let mut claim = Claim { driver: self.clone(), job, held: Held::new() };
        claim.held = granted.await.map_err(|_| stopped())??;
        Ok(claim)
    }

    /// The most room that `demand` could have for its tokens.
    pub fn room(&self, demand: &Demand) -> Result<Bytes, Error> {
        self.room_beside(demand, |_| true)
    }

    /// The same, counting only the pinned models that `stay`.
    pub fn room_beside(&self, demand: &Demand, stay: impl Fn(Key) -> bool) -> Result<Bytes, Error> {
        let (recipes, spec) = demand.itemize();
        self.read(|state| {
            state.scheduler.room(&spec, stay).map_err(|refusal| self.explain(state, &recipes, refusal))
        })?
    }

    pub(super) fn explain(&self, state: &State, recipes: &[Recipe], refusal: Refusal) -> Error {
        let Refusal::Memory { device, needed_bytes, pinned_bytes } = refusal else {
            let most = self.config.max_loaded_models;
            return Error::new(ErrorKind::DoesNotFit, "")
                .and_setting(Setting::MaxLoadedModels)
                .and_text(format!(" is {most}, and pinned models take every place; unpin one or raise it"));
        };
        let weights = recipes.iter().find_map(|recipe| match recipe {
            Recipe::Model(Placement { weights, need }) if need.device() == device => {
                Some(format!(" ({} of it for {})", size(need.bytes), weights.source))
            }
            _ => None,
        });
        let (memory, setting, limit_bytes) = match self.gpu(device) {
            Some(gpu) => (format!("GPU memory on {}", gpu.name), Setting::GpuMemoryBytes, gpu.limit_bytes),
            None => ("memory".into(), Setting::MemoryBytes, self.config.budget()[device]),
        };
        let needs = format!("this needs {} of {memory}{}", size(needed_bytes), weights.unwrap_or_default());
        if needed_bytes.saturating_add(pinned_bytes) <= limit_bytes {
            let left = size(state.scheduler.memory(device).budget.saturating_sub(pinned_bytes));
            let message =
                format!("{needs}, and only {left} can be had now; is another process using the GPU?");
            return Error::new(ErrorKind::Overloaded, message);
        }
        let remedy = if needed_bytes > limit_bytes {
            "; raise ".into()
        } else {
            format!(", of which pinned models hold {}; unpin one or raise ", size(pinned_bytes))
        };
        Error::new(ErrorKind::DoesNotFit, format!("{needs}, and the budget is {}{remedy}", size(limit_bytes)))
            .and_setting(setting)
    }
}

impl Demand {
    fn itemize(&self) -> (Vec<Recipe>, JobSpec) {
        let mut recipes = self.residents.clone();
        recipes.extend(self.plugins.iter().cloned().map(Recipe::Image));
        recipes.sort_by_key(|recipe| recipe.need().key);
        recipes.dedup_by_key(|recipe| recipe.need().key);
        let spec = JobSpec {
            arrival: self.arrival,
            needs: recipes.iter().map(Recipe::need).collect(),
            plugin_bytes: self.plugins.iter().map(Prepared::instance_bytes).sum(),
            other_bytes: self.other_bytes,
            sequence: None,
        };
        (recipes, spec)
    }
}

impl Claim {
    pub fn lexicon(&self) -> &Lexicon {
        let mut lexicons = self.held.values().filter_map(|held| match held {
            Loaded::Tokenizer(lexicon) => Some(lexicon),
            _ => None,
        });
        lexicons.next().expect("a tokenizer was claimed")
    }

    pub fn image(&self, plugin: &Prepared) -> &Image {
        match &self.held[&Key(plugin.key())] {
            Loaded::Image(image) => image,
            _ => unreachable!("keys of different kinds differ"),
        }
    }

    /// Says where the sequence's events go.
    pub(super) fn report_to(&self, events: mpsc::Sender<Event>) -> Result<(), Error> {
        self.driver.update(|state, _| {
            let seat = state.seat(self.job);
            seat.events = seat.failure.is_none().then_some(events);
        })
    }

    /// Hands a sampler to the driver, which runs its sequence until it next has to pause.
    pub(super) fn resume(&self, sampler: Box<Sampler>) -> Result<(), Error> {
        self.driver.update(|state, _| {
            if let Some(failure) = &state.seat(self.job).failure {
                return Err(failure.clone());
            }
            state.feed(self.job, sampler);
            Ok(())
        })?
    }

    /// Why the driver has given up on the sequence.
    pub(super) fn failure(&self) -> Error {
        let failure = self.driver.read(|state| state.seats.get(&self.job)?.failure.clone());
        failure.ok().flatten().unwrap_or_else(stopped)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.held.clear();
        _ = self.driver.update(|state, now| {
            state.seats.remove(&self.job);
            state.scheduler.finish(self.job, now);
        });
    }
}

impl Seat {
    pub fn recipe(&self, key: Key) -> Recipe {
        self.recipes
            .iter()
            .find(|recipe| recipe.need().key == key)
            .expect("a job loads what it needs")
            .clone()
    }

    /// Tells the owner now if it is waiting, and otherwise when it next asks.
    pub fn fail(&mut self, error: Error) {
        if let Some(grant) = self.grant.take() {
            _ = grant.send(Err(error.clone()));
        }
        (self.sampler, self.events) = (None, None);
        self.failure.get_or_insert(error);
    }
}

impl State {
    /// Makes a sequence ready for its next step.
    pub(super) fn feed(&mut self, job: JobId, mut sampler: Box<Sampler>) {
        let (tokens, logits_from) = sampler.take_feed();
        self.scheduler.feed(job, tokens, logits_from);
        self.seat(job).sampler = Some(sampler);
    }

    pub(super) fn grant(&mut self, job: JobId) {
        let shared = self.seats[&job].recipes.iter().filter(|recipe| !matches!(recipe, Recipe::Model(_)));
        let keys = shared.map(|recipe| recipe.need().key);
        let held = keys.filter_map(|key| Some((key, self.residents[&key].loaded.clone()?))).collect();
        if let Some(grant) = self.seat(job).grant.take() {
            _ = grant.send(Ok(held));
        }
    }
}
