//! The attributes of the `onnx` dialect, and of constants in either dialect.

use std::path::Path;

use super::attributes::{self, Attributes, Result};
use super::dense::{self, Dense};
use super::scanner::is_word;
use super::syntax::{Attr, Dictionary, TypeText};
use crate::{Attribute, DType, Data, OnnxOp, TensorType, Type};

const VERSION: &str = "onnx.since_version";

/// The operation's name after `onnx.`, and its attributes.
pub fn write(op: &OnnxOp, elide_above: usize) -> (&str, Dictionary) {
    let is_standard =
        op.domain.is_empty() && is_word(&op.name) && !["Custom", "SimplifiedLayerNormalization"].contains(&&*op.name);
    let mut dictionary = Dictionary::default();
    if !is_standard {
        dictionary = dictionary.with("function_name", &op.name).with("domain_name", &op.domain);
    }
    for (name, attribute) in &op.attributes {
        let value = match attribute {
            Attribute::Int(value) => match DType::from_onnx(*value).filter(|_| op.name == "Cast" && name == "to") {
                Some(dtype) => Attr::Type(TypeText::Element(dtype)),
                None => Attr::Signed(*value),
            },
            Attribute::Float(value) => value.into(),
            Attribute::String(text) => text.into(),
            Attribute::Ints(values) => Attr::list(values),
            Attribute::Floats(values) => Attr::list(values),
            Attribute::Strings(texts) => Attr::list(texts),
            Attribute::Tensor(ty, data) => tensor(ty, data, elide_above),
            Attribute::Foreign(what) => Attr::Foreign(what.clone()),
        };
        dictionary = dictionary.with(name, value);
    }
    if let Some(version) = op.version {
        dictionary = dictionary.with(VERSION, Attr::Int(version.into()));
    }
    (if is_standard { &op.name } else { "Custom" }, dictionary)
}

pub fn read(name: &str, mut a: Attributes<'_>) -> Result<OnnxOp> {
    let mut op = OnnxOp { name: name.to_owned(), ..OnnxOp::default() };
    // The dialect names an operator's older versions as `ReduceMeanV13`.
    let older = name.rsplit_once('V').and_then(|(name, version)| Some((name, version.parse().ok()?)));
    if name == "Custom" {
        op.name = a.text("function_name")?.to_owned();
        let domain = if a.has("domain_name") { a.text("domain_name")? } else { "" };
        op.domain = if domain == "ai.onnx" { "" } else { domain }.to_owned();
    } else if name == "MaxPoolSingleOut" {
        op.name = "MaxPool".to_owned();
    } else if let Some((name, version)) = older {
        (op.name, op.version) = (name.to_owned(), Some(version));
    }
    if a.has("function_name") || a.has("domain_name") {
        return Err("takes no function_name or domain_name; those belong to 'onnx.Custom'".to_owned());
    }
    if a.has(VERSION) {
        op.version = Some(a.integer(VERSION)?);
    }
    op.attributes = a.rest().map(|(name, value)| (name.clone(), attribute(value))).collect();
    Ok(op)
}

fn attribute(attr: &Attr) -> Attribute {
    let float = |attr: &Attr| match attr {
        Attr::Float(value) => Some(*value),
        _ => attributes::integer::<i64>(attr).map(|value| value as f32),
    };
    match attr {
        Attr::Int(value) | Attr::Signed(value) => Attribute::Int(*value),
        Attr::Float(value) => Attribute::Float(*value),
        Attr::String(text) => Attribute::String(text.clone()),
        Attr::Type(TypeText::Element(dtype)) => Attribute::Int(dtype.onnx_code()),
        Attr::Dense(Dense { dtype, shape, data }) => Attribute::Tensor(TensorType::fixed(*dtype, shape), data.clone()),
        Attr::Foreign(what) | Attr::Type(TypeText::Foreign(what)) => Attribute::Foreign(what.clone()),
        _ => (attributes::list(attr, attributes::integer).map(Attribute::Ints))
            .or_else(|| attributes::list(attr, float).map(Attribute::Floats))
            .or_else(|| attributes::list(attr, |item| attributes::text(item).map(Into::into)).map(Attribute::Strings))
            .unwrap_or_else(|| Attribute::Foreign(attr.to_string())),
    }
}

/// A splat that fills a dynamic shape is written as a scalar.
fn tensor(ty: &TensorType, data: &Data, elide_above: usize) -> Attr {
    let data = match data {
        Data::Bytes(blob) if blob.len() > elide_above => dense::elided(blob.len() as u64),
        _ => data.clone(),
    };
    Attr::dense(ty.dtype, ty.fixed_shape().unwrap_or_default(), data)
}

pub fn write_constant(ty: &TensorType, data: &Data, elide_above: usize) -> Dictionary {
    match data {
        Data::File { path, offset, length } if !dense::is_elided(data) => {
            Dictionary::default().with("location", &*path.to_string_lossy()).with("offset", offset).with("size", length)
        }
        _ => Dictionary::default().with("value", tensor(ty, data, elide_above)),
    }
}

/// The contents of a constant whose result has type `result`.
pub fn read_constant(a: &mut Attributes<'_>, result: &Type, folder: &Path) -> Result<Data> {
    let ty = result.as_tensor().ok_or("needs a ranked tensor for its result")?;
    if a.has("location") {
        let needed = ty.fixed_shape().map(|shape| ty.dtype.bytes(dense::count(&shape)));
        return Ok(Data::File {
            path: folder.join(a.text("location")?),
            offset: if a.has("offset") { a.integer("offset")? } else { 0 },
            length: needed.filter(|_| !a.has("size")).map_or_else(|| a.integer("size"), Ok)?,
        });
    }
    let value =
        a.take("value", "a dense constant", |attr| if let Attr::Dense(dense) = attr { Some(dense) } else { None })?;
    let fills = value.shape.is_empty() && matches!(value.data, Data::Splat(_));
    if value.dtype != ty.dtype || !(fills || ty.fixed_shape().as_ref() == Some(&value.shape)) {
        return Err(format!(
            "has a value of type {}, but a result of type {ty}",
            TensorType::fixed(value.dtype, &value.shape)
        ));
    }
    Ok(value.data.clone())
}
