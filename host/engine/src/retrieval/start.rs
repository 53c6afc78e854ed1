//! Takes a request for embeddings or scores from its arrival to its answer. All of this runs in the caller's future,
//! so dropping that future cancels the request.

use std::sync::Arc;

use bulkhead_hub::Files;
use bulkhead_model::{PooledOutput, PoolingSpec};
use bulkhead_scheduler::{SequenceSpec, Share};
use futures::{StreamExt, TryStreamExt, stream};

use super::request::{EmbedRequest, Embeddings, RerankRequest, Scores};
use super::tokenize::{InputRules, input_bytes};
use crate::engine::Engine;
use crate::engine_core::{JobGuard, Placement, ResourceRequest};
use crate::error::{Error, quoted};
use crate::inspect::{ModelInfo, WeightsInfo};
use crate::intake::Reservation;
use crate::request::{Input, Request};
use crate::status::Task;
use crate::team::share_of;

/// The model that serves a request.
struct Served {
    name: String,
    model: Arc<ModelInfo>,
    weights: Arc<WeightsInfo>,
    spec: PoolingSpec,
    cache_scope: [u8; 32],
    guard: JobGuard,
}

/// The texts of a request.
struct Texts {
    /// The field of the request that lists the inputs.
    field: &'static str,
    query: Option<String>,
    inputs: Vec<Input>,
    truncate: Option<usize>,
    /// Covers the texts, and later their tokens and the outputs too. As they are one reservation, a request that could
    /// never fit is told so, and not to try again.
    reservation: Reservation,
}

