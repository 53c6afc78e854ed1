use bulkhead_sdk::router::{Decision, Model, Request, Residency, Router};
use bulkhead_sdk::{Empty, Result, export_router};

/// Prefers a loaded model, and among those the one with the fewest requests.
struct LeastBusy;

impl Router for LeastBusy {
    type Config = Empty;
    type Params = Empty;

    fn init(_: Empty) -> Result<Self> {
        Ok(LeastBusy)
    }

    fn route(&self, request: Request<Empty>, mut models: Vec<Model>) -> Result<Decision> {
        models.retain(|model| model.context_tokens > request.prompt_tokens_estimate);
        if models.is_empty() {
            return Ok(Decision::reject("the prompt is too long for every model"));
        }
        models.sort_by_key(|model| {
            let must_load = model.residency != Residency::Loaded;
            (must_load, model.running + model.waiting)
        });
        Ok(Decision::serve(models.into_iter().map(|model| model.name)))
    }
}

export_router!(LeastBusy);

#[cfg(test)]
mod tests;
