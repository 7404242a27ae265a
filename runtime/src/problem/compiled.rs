//! A compiled problem: its program, its kernels and its source text.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use raphson_dsl::{Compiled, Diagnostic, Program, Span};

use super::data::ProblemData;
use crate::backend::{Generated, Kernel};
use crate::error::{Error, Result};
use crate::fs::read_text;
use crate::table::{Alias, Aliases};

/// A family of PDEs. Cloning it is cheap.
#[derive(Clone)]
pub struct Problem {
    inner: Arc<ProblemInner>,
}

struct ProblemInner {
    program: Program,
    /// One per constraint.
    kernels: Vec<Kernel>,
    origin: Origin,
    /// Read on first use.
    data: OnceLock<ProblemData>,
}

/// A problem's source text, and the context in which its data files are read.
#[derive(Clone)]
pub(crate) struct Origin {
    pub source: String,
    pub name: String,
    /// The base of the relative paths in `source`.
    pub directory: PathBuf,
    pub aliases: Vec<Alias>,
}

impl Origin {
    fn read(path: &Path) -> Result<Self> {
        let source = read_text(path, raphson_dsl::limits::MAX_SOURCE_BYTES)?;
        Ok(Self {
            source,
            name: path.display().to_string(),
            directory: path.parent().unwrap_or(path).to_owned(),
            aliases: Vec::new(),
        })
    }

    fn render_error(&self, diagnostics: &[Diagnostic]) -> Error {
        Error::Problem(raphson_dsl::render_all(diagnostics, &self.source, &self.name))
    }
}

impl Problem {
    /// Compiles a problem from its text. Paths in it are relative to the working directory.
    pub fn parse(text: &str) -> Result<Self> {
        let origin = Origin {
            source: text.to_owned(),
            name: "problem".to_owned(),
            directory: PathBuf::new(),
            aliases: Vec::new(),
        };
        Self::compile(origin, raphson_dsl::compile)
    }

