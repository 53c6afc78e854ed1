//! A small upload that is very costly to compile. Tests include this file by path.

/// Every local is live across every loop, so the compiler's work grows with their product.
pub fn module() -> Vec<u8> {
    const COUNT: usize = 20_000;
    let locals = "i32 ".repeat(COUNT);
    let loops = "(loop (br_if 0 (local.get 0)))".repeat(COUNT);
    let uses: String = (1..=COUNT).map(|local| format!("(call 0 (local.get {local}))")).collect();
    let function = format!("(func (export \"f\") (param i32) (local {locals}) {loops} {uses})");
    wat::parse_str(format!("(component (core module {function}))")).expect("the text is valid")
}
