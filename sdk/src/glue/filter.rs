use std::cell::RefCell;

pub use self::exports::bulkhead::plugin::filter as wit;
use super::{Exports, Started, install, installed, parse, team, with_started};
use crate::filter::constraint::Allowed;
use crate::filter::{Constraint, Ending, Filter, Request, Sequence, Token, Vocabulary};

wit_bindgen::generate!({
    path: "wit",
    world: "filter-plugin",
    pub_export_macro: true,
    with: {
        "bulkhead:plugin/types@0.1.1": crate::imports::bulkhead::plugin::types,
        "bulkhead:plugin/log@0.1.1": crate::imports::bulkhead::plugin::log,
        "bulkhead:plugin/tokenizer@0.1.1": crate::imports::bulkhead::plugin::tokenizer,
    },
});

/// Makes a [`Filter`](crate::filter::Filter) the plugin that this crate builds.
#[macro_export]
macro_rules! export_filter {
    ($plugin:ty) => {
        $crate::__export!(filter, $plugin);
    };
}

thread_local! {
    static SEQUENCE: Started<dyn Sequence> = const { RefCell::new(None) };
}

impl<F: Filter> wit::Guest for Exports<F> {
    fn init(config_json: String, vocabulary: wit::Vocabulary) -> Result<(), wit::Error> {
        let wit::Vocabulary { bytes, offsets, special, end, .. } = vocabulary;
        Ok(install(&config_json, |config| F::init(config, Vocabulary::new(bytes, offsets, special, end)))?)
    }

    fn start(request: wit::Request) -> Result<(), wit::Error> {
        let wit::Request { params_json, prompt, max_tokens, seed, extra_json } = request;
        let params = parse("params", &params_json)?;
        let request = Request { params, prompt, max_tokens, seed, team: team(&extra_json)? };
        SEQUENCE.set(Some(Box::new(installed::<F>()?.start(request)?)));
        Ok(())
    }

    fn step(appended: Vec<Token>) -> Result<wit::Constraint, wit::Error> {
        let Constraint { allowed, bias } = with_started(&SEQUENCE, |sequence| sequence.step(&appended))?;
        let allowed = match allowed {
            Allowed::All => wit::Allowed::All,
            Allowed::Only(tokens) => wit::Allowed::Only(tokens),
            Allowed::Except(tokens) => wit::Allowed::Except(tokens),
            Allowed::Bits(words) => wit::Allowed::Bits(words),
        };
        let bias = bias.into_iter().map(|(token, delta)| wit::Bias { token, delta }).collect();
        Ok(wit::Constraint { allowed, bias })
    }

    fn finish(appended: Vec<Token>, ending: wit::Ending) -> Result<(), wit::Error> {
        let ending = match ending {
            wit::Ending::EndToken => Ending::EndToken,
            wit::Ending::StopString => Ending::StopString,
            wit::Ending::TokenLimit => Ending::TokenLimit,
        };
        Ok(with_started(&SEQUENCE, |sequence| sequence.finish(&appended, ending))?)
    }
}