    /// Compiles a `.pde` file.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::compile(Origin::read(path.as_ref())?, raphson_dsl::compile)
    }

    /// Like [`Problem::from_file`], without testing that `exact` solves the problem. A solve never reads it.
    pub fn from_file_trusting_exact(path: impl AsRef<Path>) -> Result<Self> {
        Self::compile(Origin::read(path.as_ref())?, raphson_dsl::compile_trusting_exact)
    }

    fn compile(origin: Origin, compile: fn(&str) -> Result<Compiled, Vec<Diagnostic>>) -> Result<Self> {
        let program = compile(&origin.source).map_err(|diagnostics| origin.render_error(&diagnostics))?.program;
        let kernels = program.constraints.iter().map(|constraint| Kernel::interpreted(&constraint.tape)).collect();
        Ok(Self::new(program, kernels, origin))
    }

    pub(crate) fn from_generated(program: Program, functions: &[Generated], origin: Origin) -> Self {
        let pairs = program.constraints.iter().zip(functions);
        let kernels = pairs.map(|(constraint, &function)| Kernel::generated(&constraint.tape, function)).collect();
        Self::new(program, kernels, origin)
    }

    fn new(program: Program, kernels: Vec<Kernel>, origin: Origin) -> Self {
        Self { inner: Arc::new(ProblemInner { program, kernels, origin, data: OnceLock::new() }) }
    }

    /// The same problem with some settings replaced, written as within `method { ... }`: `"width = 64, depth = 2"`.
    pub fn with_method(&self, settings: &str) -> Result<Self> {
        let block = format!("method {{ {settings} }}");
        let program = raphson_dsl::with_method(self.program().clone(), &block)
            .map_err(|diagnostics| Error::Problem(raphson_dsl::render_all(&diagnostics, &block, "the settings")))?;
        Ok(self.rebuild_with(program, self.inner.origin.clone()))
    }

    /// The same problem with an alias: `"u=uu"` reads `u` from the column or array `uu` of data files. An array's
    /// dimensions may be named too, in order: `"u=uu[t,x]"`.
    pub fn with_alias(&self, alias: &str) -> Result<Self> {
        let alias = Alias::parse(alias)?;
        if !self.list_column_names().contains(&alias.name()) {
            return Err(Error::Input(format!(
                "the problem has no `{}` to map; its own name comes first, as in `--map u=uu`",
                alias.name()
            )));
        }
        let mut origin = self.inner.origin.clone();
        origin.aliases.push(alias);
        Ok(self.rebuild_with(self.program().clone(), origin))
    }

    /// Every name that a column of a data file can supply.
    fn list_column_names(&self) -> Vec<&str> {
        let program = self.program();
        let mut names = [self.coordinates(), self.fields(), self.params(), vec!["task"]].concat();
        names.extend(program.fields.iter().map(|field| field.name.as_str()));
        for input in &program.inputs {
            names.push(&input.name);
            names.extend(input.formals.iter().map(|(name, _)| name.as_str()));
        }
        names
    }

    /// Reuses the kernels, so `program` must have the same constraints. Data files are read again.
    fn rebuild_with(&self, program: Program, origin: Origin) -> Self {
        Self::new(program, self.inner.kernels.clone(), origin)
    }

    pub(crate) fn aliases(&self) -> Aliases<'_> {
        Aliases { entries: &self.inner.origin.aliases, problem_names: self.list_column_names() }
    }

    /// Fails if an alias has matched no column of the problem's own files, nor of any table read so far. A table that
    /// lacks an alias's column is read by the original name, so call this after the last one.
    pub fn check_aliases(&self) -> Result<()> {
        let aliases = &self.inner.origin.aliases;
        if !aliases.is_empty() {
            self.check_data()?;
        }
        aliases.iter().try_for_each(Alias::check_matched)
    }

    pub(crate) fn source(&self) -> &str {
        &self.inner.origin.source
    }

    /// The coordinates, in the order that points are given in.
    pub fn coordinates(&self) -> Vec<&str> {
        self.program().axes.iter().map(|axis| axis.name.as_str()).collect()
    }

    /// The real components, in the order that values are returned in. A complex `h` is `h.re` and `h.im`.
    pub fn fields(&self) -> Vec<&str> {
        self.program().components.iter().map(|component| component.name.as_str()).collect()
    }

    /// The names of the params, in the order of their declaration.
    pub fn params(&self) -> Vec<&str> {
        self.program().params.iter().map(|param| param.name.as_str()).collect()
    }

    /// The names of the outputs, in the order of their statements.
    pub fn outputs(&self) -> Vec<&str> {
        self.program().outputs.iter().map(|output| output.name.as_str()).collect()
    }

    /// Whether the problem declares an `unknown`.
    pub fn has_unknowns(&self) -> bool {
        !self.program().unknowns.is_empty()
    }

    /// Whether the domain, a split or the position of a condition depends on a param or an input.
    pub fn has_moving_geometry(&self) -> bool {
        self.program().geometry().any(|tape| tape.varies_by_task())
    }

    /// Reads the files that `input ... from` and `observe` name, and fails if one is unusable.
    pub fn check_data(&self) -> Result<()> {
        self.data().map(drop)
    }

    /// The files that `input ... from` and `observe` name.
    pub fn data_files(&self) -> impl Iterator<Item = PathBuf> {
        let program = self.program();
        let input_paths = program.inputs.iter().filter_map(|input| input.table.as_ref());
        let observation_paths = program.observations.iter().map(|observation| &observation.path);
        input_paths.chain(observation_paths).map(|path| self.inner.origin.directory.join(path))
    }

    /// Formats the residuals and their linearisation in `notation`.
    pub fn explain(
        &self,
        notation: raphson_dsl::Notation,
        linearisation: raphson_dsl::Linearisation,
    ) -> Result<String> {
        Ok(self.recompile()?.explain(&self.inner.origin.source, notation, linearisation))
    }

    /// Compiles the source again, for the expression graph, which [`Program`] does not keep.
    pub(crate) fn recompile(&self) -> Result<Compiled> {
        raphson_dsl::recompile(&self.inner.origin.source).map_err(|diagnostics| self.render_diagnostics(&diagnostics))
    }

    /// The program with its statements in a canonical order, to which a model file can refer by index.
    pub(crate) fn compile_sorted(&self) -> Result<Program> {
        raphson_dsl::compile_sorted(self.source()).map_err(|diagnostics| self.render_diagnostics(&diagnostics))
    }

    /// The residuals and Newton rows as a Rust module with no dependencies.
    pub fn to_rust(&self) -> String {
        raphson_dsl::emit::rust(self.program())
    }

    /// The residuals and Newton rows as CUDA C, which also compiles as host C++.
    pub fn to_cuda(&self) -> String {
        raphson_dsl::emit::cuda(self.program())
    }

    pub(crate) fn program(&self) -> &Program {
        &self.inner.program
    }

    pub(crate) fn kernels(&self) -> &[Kernel] {
        &self.inner.kernels
    }

    pub(crate) fn data(&self) -> Result<&ProblemData> {
        if let Some(data) = self.inner.data.get() {
            return Ok(data);
        }
        let data = ProblemData::read(self, &self.inner.origin.directory)?;
        Ok(self.inner.data.get_or_init(|| data))
    }

    /// Renders `diagnostics` against the source text.
    pub(crate) fn render_diagnostics(&self, diagnostics: &[Diagnostic]) -> Error {
        self.inner.origin.render_error(diagnostics)
    }

    pub(crate) fn diagnostic_error(&self, span: Span, message: impl Into<String>, hint: impl Into<String>) -> Error {
        self.render_diagnostics(&[Diagnostic::new(span, message).hint(hint)])
    }

    /// The first line of the source in `span`, for an error message.
    pub(crate) fn source_line(&self, span: Span) -> &str {
        self.inner.origin.source[span.range()].lines().next().unwrap_or_default()
    }
}

impl std::fmt::Debug for Problem {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "Problem({})", self.inner.origin.name)
    }
}
