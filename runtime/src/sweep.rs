//! A sweep over tasks, distributed over ranks, whose solutions are gathered on the root rank.

use serde::{Deserialize, Serialize};

use crate::comm::Ranks;
use crate::error::{Error, Result};
use crate::problem::Task;
use crate::solver::{OutputValues, Solution};
use crate::space::SerializedFunction;

/// A [`Solution`] without its task, which every rank has.
#[derive(Serialize, Deserialize)]
struct SerializedSolution {
    function: SerializedFunction,
    tol: f64,
    error_estimate: f64,
    shortfall: Option<String>,
    newton_steps: usize,
    seconds: f64,
    estimate_seconds: f64,
    outputs: OutputValues,
}

/// An error's message, and the class that decides the exit code.
#[derive(Serialize, Deserialize)]
enum SerializedError {
    Input(String),
    Failed(String),
}

type SerializedResult = Result<SerializedSolution, SerializedError>;

/// Distributes `tasks` round-robin, since neighbouring tasks tend to have similar costs, and calls `solve` on each rank
/// with its tasks. Rank 0 receives all results in the order of `tasks`, and the other ranks receive `None`.
pub fn shared_sweep(
    ranks: &dyn Ranks,
    tasks: &[Task],
    solve: impl FnOnce(&[Task]) -> Result<Vec<Result<Solution>>>,
) -> Result<Option<Vec<Result<Solution>>>> {
    let local_tasks: Vec<_> = tasks.iter().skip(ranks.rank()).step_by(ranks.count()).cloned().collect();
    let local_results: Vec<_> = solve(&local_tasks)?.into_iter().map(serialize_result).collect();
    let messages = ranks.gather(postcard::to_allocvec(&local_results).expect("a solution is plain data"));
    if messages.is_empty() {
        return Ok(None);
    }

    let mut results_by_rank = Vec::new();
    for message in &messages {
        let results: Vec<SerializedResult> = postcard::from_bytes(message).map_err(|_| rank_mismatch_error())?;
        results_by_rank.push(results.into_iter());
    }
    let mut results = Vec::new();
    for (index, task) in tasks.iter().enumerate() {
        let rank = index % ranks.count();
        let result = results_by_rank[rank].next().ok_or_else(rank_mismatch_error)?;
        results.push(deserialize_result(result, task));
    }
    Ok(Some(results))
}

fn rank_mismatch_error() -> Error {
    Error::Failed("the ranks do not run the same build of raphson on the same tasks".to_owned())
}

fn serialize_result(result: Result<Solution>) -> SerializedResult {
    let solution = match result {
        Ok(solution) => solution,
        Err(Error::NotConverged(best)) => *best,
        Err(Error::Failed(message)) => return Err(SerializedError::Failed(message)),
        Err(error) => return Err(SerializedError::Input(error.to_string())),
    };
    Ok(SerializedSolution {
        function: solution.function.into(),
        tol: solution.tol,
        error_estimate: solution.error_estimate,
        shortfall: solution.shortfall,
        newton_steps: solution.newton_steps,
        seconds: solution.seconds,
        estimate_seconds: solution.estimate_seconds,
        outputs: solution.outputs,
    })
}

fn deserialize_result(result: SerializedResult, task: &Task) -> Result<Solution> {
    let serialized = result.map_err(|error| match error {
        SerializedError::Input(message) => Error::Input(message),
        SerializedError::Failed(message) => Error::Failed(message),
    })?;
    let solution = Solution {
        task: task.clone(),
        function: serialized.function.into(),
        tol: serialized.tol,
        error_estimate: serialized.error_estimate,
        shortfall: serialized.shortfall,
        newton_steps: serialized.newton_steps,
        seconds: serialized.seconds,
        estimate_seconds: serialized.estimate_seconds,
        levels: None,
        outputs: serialized.outputs,
    };
    solution.into_result()
}
