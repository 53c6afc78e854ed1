use bulkhead_sdk::filter::Filter;
use bulkhead_sdk::testing::{accepts, vocabulary};

use super::*;

#[test]
fn allows_only_a_whole_number() -> Result<()> {
    let filter = Bytewise::<Phone>::init(Empty {}, vocabulary())?;
    assert!(accepts(&filter, Empty {}, "(212) 555-0123")?);
    assert!(!accepts(&filter, Empty {}, "(212) 555")?);
    assert!(!accepts(&filter, Empty {}, "(212) 555-01234")?);
    Ok(())
}
