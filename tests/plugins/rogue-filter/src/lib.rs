//! A filter that misbehaves to order: `{"do": ACT, "in": "start" | "step" | "finish", "after": STEPS}`.
//!
//! The acts are those of `mischief` and those in `step` below.

use bulkhead_sdk::filter::{Constraint, Ending, Filter, Request, Sequence, Token, Vocabulary};
use bulkhead_sdk::{Result, export_filter, log};
use mischief::{OVERSIZED_BYTES, Order, commit};

struct Rogue(Vocabulary);

#[derive(serde::Deserialize)]
struct Params {
    #[serde(default, rename = "do")]
    act: String,
    #[serde(default, rename = "in")]
    call: Call,
    /// How many steps go well first.
    #[serde(default)]
    after: u32,
}

#[derive(Default, PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
enum Call {
    Start,
    #[default]
    Step,
    Finish,
}

impl Filter for Rogue {
    type Config = Order;
    type Params = Params;

    fn init(order: Order, vocabulary: Vocabulary) -> Result<Self> {
        match order.act.as_str() {
            "encode-flood" => encode_for_ever(&vocabulary),
            // Harmless: shows that the tokenizer can be reached from `init`.
            "encode" => {
                assert_eq!(vocabulary.encode(b"a").first().map(|&t| vocabulary.bytes(t)), Some(&b"a"[..]))
            }
            act => commit(act)?,
        }
        Ok(Rogue(vocabulary))
    }

    fn start(&self, request: Request<Params>) -> Result<impl Sequence> {
        log("started");
        if request.params.call == Call::Start {
            commit(&request.params.act)?;
        }
        Ok(Run { vocabulary: &self.0, params: request.params, steps: 0 })
    }
}

struct Run<'a> {
    vocabulary: &'a Vocabulary,
    params: Params,
    steps: u32,
}

impl Sequence for Run<'_> {
    fn step(&mut self, _: &[Token]) -> Result<Constraint> {
        self.steps += 1;
        if self.params.call != Call::Step || self.steps <= self.params.after {
            return Ok(Constraint::all());
        }
        let size = self.vocabulary.size();
        Ok(match self.params.act.as_str() {
            "oversized" => Constraint::bits(vec![0; OVERSIZED_BYTES / 4]),
            "out-of-range" => Constraint::only([size]),
            "short-mask" => Constraint::bits(vec![u32::MAX]),
            "empty" => Constraint::bits(vec![0; size.div_ceil(32) as usize]),
            "nan-bias" => Constraint::all().with_bias([(0, f32::NAN)]),
            "bias-out-of-range" => Constraint::all().with_bias([(size, 1.0)]),
            "drip" => {
                std::hint::black_box(vec![1u8; 4096].leak());
                Constraint::all()
            }
            "even" => Constraint::only((0..size).step_by(2)),
            // Harmless: the same mask, after much more work than a tiny model's step.
            "even-slowly" => {
                (0..20_000_000u32).for_each(|turn| _ = std::hint::black_box(turn));
                Constraint::only((0..size).step_by(2))
            }
            "encode-flood" => encode_for_ever(self.vocabulary),
            "encode-oversized" => Constraint::only(self.vocabulary.encode(&vec![b'a'; (64 << 10) + 1])),
            act => commit(act).map(|()| Constraint::all())?,
        })
    }

    fn finish(&mut self, _: &[Token], _: Ending) -> Result<()> {
        if self.params.call == Call::Finish { commit(&self.params.act) } else { Ok(()) }
    }
}

fn encode_for_ever(vocabulary: &Vocabulary) -> ! {
    let text = "lorem ipsum ".repeat(5000);
    loop {
        vocabulary.encode(text.as_bytes());
    }
}

export_filter!(Rogue);
