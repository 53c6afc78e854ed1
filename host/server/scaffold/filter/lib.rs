use bulkhead_sdk::filter::{ByteFilter, Bytewise, Request};
use bulkhead_sdk::{Empty, Result, export_filter};

/// The part of a phone number that is still to be written. `#` stands for a digit.
struct Phone(&'static [u8]);

impl ByteFilter for Phone {
    type Config = Empty;
    type Params = Empty;

    fn start(_: &Empty, _: &Request<Empty>) -> Result<Self> {
        Ok(Phone(b"(###) ###-####"))
    }

    fn next(&self, byte: u8) -> Option<Self> {
        let (&wanted, rest) = self.0.split_first()?;
        let fits = if wanted == b'#' { byte.is_ascii_digit() } else { byte == wanted };
        fits.then_some(Phone(rest))
    }

    fn may_end(&self) -> bool {
        self.0.is_empty()
    }
}

export_filter!(Bytewise<Phone>);

#[cfg(test)]
mod tests;
