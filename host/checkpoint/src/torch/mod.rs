//! The files that `torch.save` writes, such as `pytorch_model.bin`, read as data and never executed.

mod layouts;
mod pickle;
mod state_dict;
mod zip;

pub(crate) use layouts::read_tensors;
