use bulkhead_sdk::template::{Model, Prompt, Request, Template};
use bulkhead_sdk::{Empty, Result, export_template};

/// Writes a conversation as a plain transcript, which suits a model with no chat training.
struct Transcript;

impl Template for Transcript {
    type Config = Empty;
    type Params = Empty;

    fn init(_: Empty, _: Model) -> Result<Self> {
        Ok(Transcript)
    }

    fn render(&self, request: Request<Empty>) -> Result<Prompt> {
        let mut prompt = Prompt::new();
        for message in request.messages {
            // What a caller wrote goes in as `text`, where it cannot spell a control token.
            prompt.text(message.role).markup(": ");
            prompt.text(message.content.unwrap_or_default()).markup("\n");
        }
        if request.add_generation_prompt {
            prompt.markup("assistant:").stop("\nuser:");
        }
        Ok(prompt)
    }
}

export_template!(Transcript);

#[cfg(test)]
mod tests;
