//! The public model, which is a network or a reduced model.

use raphson_dsl::Program;

use super::method::Method;
use super::reduced::ReducedModel;
use super::trained::NetworkModel;
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::problem::{Pde, Problem, Task};
use crate::solver::{Solution, SolveOptions};

/// A trained model of one problem's family of tasks.
pub struct Model {
    pub(crate) kind: ModelKind,
}

pub(crate) enum ModelKind {
    Network(Box<NetworkModel>),
    Reduced(Box<ReducedModel>),
}

impl From<NetworkModel> for Model {
    fn from(model: NetworkModel) -> Self {
        Self { kind: ModelKind::Network(Box::new(model)) }
    }
}

impl From<ReducedModel> for Model {
    fn from(model: ReducedModel) -> Self {
        Self { kind: ModelKind::Reduced(Box::new(model)) }
    }
}

impl Model {
    /// The same model, solving on `device`. Fails if that device is unavailable. A reduced model stays on the CPU.
    pub fn on(self, device: Device) -> Result<Self> {
        match self.kind {
            ModelKind::Network(model) => Ok(model.on(device)?.into()),
            ModelKind::Reduced(_) if device == Device::Auto => Ok(self),
            ModelKind::Reduced(_) => device.resolve().map(|_| self),
        }
    }

    /// The same model with no Newton steps after its network's prediction. Fails for a model that makes none.
    pub fn bare(self) -> Result<Self> {
        let method = self.method();
        match self.kind {
            ModelKind::Network(model) if model.parameters.adapter.is_some() => Ok(model.into_bare().into()),
            _ => Err(Error::Input(format!("a `{method}` model has no bare prediction; leave out `--bare`"))),
        }
    }

    /// The method that trained the model.
    pub fn method(&self) -> Method {
        match &self.kind {
            ModelKind::Network(model) => model.method(),
            ModelKind::Reduced(_) => Method::Reduced,
        }
    }

    /// The tolerance when none is stated. For a reduced model it is the one that training reached. Otherwise it is
    /// three times the worst validation error, and at most 1e-2.
    pub fn tol(&self) -> f64 {
        match &self.kind {
            ModelKind::Network(model) => model.tol(),
            ModelKind::Reduced(model) => model.parameters.tol,
        }
    }

    /// Solves one task of the family, and estimates its error. Outside the trained ranges, the full solve takes over.
    ///
    /// # Errors
    /// [`Error::NotConverged`] if the estimate is above the tolerance.
    pub fn solve(&self, pde: &impl Pde) -> Result<Solution> {
        self.solve_with(pde, SolveOptions::default())
    }

    /// [`Model::solve`], with options. If the model misses a stated tolerance, the full solve takes over.
    pub fn solve_with(&self, pde: &impl Pde, options: SolveOptions) -> Result<Solution> {
        self.solve_all(&[pde.task()], options)?.remove(0)
    }

    /// [`Model::solve_with`] for many tasks, in batches. One task's failure does not affect the others' results.
    pub fn solve_all(&self, tasks: &[impl Pde], options: SolveOptions) -> Result<Vec<Result<Solution>>> {
        let mut checks = Vec::new();
        let mut valid_tasks = Vec::new();
        for task in tasks.iter().map(Pde::task) {
            checks.push(self.check_problem(&task).map(|()| valid_tasks.push(task)));
        }
        let results = match &self.kind {
            ModelKind::Network(model) => model.solve_all(&valid_tasks, options)?,
            ModelKind::Reduced(model) => model.solve_all(&valid_tasks, options)?,
        };
        let mut results = results.into_iter();
        Ok(checks
            .into_iter()
            .map(|check| check.and_then(|()| results.next().expect("each valid task has a result")))
            .collect())
    }

    pub(crate) fn get_problem(&self) -> &Problem {
        match &self.kind {
            ModelKind::Network(model) => &model.problem,
            ModelKind::Reduced(model) => &model.problem,
        }
    }

    /// Fails unless `task` belongs to this model's problem, with its statements in the same order.
    pub(crate) fn check_problem(&self, task: &Task) -> Result<()> {
        let problem = self.get_problem();
        let expected = problem.program();
        let actual = task.program();
        if std::ptr::eq(expected, actual) || have_same_layout(expected, actual) {
            return Ok(());
        }
        Err(Error::Input("this task is not of the problem that the model was trained or loaded for".to_owned()))
    }
}

/// The fingerprint ignores the order of statements, but a model's tables depend on it.
fn have_same_layout(first: &Program, second: &Program) -> bool {
    let constraint_pairs = first.constraints.iter().zip(&second.constraints);
    first.fingerprint == second.fingerprint
        && constraint_pairs
            .into_iter()
            .all(|(first, second)| first.support == second.support && first.variables == second.variables)
        && first.inputs.iter().zip(&second.inputs).all(|(first, second)| first.name == second.name)
        && first.params.iter().zip(&second.params).all(|(first, second)| first.name == second.name)
}
