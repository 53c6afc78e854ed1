//! What the calls in a pickled state dict mean: which storage each tensor views, and how.

use std::ops::Range;

use safetensors::Dtype;

use crate::strides::Strides;
use crate::tensor_info::{Location, MAX_RANK, TensorInfo};
use crate::torch::pickle::{Id, Object, Pickle};

/// A tensor may be wrapped in a `Parameter`, and in a call that gives it attributes.
const MAX_WRAPPERS: usize = 2;

/// The storage classes, which are named `torch.FloatStorage` and so on.
const STORAGES: [(&str, Dtype); 11] = [
    ("BFloat16", Dtype::BF16),
    ("Half", Dtype::F16),
    ("Float", Dtype::F32),
    ("Double", Dtype::F64),
    ("ComplexFloat", Dtype::C64),
    ("Bool", Dtype::BOOL),
    ("Byte", Dtype::U8),
    ("Char", Dtype::I8),
    ("Short", Dtype::I16),
    ("Int", Dtype::I32),
    ("Long", Dtype::I64),
];

/// The newer types, which have no storage class. Their tensors name the type and view untyped bytes.
const DTYPES: [(&str, Dtype); 6] = [
    ("float8_e4m3fn", Dtype::F8_E4M3),
    ("float8_e5m2", Dtype::F8_E5M2),
    ("float8_e8m0fnu", Dtype::F8_E8M0),
    ("uint16", Dtype::U16),
    ("uint32", Dtype::U32),
    ("uint64", Dtype::U64),
];

/// The functions and classes that a state dict may name.
#[derive(Clone, Copy)]
pub(super) enum Global {
    /// Takes a storage, an offset, a shape, strides, a flag, hooks and metadata. Old versions end earlier.
    RebuildTensor,
    /// The same, with a type before the metadata.
    RebuildTensorWithDtype,
    /// Takes a tensor first.
    RebuildParameter,
    /// Takes a function, a class, the function's arguments and attributes.
    RebuildFromType,
    Storage(Dtype),
    Dtype(Dtype),
    /// Makes plain data that is not a tensor.
    Inert,
}

impl Global {
    pub fn look_up(name: &str) -> Option<Self> {
        let find = |table: &[(&str, Dtype)], name| Some(table.iter().find(|known| known.0 == name)?.1);
        Some(match name {
            "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2" => Self::RebuildTensor,
            "torch._utils._rebuild_tensor_v3" => Self::RebuildTensorWithDtype,
            "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state" => {
                Self::RebuildParameter
            }
            "torch._tensor._rebuild_from_type" | "torch._tensor._rebuild_from_type_v2" => {
                Self::RebuildFromType
            }
            "torch.storage.UntypedStorage" => Self::Storage(Dtype::U8),
            "torch.Tensor" | "torch.nn.parameter.Parameter" | "torch.Size" | "torch.device" => Self::Inert,
            "torch.float16" | "torch.bfloat16" | "torch.float32" | "_codecs.encode" => Self::Inert,
            _ => {
                let name = name.strip_prefix("torch.")?;
                match name.strip_suffix("Storage") {
                    Some(class) => Self::Storage(find(&STORAGES, class)?),
                    None => Self::Dtype(find(&DTYPES, name)?),
                }
            }
        })
    }
}

/// A run of elements that lies outside the pickle. Several tensors may view one storage.
pub(super) struct Storage<'a> {
    pub key: &'a str,
    pub dtype: Dtype,
}

