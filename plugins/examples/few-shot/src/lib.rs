//! Shows a model worked `examples`, then the last message as an input that has no output yet.

use bulkhead_sdk::template::{Model, Prompt, Request, Template};
use bulkhead_sdk::{Empty, Error, Result, export_template};

struct FewShot;

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Params {
    /// Each is an input and its output.
    examples: Vec<(String, String)>,
}

impl Template for FewShot {
    type Config = Empty;
    type Params = Params;

    fn init(_: Empty, _: Model) -> Result<Self> {
        Ok(FewShot)
    }

    fn render(&self, mut request: Request<Params>) -> Result<Prompt> {
        let Some(question) = request.messages.pop().and_then(|message| message.content) else {
            return Err(Error::invalid("the last message has no text; put the input there"));
        };
        let mut prompt = Prompt::new();
        for (input, output) in request.params.examples {
            prompt.markup("Input: ").text(input).markup("\nOutput: ").text(output).markup("\n\n");
        }
        // The prompt ends without a space, because a word's token starts with one.
        prompt.markup("Input: ").text(question).markup("\nOutput:").stop("\n");
        Ok(prompt)
    }
}

export_template!(FewShot);
