use super::*;

#[test]
fn prefers_the_idle_model() -> Result<()> {
    let mut busy = Model::new("busy");
    busy.waiting = 3;
    let models = vec![busy, Model::new("idle")];
    let decision = LeastBusy::init(Empty {})?.route(Request::new(Empty {}), models)?;
    assert_eq!(decision, Decision::serve(["idle", "busy"]));
    Ok(())
}