/// A tensor, as the pickle describes it.
pub(super) struct View<'a> {
    pub storage: Storage<'a>,
    dtype: Dtype,
    /// In elements, like the strides.
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl Pickle<Global> {
    /// The tensors of the state dict, by name. Entries that are something else are left out.
    pub fn views(&self) -> Result<impl Iterator<Item = Result<(&str, View<'_>), String>>, String> {
        let Object::Dict(entries) = self.get(self.root) else {
            return Err("the pickle is not a state dict, which maps names to tensors".to_owned());
        };
        Ok(entries.as_chunks().0.iter().filter_map(|&[name, value]| {
            let (name, call) = (self.text(name)?, self.call(value)?);
            let view = self.view(call).map(|view| (name, view));
            Some(view.ok_or_else(|| format!("the tensor {name} is not a plain view of a storage")))
        }))
    }

    /// Every storage that the pickle refers to, once for each reference.
    pub fn storages(&self) -> impl Iterator<Item = Storage<'_>> {
        self.objects().iter().filter_map(|object| self.storage(object))
    }

    /// The function and the arguments of a call that makes a tensor.
    fn call(&self, id: Id) -> Option<(Global, Id)> {
        match *self.get(id) {
            Object::Call(Global::Inert, _) => None,
            Object::Call(function, arguments) => Some((function, arguments)),
            _ => None,
        }
    }

    /// The call inside a wrapper, or the same call if it is no wrapper.
    fn unwrapped(&self, (function, arguments): (Global, Id)) -> Option<(Global, Id)> {
        match (function, self.sequence(arguments)?) {
            (Global::RebuildParameter, &[tensor, ..]) => self.call(tensor),
            (Global::RebuildFromType, &[function, _, arguments, _]) => {
                Some((self.global(function)?, arguments))
            }
            _ => Some((function, arguments)),
        }
    }

    fn view(&self, call: (Global, Id)) -> Option<View<'_>> {
        let (function, arguments) = (0..MAX_WRAPPERS).try_fold(call, |call, _| self.unwrapped(call))?;
        let &[storage, offset, shape, strides, ref rest @ ..] = self.sequence(arguments)? else {
            return None;
        };
        let storage = self.storage(self.get(storage))?;
        let (dtype, metadata) = match (function, rest.get(2).and_then(|&id| self.global(id))) {
            (Global::RebuildTensor, _) => (storage.dtype, rest.get(2)),
            (Global::RebuildTensorWithDtype, Some(Global::Dtype(dtype))) => (dtype, rest.get(3)),
            _ => return None,
        };
        // The metadata says that the tensor is the negation or the conjugate of what is stored.
        if metadata.is_some_and(|&id| matches!(self.get(id), Object::Dict(flags) if !flags.is_empty())) {
            return None;
        }
        let numbers = |id| -> Option<Vec<usize>> {
            self.sequence(id).filter(|ids| ids.len() <= MAX_RANK)?.iter().map(|&id| self.int(id)).collect()
        };
        let view = View {
            storage,
            dtype,
            offset: self.int(offset)?,
            shape: numbers(shape)?,
            strides: numbers(strides)?,
        };
        (view.shape.len() == view.strides.len()).then_some(view)
    }

    /// A storage's id is the word `storage`, its class, its key, its device and its length. The older layout adds
    /// `None`, where the earliest versions of PyTorch could name a part of the storage.
    fn storage(&self, object: &Object<Global>) -> Option<Storage<'_>> {
        let Object::Persistent(id) = *object else { return None };
        let &[tag, class, key, _, _, ref part @ ..] = self.sequence(id)? else { return None };
        let Global::Storage(dtype) = self.global(class)? else { return None };
        let is_whole = part.first().is_none_or(|&id| matches!(self.get(id), Object::None));
        (self.text(tag)? == "storage" && is_whole).then_some(Storage { key: self.text(key)?, dtype })
    }
}

impl View<'_> {
    /// Places the view in a file whose bytes `storage` hold its storage, and checks that it stays within them.
    pub fn locate(self, file: usize, storage: Range<u64>) -> Result<TensorInfo, &'static str> {
        let element_bytes = element_bytes(self.dtype);
        let storage_len = (storage.end - storage.start) as usize / element_bytes;
        // With a stride of zero, a view can be far larger than its storage.
        let size_bytes = self.shape.iter().try_fold(element_bytes, |size, &len| size.checked_mul(len.max(1)));
        if size_bytes.is_none_or(|size_bytes| size_bytes > 1 << 48) {
            return Err("is too large");
        }
        let is_empty = self.shape.contains(&0);
        let mut axes = self.shape.iter().zip(&self.strides);
        let last = axes.try_fold(self.offset, |last, (len, stride)| {
            last.checked_add(len.saturating_sub(1).checked_mul(*stride)?)
        });
        if !is_empty && last.is_none_or(|last| last >= storage_len) {
            return Err("reaches past the end of its storage");
        }
        let offset_bytes = storage.start + (self.offset.min(storage_len) * element_bytes) as u64;
        let strides = Strides::new(offset_bytes, element_bytes, &self.shape, &self.strides)?;
        let location = Location { file, offset_bytes, strides };
        Ok(TensorInfo { location, shape: self.shape, kind: self.dtype.into() })
    }
}

pub(super) fn element_bytes(dtype: Dtype) -> usize {
    dtype.bitsize() / 8
}
