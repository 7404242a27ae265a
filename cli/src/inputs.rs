//! Loads the problem, tasks and model that a command's flags name, and protects their files from being overwritten.

use std::path::{Path, PathBuf};

use raphson::{Device, Error, Family, Model, Pde, Problem, Ranks, Result, Task, TaskList};

use crate::arguments::{AliasArguments, TaskArguments};

impl TaskArguments {
    /// Applies `--with` and `--map` to `problem`.
    pub fn configure_problem(&self, mut problem: Problem) -> Result<Problem> {
        for settings in &self.settings {
            problem = problem.with_method(settings)?;
        }
        self.aliases.apply_to(problem)
    }

    /// The name and value of each `--set`.
    fn parse_assignments(&self) -> Result<Vec<(&str, &str)>> {
        let mut assignments = Vec::new();
        for text in &self.set {
            let Some((name, value)) = text.split_once('=') else {
                return Err(Error::Input(format!("`--set {text}` has no value; write `--set NAME=VALUE`")));
            };
            assignments.push((name.trim(), value.trim()));
        }
        Ok(assignments)
    }

    /// The problem's default task, with `--set` applied.
    pub fn build_base_task(&self, problem: &Problem) -> Result<Task> {
        let mut task = problem.task();
        for (name, value) in self.parse_assignments()? {
            task = match value.strip_prefix('@') {
                Some(path) => task.with_table(name, path)?,
                None => task.with_text(name, value)?,
            };
        }
        Ok(task)
    }

    /// The tasks of `--tasks`, if it is given.
    fn read_task_list(&self, base_task: &Task) -> Result<Option<Vec<Task>>> {
        self.tasks.as_ref().map(|path| base_task.each_row(path)).transpose()
    }

    /// The tasks of `--tasks`, or `sample_count` drawn ones with the names in `--set` held fixed. `None` with neither.
    pub fn build_sweep(&self, base_task: &Task, sample_count: Option<usize>, seed: u64) -> Result<Option<TaskList>> {
        let Some(sample_count) = sample_count else {
            return self.tasks.as_ref().map(|path| TaskList::read(base_task, path)).transpose();
        };
        let fixed_names: Vec<_> = self.parse_assignments()?.into_iter().map(|(name, _)| name).collect();
        TaskList::sample(base_task, sample_count, seed, &fixed_names).map(Some)
    }

    /// The tasks of `labels` or `--tasks`, or else the problem's ranges with the names in `--set` held fixed.
    pub fn build_family(&self, problem: &Problem, labels: Option<&Path>) -> Result<Family> {
        let base_task = self.build_base_task(problem)?;
        let task_list = self.read_task_list(&base_task)?;
        let labelled_tasks = labels.map(|path| base_task.labelled_by(path, task_list.as_deref())).transpose()?;
        problem.check_aliases()?;
        if let Some(tasks) = labelled_tasks.or(task_list) {
            return Family::of(tasks);
        }
        let mut family = Family::new(&base_task);
        for (name, _) in self.parse_assignments()? {
            family = family.holding(name);
        }
        Ok(family)
    }

    /// The files that these flags name.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let tables = self.set.iter().filter_map(|text| text.split_once('@')).map(|(_, path)| Path::new(path.trim()));
        tables.chain([self.file.as_path()]).chain(self.tasks.as_deref())
    }
}

impl AliasArguments {
    pub fn apply_to(&self, problem: Problem) -> Result<Problem> {
        self.map.iter().try_fold(problem, |problem, alias| problem.with_alias(alias))
    }
}

pub fn load_model(path: &Path, problem: &Problem, is_bare: bool, device: Device) -> Result<Model> {
    let model = Model::load(path, problem)?.on(device)?;
    if is_bare { model.bare() } else { Ok(model) }
}

/// The files that a command reads, which it must not overwrite.
pub struct InputFiles {
    canonical_paths: Vec<PathBuf>,
}

impl InputFiles {
    /// `paths`, and the data files that `problem` names.
    pub fn new<'a>(problem: &Problem, paths: impl IntoIterator<Item = &'a Path>) -> Self {
        let paths = paths.into_iter().map(Path::to_owned).chain(problem.data_files());
        Self { canonical_paths: paths.filter_map(|path| path.canonicalize().ok()).collect() }
    }

    /// Returns `path`, unless it is one of the input files or a problem's file.
    pub fn check_output<'a>(&self, path: &'a Path) -> Result<&'a Path> {
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let is_problem = |path: &Path| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("pde"));
        let reason = if target.is_file() && self.canonical_paths.contains(&target) {
            "is an input of this command"
        } else if is_problem(path) || is_problem(&target) {
            "names a `.pde` file, which no output replaces"
        } else {
            return Ok(path);
        };
        Err(Error::Input(format!("`{}` {reason}; write to another file", path.display())))
    }

    /// Checks `path`, if there is one, and passes it to `open`. Under MPI only rank 0 opens an output.
    pub fn open_output<T>(
        &self,
        path: Option<&Path>,
        ranks: Option<&dyn Ranks>,
        open: impl FnOnce(&Path) -> Result<T>,
    ) -> Result<Option<T>> {
        let is_root = ranks.is_none_or(|ranks| ranks.rank() == 0);
        path.filter(|_| is_root).map(|path| open(self.check_output(path)?)).transpose()
    }
}

/// Appends `suffix` to the file name, after any extension.
pub fn append_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
