//! LoRA adapters against `peft`, and within a budget.
