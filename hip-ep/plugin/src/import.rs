//! Translates ORT's graph into ours. Weights are referenced where they lie, in a file or in ORT's memory.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use hip_ep_ir::{Blob, Block, DType, Data, Graph, Node, OnnxOp, Op, TensorType, Type, ValueId};
use hip_ep_program::artifact::file_beside;

use crate::context;
use crate::ort::graph::{self as ort, Declared};
use crate::ort::{Result, slice};

/// Deeper nesting of If and Loop than this is refused, so that no walk over the graph exhausts the stack.
const MAX_DEPTH: usize = 32;

/// A graph, and for each node of its body ORT's node, which constants do not have.
pub struct Imported<'g> {
    pub graph: Graph,
    pub origins: Vec<Option<ort::Node<'g>>>,
}

/// Imports `graph` with the given inputs and outputs, in their order.
///
/// # Safety
/// The result's constants point into ORT's graph: they and their clones must be dropped before that is.
pub unsafe fn import<'g>(
    graph: ort::Graph<'g>,
    inputs: &[Option<ort::Value<'g>>],
    outputs: &[Option<ort::Value<'g>>],
) -> Result<Imported<'g>> {
    let (name, model) = (graph.name()?, graph.model_path()?);
    let mut importer =
        Importer { graph: Graph { name, ..Graph::default() }, model, files: HashMap::new(), scopes: Vec::new() };
    let Scope { block, origins, .. } = importer.block(graph, inputs, outputs)?;
    let output_names = outputs.iter().flatten().map(|output| output.name()).collect::<Result<_>>()?;
    Ok(Imported { graph: Graph { body: block, output_names, ..importer.graph }, origins })
}

/// Bytes that ORT owns.
struct Lent(usize, usize);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: by the contract of `import`.
        unsafe { slice(self.0 as *const u8, self.1) }
    }
}

#[derive(Default)]
struct Scope<'g> {
    block: Block,
    origins: Vec<Option<ort::Node<'g>>>,
    names: HashMap<String, ValueId>,
}

struct Importer<'g> {
    graph: Graph,
    /// Empty for a model that came from memory.
    model: PathBuf,
    /// The path and size of each file of weights that the model names, if we may read it.
    files: HashMap<PathBuf, Option<(PathBuf, u64)>>,
    /// The blocks being built, innermost last.
    scopes: Vec<Scope<'g>>,
}

