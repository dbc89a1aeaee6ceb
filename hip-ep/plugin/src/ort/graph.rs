//! Safe views of the graph that ORT lends to `GetCapability` and `Compile`.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use hip_ep_ir::{Attribute, Data, TensorType};

use super::sys::{self, OrtGraph, OrtNode, OrtOpAttr, OrtValueInfo};
use super::tensor::{Tensor, read_shape};
use super::{Result, call, check, get, path, raw, text};

/// A pointer into ORT's graph, which is live during `'g`.
pub struct View<'g, T>(*const T, PhantomData<&'g T>);

pub type Graph<'g> = View<'g, OrtGraph>;
pub type Node<'g> = View<'g, OrtNode>;
pub type Value<'g> = View<'g, OrtValueInfo>;
pub type Attr<'g> = View<'g, OrtOpAttr>;

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for View<'_, T> {}

impl<T> View<'_, T> {
    /// # Safety
    /// `pointer` is live for as long as the view, and the views that come from it.
    pub unsafe fn new(pointer: *const T) -> Self {
        View(pointer, PhantomData)
    }

    pub fn as_ptr(self) -> *const T {
        self.0
    }
}

/// Defines a method that reads a list, in which an absent item is `None`.
macro_rules! list {
    ($method:ident: $item:ident, $count:ident, $fill:ident) => {
        pub fn $method(self) -> Result<Vec<Option<$item<'g>>>> {
            // SAFETY: the view is live, and the array has the length that ORT gave.
            unsafe {
                let mut items = vec![null(); get!($count(self.0))?];
                if !items.is_empty() {
                    call!($fill(self.0, items.as_mut_ptr(), items.len()))?;
                }
                Ok(items.into_iter().map(|item| (!item.is_null()).then(|| View::new(item))).collect())
            }
        }
    };
}

/// Defines a method that reads a string.
macro_rules! string {
    ($method:ident: $function:ident) => {
        pub fn $method(self) -> Result<String> {
            // SAFETY: the view is live, and ORT gives a C string or null.
            unsafe { Ok(text(get!($function(self.0))?)) }
        }
    };
}

impl<'g> Graph<'g> {
    string!(name: Graph_GetName);
    list!(inputs: Value, Graph_GetNumInputs, Graph_GetInputs);
    list!(outputs: Value, Graph_GetNumOutputs, Graph_GetOutputs);
    list!(listed_nodes: Node, Graph_GetNumNodes, Graph_GetNodes);

    /// The nodes, in an order in which they can run.
    pub fn nodes(self) -> Result<Vec<Node<'g>>> {
        Ok(self.listed_nodes()?.into_iter().flatten().collect())
    }

    /// Whether this is the body of an If, a Loop or the like.
    pub fn is_nested(self) -> Result<bool> {
        // SAFETY: the view is live.
        Ok(!unsafe { get!(Graph_GetParentNode(self.0)) }?.is_null())
    }

    /// Empty for a model that was loaded from memory.
    pub fn model_path(self) -> Result<PathBuf> {
        // SAFETY: the view is live, and ORT gives a path string.
        unsafe { Ok(path(get!(Graph_GetModelPath(self.0))?)) }
    }
}

impl<'g> Node<'g> {
    string!(name: Node_GetName);
    string!(operator: Node_GetOperatorType);
    string!(domain: Node_GetDomain);
    string!(assigned_provider: Node_GetEpName);
    list!(inputs: Value, Node_GetNumInputs, Node_GetInputs);
    list!(outputs: Value, Node_GetNumOutputs, Node_GetOutputs);
    list!(implicit_inputs: Value, Node_GetNumImplicitInputs, Node_GetImplicitInputs);
    list!(attributes: Attr, Node_GetNumAttributes, Node_GetAttributes);

    pub fn since_version(self) -> Result<Option<u32>> {
        // SAFETY: the view is live.
        Ok(u32::try_from(unsafe { get!(Node_GetSinceVersion(self.0)) }?).ok())
    }

    pub fn attribute(self, name: &str) -> Result<Option<Attr<'g>>> {
        for attribute in self.attributes()?.into_iter().flatten() {
            if attribute.name()? == name {
                return Ok(Some(attribute));
            }
        }
        Ok(None)
    }

    /// The graph attributes, each with its name.
    pub fn subgraphs(self) -> Result<Vec<(String, Graph<'g>)>> {
        // SAFETY: the view is live, and both arrays have the length that ORT gave.
        unsafe {
            let count = get!(Node_GetNumSubgraphs(self.0))?;
            let (mut graphs, mut names) = (vec![null(); count], vec![null(); count]);
            if count > 0 {
                call!(Node_GetSubgraphs(self.0, graphs.as_mut_ptr(), count, names.as_mut_ptr()))?;
            }
            Ok(names.into_iter().zip(graphs).map(|(name, graph)| (text(name), View::new(graph))).collect())
        }
    }
}

/// What a model says of a value's type.
pub enum Declared {
    /// The element type's ONNX number, and the shape if the rank is known. A negative size is dynamic.
    Tensor(i64, Option<Vec<i64>>),
    Other(&'static str),
}

impl<'g> Value<'g> {
    string!(name: GetValueInfoName);

