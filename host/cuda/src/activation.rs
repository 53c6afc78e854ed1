//! An activation function, as `activation.cuh` takes it.

use bulkhead_kernels::Activation;
use bytemuck::{Pod, Zeroable};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ActivationParameter {
    kind: u32,
    alpha: f32,
    limit: f32,
}

impl From<Activation> for ActivationParameter {
    fn from(function: Activation) -> Self {
        let of_kind = |kind| Self { kind, ..Self::zeroed() };
        match function {
            Activation::Silu => of_kind(0),
            Activation::Gelu => of_kind(1),
            Activation::GeluTanh => of_kind(2),
            Activation::Relu => of_kind(3),
            Activation::Sigmoid => of_kind(4),
            Activation::ClampedSwiglu { alpha, limit } => Self { kind: 5, alpha, limit },
        }
    }
}