impl<'g> Importer<'g> {
    fn scope(&mut self) -> &mut Scope<'g> {
        self.scopes.last_mut().expect("a block is being built")
    }

    fn block(
        &mut self,
        graph: ort::Graph<'g>,
        inputs: &[Option<ort::Value<'g>>],
        outputs: &[Option<ort::Value<'g>>],
    ) -> Result<Scope<'g>> {
        if self.scopes.len() > MAX_DEPTH {
            return Err(format!("subgraphs are nested more than {MAX_DEPTH} deep").into());
        }
        self.scopes.push(Scope::default());
        for &input in inputs.iter().flatten() {
            if !input.is_constant()? {
                let argument = self.define(Some(input))?;
                self.scope().block.arguments.push(argument);
            }
        }
        graph.nodes()?.into_iter().try_for_each(|node| self.node(node))?;
        let results = outputs.iter().flatten().map(|&output| self.resolve(Some(output))).collect::<Result<_>>()?;
        self.scope().block.results = results;
        Ok(self.scopes.pop().unwrap_or_default())
    }

    fn node(&mut self, node: ort::Node<'g>) -> Result<()> {
        let inputs = node.inputs()?.into_iter().map(|input| self.resolve(input)).collect::<Result<_>>()?;
        // This puts the constants that the regions share outside them.
        node.implicit_inputs()?.into_iter().try_for_each(|input| self.resolve(input).map(drop))?;

        let mut subgraphs = node.subgraphs()?;
        subgraphs.sort_by_key(|(name, _)| name == "else_branch");
        let mut regions = Vec::new();
        for (_, subgraph) in subgraphs {
            regions.push(self.block(subgraph, &subgraph.inputs()?, &subgraph.outputs()?)?.block);
        }
        let mut attributes = BTreeMap::new();
        // A context's payload is large, and is read when it is loaded.
        let is_context = context::is_ours(node)?;
        for attribute in node.attributes()?.into_iter().flatten().filter(|_| !is_context) {
            if let Some(value) = attribute.value()? {
                attributes.insert(attribute.name()?, value);
            }
        }
        let domain = Some(node.domain()?).filter(|domain| domain != "ai.onnx").unwrap_or_default();
        let op = Op::Onnx(OnnxOp { name: node.operator()?, domain, version: node.since_version()?, attributes });
        let outputs: Vec<_> = node.outputs()?.into_iter().map(|output| self.define(output)).collect::<Result<_>>()?;
        // A node without a name is known by its first output.
        let first_output = || outputs.iter().find_map(|&output| self.graph[output].name.clone());
        let label = Some(node.name()?).filter(|name| !name.is_empty()).or_else(first_output).unwrap_or_default().into();
        self.push(Node { op, inputs, outputs, regions, label }, Some(node));
        Ok(())
    }

    fn push(&mut self, node: Node, origin: Option<ort::Node<'g>>) {
        self.scope().block.nodes.push(node);
        self.scope().origins.push(origin);
    }

    fn define(&mut self, value: Option<ort::Value<'g>>) -> Result<ValueId> {
        let Some(value) = value else { return Ok(self.graph.add_value(Type::None, None)) };
        let ty = self.declared_type(value)?;
        Ok(self.add(value.name()?, ty))
    }

    fn add(&mut self, name: String, ty: Type) -> ValueId {
        let id = self.graph.add_value(ty, Some(name.clone()));
        self.scope().names.insert(name, id);
        id
    }

    fn declared_type(&mut self, value: ort::Value<'g>) -> Result<Type> {
        const STRING: i64 = 8;
        Ok(match value.declared()? {
            Declared::Other(what) => Type::Foreign(what.to_owned()),
            Declared::Tensor(code, shape) => match (DType::from_onnx(code), shape) {
                (None, _) if code == STRING => Type::Foreign("a string tensor".into()),
                (None, _) => Type::Foreign(format!("a tensor of the unsupported ONNX element type {code}")),
                (Some(dtype), None) => Type::Unranked(dtype),
                (Some(dtype), Some(shape)) => {
                    let size = |size: i64| if size < 0 { self.graph.fresh_dim() } else { size.into() };
                    TensorType::new(dtype, shape.into_iter().map(size).collect::<Vec<_>>()).into()
                }
            },
        })
    }

    /// The value that a node uses. A constant gets its node at its first use.
    fn resolve(&mut self, value: Option<ort::Value<'g>>) -> Result<ValueId> {
        let Some(value) = value else { return self.define(None) };
        let name = value.name()?;
        if let Some(&id) = self.scope().names.get(&name) {
            return Ok(id);
        }
        // A body's own initializer hides an outer value of the same name.
        let is_own_constant = value.is_constant()? && !value.is_from_outer_scope()?;
        let outer = self.scopes.iter().rev().find_map(|scope| scope.names.get(&name));
        if let Some(&id) = outer.filter(|_| !is_own_constant) {
            return Ok(id);
        }
        let declared = self.declared_type(value)?;
        if let Type::Foreign(_) = declared {
            // It has no form as a constant. As an input it still says why its users are declined.
            let id = self.add(name, declared);
            self.scopes[0].block.arguments.push(id);
            return Ok(id);
        }
        let (ty, data) = self.constant(value, declared)?;
        let id = self.add(name, ty);
        self.push(Node::new(Op::Constant(data), [], [id]), None);
        Ok(id)
    }

    fn constant(&mut self, value: ort::Value<'g>, declared: Type) -> Result<(Type, Data)> {
        // Reading the file ourselves keeps it out of the process's memory. Any case that is not plain is ORT's to judge.
        if let (Some((name, offset, length)), Some(ty)) = (value.external()?, declared.as_tensor())
            && ty.bytes().as_const() == i64::try_from(length).ok()
            && let Some((path, size)) = self.files.entry(name).or_insert_with_key(|name| find(&self.model, name))
            && offset.saturating_add(length) <= *size
        {
            return Ok((declared, Data::File { path: path.clone(), offset, length }));
        }
        let tensor = value.initializer()?;
        let (Some(dtype), shape) = tensor.describe()? else {
            return Err("an initializer's type differs from its declaration".into());
        };
        let bytes = Lent(tensor.address()? as usize, tensor.byte_size()?);
        Ok((TensorType::fixed(dtype, shape).into(), Data::Bytes(Blob::new(bytes))))
    }
}

fn find(model: &Path, name: &Path) -> Option<(PathBuf, u64)> {
    let path = file_beside(model, name).ok()?;
    let size = path.metadata().ok().filter(|metadata| metadata.is_file())?.len();
    Some((path, size))
}