    pub fn declared(self) -> Result<Declared> {
        // SAFETY: the view is live, and owns its type's description.
        unsafe {
            // ORT reports a value without a type as an error.
            let Ok(info) = get!(GetValueInfoTypeInfo(self.0)) else { return Ok(Declared::Other("of unknown type")) };
            Ok(match if info.is_null() { sys::ONNX_TYPE_UNKNOWN } else { get!(GetOnnxTypeFromTypeInfo(info))? } {
                sys::ONNX_TYPE_TENSOR => {
                    let (tensor, mut shape) = (get!(CastTypeInfoToTensorInfo(info))?, Vec::new());
                    let code = read_shape(tensor, &mut shape)?;
                    Declared::Tensor(code, raw!(TensorTypeAndShape_HasShape(tensor)).then_some(shape))
                }
                sys::ONNX_TYPE_SEQUENCE => Declared::Other("a sequence"),
                sys::ONNX_TYPE_MAP => Declared::Other("a map"),
                sys::ONNX_TYPE_OPTIONAL => Declared::Other("an optional"),
                sys::ONNX_TYPE_SPARSETENSOR => Declared::Other("a sparse tensor"),
                _ => Declared::Other("of unknown type"),
            })
        }
    }

    /// Whether this is an initializer that the caller cannot override.
    pub fn is_constant(self) -> Result<bool> {
        // SAFETY: the view is live.
        unsafe { get!(ValueInfo_IsConstantInitializer(self.0)) }
    }

    /// Whether this belongs to a graph around the one that uses it.
    pub fn is_from_outer_scope(self) -> Result<bool> {
        // SAFETY: the view is live.
        unsafe { get!(ValueInfo_IsFromOuterScope(self.0)) }
    }

    /// An initializer's tensor, in host memory.
    pub fn initializer(self) -> Result<Tensor<'g>> {
        // SAFETY: the view is live, and the graph owns the tensor.
        unsafe { Tensor::new(get!(ValueInfo_GetInitializerValue(self.0))?) }
    }

    /// For an initializer outside the model's file: the path from the model's folder, the offset and the length.
    pub fn external(self) -> Result<Option<(PathBuf, u64, u64)>> {
        // SAFETY: the view is live, and the description is released after its last use.
        unsafe {
            let info = get!(ValueInfo_GetExternalInitializerInfo(self.0))?;
            if info.is_null() {
                return Ok(None);
            }
            let file = path(raw!(ExternalInitializerInfo_GetFilePath(info)));
            let offset = raw!(ExternalInitializerInfo_GetFileOffset(info));
            let length = raw!(ExternalInitializerInfo_GetByteSize(info));
            raw!(ReleaseExternalInitializerInfo(info));
            Ok(Some((file, offset as u64, length as u64)))
        }
    }
}

impl Attr<'_> {
    string!(name: OpAttr_GetName);

    /// The attribute's value; `None` for a graph.
    pub fn value(self) -> Result<Option<Attribute>> {
        let foreign = |what: &str| Attribute::Foreign(what.to_owned());
        // SAFETY: the view is live.
        let Ok(kind) = (unsafe { get!(OpAttr_GetType(self.0)) }) else {
            return Ok(Some(foreign("of an unknown kind")));
        };
        let lossy = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Ok(Some(match kind {
            sys::ORT_OP_ATTR_GRAPH => return Ok(None),
            sys::ORT_OP_ATTR_INT => Attribute::Int(self.read(kind)?.pop().ok_or("an attribute is empty")?),
            sys::ORT_OP_ATTR_FLOAT => Attribute::Float(self.read(kind)?.pop().ok_or("an attribute is empty")?),
            sys::ORT_OP_ATTR_STRING => Attribute::String(lossy(&self.read(kind)?)),
            sys::ORT_OP_ATTR_INTS => Attribute::Ints(self.read(kind)?),
            sys::ORT_OP_ATTR_FLOATS => match self.read(kind)? {
                floats if floats.is_empty() => Attribute::Ints(Vec::new()),
                floats => Attribute::Floats(floats),
            },
            // Each string ends in a NUL.
            sys::ORT_OP_ATTR_STRINGS => match self.read::<u8>(kind)?.split_last() {
                Some((_, strings)) => Attribute::Strings(strings.split(|&byte| byte == 0).map(lossy).collect()),
                None => Attribute::Ints(Vec::new()),
            },
            sys::ORT_OP_ATTR_TENSOR => self.tensor()?.unwrap_or_else(|| foreign("a tensor of an unsupported type")),
            _ => foreign("of an unknown kind"),
        }))
    }

    /// A string attribute's bytes, which need not be text.
    pub fn bytes(self) -> Result<Vec<u8>> {
        self.read(sys::ORT_OP_ATTR_STRING)
    }

    /// The attribute's contents, as numbers of the type that `kind` implies.
    fn read<T: Clone + Default>(self, kind: sys::OrtOpAttrType) -> Result<Vec<T>> {
        let mut size = 0;
        // SAFETY: the view is live, and ORT writes at most the stated number of bytes.
        unsafe {
            // Asking for the size reports that the buffer is too small, unless there is nothing to read.
            let asked = check(raw!(ReadOpAttr(self.0, kind, null_mut(), 0, &mut size)));
            if size == 0 {
                return asked.map(|()| Vec::new());
            }
            let mut items = vec![T::default(); size.div_ceil(size_of::<T>())];
            call!(ReadOpAttr(self.0, kind, items.as_mut_ptr().cast::<c_void>(), size, &mut size))?;
            Ok(items)
        }
    }

    fn tensor(self) -> Result<Option<Attribute>> {
        // SAFETY: the view is live. The value is ours and in host memory, and is released after it has been copied.
        unsafe {
            let value = get!(OpAttr_GetTensorAttributeAsOrtValue(self.0))?;
            let copy = || {
                let tensor = Tensor::new(value)?;
                let (Some(dtype), shape) = tensor.describe()? else { return Ok(None) };
                let data = Data::from_vec(tensor.host_bytes()?.to_vec());
                Ok(Some(Attribute::Tensor(TensorType::fixed(dtype, shape), data)))
            };
            let attribute = copy();
            raw!(ReleaseValue(value));
            attribute
        }
    }
}
