//! Folders of tensors: `input_<i>_<name>_<tag>.bin` and `output_<i>_<name>_<tag>.bin`, with no header.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::{Dim, Element, InputSpec, Tensor, model, npy};

#[derive(Clone, Copy)]
pub enum Role {
    Input,
    Output,
}

impl Role {
    fn prefix(self) -> &'static str {
        match self {
            Self::Input => "input_",
            Self::Output => "output_",
        }
    }
}

fn sanitized(name: &str) -> String {
    if name.is_empty() { "tensor".to_owned() } else { name.replace(|c| "/\\:*?\"<>|\0".contains(c), "_") }
}

pub fn file_name(role: Role, index: usize, name: &str, element: Element) -> String {
    // File systems allow 255 bytes. The index keeps shortened names apart.
    const LONGEST_STEM: usize = 251;
    let (head, tag, name) = (format!("{}{index}_", role.prefix()), element.tag(), sanitized(name));
    let name = &name[..name.floor_char_boundary(LONGEST_STEM - head.len() - tag.len() - 1)];
    format!("{head}{name}_{tag}.bin")
}

/// The type that a dump's name ends in.
pub fn element_of(file_name: &str) -> Option<Element> {
    Element::from_tag(file_name.strip_suffix(".bin")?.rsplit_once('_')?.1)
}

fn is_dump(file_name: &str, role: Role) -> bool {
    let parts = file_name.strip_prefix(role.prefix()).and_then(|rest| rest.split_once('_'));
    parts.is_some_and(|(index, rest)| index.parse::<usize>().is_ok() && element_of(rest).is_some())
}

/// The names of the regular files in `folder` that end in `suffix`, sorted.
pub fn list(folder: &Path, suffix: &str) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).with_context(|| format!("Cannot read directory {}", folder.display()))? {
        let entry = entry?;
        names.extend(entry.file_name().into_string().ok().filter(|it| it.ends_with(suffix) && entry.path().is_file()));
    }
    names.sort();
    Ok(names)
}

/// Removes the tensors of an earlier dump from `folder`, and nothing else.
pub fn clear(folder: &Path, role: Role) -> Result<()> {
    let names = if folder.is_dir() { list(folder, ".bin")? } else { Vec::new() };
    names.iter().filter(|name| is_dump(name, role)).map(|name| folder.join(name)).try_for_each(|path| {
        fs::remove_file(&path).with_context(|| format!("Cannot remove the old dump {}", path.display()))
    })
}

/// Replaces the dump in `folder`, and gives the paths of its files.
pub fn write(folder: &Path, role: Role, tensors: &[(String, Tensor)]) -> Result<Vec<PathBuf>> {
    fs::create_dir_all(folder).with_context(|| format!("Cannot create directory {}", folder.display()))?;
    clear(folder, role)?;
    let files = tensors.iter().enumerate().map(|(index, (name, tensor))| {
        let path = folder.join(file_name(role, index, name, tensor.element));
        fs::write(&path, &tensor.bytes).with_context(|| format!("Cannot write {}", path.display()))?;
        Ok(path)
    });
    files.collect()
}

/// Reads input `index` from `folder`. A `.bin` file must fill `shape`; `.npy` and `.pb` files bring their own.
pub fn read_input(folder: &Path, index: usize, spec: &InputSpec, shape: &[i64]) -> Result<(PathBuf, Tensor)> {
    let raw = file_name(Role::Input, index, &spec.name, spec.element);
    let stems = [raw.trim_end_matches(".bin").to_owned(), sanitized(&spec.name), format!("input_{index}")];
    let others = stems.iter().flat_map(|stem| [format!("{stem}.npy"), format!("{stem}.pb")]);
    let Some(path) = [raw.clone()].into_iter().chain(others).map(|it| folder.join(it)).find(|it| it.is_file()) else {
        bail!("Missing input file: {} (or {}.npy, or input_{index}.pb)", folder.join(raw).display(), stems[1]);
    };
    let (name, file) = (&spec.name, path.display());
    let bytes = fs::read(&path).with_context(|| format!("Cannot read {file}"))?;
    let tensor = match path.extension().and_then(|extension| extension.to_str()) {
        Some("npy") => npy::parse(&bytes).with_context(|| format!("Cannot read {file}"))?,
        Some("pb") => model::parse_tensor(&bytes).with_context(|| format!("Cannot read {file}"))?,
        _ => Tensor { element: spec.element, shape: shape.to_vec(), bytes },
    };

    let (found, wanted) = (tensor.element.tag(), spec.element.tag());
    ensure!(found == wanted, "Type mismatch for input '{name}': {file} holds {found}, but the model takes {wanted}");
    let fits = |(dim, size): (&Dim, &i64)| !matches!(dim, Dim::Fixed(fixed) if fixed != size);
    // A model that states no rank looks like one that takes a scalar, so that case is left to ONNX Runtime.
    ensure!(
        spec.dims.is_empty()
            || (spec.dims.len() == tensor.shape.len() && spec.dims.iter().zip(&tensor.shape).all(fits)),
        "Size mismatch for input '{name}': {file} has shape {:?}, but the model takes [{}]",
        tensor.shape,
        spec.dims.iter().map(Dim::to_string).collect::<Vec<_>>().join(", ")
    );
    let needed = tensor.element.bytes(&tensor.shape)?;
    ensure!(
        tensor.bytes.len() == needed,
        "Size mismatch for input '{name}': {file} has {} bytes, but {wanted} in shape {:?} needs {needed}",
        tensor.bytes.len(),
        tensor.shape
    );
    Ok((path, tensor))
}
