//! Logits, which stay in the memory that they were computed in.

use std::borrow::Cow;
use std::sync::Arc;

use bulkhead_kernels::cuda::{Charge, Gpu, Kernel};
use candle_core::{DType, Tensor};

use crate::backend::candle::{Device, failed};
use crate::sampling::isa;
use crate::{Error, Sampling, Score, Token, score};

/// One sequence's copy of a [`Row`]. It can be filled again and again, and may outlive the model.
#[derive(Default)]
pub struct Logits {
    len: usize,
    held: Held,
}

enum Held {
    Host(Vec<f32>),
    Device { _charge: Charge, numbers: Tensor, device: Arc<Device> },
}

/// The logits after one token, for as long as a step's callback runs.
#[derive(Clone, Copy)]
pub struct Row<'a>(pub(crate) Place<'a>);

#[derive(Clone, Copy)]
pub(crate) enum Place<'a> {
    Host(&'a [f32]),
    Device(&'a Arc<Device>, &'a Tensor),
}

impl Default for Held {
    fn default() -> Self {
        Self::Host(Vec::new())
    }
}

impl Logits {
    /// Takes only the first `vocabulary_len` of a row, since an output layer may be wider than the
    /// vocabulary. It allocates 4 bytes for each when it is first filled.
    pub fn new(vocabulary_len: usize) -> Self {
        Self { len: vocabulary_len, held: Held::default() }
    }

    /// How many it takes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it takes none, as the default does.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// See [`Sampling::sample`]. On a device it does not wait for a pass, but the step that filled
    /// this must have returned.
    pub fn sample(
        &self,
        sampling: &Sampling,
        mask: Option<&[u32]>,
        bias: &[(Token, f32)],
        tokens: &[Token],
        prompt_len: usize,
    ) -> Result<Option<Token>, Error> {
        let draw = sampling.prepare(self.len, mask, bias, tokens, prompt_len);
        if let Held::Device { numbers, device, .. } = &self.held
            && let Some(gpu) = device.with_kernel(Kernel::Sampling).filter(|_| Gpu::can_draw(self.len, &draw))
        {
            return gpu.draw(numbers, &draw).map_err(failed);
        }
        Ok(isa().draw(&self.numbers()?, draw))
    }

    /// See [`score`].
    pub fn score(&self, token: Token, top: usize) -> Result<Score, Error> {
        Ok(score(&self.numbers()?, token, top))
    }

    fn numbers(&self) -> Result<Cow<'_, [f32]>, Error> {
        match &self.held {
            Held::Host(numbers) if numbers.len() == self.len => Ok(Cow::Borrowed(numbers)),
            Held::Host(_) => Err(Error::Internal("logits were read before a step had given any".to_owned())),
            Held::Device { numbers, device, .. } => {
                gpu(device).download(numbers).map(Cow::Owned).map_err(failed)
            }
        }
    }
}

impl Drop for Logits {
    fn drop(&mut self) {
        if let Held::Device { device, .. } = &self.held {
            _ = gpu(device).bind();
        }
    }
}

impl Row<'_> {
    /// Copies it to `logits`.
    pub fn keep(&self, logits: &mut Logits) -> Result<(), Error> {
        let len = self.checked(logits.len)?;
        match (self.0, &mut logits.held) {
            (Place::Host(row), Held::Host(numbers)) => row[..len].clone_into(numbers),
            (Place::Host(row), held) => *held = Held::Host(row[..len].to_vec()),
            (Place::Device(from, row), Held::Device { numbers, device, .. }) if Arc::ptr_eq(from, device) => {
                device.run(|_| numbers.slice_set(&row.narrow(0, 0, len)?, 0, 0))?;
            }
            (Place::Device(device, _), held) => {
                let _charge = gpu(device).charge(len * size_of::<f32>()).map_err(failed)?;
                let numbers = device.run(|device| Tensor::zeros(len, DType::F32, device))?;
                *held = Held::Device { _charge, numbers, device: device.clone() };
                return self.keep(logits);
            }
        }
        Ok(())
    }

    /// See [`score`], which gets the first `vocabulary_len`.
    pub fn score(&self, vocabulary_len: usize, token: Token, top: usize) -> Result<Score, Error> {
        Ok(score(&self.numbers()?[..self.checked(vocabulary_len)?], token, top))
    }

    pub(crate) fn numbers(&self) -> Result<Cow<'_, [f32]>, Error> {
        match self.0 {
            Place::Host(row) => Ok(Cow::Borrowed(row)),
            Place::Device(device, row) => {
                let gpu = gpu(device);
                gpu.synchronize().and_then(|()| gpu.download(row)).map(Cow::Owned).map_err(failed)
            }
        }
    }

    fn checked(&self, len: usize) -> Result<usize, Error> {
        let most = match self.0 {
            Place::Host(row) => row.len(),
            Place::Device(_, row) => row.elem_count(),
        };
        if (1..=most).contains(&len) {
            Ok(len)
        } else {
            Err(Error::Input(format!("{len} logits are wanted, and the model gives {most}")))
        }
    }
}

fn gpu(device: &Device) -> &Gpu {
    device.gpu().expect("rows stay on a device only if it has memory of its own")
}
