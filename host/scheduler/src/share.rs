//! Teams, their weights, and how their holdings are compared.

/// Names a team. Callers without a team all have the same id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TeamId(pub u128);

/// Whose request it is, and how much that team gets when teams compete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    /// The team.
    pub team: TeamId,
    /// Teams that compete are served in proportion to their weights. A weight of 0 counts as 1.
    pub weight: u32,
}

impl Default for Share {
    fn default() -> Self {
        Self { team: TeamId::default(), weight: 1 }
    }
}

impl Share {
    /// An amount divided by the weight, in fixed point. Of two teams, the one with less is served first.
    pub(crate) fn per_weight(self, amount: u64) -> u128 {
        (u128::from(amount) << 32) / u128::from(self.weight.max(1))
    }
}