impl Engine {
    /// Gives a vector for each input, as sentence-transformers would. The model is loaded if need be. The
    /// inputs and their vectors are charged to the [intake budget](crate::Limits::intake_bytes) until this returns.
    ///
    /// ```no_run
    /// # use bulkhead_engine::{EmbedRequest, Engine, Error, ModelOptions};
    /// # async fn embed(engine: Engine) -> Result<(), Error> {
    /// engine.add_model("mini", ModelOptions::new("sentence-transformers/all-MiniLM-L6-v2")).await?;
    /// let embeddings = engine.embed(EmbedRequest::new(["The ferry leaves at noon."])).await?;
    /// assert_eq!(embeddings.vectors[0].len(), 384);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn embed(&self, request: EmbedRequest) -> Result<Embeddings, Error> {
        let share = share_of(request.team.as_deref());
        self.0.intake.queue.hold(share, self.embed_inputs(share, request)).await
    }

    /// Scores each document against the query with a cross-encoder. The model is loaded if need be.
    pub async fn rerank(&self, request: RerankRequest) -> Result<Scores, Error> {
        let share = share_of(request.team.as_deref());
        self.0.intake.queue.hold(share, self.score_documents(share, request)).await
    }

    async fn embed_inputs(&self, share: Share, request: EmbedRequest) -> Result<Embeddings, Error> {
        let EmbedRequest { model, inputs, dimensions, truncate, user, metadata, team, wait_times } = request;
        let first =
            inputs.first().ok_or_else(|| Error::invalid("inputs", "is empty; give at least one text"))?;
        let reservation = self.0.intake.reserve(share, inputs.iter().map(input_bytes).sum())?;
        let question = Request { model, user, metadata, team, wait_times, ..Request::new(first.clone()) };
        let served = self.choose_model(question, Task::Embed).await?;
        let PooledOutput::Embedding { width, normalizes } = served.spec.output else {
            return Err(Error::internal("a model that embeds gives a score"));
        };
        let dimensions = dimensions.unwrap_or(width);
        if !(1..=width).contains(&dimensions) {
            let problem = format!("must be from 1 to {width} for this model, not {dimensions}");
            return Err(Error::invalid("dimensions", problem));
        }

        let (model, texts) =
            (served.name.clone(), Texts { field: "inputs", query: None, inputs, truncate, reservation });
        let (mut vectors, prompt_tokens) = self.pool_all(served, texts, dimensions).await?;
        if normalizes {
            vectors.iter_mut().for_each(|vector| normalize(vector));
        }
        Ok(Embeddings { model, vectors, prompt_tokens })
    }

    async fn score_documents(&self, share: Share, request: RerankRequest) -> Result<Scores, Error> {
        let RerankRequest { model, query, documents, truncate, user, metadata, team, wait_times } = request;
        let inputs = Vec::from_iter(documents.into_iter().map(Input::Text));
        let reservation =
            self.0.intake.reserve(share, query.len() + inputs.iter().map(input_bytes).sum::<usize>())?;
        let question =
            Request { model, user, metadata, team, wait_times, ..Request::new(Input::Text(query.clone())) };
        let served = self.choose_model(question, Task::Rerank).await?;

        let model = served.name.clone();
        let texts = Texts { field: "documents", query: Some(query), inputs, truncate, reservation };
        let (logits, prompt_tokens) = self.pool_all(served, texts, 1).await?;
        Ok(Scores { model, logits: logits.concat(), prompt_tokens })
    }

    /// The model that `question` names, or the first of its router's choices that can do the task.
    async fn choose_model(&self, question: Request, task: Task) -> Result<Served, Error> {
        question.validate(&self.0.config.limits)?;
        let mut guard = self.guard_for(&question);
        let requested = self.0.registry.get_for(question.team.as_deref(), question.model.as_deref())?;
        let (candidates, _) = self.route(&mut guard, &requested, &question).await?;
        // Finding a model's files may take a long download, so the router's memory is not held meanwhile.
        guard.release().await?;

        let mut first_error = None;
        for entry in candidates {
            let model = match self.inspect_for(&guard, &entry, Files::All, task).await {
                Ok(model) => model,
                Err(error) => {
                    first_error.get_or_insert(error);
                    continue;
                }
            };
            let weights = model.weights.clone()?;
            let spec = weights.checkpoint.pooling().expect("a model that has this task pools").clone();
            let cache_scope = weights.cache_scope(question.team.as_deref(), None);
            return Ok(Served { name: entry.name.clone(), model, weights, spec, cache_scope, guard });
        }
        Err(first_error.unwrap_or_else(|| Error::internal("a request was routed nowhere")))
    }

    /// The first `width` numbers of the model's output for each text, and the count of all their tokens.
    async fn pool_all(
        &self,
        served: Served,
        texts: Texts,
        width: usize,
    ) -> Result<(Vec<Vec<f32>>, usize), Error> {
        let (
            Served { name, model, weights, spec, cache_scope, mut guard },
            Texts { field, query, inputs, truncate, mut reservation },
        ) = (served, texts);
        if truncate == Some(0) {
            return Err(Error::invalid("truncate", "must be at least 1"));
        }
        let placement = self.0.core.place(weights.clone(), 0)?;
        // This is checked before even the tokenizer is loaded, so that a model that cannot fit evicts nothing.
        self.0.core.available_bytes(&ResourceRequest {
            model: Some(placement.clone()),
            ..ResourceRequest::default()
        })?;
        let output_bytes = size_of::<Vec<f32>>() + width * size_of::<f32>();
        reservation.grow(inputs.len().saturating_mul(output_bytes))?;

        guard.acquire_tokenizer(&model).await?;
        let limits = [truncate, self.0.config.max_input_tokens];
        let rules = InputRules {
            field,
            spec,
            limit: limits.into_iter().flatten().fold(model.context_tokens, usize::min),
            truncates: truncate.is_some(),
            vocabulary_len: weights.checkpoint.logits_len(),
            query: None,
        };
        let inputs = self.tokenize_inputs(&guard, rules, query, inputs, &mut reservation).await?;
        let (share, wait_times) = (guard.share(), guard.wait_times().clone());
        drop(guard);

        let prompt_tokens = inputs.iter().map(|input| input.tokens.len()).sum();
        let mut outputs = vec![Vec::new(); inputs.len()];
        // A request asks for one place at a time, so the requests for a model take turns however many texts each has.
        let places = &weights.pooling_places(share.team);
        let placed =
            stream::iter(inputs).enumerate().then(|input| async move { (input, places.acquire().await) });
        let (placement, wait_times) = (&placement, &wait_times);
        let running = placed.map(|((index, input), place)| async move {
            let _place = place;
            // The texts wait side by side, so the request's wait is that of the first.
            let guard = JobGuard::for_team(&self.0.core, share, (index == 0).then(|| wait_times.clone()));
            pool(guard, placement, cache_scope, input).await.map(|output| (index, output))
        });
        let mut finished = running.buffer_unordered(self.0.config.max_batch_size).boxed();
        while let Some((index, output)) = finished.try_next().await? {
            if !output.iter().all(|number| number.is_finite()) {
                return Err(Error::internal(format!(
                    "model {} gave NaN or infinity; its weights are damaged, or too large for its `dtype`",
                    quoted(&name)
                )));
            }
            outputs[index] = output[..width].to_vec();
        }
        Ok((outputs, prompt_tokens))
    }
}

/// Runs one input as a sequence, which is charged, queued and preempted like any other.
async fn pool(
    mut guard: JobGuard,
    placement: &Placement,
    cache_scope: [u8; 32],
    input: bulkhead_tokenizer::Input,
) -> Result<Vec<f32>, Error> {
    let (weights, tokens) = (&placement.weights, input.tokens.len());
    let encoder_tokens = if weights.checkpoint.only_encodes() { tokens } else { 0 };
    let sequence = SequenceSpec {
        prompt: input.tokens,
        max_tokens: tokens,
        encoder_tokens,
        cache_scope,
        state_slot_bytes: weights.on(placement.device()).footprint.state_slot_bytes(encoder_tokens),
        ..SequenceSpec::default()
    };
    let resources = ResourceRequest {
        model: Some(placement.clone()),
        sequence: Some(sequence),
        ..ResourceRequest::default()
    };
    guard.acquire(resources).await?;
    guard.pool(tokens, input.second_text_position).await
}

/// Scales a vector to a length of 1. As in PyTorch, a vector of zeros stays as it is.
fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|x| *x /= length);
}
