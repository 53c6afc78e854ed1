//! Which rows of a batch have which adapter.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use bulkhead_model::adapter::{AdapterRows, Target, Update};
use bulkhead_model::{Error, Token};

/// What an update's `A` multiplies.
pub(crate) enum AdapterInput<'a, Rows> {
    Rows(&'a Rows),
    /// A token for each row, which picks its column of `A`.
    Tokens(&'a [Token]),
}

/// One update, and the rows that it applies to.
pub(crate) struct RowUpdate<'a, A> {
    pub rows: Range<usize>,
    pub adapter: &'a A,
    /// Which of the adapter's updates it is.
    pub index: usize,
    pub update: &'a Update,
}

/// The rows that have an adapter, in order. `A` is a back end's type for an adapter's weights.
pub(super) struct BatchAdapters<A>(Vec<Group<A>>);

struct Group<A> {
    rows: Range<usize>,
    weights: Arc<A>,
    updates: Arc<[Update]>,
}

impl<A: Any + Send + Sync> BatchAdapters<A> {
    pub(super) const NONE: Self = Self(Vec::new());

    pub(super) fn new(groups: &[AdapterRows<'_>]) -> Result<Self, Error> {
        let group = |AdapterRows { rows, adapter }: &AdapterRows<'_>| {
            Ok(Group {
                rows: rows.clone(),
                weights: adapter.weights()?,
                updates: Arc::clone(adapter.updates()),
            })
        };
        groups.iter().map(group).collect::<Result<_, _>>().map(Self)
    }

    /// The adapters of a batch that is made of some of these rows, in their order.
    pub(super) fn select(&self, rows: &[u32]) -> Self {
        let count_before = |end: usize| rows.partition_point(|&row| (row as usize) < end);
        let groups = self.0.iter().map(|group| Group {
            rows: count_before(group.rows.start)..count_before(group.rows.end),
            weights: Arc::clone(&group.weights),
            updates: Arc::clone(&group.updates),
        });
        Self(groups.filter(|group| !group.rows.is_empty()).collect())
    }

    /// All that the adapters add to one product, sorted by rows and then by outputs.
    pub(super) fn updates(&self, target: Target) -> Vec<RowUpdate<'_, A>> {
        let of_groups = self.0.iter().flat_map(|Group { rows, weights, updates }| {
            let first = updates.partition_point(|update| update.target < target);
            let of_target =
                (first..).zip(&updates[first..]).take_while(move |(_, update)| update.target == target);
            of_target.map(|(index, update)| RowUpdate {
                rows: rows.clone(),
                adapter: &**weights,
                index,
                update,
            })
        });
        of_groups.collect()
    }
}
