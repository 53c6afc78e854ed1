//! What one team's flood may do to another team.
