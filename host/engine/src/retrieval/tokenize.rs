//! From a request's texts to the tokens of each input.

use std::sync::Arc;

use bulkhead_model::{PoolingSpec, Token};
use bulkhead_tokenizer::Tokenizer;
use futures::{StreamExt, TryStreamExt, stream};

use crate::engine::Engine;
use crate::engine_core::JobGuard;
use crate::error::{Error, ErrorKind};
use crate::intake::{Reservation, TOKENIZING_THREADS};
use crate::request::Input;

/// Texts go to a tokenizing thread in groups of about this size. A prompt waits for no more than one group, and a
/// cancelled request stops after it.
const GROUP_BYTES: usize = 16 << 10;

/// How the texts of one request become the inputs of one model.
pub(super) struct InputRules {
    /// The field of the request that lists the texts.
    pub field: &'static str,
    pub spec: PoolingSpec,
    /// The most tokens in an input.
    pub limit: usize,
    pub truncates: bool,
    /// The model has an embedding for each id below this.
    pub vocabulary_len: usize,
    /// For a reranker, the first text of every pair.
    pub query: Option<Vec<Token>>,
}

impl Engine {
    /// Tokenizes `inputs` with the tokenizer that `guard` holds, and adds their tokens to `reservation`.
    pub(super) async fn tokenize_inputs(
        &self,
        guard: &JobGuard,
        mut rules: InputRules,
        query: Option<String>,
        inputs: Vec<Input>,
        reservation: &mut Reservation,
    ) -> Result<Vec<bulkhead_tokenizer::Input>, Error> {
        if let Some(query) = query {
            let (lease, spec, limit) = (guard.lease_tokenizer(), rules.spec.clone(), rules.limit);
            let query = spec.prompt.clone() + &query;
            let tokens = self
                .0
                .intake
                .tokenizing
                .run(guard.share(), query.len(), move || encode(lease.tokenizer(), &spec, &query, limit));
            rules.query = Some(tokens.await??);
        }
        let rules = Arc::new(rules);
        let groups = groups(inputs, rules.query.as_deref().map_or(0, size_of_val));
        let tokenized = groups.map(|(group, bytes)| {
            let (lease, rules) = (guard.lease_tokenizer(), rules.clone());
            self.0.intake.tokenizing.run(guard.share(), bytes, move || {
                let inputs =
                    group.into_iter().map(|(index, input)| rules.tokenize(lease.tokenizer(), index, input));
                inputs.collect::<Result<Vec<_>, _>>()
            })
        });
        let (mut tokenized, mut all) =
            (stream::iter(tokenized).buffered(TOKENIZING_THREADS).boxed(), Vec::new());
        while let Some(group) = tokenized.try_next().await? {
            let group = group?;
            reservation
                .grow(group.iter().map(|input| size_of_val(input) + size_of_val(&*input.tokens)).sum())?;
            all.extend(group);
        }
        Ok(all)
    }
}

/// The memory that an input takes. A chat is refused as soon as it is looked at, so it counts for little.
pub(super) fn input_bytes(input: &Input) -> usize {
    size_of::<Input>()
        + match input {
            Input::Text(text) => text.len(),
            Input::Tokens(tokens) => size_of_val(&**tokens),
            Input::Chat(_) => 0,
        }
}

fn encode(tokenizer: &Tokenizer, spec: &PoolingSpec, text: &str, limit: usize) -> Result<Vec<Token>, Error> {
    let text = if spec.lowercases { &tokenizer.lowercase(text) } else { text };
    Ok(tokenizer.encode_start(text, limit)?)
}

/// Runs of inputs with their indices, and the size of each run. `query_bytes` is what a query adds to each input.
fn groups(inputs: Vec<Input>, query_bytes: usize) -> impl Iterator<Item = (Vec<(usize, Input)>, usize)> {
    let mut inputs = inputs.into_iter().enumerate();
    std::iter::from_fn(move || {
        let (mut group, mut bytes) = (Vec::new(), 0);
        while bytes < GROUP_BYTES
            && let Some((index, input)) = inputs.next()
        {
            bytes += input_bytes(&input) + query_bytes;
            group.push((index, input));
        }
        (!group.is_empty()).then_some((group, bytes))
    })
}

impl InputRules {
    fn tokenize(
        &self,
        tokenizer: &Tokenizer,
        index: usize,
        input: Input,
    ) -> Result<bulkhead_tokenizer::Input, Error> {
        let Self { field, limit, .. } = *self;
        let invalid = |problem: &str| Error::invalid(field, format!("has {problem} at index {index}"));
        let input = match input {
            Input::Text(mut text) => {
                if self.query.is_none() {
                    text.insert_str(0, &self.spec.prompt);
                }
                let text = encode(tokenizer, &self.spec, &text, limit)?;
                match &self.query {
                    Some(query) => tokenizer.pair_input(query, &text, limit),
                    None => tokenizer.single_input(&text, limit),
                }
            }
            Input::Tokens(tokens) => tokenizer.given_input(&tokens, limit),
            Input::Chat(_) => return Err(invalid("a chat, which cannot be embedded,")),
        };
        let input = input
            .map_err(|error| Error::from(error).at(if self.truncates { "truncate" } else { "model" }))?;

        if let Some(token) = input.tokens.iter().find(|&&token| token as usize >= self.vocabulary_len) {
            let remedy = format!(", but this model's ids are below {}; send it text", self.vocabulary_len);
            Err(invalid(&format!("the token {token}")).and_text(remedy))
        } else if input.tokens.is_empty() {
            Err(invalid("no tokens").and_text("; the model needs at least one"))
        } else if input.is_truncated && !self.truncates {
            let with_query = if self.query.is_some() { " together with `query`" } else { "" };
            let message = format!(
                "`{field}` has more than {limit} tokens at index {index}{with_query}, which is the model's limit; \
                 shorten it, or set `truncate` to keep its start"
            );
            Err(Error::new(ErrorKind::DoesNotFit, message).at(field).exceeding_context(limit))
        } else {
            Ok(input)
        }
    }
}
