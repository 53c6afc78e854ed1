//! Random walks through what a filter allows, to find faults that no one wrote a case for.

use bulkhead_sandbox::{Constraint, Ending, Error, Filter, Token, Vocabulary};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::case::{Body, Case};
use super::filter::describe_position;
use super::runner::Runner;

/// Long enough for a leak of a few hundred bytes a step to fill several Wasm pages.
const MAX_STEPS: usize = 512;
/// Memory that a filter takes in its first steps is not counted as growth.
const WARM_UP_STEPS: usize = 16;

/// Which walks to take. The same plugin, cases and seed give the same walks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Walks {
    /// The number of walks, which is spread over the cases.
    pub count: u32,
    /// Seeds the choice of tokens and each walk's request.
    pub seed: u64,
}

/// What the walks found.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// How many walks were taken.
    pub taken: usize,
    /// How many of them reached an end token.
    pub ended: usize,
    /// The walks on which the filter failed or allowed nothing, shortest first.
    pub dead_ends: Vec<DeadEnd>,
    /// The highest average growth of memory per step, among the walks in which memory kept growing.
    pub growth_bytes: Option<u64>,
    /// The error with which the filter refused to start, if it did.
    pub refusal: Option<String>,
}

/// A text that a filter allowed and then could not go on from.
#[derive(Clone, Debug)]
pub struct DeadEnd {
    /// The case whose config and params were used.
    pub case: String,
    /// The text up to the dead end.
    pub text: Vec<u8>,
    /// Where the walk stopped, and why.
    pub detail: String,
}

pub(super) async fn run(runner: &mut Runner<'_>, cases: &[Case], walks: Walks) -> Result<Findings, Error> {
    let Walks { count, seed } = walks;
    let mut seeds = StdRng::seed_from_u64(seed);
    let mut findings = Findings::default();
    for (index, case) in cases.iter().cycle().take(count as usize).enumerate() {
        let Body::Filter(body) = &case.body else { continue };
        let seed = seeds.random();
        let mut walk = Walk {
            random: StdRng::seed_from_u64(seed),
            // Each case's first walk, and every fourth after it, goes on for as long as it can.
            avoids_end: (index / cases.len()).is_multiple_of(4),
            text: Vec::new(),
            memory_bytes: Vec::new(),
        };
        let outcome = match body.start(runner, &case.setup, seed).await {
            Ok(filter) => walk.take(runner, filter).await,
            Err(error @ Error::Invalid(_)) => {
                findings.refusal = Some(error.to_string());
                continue;
            }
            Err(error) => Err(error),
        };
        findings.taken += 1;
        findings.growth_bytes = findings.growth_bytes.max(growth_bytes(&walk.memory_bytes));
        match outcome {
            Ok(ending) => findings.ended += usize::from(ending == Ending::EndToken),
            Err(Error::Invalid(cause) | Error::Failed { cause, .. }) => {
                let detail = format!("{}: {cause}", describe_position(&walk.text, usize::MAX));
                findings.dead_ends.push(DeadEnd { case: case.id.clone(), text: walk.text, detail });
            }
            Err(error) => return Err(error),
        }
    }
    findings.dead_ends.sort_by_key(|dead_end| dead_end.text.len());
    Ok(findings)
}

struct Walk {
    random: StdRng,
    avoids_end: bool,
    text: Vec<u8>,
    /// The instance's memory after each step.
    memory_bytes: Vec<u64>,
}

impl Walk {
    async fn take(&mut self, runner: &mut Runner<'_>, mut filter: Filter) -> Result<Ending, Error> {
        let vocabulary = runner.tokenizer()?.vocabulary;
        let choices = Choices::new(&vocabulary);
        let mut appended = None;
        for _ in 0..MAX_STEPS {
            let constraint = runner.step(&mut filter, appended).await?;
            self.memory_bytes.push(filter.usage().peak_bytes);
            let token =
                self.choose(&choices, &constraint).ok_or(Error::Invalid("it allowed no token".into()))?;
            if choices.end.contains(&token) {
                return filter.finish(&[token], Ending::EndToken).await.map(|()| Ending::EndToken);
            }
            self.text.extend(vocabulary.token_bytes(token));
            appended = Some(token);
        }
        // A filter may refuse output that was cut short, so `finish` would prove nothing here.
        Ok(Ending::TokenLimit)
    }

    /// Half the steps try a single byte first. A uniform choice among all tokens would almost never
    /// close a quote.
    fn choose(&mut self, choices: &Choices, constraint: &Constraint) -> Option<Token> {
        let wants_end = !self.avoids_end && self.random.random_ratio(1, 8);
        let wants_byte = self.random.random();
        let groups = [
            (wants_end, &choices.end),
            (wants_byte, &choices.bytes),
            (true, &choices.rest),
            (true, &choices.end),
        ];
        groups.into_iter().filter(|&(wanted, _)| wanted).find_map(|(_, group)| {
            let allowed: Vec<_> = group.iter().copied().filter(|&token| constraint.allows(token)).collect();
            allowed.choose(&mut self.random).copied()
        })
    }
}

struct Choices {
    end: Vec<Token>,
    /// Every other token.
    rest: Vec<Token>,
    /// The tokens in `rest` that are one byte long.
    bytes: Vec<Token>,
}

impl Choices {
    fn new(vocabulary: &Vocabulary) -> Choices {
        let end = vocabulary.end_tokens().to_vec();
        let rest: Vec<_> = (0..vocabulary.size() as Token).filter(|token| !end.contains(token)).collect();
        let bytes = rest.iter().copied().filter(|&token| vocabulary.token_bytes(token).len() == 1).collect();
        Choices { end, rest, bytes }
    }
}

/// The average growth per step, if memory grew more than once and was still growing in the
/// walk's second half.
fn growth_bytes(memory_bytes: &[u64]) -> Option<u64> {
    let warm = memory_bytes.get(WARM_UP_STEPS..)?;
    let rises = warm.windows(2).filter(|pair| pair[0] < pair[1]).count();
    let (first, middle, last) = (warm.first()?, warm.get(warm.len() / 2)?, warm.last()?);
    (rises > 1 && middle < last).then(|| last.saturating_sub(*first) / (warm.len() as u64 - 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lasting_growth_counts() {
        let growth = |bytes_at: fn(u64) -> u64| growth_bytes(&(0..200).map(bytes_at).collect::<Vec<_>>());
        assert_eq!(growth(|step| step * 100), Some(100));
        assert_eq!(growth(|step| step.min(50) * 100), None);
        assert_eq!(growth(|step| step / 150 * 100), None);
        assert_eq!(growth_bytes(&[1, 2, 3]), None);
    }
}
