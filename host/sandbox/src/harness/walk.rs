//! Random walks through what a filter allows, to find faults that no one wrote a case for.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::filter::after;
use super::{Bench, Body, Case};
use crate::{Constraint, Ending, Error, Filter, Token, Vocabulary};

/// Long enough for a leak of a few hundred bytes a step to fill several Wasm pages.
const MAX_STEPS: usize = 512;
/// Memory taken this early is a filter settling in.
const SETTLING_STEPS: usize = 16;

/// Which walks to take. The same plugin, cases and seed give the same walks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Walks {
    /// How many, shared among the cases.
    pub count: u32,
    /// Chooses their tokens, and the seeds of their requests.
    pub seed: u64,
}

/// What the walks found.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// How many were taken.
    pub taken: usize,
    /// How many of them reached an end token.
    pub ended: usize,
    /// Those on which the filter failed or allowed nothing, shortest first.
    pub dead_ends: Vec<DeadEnd>,
    /// The most that memory grew in a step, on average, over a walk in which it kept growing.
    pub growth_bytes: Option<u64>,
    /// Why the filter would not start, if it would not.
    pub refusal: Option<String>,
}

/// A text that a filter allowed and then could not go on from.
#[derive(Clone, Debug)]
pub struct DeadEnd {
    /// The case whose config and params were used.
    pub case: String,
    /// All that was written.
    pub text: Vec<u8>,
    /// Where it stopped, and why.
    pub detail: String,
}

pub(super) async fn run(bench: &mut Bench<'_>, cases: &[Case]) -> Result<Findings, Error> {
    let Walks { count, seed } = bench.subject.walks;
    let mut seeds = StdRng::seed_from_u64(seed);
    let mut findings = Findings::default();
    for (index, case) in cases.iter().cycle().take(count as usize).enumerate() {
        let Body::Filter(body) = &case.body else { continue };
        let seed = seeds.random();
        let mut walk = Walk {
            random: StdRng::seed_from_u64(seed),
            // Each case's first walk, and every fourth after it, goes on for as long as it can.
            lingers: (index / cases.len()).is_multiple_of(4),
            text: Vec::new(),
            memory_bytes: Vec::new(),
        };
        let outcome = match body.start(bench, case, seed).await {
            Ok(filter) => walk.take(bench, filter).await,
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
                let detail = format!("{}: {cause}", after(&walk.text, usize::MAX));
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
    lingers: bool,
    text: Vec<u8>,
    /// After each step.
    memory_bytes: Vec<u64>,
}

impl Walk {
    async fn take(&mut self, bench: &mut Bench<'_>, mut filter: Filter) -> Result<Ending, Error> {
        let vocabulary = bench.tokenizer()?.vocabulary;
        let choices = Choices::new(&vocabulary);
        let mut appended = None;
        for _ in 0..MAX_STEPS {
            let constraint = bench.step(&mut filter, appended).await?;
            self.memory_bytes.push(filter.usage().peak_bytes);
            let token =
                self.choose(&choices, &constraint).ok_or(Error::Invalid("it allowed no token".into()))?;
            if choices.end.contains(&token) {
                return filter.finish(&[token], Ending::EndToken).await.map(|()| Ending::EndToken);
            }
            self.text.extend(vocabulary.spelling(token));
            appended = Some(token);
        }
        // A filter may refuse output that was cut short, so `finish` would prove nothing here.
        Ok(Ending::TokenLimit)
    }

    /// Half the steps try a single byte first. An even choice would almost never close a quote.
    fn choose(&mut self, choices: &Choices, constraint: &Constraint) -> Option<Token> {
        let wants_end = !self.lingers && self.random.random_ratio(1, 8);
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
    /// Those of `rest` that spell one byte.
    bytes: Vec<Token>,
}

impl Choices {
    fn new(vocabulary: &Vocabulary) -> Choices {
        let end = vocabulary.end.clone();
        let rest: Vec<_> = (0..vocabulary.size() as Token).filter(|token| !end.contains(token)).collect();
        let bytes = rest.iter().copied().filter(|&token| vocabulary.spelling(token).len() == 1).collect();
        Choices { end, rest, bytes }
    }
}

/// Growth a step, if memory grew more than once and was still growing in the walk's second half.
fn growth_bytes(memory_bytes: &[u64]) -> Option<u64> {
    let settled = memory_bytes.get(SETTLING_STEPS..)?;
    let rises = settled.windows(2).filter(|pair| pair[0] < pair[1]).count();
    let (first, middle, last) = (settled.first()?, settled.get(settled.len() / 2)?, settled.last()?);
    (rises > 1 && middle < last).then(|| last.saturating_sub(*first) / (settled.len() as u64 - 1))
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
