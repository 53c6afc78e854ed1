//! Filters decide which tokens may come next.
//!
//! A [`ByteFilter`] is the easier kind to write. A [`Filter`] works with tokens, masks and biases:
//!
//! ```
//! use bulkhead_sdk::filter::{Constraint, Filter, Request, Sequence, Token, Vocabulary};
//! use bulkhead_sdk::{Empty, Result, export_filter};
//!
//! /// Never writes the letter e.
//! struct Lipogram(Vec<Token>);
//!
//! impl Filter for Lipogram {
//!     type Config = Empty;
//!     type Params = Empty;
//!
//!     fn init(_: Empty, vocabulary: Vocabulary) -> Result<Self> {
//!         let with_e = vocabulary.text_tokens().filter(|(_, text)| text.contains(&b'e'));
//!         Ok(Lipogram(with_e.map(|(token, _)| token).collect()))
//!     }
//!
//!     fn start(&self, _: Request<Empty>) -> Result<impl Sequence> {
//!         Ok(|_: &[Token]| Ok(Constraint::except(&self.0)))
//!     }
//! }
//!
//! export_filter!(Lipogram);
//! ```

mod bytewise;
pub(crate) mod constraint;
mod traits;

pub use self::bytewise::{ByteFilter, Bytewise};
pub use self::constraint::Constraint;
pub use self::traits::{Ending, Filter, Request, Sequence};
pub use crate::token::Token;
pub use crate::vocabulary::Vocabulary;
