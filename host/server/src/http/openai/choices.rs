//! Runs a request's choices side by side.

use std::sync::Arc;

use axum::response::Response;
use bulkhead_engine::{Error, Input, Request, Reservation, Update};
use futures::TryFutureExt;
use futures::stream::{self, BoxStream, Stream, StreamExt};

use super::envelope::{ChoiceWriter, Envelope, Updates};
use super::options::ReplyOptions;
use crate::http::app::App;
use crate::http::caller::Role;
use crate::http::error::ApiError;
use crate::http::observe::trace::{Trace, Traced};
use crate::http::sse;

/// How many of a request's choices run at once. The others wait, so that one request cannot fill the queue.
const MAX_CONCURRENT_CHOICES: usize = 16;

/// The sequences of one request: `reply_options.choices` copies of `request` for each of `inputs`.
pub struct Choices<W> {
    pub request: Request,
    pub inputs: Vec<Input>,
    pub reply_options: ReplyOptions,
    /// There is a writer for each choice.
    pub writers: Vec<W>,
    pub reservation: Reservation,
}

impl<W: ChoiceWriter> Choices<W> {
    pub async fn respond(self, app: &App, role: Role, trace: Trace) -> Result<Response, ApiError> {
        if self.reply_options.stream {
            return sse::respond(app, self.events(role, trace), |error| sse::event(&error.openai_body()))
                .await;
        }
        let (envelope, updates) = self.start(role, trace.clone()).await?;
        envelope.collect(updates, &trace).await
    }

    fn events(self, role: Role, trace: Trace) -> BoxStream<'static, Result<String, ApiError>> {
        self.start(role, trace)
            .map_ok(|(envelope, updates)| envelope.stream(updates))
            .try_flatten_stream()
            .boxed()
    }

    /// Returns once the first choice has been admitted, its model has loaded and its filters have started.
    async fn start(self, role: Role, trace: Trace) -> Result<(Envelope<W>, Updates), ApiError> {
        let Self { request, inputs, reply_options, writers, mut reservation } = self;
        if writers.len() > 1 {
            // Each choice that is under way has a copy of the request and of its own input.
            let copies = writers.len().min(MAX_CONCURRENT_CHOICES);
            reservation.grow(reservation.bytes() / 2 / inputs.len() * copies)?;
        }
        let ReplyOptions { limit_field, constraint_field, .. } = reply_options;
        let to_api_error = move |error: Error| {
            let refusal = constraint_field.and_then(|field| field.refusal(&error));
            let error = refusal.unwrap_or_else(|| error.into());
            error.renamed(W::FIELD_NAMES).renamed(&[("max_new_tokens", limit_field)])
        };
        let (model, updates) =
            run(trace, request, inputs, reply_options.choices, reservation).await.map_err(to_api_error)?;
        let updates = updates.map(move |(index, update)| (index, update.map_err(to_api_error))).boxed();
        Ok((Envelope::new(model, role, reply_options, writers), updates))
    }
}

/// Starts the choices, and returns the model that serves them with their updates by choice index.
/// The first choice starts alone, because its routing decides the model for the others.
async fn run(
    trace: Trace,
    request: Request,
    inputs: Vec<Input>,
    per_input: usize,
    reservation: Reservation,
) -> Result<(String, impl Stream<Item = (usize, Result<Update, Error>)>), Error> {
    // The last choice takes the originals, so the reservation ends when every choice has started.
    let requests = std::iter::repeat_n((request, Arc::new(reservation)), inputs.len() * per_input);
    let inputs = inputs.into_iter().flat_map(move |input| std::iter::repeat_n(input, per_input).zip(0..));
    let mut choices = inputs.zip(requests).map(|((input, nth), (mut request, reservation))| {
        request.input = input;
        request.sampling.seed = request.sampling.seed.map(|seed| seed.wrapping_add(nth));
        (request, reservation, nth == 0)
    });
    let (request, _reservation, _) = choices.next().expect("there is a prompt, and `n` is at least 1");
    // This calls `Engine::generate`, and records the latencies of the request.
    let first = trace.generate(request).await?;

    let model = first.model().to_owned();
    let routed_to = model.clone();
    let rest = choices.map(move |(mut request, reservation, is_first_choice)| {
        request.routed_to = Some(routed_to.clone());
        let trace = trace.clone();
        let started = async move {
            let _reservation = reservation;
            trace.generate_choice(request, is_first_choice).await.map(Traced::into_stream)
        };
        started.try_flatten_stream().boxed()
    });
    let choices = std::iter::once(first.into_stream().boxed()).chain(rest).enumerate();
    let choices = choices.map(|(index, choice)| choice.map(move |update| (index, update)));
    Ok((model, stream::iter(choices).flatten_unordered(MAX_CONCURRENT_CHOICES)))
}
